"""Decides how each of a model's linear layers is quantised, before any weight is read."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.config import EngineOptions
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.models.config import ModelConfig
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.config import read_quantization
from jaxllm.quantization.formats.fold import fold
from jaxllm.quantization.linear import QuantizedLinear
from jaxllm.quantization.quantize import own_scheme, quantize
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights.assembly import Writer, load, put
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.tensors import FLOATS, some
from jaxllm.weights.weight_map import Part
from pallas_kernels.matmul import pack_nibbles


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


def to_be_quantized(name: str, tensor: Any, scheme: Scheme) -> StoredQuantized:
    return StoredQuantized(scheme, tensor.shape, partial(_rounded, name, tensor, scheme))


def _rounded(name: str, tensor: Any, scheme: Scheme) -> QuantizedWeight:
    if not np.isfinite((weight := quantize(tensor.map(), scheme)).scale).all():
        raise CheckpointError(f"{name} cannot be quantised: some of its values are not finite")
    return weight


def fill_quantized(
    linear: QuantizedLinear, parts: list[Part], tensors: Mapping[str, Any], write: Writer = load
) -> None:
    """`parts` are those of the weight as it would be unquantised."""
    weights: dict[str, QuantizedWeight] = {part.name: tensors[part.name].read() for part in parts}
    num_inputs, group_size = parts[0].shape[-1], linear.group_size
    stored_group = np.arange(0, num_inputs, group_size) // (linear.scheme.group_size or num_inputs)

    def fill(param: Any, arrays: Mapping[str, np.ndarray]) -> None:
        resized = [part._replace(view=(*part.view[:-1], -1)) for part in parts]
        write(param, resized, arrays.__getitem__)

    def packed(name: str, weight: QuantizedWeight) -> np.ndarray:
        is_stored_fp8 = linear.scheme.kind == "fp8" and isinstance(weight.values, np.ndarray)
        if is_stored_fp8 and _has_fp8_nan(weight.values):
            raise CheckpointError(f"{name} has values that are not finite")  # as bytes, none shows
        if weight.zero is None:
            return weight.values.view(linear.weight.dtype)
        return pack_nibbles(weight.values, group_size)

    fill(linear.weight, {name: packed(name, weight) for name, weight in weights.items()})
    fill(linear.scale, {name: weight.scale[:, stored_group] for name, weight in weights.items()})
    if linear.zero is not None:
        fill(
            linear.zero,
            {n: w.zero[:, stored_group] for n, w in weights.items() if w.zero is not None},
        )
    if linear.input_scale is not None:  # fused parts read one input, so theirs hardly differ
        scale = max(weight.input_scale or 0 for weight in weights.values())
        if not 0 < scale < math.inf:
            raise CheckpointError(f"the input_scale of {some(weights)} is not a positive number")
        put(linear.input_scale, "input_scale", np.array([scale], np.float32), write)
    if linear.order is not None:
        first, *others = (np.asarray(weight.order, np.int32) for weight in weights.values())
        if not all(np.array_equal(first, other) for other in others):
            raise CheckpointError(f"{some(weights)} read one input, but their g_idx differ")
        put(linear.order, "g_idx", first, write)


def _has_fp8_nan(values: np.ndarray) -> bool:
    """The two NaNs are the largest unsigned and the largest signed byte, so no copy is needed."""
    return bool(values.view(np.uint8).max() == 0xFF or values.view(np.int8).max() == 0x7F)
