"""Keys and values that an FP8 KV cache cannot hold as they are."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, CheckpointError, ConfigError, load_model
from tests.support.commands import run
from tests.support.engines import SMALL, distance, greedy, runner_of
from tests.support.tiny_models import VARIANTS, write_model

PROMPT = list(range(40, 72))
KEY_BIAS, VALUE_BIAS = (f"model.layers.1.self_attn.{x}_proj.bias" for x in "kv")


def logits_of(llm):
    return llm.generate(PROMPT, greedy(0, return_context_logits=True))[0].context_logits


def with_large_bias(folder, name=KEY_BIAS, **config):
    path = write_model(folder, model_type="qwen2", **config) / "model.safetensors"
    tensors = load_file(path)
    tensors[name][3] = -100
    save_file(tensors, path)
    return folder


def test_a_checkpoints_own_fp8_kv_gives_way_to_a_large_bias(tmp_path):
    folder = with_large_bias(tmp_path / "model", kv_cache_dtype="fp8")
    with LLM(folder, **SMALL) as llm, LLM(folder, kv_cache_dtype="model", **SMALL) as exact:
        np.testing.assert_array_equal(logits_of(llm), logits_of(exact))
        llm.update_weights(folder)
    run("convert", folder, tmp_path / "out")


@pytest.mark.parametrize("name", [KEY_BIAS, VALUE_BIAS])
def test_fp8_kv_that_is_asked_for_is_refused_with_a_large_bias(name, tmp_path):
    folder = with_large_bias(tmp_path / "model", name)
    with pytest.raises(ConfigError, match=f"{name} has a value of size 100.*kv_cache_dtype"):
        LLM(folder, kv_cache_dtype="fp8", **SMALL)
    refusal = run("convert", folder, tmp_path / "out", "--kv-cache-dtype=fp8", status=2)
    assert name in refusal.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_an_update_may_not_bring_a_large_bias(load_format, tmp_path):
    folder = write_model(tmp_path / "old", model_type="qwen2", kv_cache_dtype="fp8")
    with LLM(folder, load_format=load_format, **SMALL) as llm:
        assert runner_of(llm).state.pool.dtype == np.uint8
        llm.update_weights(folder)
        new = with_large_bias(tmp_path / "new")
        for update in new, load_file(new / "model.safetensors"), load_model(new):
            with pytest.raises(CheckpointError, match=f"{KEY_BIAS} has a value of size 100"):
                llm.update_weights(update)


@pytest.mark.parametrize("where", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3", "gemma4 E"])
def test_keys_with_large_norm_weights_do_not_saturate(name, where, tmp_path):
    """Moving a factor from the queries' norm to the keys' leaves the model as it is."""
    tensors = load_file(write_model(tmp_path, **VARIANTS[name]) / "model.safetensors")
    factors = {"q_norm": 1 / 1024, "k_norm": 1024}
    moved = {n: t * factors.get(n.split(".")[-2], 1) for n, t in tensors.items()}
    with LLM(tmp_path, kv_cache_dtype="fp8", dtype="float32", **SMALL) as llm:
        expected = logits_of(llm)
        llm.update_weights(moved)
        assert distance(logits_of(llm), expected) < 0.02
