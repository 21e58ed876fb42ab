"""Reads a PEFT folder into arrays on the host, and matches them with the model's projections."""

import hashlib
import re
from collections.abc import Mapping, Set
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.layers.sharding import SHAPES_ONLY
from jaxllm.lora.adapter import Lora, SoftPrompt
from jaxllm.lora.bank import LAYER_NUMBER, is_adaptable, layer_of, projection_name
from jaxllm.lora.config import (
    PREFIX,
    LoraSettings,
    Pair,
    peft_name,
    read_kind,
    read_lora_settings,
    read_soft_prompt_shape,
)
from jaxllm.lora.experts import ExpertPairs, pair_experts
from jaxllm.models.config import ModelConfig
from jaxllm.models.multimodal import decoder_prefix
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.formats.stored_tensor import StoredTensor
from jaxllm.weights.tensors import check_complete, list_tensors, some
from jaxllm.weights.weight_map import MappedParam, stored_shapes

CONFIG_FILE = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_EMBEDDINGS = "prompt_embeddings"

type _Key = tuple[int | None, str]  # a layer and a projection


def read_adapter(
    folder: Path, config: ModelConfig, dtype: np.dtype, max_rank: int
) -> Lora | SoftPrompt:
    """Reads an adapter. Every tensor is accounted for before the first is read."""
    if not (folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"it has no {CONFIG_FILE}")
    raw = read_json(folder / CONFIG_FILE)
    if read_kind(raw) == "PROMPT_TUNING":
        shape, tensors = read_soft_prompt_shape(raw, config), _list_tensors(folder)
        check_complete("it", tensors, {_EMBEDDINGS: shape}, CONFIG_FILE)
        return SoftPrompt(_read(tensors, _EMBEDDINGS, dtype))

    settings, given = read_lora_settings(raw), _list_tensors(folder)
    given_names = config.without_unused({name: name for name in given})
    tensors = {name: given[spelled] for name, spelled in given_names.items()}
    pairs, experts = pair_factors(tensors, settings, config, given_names)
    ranks = [pair.rank for pair in pairs.values()] + [pair.rank for pair in experts.values()]
    if (rank := max(ranks)) > max_rank:
        raise CheckpointError(
            f"its rank of {rank} is above max_lora_rank={max_rank}; start the engine with "
            f"max_lora_rank={rank} or more"
        )
    factors = {
        key: (_read(tensors, pair.a, dtype), _read(tensors, pair.b, dtype, pair.scale))
        for key, pair in pairs.items()
    }
    for key, own in experts.items():
        factors[key] = own.read(lambda name, scale: _read(tensors, name, dtype, scale))
    return Lora(_digest(factors), MappingProxyType(factors))


def _list_tensors(folder: Path) -> dict[str, StoredTensor]:
    for name in ADAPTER_FILES:
        if (folder / name).is_file():
            return list_tensors({folder / name: None})
    raise CheckpointError(f"it has neither {' nor '.join(ADAPTER_FILES)}")


def _read(
    tensors: Mapping[str, StoredTensor], name: str, dtype: np.dtype, scale: float = 1.0
) -> np.ndarray:
    """Reads a scaled copy of a tensor. It is read-only, as all the adapter's requests share it."""
    stored = tensors[name].read()
    with np.errstate(all="ignore"):
        if not np.isfinite(stored).all():
            raise CheckpointError(f"{name} has values that are not finite")
        values = (stored.astype(np.float32) * np.float32(scale)).astype(dtype, order="C")
        if not np.isfinite(values).all():
            scaled = "" if scale == 1 else f" once scaled by {scale:g}"
            raise CheckpointError(f"{name} has values that are not finite in {dtype}{scaled}")
    values.flags.writeable = False
    return values


def _digest(factors: Mapping[tuple[int | None, str], tuple[np.ndarray, np.ndarray]]) -> bytes:
    digest = hashlib.sha256()
    for key, pair in factors.items():
        for factor in pair:
            digest.update(f"{key} {factor.dtype} {factor.shape}".encode())
            digest.update(factor.view(np.uint8).data)
    return digest.digest()


_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight", re.DOTALL)
# What a tensor is for, by a part of its name.
_FOREIGN = {
    "vision_": "a vision tower",
    ".visual.": "a vision tower",
    ".connector.": "a vision tower's connector",
    "embed_tokens": "the embeddings",
    "lm_head": "lm_head",
    "lora_magnitude_vector": "DoRA (use_dora)",
    ".bias": "biases (bias or lora_bias)",
}


