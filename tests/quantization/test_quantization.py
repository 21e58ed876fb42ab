"""Weights that we quantise at load, and the FP8 KV cache."""

import itertools
import re
import sys
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, CheckpointError, ConfigError, SamplingParams, load_model
from jaxllm.layers.sharding import SHAPES_ONLY, Placement
from jaxllm.quantization.config import KINDS, Scheme
from jaxllm.quantization.load import to_be_quantized
from jaxllm.quantization.quantize import own_scheme, quantize
from jaxllm.quantization.weight import StoredQuantized
from jaxllm.runner.memory import bytes_per_device
from jaxllm.runner.program_keys import Forward
from jaxllm.runner.programs import Programs
from jaxllm.weights.tensors import list_tensors
from pallas_kernels.target import Target
from tests.support.checkpoints import config_of
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    COLLECTIVE,
    SMALL,
    alone,
    assert_same,
    distance,
    greedy,
    random_requests,
    runner_of,
    weights_of,
)
from tests.support.fp8_twin import PROMPTS, Twin, assert_equals_twin, with_rounded_weights
from tests.support.tiny_models import write_config, write_model

PROMPT = list(range(40, 80))
SCORED = greedy(0, return_context_logits=True)


def widened(folder, kind, twin):
    """A plain model with the weights that quantising `folder` gives."""
    scheme = own_scheme(kind, config_of(folder).build(SHAPES_ONLY).weight_map())
    tensors = {
        name: np.array(
            (to_be_quantized(name, t, scheme) if name.endswith("_proj.weight") else t).read()
        )
        for name, t in list_tensors({folder / "model.safetensors": None}).items()
    }
    for file in folder.iterdir():
        (twin / file.name).write_bytes(file.read_bytes())
    save_file(tensors, twin / "model.safetensors")
    return twin


@pytest.mark.parametrize(
    ("scheme", "most"), [(Scheme("fp8"), 0.03), (Scheme("int8"), 0.008), (Scheme("int4", 32), 0.08)]
)
def test_rounding_is_close_whatever_a_rows_size(scheme, most):
    weight = np.random.default_rng(0).standard_normal((1100, 64), np.float32)
    weight *= np.logspace(-8, 8, 1100, dtype=np.float32)[:, None]
    weight[0], weight[1] = 0, np.abs(weight[1])
    found = StoredQuantized(scheme, weight.shape, lambda: quantize(weight, scheme)).read()
    assert not found[0].any()
    errors = np.linalg.norm(found - weight, axis=1)[1:] / np.linalg.norm(weight, axis=1)[1:]
    assert errors.mean() < most and errors.max() < 2 * most


