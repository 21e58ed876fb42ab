"""Reads quantised experts that a checkpoint fuses into one tensor: MXFP4, and block FP8."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.layer import Layer, Rule, num_groups
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights.tensors import FLOATS
from pallas_kernels.matmul.operands import LARGEST_FP4_EXPONENT, RUN, pack_mxfp4

MXFP4 = Scheme("mxfp4", RUN)


def fold_experts(where: object, tensors: dict[str, Any], rule: Rule) -> dict[str, StoredQuantized]:
    """Takes such experts out of `tensors`, and returns them under their unquantised names."""
    is_mxfp4, folded = rule.scheme == MXFP4, {}
    for name in [
        name for name in tensors if name.endswith("_scales" if is_mxfp4 else "_scale_inv")
    ]:
        module, _, part = name.removesuffix("_scales").removesuffix("_scale_inv").rpartition(".")
        if is_mxfp4 or part != "weight":
            fold = _fold_mxfp4 if is_mxfp4 else _fold_fp8
            folded[f"{module}.{part}"] = fold(Layer(where, module, tensors), part, rule)
    return folded


def _fold_mxfp4(layer: Layer, name: str, rule: Rule) -> StoredQuantized:
    *outputs, groups = shape = _shape(layer, f"{name}_scales")
    scales = layer.take(f"{name}_scales", (np.uint8,), shape)
    blocks = layer.take(f"{name}_blocks", (np.uint8,), (*shape, RUN // 2))

    def read() -> QuantizedWeight:
        if (exponents := scales.read()).max() > LARGEST_FP4_EXPONENT:
            scales.refuse("holds a scale that is not a number, or is above 2**65")
        with ThreadPoolExecutor() as threads:
            values = np.concatenate(list(threads.map(pack_mxfp4, blocks.read())))
        return QuantizedWeight(values.reshape(len(values), -1), exponents.reshape(-1, groups))

    return StoredQuantized(rule.scheme, (*outputs, groups * RUN), read)


def _fold_fp8(layer: Layer, name: str, rule: Rule) -> StoredQuantized:
    experts, outputs, inputs = shape = _shape(layer, name)
    weight, size = layer.take(name, (ml_dtypes.float8_e4m3fn,), shape), rule.scheme.group_size
    rows, groups = rule.block_rows if size else outputs, num_groups(inputs, size)
    scales = layer.take(f"{name}_scale_inv", FLOATS, (experts, num_groups(outputs, rows), groups))
    layer.drop(f"{name}_activation_scale")

    def read() -> QuantizedWeight:
        by_row = scales.scales()[:, np.arange(outputs) // rows]
        return QuantizedWeight(weight.read().reshape(-1, inputs), by_row.reshape(-1, groups))

    scheme = replace(rule.scheme, activations="dynamic" if rule.scheme.activations else None)
    return StoredQuantized(scheme, shape, read)


def _shape(layer: Layer, name: str) -> tuple[int, ...]:
    if not layer.has(name):
        layer.refuse(name, "is missing")
    if len(shape := tuple(layer.tensors[f"{layer.name}.{name}"].shape)) != 3 or 0 in shape:
        layer.refuse(name, f"has shape {shape}, but fused experts have three axes")
    return shape
