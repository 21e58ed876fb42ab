"""Reads and writes compressed-tensors. ModelOpt and `fp8` checkpoints store layers the same way."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.layer import (
    INDICES,
    Layer,
    Part,
    Rule,
    in_order,
    num_groups,
    num_words,
    pack_words,
    to_signed,
    unpack,
)
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.tensors import FLOATS

_FORMATS = ("float-quantized", "int-quantized", "pack-quantized", "naive-quantized")


def read_rules(settings: ConfigSection) -> list[Rule]:
    """Returns the rules by priority: layers' names, then regular expressions, then classes."""
    settings.among("format", *_FORMATS, "mixed-precision")
    settings.section("sparsity_config").among("format", "dense", None)  # zeros stored as any value
    if settings.section("transform_config").raw != {"config_groups": {}}:
        settings.forbid("transform_config")
    groups = settings.section("config_groups")
    by_name, by_pattern, by_class = list[Rule](), list[Rule](), list[Rule]()
    for group in map(groups.section, groups.raw):
        # it only quantises activations, which we leave as they are
        if group.get("weights") is None:
            continue
        rule, targets = _read_group(group), group.get("targets", ["Linear"])
        if not isinstance(targets, list) or not all(isinstance(name, str) for name in targets):
            group.check.refuse("targets", "a list of names", targets)
        for target in targets:
            if target == "Linear":
                by_class.append(rule)
            elif target.startswith("re:"):
                by_pattern.append(replace(rule, pattern=group.pattern("targets", target[3:])))
            else:
                name = r"(.*\.)?embed_tokens" if target == "Embedding" else re.escape(target)
                by_name.append(replace(rule, pattern=f"{name}$"))
    if not (rules := by_name + by_pattern + by_class[:1]):
        settings.check.refuse("config_groups", "groups that quantise weights", groups.raw)
    return rules


def has_fp8_kv(settings: ConfigSection) -> bool:
    if not (cache := settings.section("kv_cache_scheme")).raw:
        return False
    cache.among("type", "float")
    cache.among("num_bits", 8, default=8)
    cache.among("strategy", "tensor", None)
    cache.among("symmetric", True, None)
    return True


def _read_group(group: ConfigSection) -> Rule:
    weights, inputs = group.section("weights"), group.section("input_activations")
    group.among("format", *_FORMATS, None)
    if weights.among("type", "int", "float", default="int") == "float":
        weights.among("num_bits", 8, default=8)
        kind = "fp8"
    else:
        kind = "int4" if weights.among("num_bits", 4, 8, default=8) == 4 else "int8"
    symmetries = (True, False) if kind == "int4" else (True,)
    is_symmetric = weights.among("symmetric", *symmetries, default=True)
    strategy = weights.among("strategy", "tensor", "channel", "group", "block", None)
    rows, size = weights.block("block_structure") if strategy == "block" else (1, 0)
    if strategy in ("group", None):
        size = weights.group_size(-1)
    scheme = Scheme(kind, size)
    quantizes_inputs = inputs.get("type") == "float" and inputs.get("num_bits", 8) == 8
    if kind == "fp8" and quantizes_inputs and inputs.get("symmetric", True):
        static: Any = None if size else "static"
        scheme = replace(scheme, activations="dynamic" if inputs.get("dynamic") else static)
    return Rule(scheme, block_rows=rows, is_symmetric=is_symmetric)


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
        is_static = layer.has(input_name) and not scheme.group_size
        input_scale = layer.take_number(input_name) if is_static else None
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
    return weight.shape, (lambda: _to_nibbles(weight)) if kind == "int4" else weight.read


def _take_packed(layer: Layer, kind: str) -> tuple[tuple[int, ...], _Read]:
    if kind == "fp8" or layer.has("weight"):
        layer.refuse("weight_packed", "cannot hold FP8, or stand beside a weight")
    stated, bits = layer.take("weight_shape", INDICES, (2,)), 4 if kind == "int4" else 8
    outputs, inputs = stated.read().tolist()
    if min(outputs, inputs) < 1:
        stated.refuse(f"must hold two sizes, not {outputs} and {inputs}")
    packed = layer.take("weight_packed", (np.int32,), (outputs, num_words(inputs, bits)))

    def read() -> np.ndarray:
        values = unpack(packed.read(), bits, inputs)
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
        return lambda: unpack(packed.read().T, 4, shape[0]).T
    zero = layer.take(name, (np.int8, ml_dtypes.float8_e4m3fn), shape)

    def read() -> np.ndarray:
        if rule.is_symmetric and zero.read().astype(np.float32).any():
            zero.refuse("is not 0, though the weight is said to be symmetric")
        return _to_nibbles(zero)

    return read


def _to_nibbles(part: Part) -> np.ndarray:
    """Shifts signed 4-bit values (-8 to 7) to unsigned ones (0 to 15)."""
    values = np.atleast_1d(part.read()).astype(np.int8).view(np.uint8)
    values += 8
    if values.max() > 15:
        part.refuse("holds values that do not fit 4 bits")
    return values


_EXPORT_FORMATS = {"fp8": "float-quantized", "int8": "int-quantized", "int4": "pack-quantized"}


def unfold(name: str, weight: QuantizedWeight) -> dict[str, np.ndarray]:
    """Returns the tensors that store a quantised weight, whose `name` ends in `.weight`."""
    values, parts = weight.values, {"weight_scale": weight.scale}
    if weight.zero is None:
        parts["weight"] = values
    else:
        parts["weight_packed"] = pack_words(values)
        parts["weight_zero_point"] = pack_words(weight.zero.T).T
        parts["weight_shape"] = np.array(values.shape, np.int32)
    layer = name.removesuffix(".weight")
    return {f"{layer}.{part}": np.ascontiguousarray(array) for part, array in parts.items()}


def quantization_config(scheme: Scheme) -> dict[str, Any]:
    """Returns the `quantization_config` of config.json for a scheme."""
    weights = {
        "type": "float" if scheme.kind == "fp8" else "int",
        "num_bits": 4 if scheme.kind == "int4" else 8,
        "symmetric": scheme.kind != "int4",
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size or None,
    }
    group: dict[str, Any] = {"targets": ["Linear"], "weights": weights}
    if scheme.activations:
        group["input_activations"] = weights | {"strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": _EXPORT_FORMATS[scheme.kind],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }
