"""`max_attention_window`, and the pages that leave a window."""

import jax.numpy as jnp
import pytest

from jaxllm import LLM, SamplingParams
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    SMALL,
    alone,
    assert_equals_recording,
    assert_same,
    assert_same_scores,
    greedy,
    recorded,
    runner_of,
)
from tests.support.tiny_models import VARIANTS, write_model

# Ten pages, for a context of 256.
OPTIONS = SMALL | {"dtype": "float32", "kv_cache_tokens": 40, "max_attention_window": 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **VARIANTS["mistral, no window"])


@pytest.fixture(scope="module")
def roomy(folder):
    with LLM(folder, **OPTIONS | {"kv_cache_tokens": 1024}) as llm:
        yield llm


def test_it_equals_a_model_with_that_window_in_a_pool_shorter_than_the_prompt(folder):
    records = recorded("mistral")
    with LLM(folder, **OPTIONS) as llm:
        runner = runner_of(llm)
        runner.executors[0].state = runner.state._replace(pool=runner.state.pool * jnp.nan)
        results = llm.generate([record["prompt"] for record in records], greedy(24, logprobs=3))
    assert_equals_recording(results, records)


def test_pages_that_leave_the_window_are_freed(roomy):
    used = [roomy.stats().kv_pages_used for _ in roomy.stream([7] * 100, greedy(150))]
    assert 0 < max(used) <= 20 // 4 + 2


def check_crowd(folder, roomy, options):
    prompts = [list(range(n, 2 * n)) for n in (3, 60, 90, 30)]
    params = [greedy(120), SamplingParams(seed=1, n=2, max_tokens=60, repetition_penalty=1.2)]
    params += [greedy(30, prompt_logprobs=1), greedy(16, beam_width=3)]
    expected = alone(roomy, prompts, params)
    options = options | {"max_num_batched_tokens": 32}
    with llm_with_drafter(folder, Oracle.knowing(expected), **options) as llm:
        results, stats = llm.generate(prompts, params), llm.stats()
    assert_same(results, expected)
    assert_same_scores(results, expected)
    assert min(stats.num_preemptions, stats.num_accepted_tokens) > stats.kv_pages_used == 0


@pytest.mark.parametrize("where", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_with_drafts_beams_and_preemption(where, folder, roomy):
    check_crowd(folder, roomy, OPTIONS | {"kv_cache_tokens": 72})


def test_a_next_turn_needs_only_the_cached_pages_of_its_window(folder, roomy):
    with LLM(folder, **OPTIONS) as llm:
        [first] = llm.generate([9] * 80, greedy(21))
        turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, 4]
        [second] = llm.generate(turn, greedy(8))
    assert second.num_cached_tokens == 100
    assert_same([second], roomy.generate(turn, greedy(8)))


def test_only_the_layers_that_see_everything_keep_every_page(tmp_path):
    """The sequence is also longer than `kv_cache_tokens`, which counts all layers."""
    with LLM(
        write_model(tmp_path, **VARIANTS["qwen2 window"]), **SMALL | {"kv_cache_tokens": 128}
    ) as llm:
        used = [llm.stats().kv_pages_used for _ in llm.stream([7] * 100, greedy(100))]
    assert 100 // 4 < max(used) <= 200 // 4 + 12 // 4 + 2


@pytest.mark.parametrize(
    "where",
    [pytest.param("CPU", marks=pytest.mark.slow), pytest.param("GPU", marks=pytest.mark.gpu)],
)
def test_cache_groups_with_drafts_beams_and_preemption(where, tmp_path):
    folder = write_model(tmp_path, **VARIANTS["gemma4"])
    options = SMALL | {"max_model_len": 128, "dtype": "float32"}
    with LLM(folder, **options | {"kv_cache_tokens": 1024}) as roomy:
        check_crowd(folder, roomy, options | {"kv_cache_tokens": 68})
