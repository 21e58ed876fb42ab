"""Published formats through the loader, against twins that hold the same weights widened."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, CheckpointError, ConfigError, Medusa, load_model
from jaxllm.layers.context import TrainingContext
from jaxllm.quantization.linear import QuantizedLinear
from jaxllm.speculative.medusa.heads import QuantizedHeads
from jaxllm.weights.load import Checkpoint
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import list_tensors
from pallas_kernels.target import Target
from tests.support.commands import run
from tests.support.engines import SMALL, assert_same, distance, greedy, runner_of, weights_of
from tests.support.fp8_twin import PROMPTS, Twin, assert_equals_twin, rounded
from tests.support.heads import head_logits, make_heads, write_heads
from tests.support.quantized_models import (
    FAMILIES,
    INPUT_SCALE,
    KV_SCALES,
    ROUNDS_ACTIVATIONS,
    save,
    write_quantized_model,
)
from tests.support.tiny_models import VARIANTS, write_config, write_model

PROMPT = list(range(40, 60))
SCORED = greedy(0, return_context_logits=True)


@jax.jit
def logits(model):
    return model(np.array(PROMPTS))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_quantised_and_equals_its_twin(family, tmp_path):
    folder, twin = write_quantized_model(tmp_path / "model", family, attention_bias=True)
    tensors = load_file(twin / "model.safetensors")
    scale = INPUT_SCALE if family == "modelopt" else None
    for size in (1,) if family == "gptq-desc-act" else (1, 4):
        model = load_model(folder, tensor_parallel_size=size)
        assert isinstance(model.layers[1].down, QuantizedLinear)
        assert model.layers[1].qkv.weight.dtype.itemsize == 1
        found = np.asarray(logits(model))
        error = distance(found, [Twin(tensors).logits(ids) for ids in PROMPTS])
        if family in ROUNDS_ACTIVATIONS:
            assert error > 0.005
            assert_equals_twin(found, Twin(tensors, True, scale, num_devices=size))
        else:
            assert error < 1e-5


def test_layers_may_differ_within_one_engine(tmp_path):
    folder, twin = write_quantized_model(tmp_path / "model", "compressed-mixed")
    with LLM(folder, **SMALL) as llm, LLM(twin, **SMALL) as plain:
        assert_same(*(each.generate(PROMPT, greedy(20, logprobs=0)) for each in (llm, plain)))
        first, second = weights_of(llm).model.layers
    assert not isinstance(first.down, QuantizedLinear)
    assert (second.qkv.scheme.kind, second.down.scheme.kind) == ("int8", "int4")


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_modelopt_brings_its_kv_scales_and_its_heads(size, tmp_path):
    folder, twin = write_quantized_model(tmp_path / "model", "modelopt")
    options = SMALL | {"tensor_parallel_size": size}
    with LLM(folder, **options, drafter=Medusa(folder, [[0, 0, 0], [1]])) as llm:
        model, drafter, _ = weights_of(llm)
        assert runner_of(llm).state.pool.dtype.itemsize == 1
        assert model.layers[1].kv_scale[...].tolist() == pytest.approx([*KV_SCALES.values()])
        results = llm.generate(PROMPTS, greedy(8, return_context_logits=True))
        assert llm.stats().num_drafted_tokens > 0
    tensors = load_file(twin / "model.safetensors")
    found = [result.context_logits for result in results]
    assert_equals_twin(found, Twin(tensors, True, INPUT_SCALE, KV_SCALES, size))
    assert isinstance(drafter.heads, QuantizedHeads)
    hidden = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    heads = {name.removeprefix("medusa_heads."): tensor for name, tensor in tensors.items()}
    rounding = partial(rounded, scale=INPUT_SCALE)
    expected = [head_logits(heads, hidden, head, rounding=rounding) for head in range(3)]
    found = jax.jit(lambda heads, model: heads(hidden, model, TrainingContext()))(
        drafter.heads, model
    )
    assert distance(found, expected) < 1e-5


@pytest.mark.parametrize(
    "where",
    [pytest.param("CPU", marks=pytest.mark.slow), pytest.param("GPU", marks=pytest.mark.gpu)],
)
def test_modelopt_in_float16_is_as_exact_as_its_twin(where, tmp_path, usual_buckets):
    """In float16 many values round apart from the twin's, so no logits are equal. But both must be
    equally far from a model that rounds nothing, and nearer to each other."""
    changes = {"attention_bias": True, "num_hidden_layers": 1}
    folder, twin = write_quantized_model(tmp_path / "model", "modelopt", **changes)
    tensors = load_file(twin / "model.safetensors")
    twin = Twin(tensors, True, INPUT_SCALE, KV_SCALES)
    params = greedy(8, return_context_logits=True, return_generation_logits=True)
    rng, found, rounding, exact = np.random.default_rng(0), [], [], []
    options = {"kv_cache_tokens": 1024, "max_num_batched_tokens": 512, "max_num_seqs": 4}
    with LLM(folder, dtype="float16", **options) as llm:
        for lengths in [40], [200, 90, 1]:
            prompts = [rng.integers(300, size=length).tolist() for length in lengths]
            # On Hopper, a step of a single token runs weight-only.
            is_alone = len(prompts) == 1 and Target.of(jax.devices()[0]).is_hopper
            for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
                [output] = result.outputs
                ids = prompt + output.token_ids[:-1]
                found += [*result.context_logits, *output.generation_logits[1:]]
                rounding += [*twin.logits(ids, len(prompt) if is_alone else None)]
                exact += [*Twin(tensors).logits(ids)]
    ours, twins, apart = (
        np.array([*map(distance, *pair)])
        for pair in [(found, exact), (rounding, exact), (found, rounding)]
    )
    print([f"mean {each.mean():.4f}, max {each.max():.4f}" for each in (ours, twins, apart)])
    assert ours.mean() == pytest.approx(twins.mean(), rel=0.1)
    assert ours.max() < 1.5 * twins.max()
    assert apart.mean() < ours.mean()


def test_kv_scales_bring_values_into_range(tmp_path):
    """Unscaled, these values would all round to zero."""
    tensors = load_file((folder := write_model(tmp_path)) / "model.safetensors")
    for layer in 0, 1:
        prefix = f"model.layers.{layer}.self_attn"
        tensors[f"{prefix}.v_proj.weight"] *= 2**-16
        tensors[f"{prefix}.o_proj.weight"] *= 2**16
        tensors[f"{prefix}.v_scale"] = np.array(2**-16, np.float32)
        tensors[f"{prefix}.k_scale"] = np.array(0.25, np.float32)
    save_file(tensors, folder / "model.safetensors")
    found = {}
    for kind, scales in ("model", None), ("fp8", {"k": 0.25, "v": 2**-16}):
        with LLM(folder, **SMALL, kv_cache_dtype=kind) as llm:
            found[kind] = [result.context_logits for result in llm.generate(PROMPTS, SCORED)]
        assert_equals_twin(found[kind], Twin(tensors, kv_scales=scales))
    assert distance(found["fp8"], found["model"]) > 0.005


def test_what_does_not_go_together_is_refused(tmp_path):
    folder, _ = write_quantized_model(tmp_path / "model", "gptq-desc-act")
    with pytest.raises(ConfigError, match=r"desc_act.* tensor_parallel_size=1"):
        LLM(folder, tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="quantization=fp8, but this checkpoint is int4"):
        LLM(folder, quantization="fp8")

    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.g_idx"
    save_file(tensors | {name: tensors[name][::-1].copy()}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="their g_idx differ"):
        LLM(folder)

    config = json.loads((folder / "config.json").read_text())
    write_config(folder, **config | {"quantization_config": None})
    with pytest.raises(CheckpointError, match="no place for"):
        LLM(folder)
    write_config(folder, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(CheckpointError, match=r"quant_method.*bitsandbytes"):
        LLM(folder)


def test_a_config_that_promises_more_than_the_tensors_hold(tmp_path):
    folder = write_model(tmp_path, quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(CheckpointError, match="says int4, but no layer is quantised"):
        LLM(folder)


def test_plain_heads_ignore_how_their_base_was_quantised(tiny_folder, tmp_path):
    base = {"quant_method": "bitsandbytes"}
    heads = write_heads(tmp_path, make_heads(), quantization_config=base)
    with LLM(tiny_folder, drafter=Medusa(heads), **SMALL) as llm:
        assert weights_of(llm).drafter.heads.shape.num_heads == 3


def test_converting_can_turn_a_checkpoints_fp8_kv_off(tmp_path):
    folder, _ = write_quantized_model(tmp_path / "model", "modelopt")
    run("convert", folder, tmp_path / "out", "--kv-cache-dtype=model")
    assert Checkpoint.open(Source(folder)).fp8_kv == "if_possible"
    assert Checkpoint.open(Source(tmp_path / "out")).fp8_kv == "no"
    with LLM(folder, load_format="dummy", drafter=Medusa(folder), **SMALL) as llm:
        assert weights_of(llm).drafter.heads.shape.num_heads == 3


@pytest.mark.parametrize(
    ("name", "size", "tolerance"),  # experts round their inputs to FP8 too
    [("qwen3.5", 1, 1e-4), ("qwen3.5 moe", 2, 0.08), ("qwen3 next", 1, 0.08)],
)
@pytest.mark.slow
def test_a_hybrid_in_block_fp8_as_qwen_publishes_it(name, size, tolerance, tmp_path):
    config = VARIANTS[name] | {"num_hidden_layers": 2, "intermediate_size": 128}
    config |= dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 32)
    config["layer_types"] = config["layer_types"] and config["layer_types"][:2]
    if "num_experts" in config:
        config |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    small = "in_proj_a", "in_proj_b", "in_proj_ba", "mlp.gate", "shared_expert_gate"
    folder, twin = write_quantized_model(tmp_path / "model", "fp8-block", small, **config)
    if name != "qwen3 next":
        text = json.loads((folder / "config.json").read_text())
        outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
        outer |= {"quantization_config": text.pop("quantization_config")}
        (folder / "config.json").write_text(json.dumps(outer | {"tie_word_embeddings": False}))
        stored = list_tensors({folder / "model.safetensors": None})
        renamed = {
            n.replace("model.", "model.language_model.", 1): stored[n].read() for n in stored
        }
        save(renamed, folder / "model.safetensors")
    ids = list(range(40, 60))
    with LLM(folder, dtype="float32", tensor_parallel_size=size, **SMALL) as llm:
        [result] = llm.generate([ids], greedy(0, return_context_logits=True))
    assert distance(result.context_logits, load_model(twin)(np.array(ids))) < tolerance
