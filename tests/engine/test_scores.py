"""Prompt log-probabilities and logits, against the model that has no cache."""

import numpy as np
import pytest

from jaxllm import LLM, RequestError, SamplingParams, load_model
from jaxllm.runtime import readings
from tests.support.engines import greedy, tokens
from tests.support.features import table

PROMPT = np.random.default_rng(0).integers(296, size=230).tolist()
ALL = {"prompt_logprobs": 1, "return_context_logits": True, "return_generation_logits": True}


@pytest.fixture(scope="module")
def cached(tiny_folder):
    with LLM(tiny_folder, dtype="float32", max_num_seqs=16, kv_cache_tokens=8192) as llm:
        yield llm


def test_they_equal_the_models_cold_and_warm(cached, tiny_folder):
    model = load_model(tiny_folder, dtype="float32")
    for _ in range(2):
        [result] = cached.generate(PROMPT, greedy(6, n=2, repetition_penalty=2, **ALL))
        logits = np.asarray(model(np.array(PROMPT + result.outputs[1].token_ids)))
        np.testing.assert_allclose(result.context_logits, logits[:230], atol=1e-3)
        np.testing.assert_allclose(result.outputs[1].generation_logits, logits[229:-1], atol=1e-3)
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        assert result.prompt_logprobs[0] is None
        for token, entry, row in zip(
            PROMPT[1:], result.prompt_logprobs[1:], logprobs[:229], strict=True
        ):
            assert set(entry) == {token, row.argmax()}
            assert entry[token].logprob == pytest.approx(row[token], abs=1e-3)
    assert cached.generate(PROMPT, greedy(1))[0].num_cached_tokens > 128


@pytest.mark.parametrize("width", [1, 3])
def test_scoring_alone(width, cached):
    results = cached.generate([PROMPT[:40], [5]], greedy(0, beam_width=width, **ALL))
    assert [len(result.prompt_logprobs) for result in results] == [40, 1]
    assert (tokens(results), results[0].outputs[0].finish_reason) == ([[[]]] * 2, "length")
    assert results[0].outputs[0].generation_logits.shape == (0, 320)


def test_rows_of_tables_and_soft_prompts_have_no_entry(cached, adapters):
    prompt = {"prompt_token_ids": [4, 321, 5], "prompt_table": table(0), "adapter": adapters[-1]}
    [result] = cached.generate(prompt, greedy(1, **ALL))
    assert [entry and next(iter(entry)) for entry in result.prompt_logprobs] == [None, None, 5]
    np.testing.assert_allclose(
        result.context_logits[2:], result.outputs[0].generation_logits, atol=1e-4
    )


@pytest.mark.parametrize(("settings", "most"), [({"prompt_logprobs": 5}, 0), (ALL, 2)])
def test_few_blocks_of_logits_wait_on_the_device(settings, most, cached, monkeypatch):
    waiting, keep = [], readings.PendingReadouts._keep

    def counted(self, *arguments):
        keep(self, *arguments)
        waiting.append(sum(hasattr(readout.logits, "sharding") for _, readout in self._blocks))

    monkeypatch.setattr(readings.PendingReadouts, "_keep", counted)
    cached.generate(PROMPT, greedy(1, **settings))
    assert (len(waiting), max(waiting)) == (4, most)


def test_logits_that_the_host_cannot_hold_are_refused(cached, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 512)
    with pytest.raises(RequestError, match=r"return_context_logits .* would take"):
        cached.generate(PROMPT, SamplingParams(return_context_logits=True))
