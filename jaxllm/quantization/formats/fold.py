"""Replaces the tensors of each quantised linear layer by one `StoredQuantized`."""

import re
from collections.abc import Container, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jaxllm.quantization.formats import awq_gptq, compressed_tensors
from jaxllm.quantization.formats.config import Quantization
from jaxllm.quantization.formats.fused_experts import fold_experts
from jaxllm.quantization.formats.layer import Layer, Part
from jaxllm.weights.tensors import FLOATS, Tensor

_BY_INPUTS = {"awq": awq_gptq.fold_awq, "gptq": awq_gptq.fold_gptq}
_KV_SCALE = re.compile(
    r"(?P<layer>.*\.self_attn)\.(?P<part>"
    r"(?:attn\.|[kv]_proj\.)?(?P<of>k|v|kv)_scale|(?P<output_of>[kv])_proj\.output_scale)"
)
# For attention in FP8, and the zero points of a cache that the config says is symmetric.
_UNUSED = re.compile(r".*\.self_attn\.((attn\.|q_proj\.)?(q|prob)_scale|[qkv]_zero_point)")


def fold(
    where: object,
    tensors: Mapping[str, Tensor],
    quantization: Quantization,
    expected: Container[str] = (),
) -> dict[str, Tensor]:
    """Folds the layers without reading a weight. Other tensors pass through. `expected` names the
    model's tensors."""
    rest = {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}
    folded = _take_kv_scales(where, rest)
    if quantization.method in ("mxfp4", "fp8"):
        folded |= fold_experts(where, rest, quantization.rules[-1])
    if quantization.method == "mxfp4":
        return rest | folded
    fold_layer = _BY_INPUTS.get(quantization.method, compressed_tensors.fold_layer)
    for name in _quantized_layers(rest, quantization.method):
        layer = Layer(where, name, rest)
        stored = fold_layer(layer, quantization.rule_for(name))
        folded[name if name in expected else f"{name}.weight"] = stored  # experts have no suffix
        if layer.has("weight"):
            layer.refuse("weight", "stands beside a packed weight")
        if quantization.method == "gptq":
            _drop_placeholder_bias(layer, stored.shape[0], expected)
    return rest | folded


def _quantized_layers(tensors: Mapping[str, Any], method: str) -> list[str]:
    """Finds quantised layers by any one of their tensors, so that a missing one can be named."""
    marks = ("weight_packed", "weight_scale", "weight_scale_inv")
    marks = ("qweight", "qzeros", "scales") if method in _BY_INPUTS else marks
    layers = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        is_narrow = tensor.dtype in (ml_dtypes.float8_e4m3fn, np.int8, np.uint8)
        if part in marks or (part == "weight" and is_narrow):
            layers[layer] = True
    return list(layers)


def _take_kv_scales(where: object, tensors: dict[str, Any]) -> dict[str, Any]:
    scales: dict[str, Part] = {}
    for match in filter(None, map(_KV_SCALE.fullmatch, list(tensors))):
        layer = Layer(where, match["layer"], tensors)
        part = layer.take_number(match["part"])
        scale = part.divisor()
        for half in match["of"] or match["output_of"]:  # `kv_scale` serves both
            name = f"{layer.name}.{half}_scale"
            if scales.setdefault(name, part).divisor() != scale:
                part.refuse(f"contradicts {scales[name].name}")
    return {name: part.tensor for name, part in scales.items()}


def _drop_placeholder_bias(layer: Layer, outputs: int, expected: Container[str]) -> None:
    """Drops the zeros that AutoGPTQ stores for each layer that has no bias."""
    is_known = ".layers." in layer.name or layer.name.endswith(("_proj", "lm_head"))  # not Medusa's
    has_none = is_known and f"{layer.name}.bias" not in expected
    if has_none and layer.has("bias"):
        bias = layer.take("bias", FLOATS, (outputs,))
        if bias.read().any():
            layer.tensors[f"{layer.name}.bias"] = bias.tensor
