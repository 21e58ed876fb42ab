import json
import re
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors import safe_open

from jaxllm.errors import CheckpointError
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.compressed_tensors import quantization_config, unfold
from jaxllm.quantization.formats.fold import fold
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights.formats.safetensors_file import list_tensors
from tests.support.checkpoints import quantization_of
from tests.support.engines import REFERENCES
from tests.support.quantized_models import FAMILIES, FP8, ROUNDS_ACTIVATIONS, write_quantized_model
from tests.support.tiny_models import write_config

INT4, REORDERED = Scheme("int4", 32), Scheme("int4", 32, is_reordered=True)
DYNAMIC, STATIC = Scheme("fp8", activations="dynamic"), Scheme("fp8", activations="static")
RECORDED = {
    "compressed-fp8-static": {STATIC},
    "compressed-fp8-dynamic": {DYNAMIC},
    "compressed-fp8-naive": {Scheme("fp8")},
    "compressed-fp8-block": {Scheme("fp8", 32, "dynamic")},
    "compressed-int8": {Scheme("int8")},
    "compressed-int8-packed": {Scheme("int8", 32)},
    "compressed-int4": {INT4},
    "compressed-int4-zeros": {INT4},
    "compressed-int4-channel": {Scheme("int4")},
    "compressed-int4-naive": {INT4},
    "compressed-int4-g-idx": {REORDERED},
    "compressed-mixed": {INT4, Scheme("int8")},
    "modelopt": {STATIC},
    "fp8-block": {Scheme("fp8", 32, "dynamic")},
    "fp8-tensor": {DYNAMIC},
    "awq": {INT4},
    "gptq-auto": {REORDERED},
    "gptq-v1-zeros": {INT4},
    "gptq-v2-desc-act": {REORDERED},
    "gptq-one-group": {Scheme("int4")},
    "gptq-int8": {Scheme("int8", 32, is_reordered=True)},
}
ATTENTION = "model.layers.0.self_attn"


@dataclass
class Tensor:
    """Has only what `fold` may rely on."""

    _array: np.ndarray
    reads: int = 0
    shape = property(lambda self: self._array.shape)
    dtype = property(lambda self: self._array.dtype)

    def read(self):
        self.reads += 1
        view = self._array.view()
        view.flags.writeable = False
        return view


def recorded(case, folder):
    """Writes its config files. Gives its arrays, and the expected weights."""
    path = REFERENCES / "quantized" / f"{case}.safetensors"
    with safe_open(path, "numpy") as file:
        for name, content in json.loads(file.metadata()["about"])["files"].items():
            (folder / name).write_text(json.dumps(content))
    arrays = {name: np.array(tensor.read()) for name, tensor in list_tensors(path).items()}
    names = [name for name in arrays if name.startswith("expected.")]
    return arrays, {name.removeprefix("expected."): arrays.pop(name) for name in names}


def folded(arrays, folder, expected=()):
    tensors = {name: Tensor(array) for name, array in arrays.items() if array is not None}
    return fold("here", tensors, quantization_of(folder), expected)


