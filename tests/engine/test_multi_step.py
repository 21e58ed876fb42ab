"""Several decode steps in one launch give what single steps do."""

from itertools import islice
from unittest import mock

import pytest

from jaxllm import LLM
from jaxllm.runner import costs
from tests.support.engines import (
    SMALL,
    SMOL_ON_GPU,
    alone,
    assert_generates,
    assert_same,
    compilations,
    greedy,
    random_requests,
    tokens,
    wait_until_idle,
)
from tests.support.features import combinations, one_of_each
from tests.support.tiny_models import VARIANTS, write_model

OPTIONS = SMALL | {"dtype": "float32"}
PROMPT = list(range(30, 41))


def with_several_steps(folder, most_bytes=2**32, **options):
    with mock.patch.dict(costs._MOST_MULTI_STEP_BYTES, cpu=most_bytes, gpu=most_bytes):
        return LLM(folder, **OPTIONS | options)


@pytest.fixture(scope="module")
def engine(tiny_folder):
    with (
        mock.patch("jaxllm.scheduler.scheduler._SINGLE_STEPS_AFTER_ARRIVAL", 1),
        mock.patch("jaxllm.scheduler.scheduler._FEWEST_MULTI_STEP_TOKENS", 3),
        with_several_steps(tiny_folder) as engine,
    ):
        yield engine


def test_a_stream_gets_a_launchs_tokens_together_and_counts_each_step(engine, llm):
    steps = engine.stats().num_steps
    outputs = [delta.outputs[0] for delta in engine.stream(PROMPT, greedy(11))]
    assert [len(output.token_ids) for output in outputs] == [1, 4, 4, 2]
    assert [output.num_steps for output in outputs] == [1, 5, 9, 11]
    assert engine.stats().num_steps - steps == 13
    [expected] = llm.generate(PROMPT, greedy(11))[0].outputs
    assert [token for output in outputs for token in output.token_ids] == expected.token_ids
    assert "".join(output.text for output in outputs) == expected.text


def test_a_short_output_runs_no_step_past_its_end(engine):
    steps = engine.stats().num_steps
    engine.generate(PROMPT, greedy(2))
    assert engine.stats().num_steps - steps == 2


def test_a_stop_at_any_step_of_a_launch_leaves_the_prefix_cache_right(engine, llm):
    sampled = {"temperature": 1, "seed": 0, "logprobs": 2}
    [[whole]] = tokens(llm.generate(PROMPT, greedy(12, **sampled)))
    for at in range(1, 10):
        params = greedy(12, stop_token_ids=[whole[at]], **sampled)
        assert_same(engine.generate(PROMPT, params), llm.generate(PROMPT, params))
        longer = [*PROMPT, *whole[:at], 5, 6, 7, 8, 9]
        assert_same(engine.generate(longer, params), llm.generate(longer, params))


def test_an_abort_frees_everything(engine, llm):
    stream = engine.stream([PROMPT, PROMPT[:5]], greedy(200))
    assert max(len(delta.outputs[0].token_ids) for delta in islice(stream, 8)) == 4
    stream.close()
    wait_until_idle(engine)
    assert_same(engine.generate(PROMPT, greedy(20)), llm.generate(PROMPT, greedy(20)))


@pytest.mark.parametrize("length", range(248, 252))
def test_it_fills_the_context(length, engine, llm):
    prompt, params = [7, 8, 9, 10] * 63, greedy(256 - length, logprobs=0)
    assert_same(engine.generate(prompt[:length], params), llm.generate(prompt[:length], params))


def test_each_feature_alone_and_in_a_crowd(engine, llm, adapters):
    prompts, params = one_of_each(adapters)
    assert_same(alone(engine, prompts, params), alone(llm, prompts, params))
    for prompts, params in combinations(0, adapters), *(random_requests(n, 3) for n in range(6)):
        assert_generates(engine, prompts, params, alone(llm, prompts, params))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "gpt-oss", "phi4 mini"])
def test_a_family_in_a_small_pool(name, tmp_path):
    folder, options = write_model(tmp_path, **VARIANTS[name]), {"kv_cache_tokens": 160}
    prompts, params = [PROMPT, PROMPT[:6], PROMPT[3:]], greedy(70, logprobs=1)
    with with_several_steps(folder, 0, **options) as single:
        expected = single.generate(prompts, params)
    with with_several_steps(folder, **options) as engine:
        assert_generates(engine, prompts, params, expected)


@pytest.mark.slow
def test_a_warm_up_compiles_them(tiny_folder):
    with with_several_steps(tiny_folder, max_loras=0) as engine:
        engine.warmup()
        with compilations() as events:
            for params in greedy(19), greedy(19, temperature=1, n=3):
                engine.generate(PROMPT, params)
    assert not events


@pytest.mark.gpu
def test_smollm2_on_gpu_has_the_bits_of_single_steps():
    options = {"dtype": "bfloat16", "block_size": None, "max_loras": 0}
    found = []
    for most_bytes in 0, 2**32:
        with with_several_steps(SMOL_ON_GPU, most_bytes, **options) as engine:
            for params in greedy(70), greedy(70, temperature=1, seed=0, logprobs=2):
                [output] = engine.generate("Once upon a time", params)[0].outputs
                found.append((output.token_ids, output.logprobs))
    assert found[:2] == found[2:]
