"""Reads a PEFT folder into arrays on the host."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

import numpy as np

from jaxllm.checkpoint.adapter_config import read_kind, read_lora_settings, read_soft_prompt_shape
from jaxllm.checkpoint.adapter_layout import pair_factors
from jaxllm.checkpoint.json_file import read_json
from jaxllm.checkpoint.stored_tensor import StoredTensor
from jaxllm.checkpoint.tensors import check_complete, list_tensors
from jaxllm.types.adapters import Lora, SoftPrompt
from jaxllm.types.errors import CheckpointError
from jaxllm.types.model_config import ModelConfig

CONFIG_FILE = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_EMBEDDINGS = "prompt_embeddings"


def read_adapter(
    folder: Path, config: ModelConfig, dtype: np.dtype, max_rank: int
) -> Lora | SoftPrompt:
    """Every tensor is accounted for before the first is read."""
    if not (folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"it has no {CONFIG_FILE}")
    raw = read_json(folder / CONFIG_FILE)
    if read_kind(raw) == "PROMPT_TUNING":
        shape, tensors = read_soft_prompt_shape(raw, config), _list_tensors(folder)
        check_complete("it", tensors, {_EMBEDDINGS: shape}, CONFIG_FILE)
        return SoftPrompt(_read(tensors, _EMBEDDINGS, dtype))

    settings, tensors = read_lora_settings(raw), _list_tensors(folder)
    pairs = pair_factors(tensors, settings, config)
    if (rank := max(pair.rank for pair in pairs.values())) > max_rank:
        raise CheckpointError(
            f"its rank of {rank} is above max_lora_rank={max_rank}; start the engine with "
            f"max_lora_rank={rank} or more"
        )
    factors = {
        key: (_read(tensors, pair.a, dtype), _read(tensors, pair.b, dtype, pair.scale))
        for key, pair in pairs.items()
    }
    return Lora(_digest(factors), MappingProxyType(factors))


def _list_tensors(folder: Path) -> dict[str, StoredTensor]:
    for name in ADAPTER_FILES:
        if (folder / name).is_file():
            return list_tensors({folder / name: None})
    raise CheckpointError(f"it has neither {' nor '.join(ADAPTER_FILES)}")


def _read(
    tensors: Mapping[str, StoredTensor], name: str, dtype: np.dtype, scale: float = 1.0
) -> np.ndarray:
    """A read-only copy, since all requests with the adapter share it."""
    stored = tensors[name].map()
    with np.errstate(all="ignore"):
        if not np.isfinite(stored).all():
            raise CheckpointError(f"{name} has values that are not finite")
        values = (stored.astype(np.float32) * np.float32(scale)).astype(dtype, order="C")
        if not np.isfinite(values).all():
            scaled = "" if scale == 1 else f" once scaled by {scale:g}"
            raise CheckpointError(f"{name} has values that are not finite in {dtype}{scaled}")
    values.flags.writeable = False
    return values


def _digest(factors: Mapping[tuple[int, str], tuple[np.ndarray, np.ndarray]]) -> bytes:
    digest = hashlib.sha256()
    for key, pair in factors.items():
        for factor in pair:
            digest.update(f"{key} {factor.dtype} {factor.shape}".encode())
            digest.update(factor.view(np.uint8).data)
    return digest.digest()
