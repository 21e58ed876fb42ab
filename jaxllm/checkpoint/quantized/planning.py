"""Decides how each of a model's linear layers is quantised, before any weight is read."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.checkpoint.json_file import read_json
from jaxllm.checkpoint.quantized.config import read_quantization
from jaxllm.checkpoint.quantized.formats import fold
from jaxllm.checkpoint.quantized.rounding import own_scheme, quantize
from jaxllm.checkpoint.quantized.weight import QuantizedWeight, StoredQuantized
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.types.errors import CheckpointError, ConfigError
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.options import EngineOptions
from jaxllm.types.quantization import Scheme


def apply_options(config: ModelConfig, folder: Path, options: EngineOptions) -> ModelConfig:
    """All layers get one scheme here. The tensors have the last word, in `plan_decoder`."""
    stored = read_quantization(folder)
    if stored and options.quantization not in (None, stored.scheme.kind):
        raise ConfigError(
            f"quantization={options.quantization}, but this checkpoint is {stored.scheme.kind} "
            "already; leave it out, or start from the unquantised model"
        )
    if stored or options.quantization:
        scheme = stored.scheme if stored else own_scheme(str(options.quantization), config)
        config = config.quantized(scheme)
    converted = read_json(folder / "config.json").get("kv_cache_dtype")
    published = "fp8" if stored and stored.has_fp8_kv else "model"
    has_fp8_kv = (options.kv_cache_dtype or converted or published) == "fp8"
    is_optional = has_fp8_kv and not options.kv_cache_dtype
    return replace(config, has_fp8_kv=has_fp8_kv, is_fp8_kv_optional=is_optional)


def with_quantized(where: object, folder: Path, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Each quantised weight's tensors become one."""
    # Heads need no config, and theirs may only repeat how their base was quantised.
    is_plain = all(t.dtype.name in FLOATS or name == "token_map" for name, t in tensors.items())
    stored = (
        None if is_plain or not (folder / "config.json").is_file() else read_quantization(folder)
    )
    return fold(where, tensors, stored) if stored else dict(tensors)


def common_scheme(tensors: Iterable[Any]) -> Scheme | None:
    """`None` unless all are quantised, and alike."""
    schemes = {getattr(tensor, "scheme", None) for tensor in tensors}
    return schemes.pop() if len(schemes) == 1 else None


def to_be_rounded(name: str, tensor: Any, scheme: Scheme) -> StoredQuantized:
    return StoredQuantized(scheme, tensor.shape, partial(_rounded, name, tensor, scheme))


def _rounded(name: str, tensor: Any, scheme: Scheme) -> QuantizedWeight:
    if not np.isfinite((weight := quantize(tensor.map(), scheme)).scale).all():
        raise CheckpointError(f"{name} cannot be quantised: some of its values are not finite")
    return weight
