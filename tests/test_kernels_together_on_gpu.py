"""Whole engines through the kernels, against the same engines through the references."""

import json
from importlib.resources import files

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import LLM, EngineError
from pallas_kernels.target import Target
from tests.support.engines import distance, greedy
from tests.support.quantized_models import write_quantized_model
from tests.support.tiny_models import ONE_A_FAMILY, VARIANTS, write_model

pytestmark = pytest.mark.gpu

# Rounding to FP8 makes each product up to 4% wrong, and in another way if its input differs at all.
FP8_TOLERANCE = 0.15


def largest_difference(folder, batches, monkeypatch, **options):
    """`batches` has the lengths of the prompts in each. All of a batch decode together."""
    params = greedy(3, logit_bias={7: 100}, return_generation_logits=True)  # the same tokens
    options = {"kv_cache_tokens": 8192, "max_num_batched_tokens": 512, "max_num_seqs": 64} | options

    def all_logits():
        rng, found = np.random.default_rng(0), []
        with LLM(folder, **options) as llm:
            for lengths in batches:
                prompts = [rng.integers(300, size=length).tolist() for length in lengths]
                for result in llm.generate(prompts, params):
                    assert result.outputs[0].token_ids == [7] * 3
                    found.extend(result.outputs[0].generation_logits)
        return found

    found = all_logits()
    monkeypatch.setattr(Target, "of", lambda device: Target())
    largest = np.max(list(map(distance, found, all_logits())))
    print(f"{folder.name} {options.get('quantization')}: logits differ by at most {largest:.4f}")
    return largest


@pytest.mark.parametrize(
    ("name", "quantization", "tolerance"),
    [
        ("llama-3.1-8b", None, 0.04),
        ("llama-3.1-8b", "int4", 0.04),
        ("llama-3.1-8b", "fp8", FP8_TOLERANCE),
        ("phi-4", None, 0.04),
    ],
)
def test_two_layers_of_a_real_shape(name, quantization, tolerance, tmp_path, monkeypatch):
    """So that the sizes that are tuned are the ones tested."""
    shape = json.loads(files("jaxllm.weights").joinpath(f"shapes/{name}/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 2}))
    batches = [700], [300, 130, 5, 1, 64, 17, 2], [3] * 60
    options = {"load_format": "dummy", "quantization": quantization}
    assert largest_difference(tmp_path, batches, monkeypatch, **options) <= tolerance


@pytest.mark.parametrize(("kv_cache_dtype", "tolerance"), [("model", 0.02), ("fp8", FP8_TOLERANCE)])
def test_gemma_4_with_its_real_heads(kv_cache_dtype, tolerance, tmp_path, monkeypatch):
    """The first prompt is long enough to be dequantised for the Mosaic kernel."""
    heads = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 200}
    sizes = {"hidden_size": 256, "max_position_embeddings": 2048}
    folder = write_model(tmp_path, **VARIANTS["gemma4 E"] | heads | sizes)
    options = {"dtype": "float16", "kv_cache_dtype": kv_cache_dtype, "max_num_batched_tokens": 1536}
    assert largest_difference(folder, ([1500], [200, 90, 1]), monkeypatch, **options) <= tolerance


@pytest.mark.parametrize("kv_cache_dtype", ["model", "fp8"])
def test_an_overflow_spoils_no_page_for_heads_of_another_size(kv_cache_dtype, tmp_path):
    heads = {"head_dim": 64, "global_head_dim": 128, "max_position_embeddings": 1024}
    folder, name = write_model(tmp_path, **VARIANTS["gemma4"] | heads), "model.embed_tokens.weight"
    table = load_file(folder / "model.safetensors")[name]
    table[319] = 3e4  # the embedding's factor takes it past float16
    options = {"kv_cache_tokens": 512, "max_num_batched_tokens": 512, "max_num_seqs": 1}
    options |= {"dtype": "float16", "kv_cache_dtype": kv_cache_dtype}
    with LLM(folder, enable_prefix_caching=False, **options) as llm:
        llm.update_weights({name: table})
        prompts = [[5, 6, 7], list(range(70)), list(range(270))]
        expected = [llm.generate(prompt, greedy(4))[0].outputs[0].token_ids for prompt in prompts]
        for prompt, tokens in zip(prompts, expected, strict=True):
            with pytest.raises(EngineError, match="not finite"):
                llm.generate([319] * 500, greedy(4))
            assert llm.generate(prompt, greedy(4))[0].outputs[0].token_ids == tokens


@pytest.mark.parametrize("name", ["mlp bias", *ONE_A_FAMILY])
def test_a_family_in_float16(name, tmp_path, monkeypatch):
    folder = write_model(tmp_path, **VARIANTS[name])
    assert largest_difference(folder, ([40], [200, 90, 1]), monkeypatch, dtype="float16") <= 0.02


def test_wide_experts(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 3584, "max_position_embeddings": 2048}
    folder = write_model(tmp_path, **VARIANTS["mixtral"] | sizes)
    options = {"dtype": "float16", "max_num_batched_tokens": 1024}
    assert largest_difference(folder, ([900], [500, 200, 1]), monkeypatch, **options) <= 0.02


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("mlp bias", "float16", 0.02), ("qwen3.5", "float32", 1e-3)]
)
def test_a_large_step_of_decodes(name, dtype, tolerance, tmp_path, monkeypatch):
    """In float16, rounding alone moves some of the hybrid's rows by 0.1, on the reference too."""
    folder, options = write_model(tmp_path, **VARIANTS[name]), {"max_num_seqs": 300}
    options |= {"dtype": dtype, "kv_cache_tokens": 32768, "max_num_batched_tokens": 1024}
    assert largest_difference(folder, ([2] * 290,), monkeypatch, **options) <= tolerance


@pytest.mark.parametrize("family", ["gptq-desc-act", "compressed-mixed"])
def test_a_published_format_in_float16(family, tmp_path, monkeypatch):
    folder, _ = write_quantized_model(tmp_path / "model", family, attention_bias=True)
    assert largest_difference(folder, ([40], [200, 90, 1]), monkeypatch, dtype="float16") <= 0.02
