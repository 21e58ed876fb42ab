"""One tiny model of each family, with the engine's features. `transformers` is the reference."""

import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, NGram, load_model
from tests.support.adapters import LORA, PROJECTIONS, make_lora, write_adapter
from tests.support.commands import run
from tests.support.engines import assert_equals_recording, assert_same, distance, greedy, recorded
from tests.support.marks import slow_but_for
from tests.support.quantized_models import write_quantized_model
from tests.support.tiny_models import (
    BASE,
    HYBRID_VARIANTS,
    ONE_A_FAMILY,
    VARIANTS,
    changed,
    write_config,
    write_model,
)

# The longest request needs 174 tokens of this pool.
CRAMPED = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "kv_cache_tokens": 184}
# Windowed layers free their pages, so such models need less to be as cramped.
WINDOWED = dict.fromkeys(["gemma2", "gemma3", "gemma4", "gemma4 E", "olmo3"], 104) | {
    "mistral": 40,
    "mixtral": 40,
    "gemma4 moe": 104,
    "gpt-oss": 104,
}
PER_LAYER = ["per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
DELTA_NET = [
    "out_proj",
    "shared_expert_gate",
    *(f"in_proj_{n}" for n in ("qkv", "z", "a", "b", "qkvz", "ba")),
]
OF_EXPERTS = ["w1", "w2", "w3", "gate", "router", "router.layer", "router.proj"]
IDS = np.arange(40, 60)


@jax.jit
def logits(model):
    """Experts are given, since rounding may change a router's choice."""
    if not (moe := model.config.moe):
        return model(IDS)
    shape = len(IDS), *model.config.routed_shape
    return model(IDS, np.arange(np.prod(shape)).reshape(shape) % moe.num_experts)


def rounded_to_int8(tensors):
    for name in filter(re.compile(r"(_proj|_qkv|_z|_qkvz)\.weight").search, tensors):
        scale = abs(tensors[name]).max(1, keepdims=True) / 127
        tensors[name] = np.rint(tensors[name] / scale) * scale
    return tensors


def merged(tensors, factors):
    scale, updates = LORA["lora_alpha"] / LORA["r"], {}
    for name in (name for name in factors if ".lora_A." in name):
        weight = name.removeprefix("base_model.model.").replace(".lora_A", "")
        updates[weight] = (
            tensors[weight] + scale * factors[name.replace("_A.", "_B.")] @ factors[name]
        )
    return updates


@pytest.mark.parametrize(
    "name", slow_but_for(["gemma4 E", "phi4 mini", "deepseek v3"], ONE_A_FAMILY)
)
def test_crowded_chunked_cached_drafted_preempted_sharded_adapted_and_updated(name, tmp_path):
    config, folder = BASE | VARIANTS[name], write_model(tmp_path / "model", **VARIANTS[name])
    size = {"qwen2, ratio 7": 1, "olmo2": 4}.get(name, 2)  # OLMo's norm then spans repeated heads
    short, long = recorded(name)
    records, params = [short, short, long, long, short], greedy(24, logprobs=5)
    prompts = [record["prompt"] for record in records]
    targets = {
        "target_modules": [
            *PROJECTIONS,
            "qkv_proj",
            "gate_up_proj",
            *PER_LAYER,
            *LATENT,
            *DELTA_NET,
            *OF_EXPERTS,
        ]
    }
    factors = make_lora(config, **targets)
    adapter = write_adapter(tmp_path / "lora", LORA | targets, factors)
    options = CRAMPED | {"kv_cache_tokens": WINDOWED.get(name, CRAMPED["kv_cache_tokens"])}

    options["enable_expert_parallel"] = name in ("granite moe", "deepseek v3", "gemma4 moe")

    with LLM(folder, drafter=NGram(), tensor_parallel_size=size, **options) as llm:
        results = llm.generate(prompts, params)
        assert_equals_recording(results, records)
        stats = llm.stats()
        assert stats.num_drafted_tokens and stats.num_preemptions and results[3].num_cached_tokens

        adapted = llm.generate({"prompt_token_ids": prompts[0], "adapter": adapter}, params)
        assert adapted[0].outputs[0].cumulative_logprob != results[0].outputs[0].cumulative_logprob
        llm.update_weights(merged(tensors := load_file(folder / "model.safetensors"), factors))
        assert_same(llm.generate(prompts[:1], params), adapted)

        llm.update_weights(changed(tensors))
        llm.update_weights(load_model(folder, tensor_parallel_size=size))
        assert_equals_recording(llm.generate(prompts[:1], params), [short])


@pytest.mark.parametrize("name", slow_but_for(["phi4 mini"], ONE_A_FAMILY))
def test_quantised_and_converted(name, tmp_path):
    folder = write_model(tmp_path / "model", **VARIANTS[name])
    quantized = logits(load_model(folder, quantization="int8"))
    assert (error := distance(quantized, logits(load_model(folder)))) > 1e-3
    if name in HYBRID_VARIANTS:  # their tiny heads magnify rounding, so the twin is rounded too
        twin = write_config(tmp_path / "twin", **VARIANTS[name]) / "model.safetensors"
        save_file(rounded_to_int8(load_file(folder / "model.safetensors")), twin)
        assert distance(quantized, logits(load_model(twin.parent))) < 1e-3
    else:
        assert error < 0.06
    run("convert", folder, out := tmp_path / "out", "--quantization", "int8")
    np.testing.assert_allclose(logits(load_model(out)), quantized, atol=1e-5)


@pytest.mark.parametrize("kind", ["awq", "gptq-desc-act"])
def test_published_formats_with_fused_projections(kind, tmp_path):
    folder, twin = write_quantized_model(tmp_path / "model", kind, **VARIANTS["phi4 mini"])
    assert distance(logits(load_model(folder)), logits(load_model(twin))) < 1e-5


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gptq", "mixtral"),
        *((kind, "deepseek v3") for kind in ("gptq", "awq", "compressed-int8", "fp8-block")),
    ],
)
def test_published_formats_with_experts(kind, name, tmp_path):
    folder, twin = write_quantized_model(tmp_path / "model", kind, **VARIANTS[name])
    error = distance(logits(model := load_model(folder)), logits(load_model(twin)))
    assert 1e-3 < error < 0.1 if kind == "fp8-block" else error < 1e-5  # it rounds activations
    moe = model.layers[1].moe
    assert (moe.gate_up.weight.dtype.itemsize, moe.router.weight.dtype.name) == (1, "float32")
