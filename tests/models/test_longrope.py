"""LongRoPE takes other factors for all of a sequence, once that is longer than 16 tokens here."""

import jax
import numpy as np
import pytest

from jaxllm import LLM, NGram, SamplingParams, load_model
from tests.models.test_families import CRAMPED
from tests.support.engines import greedy
from tests.support.tiny_models import VARIANTS, write_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("phi"), **VARIANTS["phi4 mini"])


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, drafter=NGram(), tensor_parallel_size=2, **CRAMPED) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(folder):
    """Gives the log-probability of each output token, from a pass with the right factors."""
    model = load_model(folder)
    run = jax.jit(lambda model, ids: jax.nn.log_softmax(model(ids)))

    def logprobs(prompt, output):
        ids = np.array([*prompt, *output, *[0] * 40][:40])
        rows = np.concatenate([run(model, ids[:16]), run(model, ids)[16:]])
        return rows[len(prompt) - 1 + np.arange(len(output)), output]

    return logprobs


def check(results, expected):
    for result in results:
        for output in result.outputs:
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            found = [entry[token].logprob for token, entry in pairs]
            wanted = expected(result.prompt_token_ids, output.token_ids)
            np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_accepted_drafts_stop_at_the_switch(llm, expected):
    before = llm.stats().num_accepted_tokens
    for length in range(8, 19):
        prompt = [*range(50, 50 + length - 3), 7, 7, 7]
        check(llm.generate(prompt, greedy(14, logprobs=0, logit_bias={7: 100})), expected)
    assert llm.stats().num_accepted_tokens > before + 50


def test_short_and_long_prompts_share_no_pages(llm, expected):
    lengths, cached = (15, 30, 16, 17, 14), []
    for length in lengths:
        check(results := llm.generate(list(range(length)), greedy(1, logprobs=0)), expected)
        cached.append(results[0].num_cached_tokens)
    assert cached == [0, 0, 12, 16, 12]


def test_beams_and_samples_pass_the_switch(llm, expected):
    prompt, common = list(range(100, 112)), {"max_tokens": 10, "logprobs": 0, "ignore_eos": True}
    params = [SamplingParams(n=2, seed=1, **common), SamplingParams(beam_width=3, n=3, **common)]
    check(llm.generate([prompt, prompt], params), expected)