@pytest.mark.parametrize("size", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_weight_only_equals_its_widened_twin_with_drafts_and_adapters(
    kind, size, tiny_folder, adapters, tmp_path
):
    prompts, params = random_requests(0)
    prompts[1::3] = [{"prompt_token_ids": ids, "adapter": adapters[0]} for ids in prompts[1::3]]
    with LLM(widened(tiny_folder, kind, tmp_path), **SMALL) as twin:
        expected = twin.generate(prompts, params)
    options = SMALL | {"quantization": kind, "tensor_parallel_size": size}
    with llm_with_drafter(tiny_folder, Oracle.knowing(expected), **options) as llm:
        assert_same(llm.generate(prompts, params), expected)
        assert llm.stats().num_accepted_tokens > 10


@pytest.mark.parametrize("option", ["quantization", "kv_cache_dtype"])
def test_fp8_equals_its_twin_and_no_request_depends_on_another(option, llm, tiny_folder):
    tensors = load_file(tiny_folder / "model.safetensors")
    twin = {
        "quantization": Twin(with_rounded_weights(tensors), rounds_activations=True),
        "kv_cache_dtype": Twin(tensors, kv_scales={"k": 1, "v": 1}),
    }[option]
    huge = {"prompt_token_ids": [320] * 5, "prompt_table": np.full((1, 64), 1e4, np.float32)}
    with LLM(tiny_folder, **SMALL | {option: "fp8", "max_num_batched_tokens": 64}) as rounded:
        logits = [rounded.generate(prompt, SCORED)[0].context_logits for prompt in PROMPTS]
        beside = rounded.generate([huge, PROMPTS[0]], SCORED)[1].context_logits
    assert_equals_twin(logits, twin)
    assert distance(logits[0], llm.generate(PROMPTS[0], SCORED)[0].context_logits) > 0.005
    assert distance(beside, logits[0]) < 1e-5


def test_trees_walk_by_their_own_logits_where_fp8_rounding_flips_tokens(tiny_folder):
    options = SMALL | {"quantization": "fp8", "kv_cache_dtype": "fp8", "kv_cache_tokens": 128}
    prompts, params = (
        [PROMPT[:n] for n in (3, 15, 16, 17)],
        greedy(40, return_generation_logits=True),
    )
    with LLM(tiny_folder, **options) as plain:
        expected = alone(plain, prompts, [params] * 4)
    with llm_with_drafter(tiny_folder, Oracle.knowing(expected), **options) as llm:
        results = llm.generate(prompts, params)
        stats = llm.stats()
    assert stats.num_preemptions and sum(n for path, n in stats.accepted_by_path.items() if path[0])
    with LLM(tiny_folder, **options) as plain:
        for result in results:
            [output], start = result.outputs, len(result.prompt_token_ids) - 1
            assert output.token_ids == output.generation_logits[:, :300].argmax(1).tolist()
            [scored] = plain.generate(result.prompt_token_ids + output.token_ids[:-1], SCORED)
            assert distance(output.generation_logits, scored.context_logits[start:]) < 0.1


def test_fp8_kv_halves_the_pool_and_serves_beams_and_the_prefix_cache(tiny_folder):
    params = SamplingParams(beam_width=3, max_tokens=9, ignore_eos=True)
    with LLM(tiny_folder, **SMALL, dtype="bfloat16") as llm:
        size = runner_of(llm).state.pool.nbytes
    with LLM(tiny_folder, **SMALL, kv_cache_dtype="fp8", tensor_parallel_size=2) as llm:
        assert runner_of(llm).state.pool.nbytes == size / 2
        cold, warm = (llm.generate(PROMPT[:21], params) for _ in range(2))
        assert warm[0].num_cached_tokens == 20
        assert_same(warm, cold)


@pytest.mark.parametrize(("kind", "share"), [("fp8", 0.52), ("int8", 0.52), ("int4", 0.33)])
def test_only_the_packed_weights_stay(kind, share, tmp_path):
    write_config(tmp_path, hidden_size=512, intermediate_size=1024)
    plain, model = (
        load_model(tmp_path, load_format="dummy", dtype="bfloat16", quantization=each)
        for each in (None, kind)
    )
    assert bytes_per_device(model.layers) < share * bytes_per_device(plain.layers)
    hidden, expected = (np.float32(m.hidden_states(np.array([PROMPT]))) for m in (model, plain))
    assert hidden.std() == pytest.approx(expected.std(), rel=0.1)


@pytest.mark.parametrize(("kind", "lora"), [("fp8", False), ("int4", False), ("int8", True)])
def test_a_quantised_layer_holds_two_all_reduces_and_no_other_collective(kind, lora, tmp_path):
    write_config(tmp_path, num_hidden_layers=3, attention_bias=True)
    options = {"quantization": kind, "kv_cache_dtype": "fp8", "tensor_parallel_size": 4}
    with LLM(tmp_path, load_format="dummy", **SMALL, **options) as llm:
        text = runner_of(llm).programs[Forward(16, 4, lora)].as_text()
    assert Counter(re.findall(COLLECTIVE, text)) == {"all-reduce": 1 + 6}


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")
@pytest.mark.parametrize(("kind", "capability"), [("int4", 90), ("fp8", 90), ("fp8", 80)])
@pytest.mark.slow
def test_the_sharded_step_lowers_for_cuda(kind, capability, tmp_path, monkeypatch):
    """Without FP8 units, FP8 runs weight-only."""
    monkeypatch.setattr(Placement, "target", target := Target(capability, 108))
    write_config(tmp_path, intermediate_size=128)
    options = {"quantization": kind, "kv_cache_dtype": "fp8", "tensor_parallel_size": 2}
    options = SMALL | options | {"max_num_batched_tokens": 128}
    with LLM(tmp_path, load_format="dummy", dtype="bfloat16", **options) as llm:
        programs = Programs(replace(runner_of(llm).spec, target=target), weights_of(llm))
        text = programs.lower(Forward(16, 4), "cuda").as_text()
        many = programs.lower(Forward(128, 4), "cuda").as_text()
    uses_units = (kind, capability) == ("fp8", 90)
    assert bool(re.search(r"dot_general.*f8E4M3FN.*f8E4M3FN", many)) == uses_units
    assert "dot_general" not in text and len(re.findall("custom_call @.*triton", text)) > 4


@pytest.mark.real_compiler
def test_what_cannot_be_quantised_is_refused(tmp_path, monkeypatch):
    folder = write_model(tmp_path)
    with pytest.raises(ConfigError, match="quantization must be one of fp8, int8, int4"):
        LLM(folder, quantization="awq")
    with pytest.raises(ConfigError, match="kv_cache_dtype must be one of fp8"):
        LLM(folder, kv_cache_dtype="int8")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    for kind, value in itertools.product(KINDS, (np.inf, np.nan)):
        tensors[name][3, 3] = value
        save_file(tensors, folder / "model.safetensors")
        with pytest.raises(CheckpointError, match=f"{name} cannot be quantised"):
            LLM(folder, quantization=kind)
    monkeypatch.setattr(Target, "of", lambda device: Target(90))
    with pytest.raises(ConfigError, match=r"of 32 .* 48 inputs on each device leave 16; .* are 1$"):
        LLM(folder, quantization="int4", tensor_parallel_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_decoding_widens_no_weight_on_gpu(kind, tmp_path):
    write_config(tmp_path, hidden_size=2048, intermediate_size=32768)
    options = SMALL | {"max_num_batched_tokens": 128}
    with LLM(tmp_path, load_format="dummy", quantization=kind, **options) as llm:
        assert jax.devices()[0].platform == "gpu"
        programs = runner_of(llm).programs
        for tokens in 1, 16, 128:
            program = programs[programs.forward_for(tokens, 1)]
            assert program.memory_analysis().temp_size_in_bytes < 2 * 2048 * 32768
        assert ("matmul$f8" in program.as_text()) == (kind == "fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_long_prompt_widens_one_weight_at_a_time_on_gpu(kind, tmp_path):
    write_config(tmp_path, hidden_size=2048, intermediate_size=32768, num_hidden_layers=4)
    options = SMALL | {"max_num_batched_tokens": 256}
    with LLM(tmp_path, load_format="dummy", quantization=kind, **options) as llm:
        programs, largest = runner_of(llm).programs, 2 * 2 * 2048 * 32768
        program = programs[programs.forward_for(256, 1)]
        assert program.memory_analysis().temp_size_in_bytes < 1.5 * largest


def test_only_the_engine_needs_the_kernels_package(tiny_folder, monkeypatch):
    monkeypatch.setattr("jaxllm.runner.devices.Target.uses_triton", True)
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with pytest.raises(ConfigError, match="needs the package jax-triton"):
        LLM(tiny_folder, quantization="int8")
    assert load_model(tiny_folder, quantization="int8").layers[0].qkv.weight.dtype == np.int8
