"""Layers stored with a row for each output: compressed-tensors, ModelOpt and `fp8`."""

from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import numpy as np

from jaxllm.checkpoint.quantized.layer import INDICES, Layer, Part, in_order, num_groups
from jaxllm.checkpoint.quantized.packing import num_words, to_signed, unpack
from jaxllm.checkpoint.quantized.rule import Rule
from jaxllm.checkpoint.quantized.weight import QuantizedWeight, StoredQuantized
from jaxllm.checkpoint.tensors import FLOATS

type _Read = Callable[[], np.ndarray]


def fold_layer(layer: Layer, rule: Rule) -> StoredQuantized:
    scheme = rule.scheme
    take = _take_packed if layer.has("weight_packed") else _take_plain
    (outputs, inputs), read_values = take(layer, scheme.kind)
    groups = num_groups(inputs, scheme.group_size)
    shapes: list[tuple[int, ...]] = [(num_groups(outputs, rule.block_rows), groups)]
    if not scheme.group_size:
        shapes += [(outputs,), (1, 1), (1,), ()]
    # `weight_scale_inv` multiplies too.
    scale_name = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"
    scale = layer.take(scale_name, FLOATS, *shapes)
    read_zero = _take_zero(layer, rule, scale.shape)
    order = layer.take_order("weight_g_idx", inputs, scheme.group_size)

    input_name = "activation_scale" if layer.has("activation_scale") else "input_scale"
    input_scale = None
    if scheme.activations:
        input_scale = layer.take_number(input_name) if layer.has(input_name) else None
        scheme = replace(scheme, activations="static" if input_scale else "dynamic")
    layer.drop(input_name, "input_zero_point", "output_scale", "output_zero_point")

    def for_each_row(table: np.ndarray) -> np.ndarray:
        table = table.reshape(-1, groups)
        return table[np.arange(outputs) // (rule.block_rows if len(table) > 1 else outputs)]

    def read() -> QuantizedWeight:
        scales, zero = for_each_row(scale.scales()), read_zero()
        return QuantizedWeight(
            in_order(read_values(), order),
            scales,
            for_each_row(zero) if scheme.kind == "int4" else None,
            input_scale.divisor() if input_scale else None,
            order,
        )

    return StoredQuantized(replace(scheme, is_reordered=order is not None), (outputs, inputs), read)


def _take_plain(layer: Layer, kind: str) -> tuple[tuple[int, ...], _Read]:
    weight = layer.take("weight", (ml_dtypes.float8_e4m3fn if kind == "fp8" else np.int8,))
    layer.drop("weight_shape")
    return weight.shape, (lambda: _to_nibbles(weight)) if kind == "int4" else weight.map


def _take_packed(layer: Layer, kind: str) -> tuple[tuple[int, ...], _Read]:
    if kind == "fp8" or layer.has("weight"):
        layer.refuse("weight_packed", "cannot hold FP8, or stand beside a weight")
    stated, bits = layer.take("weight_shape", INDICES, (2,)), 4 if kind == "int4" else 8
    outputs, inputs = stated.map().tolist()
    if min(outputs, inputs) < 1:
        stated.refuse(f"must hold two sizes, not {outputs} and {inputs}")
    packed = layer.take("weight_packed", (np.int32,), (outputs, num_words(inputs, bits)))

    def read() -> np.ndarray:
        values = unpack(packed.map(), bits, inputs)
        return values if bits == 4 else to_signed(values)

    return (outputs, inputs), read


def _take_zero(layer: Layer, rule: Rule, shape: tuple[int, ...]) -> _Read:
    """Reads zero points as int4 has them, in the scales' `shape`. Other kinds may only store 0."""
    name = "weight_zero_point"
    if rule.is_symmetric and not layer.has(name):
        return lambda: np.full(shape, 8, np.uint8)
    is_packed = layer.has(name) and layer.tensors[f"{layer.name}.{name}"].dtype == np.int32
    if is_packed and rule.scheme.kind == "int4" and len(shape) == 2:
        packed = layer.take(name, (np.int32,), (num_words(shape[0], 4), shape[1]))
        return lambda: unpack(packed.map().T, 4, shape[0]).T
    zero = layer.take(name, (np.int8, ml_dtypes.float8_e4m3fn), shape)

    def read() -> np.ndarray:
        if rule.is_symmetric and zero.map().astype(np.float32).any():
            zero.refuse("is not 0, though the weight is said to be symmetric")
        return _to_nibbles(zero)

    return read


def _to_nibbles(part: Part) -> np.ndarray:
    """From -8 to 7, to 0 to 15."""
    values = np.atleast_1d(part.map()).astype(np.int8).view(np.uint8)
    values += 8
    if values.max() > 15:
        part.refuse("holds values that do not fit 4 bits")
    return values