def assert_same(a, b):
    for x, y in zip(a, b, strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


@pytest.mark.parametrize("case", RECORDED)
def test_weights_are_what_their_own_library_reads(case, tmp_path):
    arrays, expected = recorded(case, tmp_path)
    tensors = folded(arrays, tmp_path)
    assert {name for name in tensors if not name.endswith("_scale")} == expected.keys()
    assert {tensors[name].scheme for name in expected} == RECORDED[case]
    assert quantization_of(tmp_path).scheme.kind in {scheme.kind for scheme in RECORDED[case]}
    for name, weight in expected.items():
        stored = tensors[name]
        values, scale, zero, input_scale, _ = stored.read_quantized()
        np.testing.assert_allclose(stored.read(), weight, rtol=1e-6, strict=True)
        assert values.dtype == {"fp8": FP8, "int8": np.int8, "int4": np.uint8}[stored.scheme.kind]
        assert (scale.dtype, len(scale), stored.shape) == (np.float32, len(weight), weight.shape)
        assert (zero is not None) == (stored.scheme.kind == "int4")
        assert (input_scale is not None) == (stored.scheme.activations == "static")


@pytest.mark.parametrize("case", RECORDED)
def test_no_weight_is_read_until_it_is_asked_for(case, tmp_path):
    tensors = {name: Tensor(array) for name, array in recorded(case, tmp_path)[0].items()}
    fold("here", tensors, quantization_of(tmp_path))
    tiny = ("weight_shape", "g_idx", "bias", ".k_scale", ".v_scale")
    assert not [name for name, t in tensors.items() if t.reads and not name.endswith(tiny)]


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_equals_its_twin(family, model_type, tmp_path):
    folder, twin = write_quantized_model(tmp_path / "model", family, model_type=model_type)
    quantization, expected = quantization_of(folder), list_tensors(twin / "model.safetensors")
    tensors = fold(folder, list_tensors(folder / "model.safetensors"), quantization)
    assert quantization_of(twin) is None
    assert quantization.has_fp8_kv == (family == "modelopt")
    # With blocks, only experts do as the checkpoint asks.
    assert bool(quantization.scheme.activations) == (family in (*ROUNDS_ACTIVATIONS, "fp8-block"))
    assert len(tensors) == len(expected) + 4 * quantization.has_fp8_kv
    for name, tensor in expected.items():
        np.testing.assert_array_equal(tensors[name].read(), tensor.read(), strict=True)
    count = sum(isinstance(tensor, StoredQuantized) for tensor in tensors.values())
    assert count == {"modelopt": 20, "compressed-mixed": 13}.get(family, 14)


@pytest.mark.parametrize("shape", [(16, 64), (13, 77), (1, 3)])
@pytest.mark.parametrize("scheme", [DYNAMIC, Scheme("int8"), INT4, Scheme("int4")], ids=str)
def test_round_trip(scheme, shape, tmp_path):
    rng, groups = np.random.default_rng(0), -(-shape[1] // (scheme.group_size or shape[1]))
    scale = rng.random((shape[0], groups), np.float32)
    values, zero = rng.integers(0, 256, shape, np.uint8), rng.integers(0, 16, scale.shape, np.uint8)
    weight = QuantizedWeight(values.view(FP8 if scheme.kind == "fp8" else np.int8), scale)
    if scheme.kind == "int4":
        weight = QuantizedWeight(values % 16, scale, zero)
    write_config(tmp_path, quantization_config=quantization_config(scheme))
    [(name, stored)] = folded(unfold("lm_head.weight", weight), tmp_path).items()
    assert (name, stored.scheme, stored.shape) == ("lm_head.weight", scheme, shape)
    assert quantization_of(tmp_path).scheme == scheme
    assert_same(stored.read_quantized(), weight)


@pytest.mark.parametrize(
    "spellings",
    [
        ("k_scale", "v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("attn.k_scale", "attn.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale"),
        ("kv_scale",),
    ],
)
def test_kv_scales(spellings, tmp_path):
    write_config(tmp_path, quantization_config={"quant_method": "fp8", "kv_cache_scheme": "static"})
    arrays = {f"{ATTENTION}.{name}": np.float32([i + 1]) for i, name in enumerate(spellings)}
    scales = {name: t.read().item() for name, t in folded(arrays, tmp_path).items()}
    assert scales == {f"{ATTENTION}.k_scale": 1, f"{ATTENTION}.v_scale": len(spellings)}
    assert quantization_of(tmp_path).has_fp8_kv


def test_modelopt_says_the_same_in_config_json(tmp_path):
    recorded("modelopt", tmp_path)
    own = quantization_of(tmp_path)
    (tmp_path / "hf_quant_config.json").unlink()
    assert own.has_fp8_kv and quantization_of(tmp_path) == own


def test_compression_config_with_sparse_weights_stored_densely(tmp_path):
    config = quantization_config(INT4) | {"sparsity_config": {"format": "dense"}}
    del config["quant_method"]
    assert quantization_of(write_config(tmp_path, compression_config=config)).scheme == INT4


def test_gptq_settings_for_some_layers(tmp_path):
    arrays, expected = recorded("gptq-int8", tmp_path)
    dynamic = {"-:down": {}, "+:up_.*": {"bits": 8, "group_size": 32}}
    write_config(tmp_path, quantization_config=GPTQ | {"group_size": 128, "dynamic": dynamic})
    assert quantization_of(tmp_path).scheme == Scheme("int4", 128)
    weight = folded(arrays, tmp_path)["up_proj.weight"].read()
    np.testing.assert_allclose(weight, expected["up_proj.weight"], rtol=1e-6)


@pytest.mark.parametrize(("has_bias", "value"), [(False, 0), (False, 1), (True, 0)])
def test_only_placeholder_biases_are_dropped(has_bias, value, tmp_path):
    arrays, _ = recorded("gptq-auto", tmp_path)
    arrays["up_proj.bias"] += value
    tensors = folded(arrays, write_config(tmp_path), ["up_proj.bias"] * has_bias)
    assert ("up_proj.bias" in tensors) == bool(has_bias or value)


def with_weights(**changes):
    config = quantization_config(Scheme("int8"))
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4}
COMPRESSED, MODELOPT = with_weights(), {"quant_method": "modelopt", "quant_algo": "FP8"}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("gptq", "quantization_config must be an object"),
        ({"load_in_4bit": True}, "quant_method=None"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"quant_method": "quark"}, "quant_method='quark'"),
        (COMPRESSED | {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        (COMPRESSED | {"format": "marlin-24"}, "format='marlin-24'"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config.format"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (COMPRESSED | {"kv_cache_scheme": {"type": "int"}}, "kv_cache_scheme.type='int'"),
        (COMPRESSED | {"kv_cache_scheme": {"type": "float", "strategy": "attn_head"}}, "attn_head"),
        (COMPRESSED | {"config_groups": {}}, "config_groups"),
        (COMPRESSED | {"config_groups": {"g": {"weights": {}, "targets": ["re:("]}}}, "g.targets"),
        (with_weights(num_bits=3), "group_0.weights.num_bits=3"),
        (with_weights(num_bits=4, type="float"), "num_bits=4"),
        (with_weights(symmetric=False), "symmetric=False"),
        (with_weights(strategy="tensor_group"), "strategy='tensor_group'"),
        (with_weights(strategy="group", group_size=0), "group_size"),
        (with_weights(strategy="block"), "block_structure"),
        (MODELOPT | {"quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
        (MODELOPT | {"kv_cache_quant_algo": "INT8"}, "kv_cache_quant_algo='INT8'"),
        (MODELOPT | {"kv_cache_scheme": "NVFP4"}, "kv_cache_scheme"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (AWQ | {"version": "GEMV"}, "version='GEMV'"),
        (AWQ | {"format": "marlin"}, "format='marlin'"),
        (AWQ | {"backend": "llm-awq"}, "backend='llm-awq'"),
        (AWQ | {"bits": 8}, "bits=8"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"bits": 8, "sym": False}, "sym=False"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation='hadamard'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "dynamic.+:.*mlp.bits=2"),
    ],
)
def test_settings_that_are_refused(config, reason, tmp_path):
    with pytest.raises(CheckpointError, match=f"config.json: .*{re.escape(reason)}"):
        quantization_of(write_config(tmp_path, quantization_config=config))


@pytest.mark.parametrize(
    ("case", "name", "change", "reason"),
    [
        ("compressed-int8", "weight_scale", lambda a: None, "is missing"),
        ("compressed-int8", "weight", lambda a: None, "is missing"),
        ("compressed-int8", "weight", lambda a: a.view(FP8), "has type float8_e4m3fn"),
        ("compressed-int8", "weight", np.ravel, "has shape (768,)"),
        ("compressed-int4", "weight_packed", lambda a: a[:, 1:], "has shape (12, 7)"),
        ("compressed-int4", "weight_shape", np.negative, "must hold two sizes"),
        ("compressed-int4", "weight_scale", np.transpose, "has shape (2, 12)"),
        ("compressed-int4-zeros", "weight_zero_point", lambda a: None, "is missing"),
        ("compressed-int4-g-idx", "weight_g_idx", np.zeros_like, "does not put 32 inputs"),
        ("compressed-fp8-static", "input_scale", lambda a: a.repeat(2), "has shape (2,)"),
        ("fp8-block", "weight_scale_inv", lambda a: a[:1], "has shape (1, 2)"),
        ("modelopt", "k_proj.k_scale", lambda a: a.repeat(2), "has shape (2,)"),
        ("modelopt", "v_proj.v_scale", np.zeros_like, "must be above 0"),
        ("awq", "qzeros", lambda a: None, "is missing"),
        ("awq", "scales", np.transpose, "has shape (32, 2)"),
        ("gptq-auto", "qweight", lambda a: a.astype(np.int64), "has type int64"),
        ("gptq-auto", "g_idx", lambda a: a + 1, "does not put 32 inputs"),
    ],
)
def test_tensors_that_are_refused_at_once(case, name, change, reason, tmp_path):
    arrays, _ = recorded(case, tmp_path)
    name = f"{ATTENTION if case == 'modelopt' else 'up_proj'}.{name}"
    with pytest.raises(CheckpointError, match=re.escape(f"here: {name} {reason}")):
        folded(arrays | {name: change(arrays[name])}, tmp_path)


@pytest.mark.parametrize(
    ("case", "name", "value", "reason"),
    [
        ("compressed-int4", "weight_scale", np.nan, "holds a scale that is not finite"),
        ("compressed-int4-naive", "weight", 8, "holds values that do not fit 4 bits"),
        ("compressed-fp8-static", "input_scale", 0, "must be above 0"),
        ("awq", "scales", np.inf, "holds a scale that is not finite"),
        ("gptq-auto", "scales", np.nan, "holds a scale that is not finite"),
        ("gptq-int8", "qzeros", 0, "is not 128 throughout"),
    ],
)
def test_values_that_are_refused_when_read(case, name, value, reason, tmp_path):
    arrays, _ = recorded(case, tmp_path)
    arrays[f"up_proj.{name}"].flat[0] = value
    stored = folded(arrays, tmp_path)["up_proj.weight"]
    with pytest.raises(CheckpointError, match=re.escape(f"here: up_proj.{name} {reason}")):
        stored.read_quantized()


def test_a_symmetric_weight_may_store_only_zero_points_of_0(tmp_path):
    arrays, _ = recorded("compressed-int8", tmp_path)
    zero = arrays["up_proj.weight_zero_point"] = np.zeros((12, 1), np.int8)
    stored = folded(arrays, tmp_path)["up_proj.weight"]
    assert stored.read_quantized().zero is None
    zero[3] = 1
    with pytest.raises(CheckpointError, match="weight_zero_point is not 0"):
        stored.read_quantized()
