"""The tiny model in each quantised format, beside a float32 twin. It uses none of our readers."""

import json
import zlib
from functools import partial

import ml_dtypes
import numpy as np

from tests.support.heads import make_heads
from tests.support.tiny_models import BASE, make_tensors, write_config

GROUP = 32
FP8 = ml_dtypes.float8_e4m3fn
INPUT_SCALE = 1 / 16  # inputs up to 28 fit
KV_SCALES = {"k": 0.03, "v": 0.02}
LEFT_OUT = "model.layers.0.mlp.down_proj"  # unquantised in "compressed-mixed"
_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_CODES |= {"int8": "I8", "uint8": "U8", "int32": "I32", "int64": "I64"}


def save(tensors, path):
    """As safetensors, whose NumPy interface does not know FP8."""
    header, data = {}, b""
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        start, data = len(data), data + tensor.tobytes()
        header[name] = {
            "dtype": _CODES[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": (start, len(data)),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _pack(values, bits=4, columns=None):
    """Along rows. `columns` says which of a word's values comes first, second and so on."""
    count = 32 // bits
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % count))).astype(np.uint32)
    values = values.reshape(len(values), -1, count)[..., columns or range(count)]
    return (values << np.arange(0, 32, bits)).sum(-1).astype(np.uint32).view(np.int32)


def _groups(name, inputs, is_shuffled):
    """Layers that read the same input share its order, as calibration would have it."""
    groups = np.arange(inputs, dtype=np.int32) // GROUP
    for other, first in ("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj"):
        name = name.replace(other, first)
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    return rng.permutation(groups) if is_shuffled else groups


def _round(weight, groups, bits, is_symmetric):
    """Unsigned values, float16 scales, zero points, and the weight that they stand for."""
    top, parts = 2**bits - 1, [weight[:, groups == g] for g in range(groups.max() + 1)]
    low = np.stack([part.min(1, initial=0) for part in parts], 1)
    high = np.stack([part.max(1, initial=0) for part in parts], 1)
    span = 2 * np.maximum(high, -low) if is_symmetric else high - low
    scale = (span / top).astype(np.float16)
    zero = np.full_like(low, 2 ** (bits - 1)) if is_symmetric else np.rint(-low / scale)
    zero = zero.clip(1, top)
    values = (np.rint(weight / scale[:, groups]) + zero[:, groups]).clip(0, top)
    return values, scale, zero, (values - zero[:, groups]) * scale[:, groups]


def _fp8(name, weight, *, scales, static=False):
    rows, columns = {"tensor": weight.shape, "row": (1, weight.shape[1])}.get(scales, (GROUP,) * 2)
    starts = [np.arange(0, weight.shape[axis], size) for axis, size in enumerate((rows, columns))]
    scale = np.maximum.reduceat(np.maximum.reduceat(abs(weight), starts[0]), starts[1], 1) / 448
    spread = scale.repeat(rows, 0).repeat(columns, 1)[: len(weight), : weight.shape[1]]
    parts = {"weight": (weight / spread).astype(FP8)}
    scale_name = "weight_scale_inv" if scales == "block" else "weight_scale"
    parts[scale_name] = scale.reshape(()) if scales == "tensor" else scale
    if static:
        parts["input_scale"] = np.array(INPUT_SCALE, np.float32)
    return parts, parts["weight"].astype(np.float32) * spread


def _int8(name, weight):
    values, scale, _, twin = _round(weight, np.zeros(weight.shape[1], int), 8, True)
    return {"weight": (values - 128).astype(np.int8), "weight_scale": scale}, twin


def _packed(name, weight, *, symmetric=True):
    values, scale, zero, twin = _round(weight, _groups(name, weight.shape[1], False), 4, symmetric)
    parts = {"weight_packed": _pack(values, 4), "weight_scale": scale}
    parts |= {} if symmetric else {"weight_zero_point": _pack(zero.T).T}
    return parts | {"weight_shape": np.array(weight.shape)}, twin


def _mixed(name, weight):
    if name == LEFT_OUT:
        return {"weight": weight}, weight
    return _int8(name, weight) if "self_attn" in name else _packed(name, weight)


def _awq(name, weight):
    values, scale, zero, twin = _round(weight, _groups(name, weight.shape[1], False), 4, False)
    pack = partial(_pack, columns=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(values.T), "qzeros": pack(zero.T), "scales": scale.T}, twin


