"""Spells weights that we rounded as compressed-tensors does, for `formats.fold` to read back."""

from typing import Any

import numpy as np

from jaxllm.checkpoint.quantized.packing import pack_words
from jaxllm.checkpoint.quantized.weight import QuantizedWeight
from jaxllm.types.quantization import Scheme

_FORMATS = {"fp8": "float-quantized", "int8": "int-quantized", "int4": "pack-quantized"}


def unfold(name: str, scheme: Scheme, weight: QuantizedWeight) -> dict[str, np.ndarray]:
    """`name` ends in `.weight`."""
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
    """For config.json."""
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
        "format": _FORMATS[scheme.kind],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }
