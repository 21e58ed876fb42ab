"""In float32, a request's output does not depend on how it was run."""

from dataclasses import replace
from itertools import product

import jax.numpy as jnp
import pytest

from jaxllm import LLM, SamplingParams
from tests.support.buckets import USUAL_BUCKETS, using
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    SMALL,
    alone,
    assert_same,
    greedy,
    random_requests,
    runner_of,
    tokens,
    wait_until_idle,
)
from tests.support.marks import slow_but_for

TIGHT = SMALL | {"kv_cache_tokens": 112}
ROOMY_STEPS = {"max_num_batched_tokens": 64, "dtype": "float32"}  # room for trees


@pytest.fixture(scope="module")
def small(tiny_folder):
    with using(USUAL_BUCKETS):
        llm = LLM(tiny_folder, **SMALL)
    with llm:
        yield llm


@pytest.fixture(scope="module")
def tight(tiny_folder):
    with LLM(tiny_folder, **TIGHT) as llm:
        yield llm


@pytest.mark.parametrize("seed", slow_but_for(range(3), range(6)))
def test_crowded_chunked_cached_or_preempted(seed, llm, small, tight):
    prompts, params = random_requests(seed)
    expected = alone(llm, prompts, params)
    assert_same(llm.generate(prompts, params), expected)
    assert_same(small.generate(prompts, params), expected)

    again = small.generate(prompts, params)
    assert_same(again, expected)
    assert [r.num_cached_tokens for r in again] == [(len(p) - 1) // 4 * 4 for p in prompts]
    assert not any(result.num_cached_tokens for result in expected)

    assert_same(tight.generate(prompts, params), expected)
    for engine in llm, small, tight:
        assert engine.stats().kv_pages_used == 0


def test_a_seed_gives_the_same_tokens_beside_unseeded_requests(llm, tiny_folder):
    unseeded = SamplingParams(max_tokens=24, ignore_eos=True)
    seeded = replace(unseeded, seed=11)
    expected = llm.generate("A fox", seeded)
    with llm_with_drafter(tiny_folder, Oracle.knowing(expected), **SMALL | ROOMY_STEPS) as drafted:
        for engine, place in product((llm, drafted), range(4)):
            params = [seeded if i == place else unseeded for i in range(4)]
            results = engine.generate(["A fox"] * 4, params)
            assert_same([results[place]], expected)
            assert len(set(map(str, tokens(results)))) == 4
            assert (results[place].outputs[0].num_steps < 24) == (engine is drafted)


@pytest.mark.parametrize("penalty", [0, 1])
def test_preempted_streams_repeat_nothing(penalty, llm, tight):
    prompts = [[i] * 20 for i in range(6)]
    settings = {"max_tokens": 80, "ignore_eos": True, "presence_penalty": penalty}
    params = [SamplingParams(seed=i, **settings) for i in range(6)]
    before, streamed = tight.stats().num_preemptions, {}
    for delta in tight.stream(prompts, params):
        streamed.setdefault(delta.prompt_token_ids[0], []).extend(delta.outputs[0].token_ids)
    assert tight.stats().num_preemptions > before
    assert streamed == dict(enumerate(r.outputs[0].token_ids for r in alone(llm, prompts, params)))


def test_generated_tokens_are_cached_for_the_next_turn(llm, small):
    [first] = small.generate([7] * 6, greedy(10))
    turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, 9]
    [second] = small.generate(turn, greedy(10))
    assert second.num_cached_tokens == 12  # the 16th token never had KV
    assert_same([second], llm.generate(turn, greedy(10)))


@pytest.mark.parametrize("drafts", [False, True])
def test_nan_in_free_pages_is_never_read(drafts, llm, tiny_folder):
    prompts, params = random_requests(0)
    expected = alone(llm, prompts, params)
    drafter, options = (Oracle.knowing(expected), ROOMY_STEPS) if drafts else (None, {})
    with llm_with_drafter(tiny_folder, drafter, **SMALL | options) as poisoned:
        runner = runner_of(poisoned)
        runner.executors[0].state = runner.state._replace(pool=runner.state.pool * jnp.nan)
        assert_same(poisoned.generate(prompts, params), expected)
        assert (poisoned.stats().num_accepted_tokens > 0) == drafts


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.slow
def test_sharded(size, llm, tiny_folder):
    prompts, params = random_requests(size)
    expected = alone(llm, prompts, params)
    options = TIGHT | ROOMY_STEPS | {"tensor_parallel_size": size}
    for drafter in None, Oracle.knowing(expected):
        with llm_with_drafter(tiny_folder, drafter, **options) as sharded:
            assert_same(sharded.generate(prompts, params), expected)


def check_trees(llm, tiny_folder):
    prompts, params = random_requests(11, count=12)
    expected = alone(llm, prompts, params)
    with llm_with_drafter(tiny_folder, Oracle.knowing(expected), **TIGHT | ROOMY_STEPS) as drafted:
        for results in alone(drafted, prompts, params), drafted.generate(prompts, params):
            assert_same(results, expected)
            outputs = [output for result in results for output in result.outputs]
            assert sum(len(o.token_ids) for o in outputs) > 1.5 * sum(o.num_steps for o in outputs)
        wait_until_idle(drafted)


def test_trees_change_only_the_number_of_steps(llm, tiny_folder):
    check_trees(llm, tiny_folder)


@pytest.mark.gpu
def test_trees_on_gpu(llm, tiny_folder):
    check_trees(llm, tiny_folder)


def test_rows_of_one_batch_accept_runs_of_their_own_lengths(llm, tiny_folder):
    prompts = [list(range(length, 2 * length)) for length in (3, 15, 16, 17)]
    expected = llm.generate(prompts, greedy(64))
    oracle = Oracle.knowing(expected[1:], error_rate=0.2)
    with llm_with_drafter(tiny_folder, oracle, **SMALL | ROOMY_STEPS) as drafted:
        results = drafted.generate(prompts, greedy(64))
    assert_same(results, expected)
    unknown, *known = (result.outputs[0].num_steps for result in results)
    assert unknown > 60 and max(known) < 40 and len(set(known)) > 1


def test_trees_up_to_the_last_position(llm, tiny_folder):
    prompts = [list(range(length)) for length in range(16, 32)]
    expected = alone(llm, prompts, [greedy(32 - len(prompt)) for prompt in prompts])
    options = SMALL | ROOMY_STEPS | {"kv_cache_tokens": 32}
    with llm_with_drafter(tiny_folder, Oracle.knowing(expected), **options) as drafted:
        assert_same(drafted.generate(prompts, greedy(None)), expected)
