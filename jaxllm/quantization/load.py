"""Finds how each linear layer is quantised, and loads its weight into a `QuantizedLinear`."""

import math
from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.config import read_quantization
from jaxllm.quantization.formats.fold import fold
from jaxllm.quantization.linear import QuantizedLinear
from jaxllm.quantization.quantize import quantize
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights.assembly import Part, Writer, load, put, read_each
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import FLOATS, Tensor, some
from pallas_kernels.matmul import pack_nibbles


def with_quantized(
    where: object, source: Source, tensors: Mapping[str, Tensor], expected: Container[str] = ()
) -> dict[str, Tensor]:
    """Replaces the tensors of each quantised weight by one `StoredQuantized`."""
    # Heads need no config, and theirs may only repeat how their base was quantised.
    is_plain = all(t.dtype.name in FLOATS or name == "token_map" for name, t in tensors.items())
    has_config = (source.folder / "config.json").is_file()
    stored = read_quantization(source) if has_config and not is_plain else None
    return fold(where, tensors, stored, expected) if stored else dict(tensors)


def common_scheme(tensors: Iterable[Tensor]) -> Scheme | None:
    """Returns the scheme that all the tensors are quantised with, or `None` if there is none."""
    schemes = {t.scheme if isinstance(t, StoredQuantized) else None for t in tensors}
    return schemes.pop() if len(schemes) == 1 else None


def to_be_quantized(name: str, tensor: Tensor, scheme: Scheme) -> StoredQuantized:
    return StoredQuantized(scheme, tensor.shape, partial(_quantized, name, tensor, scheme))


def _quantized(name: str, tensor: Tensor, scheme: Scheme) -> QuantizedWeight:
    if not np.isfinite((weight := quantize(tensor.read(), scheme)).scale).all():
        raise CheckpointError(f"{name} cannot be quantised: some of its values are not finite")
    return weight


def fill_quantized(
    linear: QuantizedLinear, parts: list[Part], tensors: Mapping[str, Any], write: Writer = load
) -> None:
    """Loads a quantised weight. `parts` are those of the weight as it would be unquantised."""
    weights: dict[str, QuantizedWeight] = read_each(
        parts, lambda name: tensors[name].read_quantized()
    )
    num_inputs, group_size = parts[0].shape[-1], linear.group_size
    stored_group = np.arange(0, num_inputs, group_size) // (linear.scheme.group_size or num_inputs)

    def fill(param: Any, arrays: Mapping[str, np.ndarray]) -> None:
        resized = [
            part._replace(shape=(math.prod(part.shape[:-1]), -1), view=(*part.view[:-1], -1))
            for part in parts
        ]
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
    """Finds NaNs without a copy: they are the largest unsigned and the largest signed byte."""
    return bool(values.view(np.uint8).max() == 0xFF or values.view(np.int8).max() == 0x7F)