def pair_factors(
    tensors: Mapping[str, StoredTensor],
    settings: LoraSettings,
    config: ModelConfig,
    given_names: Mapping[str, str],
) -> tuple[dict[_Key, Pair], dict[_Key, ExpertPairs]]:
    """Names each A and B, by layer and projection, in a fixed order. No weight is read."""
    # An adapter for a vision model's decoder may have been trained with the tower, or without it.
    prefix = decoder_prefix(name.removeprefix(PREFIX) for name in tensors)
    embedding, projections, expert_weights = _modules(config, prefix)
    experts: dict[_Key, ExpertPairs] = {
        (layer_of(own.weight.path), projection_name(own.weight.parts[0].name)): own
        for gate_up, down in expert_weights
        for own in pair_experts(gate_up, down, settings, given_names)
    }
    shapes = {name: shape for own in experts.values() for name, shape in own.shapes.items()}
    if not tensors:
        raise CheckpointError("it has no tensors")
    stored = _stored_modules(tensors.keys() - shapes.keys(), projections.keys(), config.num_layers)
    for module in embedding, "lm_head":
        if settings.targets.selects(module, None, is_linear=False):
            raise CheckpointError(f"target_modules selects {module}, which is not supported")

    pairs, missing = {}, set()
    for module, (layer, (outputs, inputs), is_router) in projections.items():
        target = peft_name(module, given_names)
        if settings.targets.selects_parameter(f"{target}.weight"):
            target += ".weight"
        # Whether `target_modules` reach a router depends on the release of `transformers`.
        elif not (module in stored if is_router else settings.targets.selects(target, layer)):
            continue
        if module not in stored:
            missing.add(module)
            continue
        a, b, *_ = pair = settings.pair(module, target)
        _check_pair(module, pair, tensors, outputs, inputs)
        pairs[layer, projection_name(module)] = pair
        shapes |= {a: (pair.rank, inputs), b: (outputs, pair.rank)}
    if missing:
        raise CheckpointError(
            "it is incomplete or for another model: it has no tensors for modules that its config "
            f"targets in this model's {config.num_layers} layers: {some(missing)}"
        )
    check_complete("it", tensors, shapes, "adapter_config.json")
    return pairs, experts


class _Modules(NamedTuple):
    embedding: str
    projections: dict[str, tuple[int | None, tuple[int, ...], bool]]  # layer, shape, is a router
    experts: list[tuple[MappedParam, MappedParam]]  # each layer's gate and up, and its down


@lru_cache  # it takes a large model half a second, under the interpreter lock
def _modules(config: ModelConfig, prefix: str) -> _Modules:
    weight_map = config.build(SHAPES_ONLY).weight_map(prefix)
    projections = {
        name.removesuffix(".weight"): (layer_of(path), shape, linear.is_router)
        for path, (linear, parts) in weight_map.linears.items()
        if not linear.has_experts and is_adaptable(path, config)
        for name, shape in stored_shapes(parts).items()
    }
    weights = {m.path[:-1]: m for m in weight_map if m.linear and m.linear.has_experts}
    experts = [(m, weights[*path[:-1], "down"]) for path, m in weights.items() if "gate_up" in path]
    return _Modules(weight_map.embedding_name.removesuffix(".weight"), projections, experts)


def _stored_modules(tensors: Set[str], known: Set[str], num_layers: int) -> set[str]:
    """Returns the name of each projection that has a factor."""
    modules = {name: match["module"] for name in tensors if (match := _FACTOR.fullmatch(name))}
    in_any_layer = {LAYER_NUMBER.sub("0", module, 1) for module in known}
    found = {n: m for n, m in modules.items() if LAYER_NUMBER.sub("0", m, 1) in in_any_layer}
    if unknown := tensors - found.keys():
        for part, purpose in _FOREIGN.items():
            if names := [name for name in unknown if part in name]:
                raise CheckpointError(f"tensors for {purpose} are not supported: {some(names)}")
        raise CheckpointError(f"it has unknown tensors: {some(unknown)}")
    numbers = (number for module in found.values() for number in LAYER_NUMBER.findall(module)[:1])
    last = max(map(int, numbers), default=0)
    if last >= num_layers:
        raise CheckpointError(
            f"it is for another model: it has tensors for layer {last}, but this model's layers "
            f"are 0 to {num_layers - 1}"
        )
    return set(found.values())


def _check_pair(
    module: str, pair: Pair, tensors: Mapping[str, StoredTensor], outputs: int, inputs: int
) -> None:
    for name, other in (pair.a, pair.b), (pair.b, pair.a):
        if other not in tensors:
            raise CheckpointError(f"it has {name} without {other}")
    a, b = tensors[pair.a].shape, tensors[pair.b].shape
    if len(a) != 2 or len(b) != 2:
        raise CheckpointError(f"the factors of {module} must be matrices, not {a} and {b}")
    if (a[1], b[0]) != (inputs, outputs):
        raise CheckpointError(
            f"it is for another model: its {module} maps {a[1]} values to {b[0]}, but this "
            f"model's maps {inputs} to {outputs}"
        )
    if not a[0] == b[1] == pair.rank:
        raise CheckpointError(
            f"the factors of {module} have ranks {a[0]} and {b[1]}, but r and rank_pattern call "
            f"for {pair.rank}"
        )
