"""Log-probabilities and logits, against NumPy and the model that has no cache."""

import gc

import numpy as np
import pytest

from jaxllm import LLM, EngineError, RequestError, SamplingParams, load_model
from jaxllm.runner import logits_requests
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import SMALL, greedy, tokens, wait_until_idle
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


def log_softmax(logits):
    return logits - logits.max() - np.log(np.exp(logits - logits.max()).sum())


def expected_logprobs(params, logits, prompt, earlier):
    """For the token after `earlier`. The only grammar is one that allows the tokens 64 to 66."""
    logits, is_beam = logits.astype(np.float64), params.beam_width > 1
    if params.logprobs_mode == "raw":
        return log_softmax(logits)
    logits = log_softmax(logits) if is_beam else logits
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *earlier}:
        logits[token] *= params.repetition_penalty ** -np.sign(logits[token])
    logits[300:] = -np.inf
    if len(earlier) < params.min_tokens:
        logits[297] = -np.inf
    if params.grammar:
        logits[:64] = logits[67:] = -np.inf
    is_late = params.penalty_rule == "tensorrt_llm"
    counts = np.bincount(prompt * is_late + earlier, minlength=320)
    penalty = params.presence_penalty * (counts > 0) + params.frequency_penalty * counts
    if is_beam:
        return logits - penalty
    if params.temperature < 1e-5:
        return np.where(np.arange(320) == (logits - penalty).argmax(), 0, -np.inf)
    logits = logits / params.temperature - penalty / (1 if is_late else params.temperature)
    if params.logprobs_mode == "top_k" and params.top_k > 0:
        logits[np.argsort(-logits)[params.top_k :]] = -np.inf
    return log_softmax(logits)


def check_logprobs(params, result):
    for output in result.outputs:
        ids, total = output.token_ids, 0
        for at, (token, entry) in enumerate(zip(ids, output.logprobs, strict=True)):
            row = expected_logprobs(params, output.generation_logits[at], PROMPT[:9], ids[:at])
            best = [i for i in np.argsort(-row)[:5] if row[i] > -np.inf]
            assert list(entry) == list(dict.fromkeys([token, *best])), params
            for i, found in entry.items():
                assert found.logprob == pytest.approx(row[i], abs=1e-3), params
                assert found.rank == 1 + (row > row[i]).sum(), params
            total += row[token]
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-3), params


def test_each_mode_in_one_batch_and_with_drafts(cached, tiny_folder):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.6, "frequency_penalty": 0.4}
    cases = [
        {"top_p": 0.5, "min_p": 0.1},
        {"top_k": 3, "top_p": 0.6},
        {"top_k": 40, "min_tokens": 5, "logit_bias": {297: 5, 7: -np.inf}} | penalties,
        {"top_k": 1, "penalty_rule": "tensorrt_llm"} | penalties,
        {"top_k": 4, "top_p": 0},
        {"temperature": 0} | penalties,
        {"top_k": 9, "grammar": "start: <[64-66]>~20"},
        {"beam_width": 2, "logit_bias": {5: 2}, "top_k": 1} | penalties,
        {"beam_width": 2, "grammar": "start: <[64-66]>~20"},
    ]
    shared = {"max_tokens": 12, "temperature": 0.7, "logprobs": 5, "return_generation_logits": True}
    params = [
        SamplingParams(**shared | case, seed=seed, logprobs_mode=mode)
        for seed, case in enumerate(cases)
        for mode in ("raw", "processed", "top_k")
    ]
    prompts = [PROMPT[:9]] * len(params)
    plain = cached.generate(prompts, params)
    assert tokens(plain[::3]) == tokens(plain[1::3]) == tokens(plain[2::3])
    options = SMALL | {"max_num_batched_tokens": 64, "dtype": "float32"}
    with llm_with_drafter(tiny_folder, Oracle.knowing(plain), **options) as llm:
        drafted = llm.generate(prompts, params)
        assert llm.stats().num_accepted_tokens > 50
    assert tokens(drafted) == tokens(plain)
    for each, result in zip(params * 2, plain + drafted, strict=True):
        check_logprobs(each, result)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}])
def test_a_certain_token_scores_zero_even_among_equals(settings, cached):
    settings |= {"logit_bias": {5: 1e20, 6: 1e20}, "logprobs": 2, "prompt_logprobs": 2}
    modes = [SamplingParams(max_tokens=1, logprobs_mode=m, **settings) for m in ("raw", "top_k")]
    raw, result = cached.generate([PROMPT[:9]] * 2, modes)
    assert {i: found.logprob for i, found in result.outputs[0].logprobs[0].items()} == {5: 0}
    for entry, other in zip(result.prompt_logprobs[1:], raw.prompt_logprobs[1:], strict=True):
        expected = {i: found.logprob for i, found in other.items()}
        assert {i: found.logprob for i, found in entry.items()} == pytest.approx(expected, abs=1e-4)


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
    waiting, keep = [], logits_requests.PendingLogits._keep

    def counted(self, *arguments):
        keep(self, *arguments)
        waiting.append(
            sum(hasattr(logits_result.logits, "sharding") for _, logits_result in self._blocks)
        )

    monkeypatch.setattr(logits_requests.PendingLogits, "_keep", counted)
    cached.generate(PROMPT, greedy(1, **settings))
    assert (len(waiting), max(waiting)) == (4, most)


def hold_rows(monkeypatch, count):
    """Half of the host's memory holds that many rows of logits."""
    gc.collect()  # earlier requests may linger in tracebacks
    memory = 2 * count * 320 * 4
    monkeypatch.setattr("os.sysconf", lambda name: memory if name == "SC_PHYS_PAGES" else 1)


@pytest.mark.parametrize("settings", [{}, {"n": 3}, {"beam_width": 2}], ids=str)
def test_logits_with_no_max_tokens_are_counted_as_they_arrive(settings, cached, monkeypatch):
    hold_rows(monkeypatch, 30)
    stream = cached.stream("Hi", greedy(100))
    count = len(next(stream).outputs[0].token_ids)
    with pytest.raises(
        EngineError, match=r"return_generation_logits .* over half of the host"
    ) as e:
        cached.generate("Hi", greedy(None, return_generation_logits=True, **settings))
    assert e.value.__cause__.field == "return_context_logits"  # which the server reports
    assert count + sum(len(delta.outputs[0].token_ids) for delta in stream) == 100
    for _ in range(2):
        [result] = cached.generate("Hi", greedy(29, return_generation_logits=True))
        assert result.outputs[0].generation_logits.shape == (29, 320)


def test_logits_are_counted_over_all_calls(cached, monkeypatch):
    hold_rows(monkeypatch, 30)
    first = cached.stream("Hi", greedy(20, return_generation_logits=True))
    pieces = [next(first)]
    wait_until_idle(cached)
    with pytest.raises(EngineError, match="over half of the host's"):
        cached.generate(PROMPT[:20], greedy(1, return_context_logits=True))
    assert sum(len(delta.outputs[0].generation_logits) for delta in (*pieces, *first)) == 20


def test_a_containers_limit_counts(cached, monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("4096")
    files = [tmp_path / "memory.max"]
    monkeypatch.setattr("jaxllm.runner.host_memory._limit_files", lambda root: files)
    with pytest.raises(RequestError, match="would take"):
        cached.generate("Hi", greedy(2, return_generation_logits=True))


def test_logits_that_the_host_cannot_hold_are_refused(cached, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 512)
    with pytest.raises(RequestError, match=r"return_context_logits .* would take"):
        cached.generate(PROMPT, SamplingParams(return_context_logits=True))
