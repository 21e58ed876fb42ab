"""In float32, no feature's output depends on company, drafts, preemption, caching or sharding."""

from unittest.mock import Mock

import numpy as np
import pytest

from jaxllm import LLM, NGram, SamplingParams
from jaxllm.engine.loop import EngineLoop
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    SMALL,
    alone,
    assert_generates,
    compilations,
    wait_until_idle,
)
from tests.support.features import CONTROLS, GRAMMARS, as_positioned, combinations, one_of_each

OPTIONS = SMALL | {"max_num_batched_tokens": 64, "kv_cache_tokens": 88, "dtype": "float32"}
OPTIONS |= {"max_loras": 2}
SEEDS = range(6)
ON_GPU = pytest.mark.gpu


@pytest.fixture(scope="module")
def workloads(llm, adapters):
    """Each one's prompts, settings and results when run alone."""
    listed = {"each": one_of_each(adapters)} | {s: combinations(s, adapters) for s in SEEDS}
    return {name: (*work, alone(llm, *work)) for name, work in listed.items()}


def drafted_engine(folder, workloads, **options):
    known = [each for p, _, results in workloads.values() for each in as_positioned(p, results)]
    return llm_with_drafter(folder, Oracle.knowing(known), **OPTIONS | options)


@pytest.fixture(scope="module", params=["CPU", pytest.param("GPU", marks=ON_GPU)])
def drafted(tiny_folder, workloads):
    with drafted_engine(tiny_folder, workloads) as llm:
        llm.warmup()
        yield llm


def test_each_feature_takes_drafts_and_compiles_nothing(drafted, workloads, monkeypatch):
    monkeypatch.setattr(
        EngineLoop, "_wait", lambda *given: given[-1].wait()
    )  # on a busy machine too
    with compilations() as events:
        for prompt, params, expected in zip(*workloads["each"], strict=True):
            [result] = assert_generates(drafted, [prompt], params, [expected])
            saved = len(result.outputs[0].token_ids) - result.outputs[0].num_steps
            assert (saved > 0) == (params.beam_width == 1), params
    assert events == []
    assert any(count and path[0] for path, count in drafted.stats().accepted_by_path.items())


@pytest.mark.parametrize("name", ["each", *SEEDS])
def test_crowded_drafted_preempted_and_cached(name, drafted, workloads):
    before = drafted.stats()
    for _ in range(2):
        assert_generates(drafted, *workloads[name])
    after = drafted.stats()
    assert after.num_preemptions > before.num_preemptions
    assert (after.num_compilations, after.kv_pages_used) == (before.num_compilations, 0)


def test_grammars_that_answer_late_change_nothing(drafted, llm, monkeypatch):
    """A row whose masks are late is withdrawn, and its sequence may be preempted meanwhile."""
    rng, wait = np.random.default_rng(0), EngineLoop._wait
    controls = [each for each in CONTROLS if "min_tokens" not in each]
    params = [
        SamplingParams(max_tokens=24, seed=i, n=1 + i % 2, **own | GRAMMARS[i % len(GRAMMARS)])
        for i, own in enumerate(controls)
    ]
    prompts = rng.integers(296, size=(len(params), 15)).tolist()
    expected = llm.generate(prompts, params)
    with drafted._engine.replicas.paused() as [loop]:
        withdraw = Mock(wraps=loop._scheduler.withdraw)
        monkeypatch.setattr(loop._scheduler, "withdraw", withdraw)
    monkeypatch.setattr(EngineLoop, "_wait", lambda *given: rng.random() < 0.6 and wait(*given))
    before = drafted.stats()
    assert_generates(drafted, prompts, params, expected)
    after = drafted.stats()
    assert withdraw.call_count > 20
    assert after.num_preemptions > before.num_preemptions
    assert (after.num_compilations, after.kv_pages_used) == (before.num_compilations, 0)


def test_late_grammars_with_accepted_drafts(drafted, workloads, monkeypatch):
    rng, wait = np.random.default_rng(0), EngineLoop._wait
    monkeypatch.setattr(EngineLoop, "_wait", lambda *given: rng.random() < 0.6 and wait(*given))
    guided = [
        work
        for work in zip(*workloads["each"], strict=True)
        if work[1].json_schema or work[1].regex or work[1].grammar
    ]
    before = drafted.stats().num_accepted_tokens
    assert_generates(drafted, *map(list, zip(*guided, strict=True)))
    assert drafted.stats().num_accepted_tokens > before


@pytest.mark.parametrize("name", ["each", 0])
def test_streams_join_to_the_whole(name, drafted, workloads):
    prompts, params, expected = workloads[name]
    deltas = {}
    for delta in drafted.stream(prompts, params):
        deltas.setdefault(int(delta.request_id), []).append(delta)
    for (_, (first, *rest)), whole in zip(sorted(deltas.items()), expected, strict=True):
        assert len(first.prompt_logprobs or []) == len(whole.prompt_logprobs or [])
        assert all(delta.prompt_logprobs is delta.context_logits is None for delta in rest)
        for output in whole.outputs:
            pieces = [
                o for delta in (first, *rest) for o in delta.outputs if o.index == output.index
            ]
            assert "".join(piece.text for piece in pieces) == output.text
            if output.generation_logits is not None:
                joined = np.concatenate([piece.generation_logits for piece in pieces])
                np.testing.assert_allclose(joined, output.generation_logits, atol=1e-3)


def test_aborting_leaves_nothing_behind(drafted, workloads):
    for name in SEEDS:
        stream = drafted.stream(*workloads[name][:2])
        for _ in range(3 + name):
            next(stream)
        stream.close()
        wait_until_idle(drafted)
    assert_generates(drafted, *workloads["each"])


@pytest.mark.slow
def test_sharded_over_more_devices_than_kv_heads(tiny_folder, workloads):
    with drafted_engine(tiny_folder, workloads, tensor_parallel_size=4) as llm:
        for name in "each", 1:
            assert_generates(llm, *workloads[name])


@pytest.mark.slow
def test_with_n_gram_drafts(tiny_folder, workloads, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.startup.estimate_costs", lambda *_: None)  # always draft
    with LLM(tiny_folder, drafter=NGram(), **OPTIONS) as llm:
        for name in "each", 2:
            assert_generates(llm, *workloads[name])
        assert llm.stats().num_accepted_tokens > 0
