"""A model with recurrent layers, whose states must follow every feature that KV follows."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM, SamplingParams, load_model
from jaxllm.engine.loop import EngineLoop
from jaxllm.models.model import hidden_states_at
from tests.support.adapters import PROJECTIONS
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    SMALL,
    alone,
    assert_generates,
    assert_same,
    compilations,
    distance,
    greedy,
    wait_until_idle,
)
from tests.support.features import as_positioned, combinations, one_of_each, write_adapters
from tests.support.tiny_models import BASE, VARIANTS, write_model
from tests.support.tokenizers import write_tokenizer

HYBRID, PAGE = VARIANTS["qwen3.5"], SMALL["block_size"]
OPTIONS = SMALL | {"dtype": "float32", "max_loras": 2}
CRAMPED = OPTIONS | {"kv_cache_tokens": 88, "num_state_snapshots": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(write_model(tmp_path_factory.mktemp("hybrid"), **HYBRID))


@pytest.fixture(scope="module")
def plain(folder):
    with LLM(folder, enable_prefix_caching=False, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def cached(folder):
    with LLM(folder, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def workloads(plain, tmp_path_factory):
    targets = [*PROJECTIONS, "out_proj", *(f"in_proj_{name}" for name in ("qkv", "z", "a", "b"))]
    adapters = write_adapters(
        tmp_path_factory.mktemp("lora"), config=BASE | HYBRID, target_modules=targets
    )
    listed = {"each": one_of_each(adapters)} | {s: combinations(s, adapters) for s in range(3)}
    listed["one token"] = [[token] for token in range(9)], [greedy(1 + n) for n in range(9)]
    return {name: (*work, alone(plain, *work)) for name, work in listed.items()}


@pytest.fixture(scope="module", params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def drafted(folder, workloads):
    known = [each for p, _, results in workloads.values() for each in as_positioned(p, results)]
    with llm_with_drafter(folder, Oracle.knowing(known), **CRAMPED) as llm:
        llm.warmup()
        yield llm


def test_crowded_drafted_preempted_and_cached(drafted, workloads):
    """With four sequences the trees have four nodes, and beside a prompt they may have none."""
    with compilations() as events:
        for name in *workloads, "each":
            assert_generates(drafted, *workloads[name])
    stats = drafted.stats()
    assert stats.num_preemptions and stats.num_cached_tokens and not events
    assert any(count and path[0] for path, count in stats.accepted_by_path.items())


@pytest.mark.parametrize("has_drafts", [True, False])
def test_a_row_whose_grammar_is_late_leaves_its_state_alone(
    has_drafts, drafted, cached, workloads, monkeypatch
):
    rng, wait = np.random.default_rng(0), EngineLoop._wait
    monkeypatch.setattr(EngineLoop, "_wait", lambda *given: rng.random() < 0.5 and wait(*given))
    each = zip(*workloads["each"], strict=True)
    guided = [work for work in each if work[1].json_schema or work[1].regex or work[1].grammar]
    assert_generates(drafted if has_drafts else cached, *map(list, zip(*guided, strict=True)))


def test_aborting_and_sleeping_leave_nothing_behind(drafted, workloads):
    for name in range(3):
        stream = drafted.stream(*workloads[name][:2])
        for _ in range(3 + name):
            next(stream)
        stream.close()
        wait_until_idle(drafted)
    drafted.sleep()
    drafted.wake_up()
    with drafted._engine.replicas.paused() as [loop]:
        assert loop._scheduler.states.pool.num_used == 0
    assert_generates(drafted, *workloads[0])


def test_prefixes_that_part_around_a_snapshot(cached, plain):
    stem, params = list(range(100, 133)), greedy(6, logprobs=0)
    cached.generate([stem], params)
    for shared, hit in (33, 32), (32, 32), (31, 28), (29, 28), (28, 28), (27, 24):
        prompt = [*stem[:shared], 200 + shared, 7]
        [result] = cached.generate([prompt], params)
        assert_same([result], plain.generate([prompt], params))
        assert result.num_cached_tokens == hit
    before = cached.stats().num_steps
    sampled = SamplingParams(n=4, max_tokens=1, seed=0, logprobs=0)
    assert_same(
        cached.generate([stem[::-1] * 2], sampled), plain.generate([stem[::-1] * 2], sampled)
    )
    assert cached.stats().num_steps - before == 5  # the other three join its last chunk


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_turn_computes_at_most_a_page_more_than_it_must(drops_reasoning, cached, plain):
    """Like Qwen's template, a prompt ends in tokens that open the reasoning."""
    rng, history, before = np.random.default_rng(drops_reasoning), [], []
    for turn in range(10):
        history += rng.integers(290, size=1 + turn % 6).tolist()
        prompt, params = [*history, 298, 299], greedy(9 + turn % 5, logprobs=0)
        [result] = cached.generate([prompt], params)
        assert_same([result], plain.generate([prompt], params))
        common = next(
            (i for i, (a, b) in enumerate(zip(prompt, before, strict=False)) if a != b), len(before)
        )
        assert common - result.num_cached_tokens <= PAGE
        before = prompt + result.outputs[0].token_ids
        history = history + before[-4:] if drops_reasoning else list(before)


def test_no_sequence_starts_from_what_another_left_behind(cached, plain):
    with cached._engine.replicas.paused() as [loop]:
        loop.reset_prefix_cache(recompute=False)
        spoiled = jax.tree.map(lambda array: array * np.nan, loop.runner.state.states)
        loop.runner.executors[0].state = loop.runner.state._replace(states=spoiled)
    prompts, params = [list(range(50, 70)), [1], [2], [3, 4]] * 2, greedy(5, logprobs=0)
    assert_same(cached.generate(prompts, params), plain.generate(prompts, params))


def test_texts_that_share_a_row_of_the_trainable_model_do_not_see_each_other(folder):
    model, ids = load_model(folder), jnp.arange(150)
    ends = [0, 2, 70, 71, 150]
    segment = np.repeat(np.arange(4), np.diff(ends))
    packed = jax.jit(hidden_states_at)(
        model, ids[None], (ids - np.array(ends)[segment])[None], segment[None]
    )[0]
    alone = jax.jit(lambda model, ids: model.hidden_states(ids))
    for start, end in pairwise(ends):
        assert (
            distance(packed[start:end], alone(model, jnp.roll(ids, -start))[: end - start]) < 1e-4
        )
