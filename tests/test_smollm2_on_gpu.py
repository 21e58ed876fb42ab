"""A real model through the kernel, against `transformers` on the same folder. Needs PyTorch."""

import numpy as np
import pytest

from benchmarks.perplexity import SETTINGS, perplexity, reference_prose
from jaxllm import LLM
from pallas_kernels.target import Target
from tests.support.engines import SMOL, SMOL_ON_GPU, greedy, recorded, runner_of

pytestmark = pytest.mark.gpu


def generate(dtype):
    chats = [[{"role": "user", "content": record["question"]}] for record in recorded(SMOL)]
    options = {"kv_cache_tokens": 8192, "max_num_batched_tokens": 512, "max_num_seqs": 4}
    with LLM(SMOL_ON_GPU, dtype=dtype, **options) as llm:
        results = llm.chat(chats, greedy(96, logprobs=5))
        programs = runner_of(llm).programs
        assert "paged_attention" in programs[programs.forward_for(3, 3)].as_text()
    print(results[0].outputs[0].text)
    entries = [entry for result in results for entry in result.outputs[0].logprobs]
    top_ids = np.array([list(entry)[:5] for entry in entries])
    return (
        results,
        top_ids,
        np.array([[e.logprob for e in entry.values()][:5] for entry in entries]),
    )


def transformers_logprobs(results, dtype):
    """`[all generated tokens, vocab]`, given the tokens that we generated."""
    import torch
    from transformers import AutoModelForCausalLM

    model, rows = AutoModelForCausalLM.from_pretrained(SMOL_ON_GPU, dtype=dtype).cuda(), []
    for result in results:
        ids = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
        with torch.no_grad():
            logits = model(torch.tensor([ids]).cuda()).logits[0, len(result.prompt_token_ids) - 1 :]
        rows.append(logits.float().log_softmax(-1).cpu().numpy())
    return np.concatenate(rows)


def test_float32_equals_transformers():
    results, top_ids, ours = generate("float32")
    assert [r.prompt_token_ids for r in results] == [each["prompt"] for each in recorded(SMOL)]
    if SMOL_ON_GPU == SMOL:  # other weights give other answers
        assert "light" in results[0].outputs[0].text
    exact = transformers_logprobs(results, "float32")
    np.testing.assert_array_equal(top_ids[:, 0], exact.argmax(-1))
    np.testing.assert_allclose(ours, np.take_along_axis(exact, top_ids, 1), atol=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_as_close_to_float32_as_in_transformers(dtype):
    results, top_ids, ours = generate(dtype)
    whole = [transformers_logprobs(results, each) for each in ("float32", dtype)]
    exact, theirs = (np.take_along_axis(each, top_ids, 1) for each in whole)
    our_error, their_error = np.abs(ours - exact), np.abs(theirs - exact)
    print(f"{dtype} mean error: ours {our_error.mean():.4f}, transformers {their_error.mean():.4f}")
    assert our_error.mean() <= 1.1 * their_error.mean()
    assert our_error.max() <= 2 * their_error.max()
    # A rounding can break a near tie, and the text then goes another way than in float32.
    assert (whole[0].max(1) - exact[:, 0]).max() <= 2 * their_error.max()


@pytest.mark.parametrize("setting", ["fp8", "int8", "int4", "fp8-kv"])
def test_quantised_kernels_score_as_their_references_do(setting, monkeypatch):
    def score(length):
        options = {"kv_cache_tokens": 1024, "max_num_batched_tokens": length, "max_num_seqs": 1}
        with LLM(SMOL_ON_GPU, dtype="bfloat16", **options, **SETTINGS[setting]) as llm:
            # Any last bit changes how later FP8 activations round, so few tokens would be noisy.
            return perplexity(llm, reference_prose(), 16, 512)

    found = [score(16), score(512)]  # few tokens and many take different paths
    monkeypatch.setattr(Target, "of", lambda device: Target())
    expected = score(512)
    print(f"{setting}: perplexity {found} through the kernels, {expected} through the references")
    assert found == pytest.approx([expected] * 2, rel=0.01)