def _gptq(name, weight, *, bits=4, sym=True, desc_act=False, checkpoint_format="gptq"):
    groups = _groups(name, weight.shape[1], desc_act)
    values, scale, zero, twin = _round(weight, groups, bits, sym)
    zeros = _pack(zero.T - (checkpoint_format == "gptq"), bits)
    parts = {"qweight": _pack(values, bits).T, "qzeros": zeros, "scales": scale.T}
    return parts | {"g_idx": groups}, twin


def _group(bits, targets="Linear", inputs=None, **weights):
    weights = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "channel"} | weights
    return {"targets": [targets], "weights": weights, "input_activations": inputs}


def _compressed(kind, *groups, ignore=()):
    return {
        "quant_method": "compressed-tensors",
        "format": kind,
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ["lm_head", *ignore],
    }


def _gptq_family(**settings):
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    return partial(_gptq, **settings), config | settings


_BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
_GROUPED = {"strategy": "group", "group_size": GROUP}
_FAMILIES = {
    "compressed-fp8": (
        partial(_fp8, scales="row"),
        _compressed("float-quantized", _group(8, type="float")),
    ),
    "compressed-fp8-dynamic": (
        partial(_fp8, scales="row"),
        _compressed("float-quantized", _group(8, type="float", inputs=_BY_TOKEN)),
    ),
    "compressed-int8": (
        _int8,
        _compressed("int-quantized", _group(8, inputs=_BY_TOKEN | {"type": "int"})),
    ),
    "compressed-int4": (_packed, _compressed("pack-quantized", _group(4, **_GROUPED))),
    "compressed-int4-zeros": (
        partial(_packed, symmetric=False),
        _compressed("pack-quantized", _group(4, symmetric=False, **_GROUPED)),
    ),
    "compressed-mixed": (
        _mixed,
        _compressed(
            "mixed-precision",
            _group(4, **_GROUPED),
            _group(8, "re:.*self_attn.*"),
            ignore=[LEFT_OUT],
        ),
    ),
    "modelopt": (
        partial(_fp8, scales="tensor", static=True),
        {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
    ),
    "fp8-block": (
        partial(_fp8, scales="block"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP] * 2},
    ),
    "fp8-tensor": (
        partial(_fp8, scales="tensor"),
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
    ),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "gptq": _gptq_family(),
    "gptq-desc-act": _gptq_family(sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-int8": _gptq_family(bits=8),
}
FAMILIES = list(_FAMILIES)
ROUNDS_ACTIVATIONS = ["compressed-fp8-dynamic", "modelopt", "fp8-tensor"]


def write_quantized_model(folder, family, skipped=(), **changes):
    """Gives `folder` and the twin's folder. "modelopt" has KV scales and three Medusa heads.
    Modules whose names end in one of `skipped` are not quantised."""
    config, (quantize, settings) = BASE | changes, _FAMILIES[family]
    twin = make_tensors(config)
    if family == "modelopt":
        heads = make_heads(3, 1, config["hidden_size"], config["vocab_size"])
        twin |= {f"medusa_heads.{name}": tensor for name, tensor in heads.items()}
        changes = changes | {"medusa": {"num_medusa_heads": 3, "num_medusa_layers": 1}}
    tensors = dict(twin)
    for name, weight in list(twin.items()):
        layer = name.removesuffix(".weight")
        is_linear = weight.ndim == 2 and name.startswith(("model.layers.", "medusa_heads."))
        if is_linear and not layer.endswith(skipped):
            parts, twin[name] = quantize(layer, tensors.pop(name))
            tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
            if family == "gptq":  # AutoGPTQ's placeholder
                tensors.setdefault(f"{layer}.bias", np.zeros(len(weight), np.float16))
            if family == "modelopt" and layer.endswith((".k_proj", ".v_proj")):
                tensors[f"{layer}.{layer[-6]}_scale"] = np.array(KV_SCALES[layer[-6]], np.float32)

    twin_folder = write_config(folder.with_name(f"{folder.name}-twin"), **changes)
    save(twin, twin_folder / "model.safetensors")
    if family == "modelopt":
        write_config(folder, **changes)
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        write_config(folder, **changes, quantization_config=settings)
    save(tensors, folder / "model.safetensors")
    return folder, twin_folder
