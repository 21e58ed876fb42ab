"""Tensor and data parallelism within one process, on simulated devices."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from convert.medusa.features import Features
from convert.training.corpus import Example
from jaxllm import LLM, ConfigError, EngineError, Medusa, SamplingParams, load_model
from jaxllm.runner.program_keys import ComputeLogits
from jaxllm.runner.runner import Runner
from tests.support.engines import (
    SMALL,
    alone,
    assert_same,
    assert_same_scores,
    greedy,
    random_requests,
    runner_of,
    tokens,
    wait_until_idle,
)
from tests.support.features import one_of_each, table
from tests.support.heads import make_heads, write_heads
from tests.support.tiny_models import changed, write_changed, write_config, write_model


def devices_of(llm):
    count = len(llm._engine.replicas.threads)
    return [[d.id for d in runner_of(llm, i).spec.mesh.devices.flat] for i in range(count)]


def served_by_each(llm):
    return np.array([t.stats().num_prompt_tokens for t in llm._engine.replicas.threads])


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_heads_bias_and_one_kv_head_give_the_tokens_of_one_device(size, tmp_path):
    folder = write_model(tmp_path, calm=True, attention_bias=True, num_key_value_heads=1)
    # Heads that guess what the model has just chosen, which a bias makes it repeat.
    projection = load_file(folder / "model.safetensors")["lm_head.weight"]
    heads = {n: projection if n.endswith("1.weight") else t / 4 for n, t in make_heads().items()}
    drafter = Medusa(write_heads(tmp_path / "heads", heads), [[0, 0], [1, 0], [2], [3]])
    prompts = [[i, 7, 2 * i] for i in range(8)]
    params = [greedy(30, temperature=i % 2, seed=i, logit_bias={5: 15, 9: 15}) for i in range(8)]
    with LLM(folder, **SMALL) as one:
        expected = one.generate(prompts, params)
    with LLM(folder, drafter=drafter, tensor_parallel_size=size, **SMALL) as llm:
        assert_same(llm.generate(prompts, params), expected)
        assert any(n and path[0] for path, n in llm.stats().accepted_by_path.items())


@pytest.mark.slow
def test_a_table_first_then_fifty_in_a_row_and_from_threads(llm, tiny_folder):
    first = {"prompt_token_ids": [5, 322, 7, 321], "prompt_table": table(0)}
    prompts, params = random_requests(0, count=50)
    expected = llm.generate(prompts, params)
    with LLM(tiny_folder, tensor_parallel_size=4, **SMALL) as four:
        on_device = first | {"prompt_table": jax.device_put(table(0), jax.devices()[2])}
        assert_same(four.generate(on_device, greedy(9)), llm.generate(first, greedy(9)))
        assert_same(alone(four, prompts, params), expected)
        with ThreadPoolExecutor(8) as threads:
            results = threads.map(lambda *request: four.generate(*request)[0], prompts, params)
        assert_same(list(results), expected)


@pytest.mark.parametrize(
    ("shape", "names", "rows"),
    [
        ((2,), ("x",), [[3, 2]]),
        ((2, 2), ("data", "x"), [[3, 2], [1, 0]]),
        ((2, 1, 2), ("model", "fsdp", "data"), [[3, 1], [2, 0]]),
    ],
)
def test_the_callers_mesh(shape, names, rows, llm, tiny_folder):
    mesh = jax.make_mesh(shape, names, devices=jax.devices()[::-1][: np.prod(shape)])
    with jax.set_mesh(mesh), LLM(tiny_folder, mesh=mesh, **SMALL) as other:
        assert devices_of(other) == rows
        assert_same(other.generate([[1], [2]], greedy(8)), llm.generate([[1], [2]], greedy(8)))


def test_layouts_that_cannot_work_are_refused_before_loading(tmp_path):
    three, four = (jax.sharding.Mesh(jax.devices()[:count], "tp") for count in (3, 4))
    for options, named in [
        ({"mesh": three}, "tensor_parallel_size=3.*work are 1, 2, 4, 8"),
        ({"mesh": four, "tensor_parallel_size": 2}, "mesh makes it 4.*'tp'"),
        ({"mesh": four, "data_parallel_size": 2}, "data_parallel_size=2, but the mesh makes it 1"),
        ({"mesh": jax.devices()}, "mesh must be a jax.sharding.Mesh"),
        ({"tensor_parallel_size": 2, "data_parallel_size": 3}, "3 replicas, but JAX sees only 4"),
        ({"data_parallel_size": 0}, "data_parallel_size"),
    ]:
        with pytest.raises(ConfigError, match=named):
            LLM(write_config(tmp_path), **options)  # the folder has no weights


@pytest.fixture(scope="module")
def replicas(tiny_folder):
    with LLM(tiny_folder, data_parallel_size=2, tensor_parallel_size=2, **SMALL) as llm:
        yield llm


@pytest.mark.slow
def test_replicas_serve_every_feature(replicas, llm, adapters):
    prompts, params = one_of_each(adapters)
    for seed in range(4):
        prompts.append({"prompt_token_ids": [322, 7], "prompt_table": jnp.array(table(seed))})
        params.append(greedy(8))
    results, expected = replicas.generate(prompts, params), llm.generate(prompts, params)
    assert_same(results, expected)
    assert_same_scores(results, expected)
    assert devices_of(replicas) == [[0, 1], [2, 3]]
    assert served_by_each(replicas).all()
    assert replicas.stats().kv_pages_total == 2 * 256


def test_requests_go_by_load_and_by_prefix(replicas):
    rng = np.random.default_rng(0)
    before = served_by_each(replicas)
    replicas.generate(rng.integers(296, size=(10, 20)), greedy(5))
    assert (served_by_each(replicas) - before).tolist() == [100, 100]

    stems = rng.integers(296, size=(4, 40)).tolist()
    replicas.generate(stems, greedy(1))
    for at in 0, 0, 3, 1, 1, 2:
        assert replicas.generate([*stems[at], 7], greedy(1))[0].num_cached_tokens == 40

    before = served_by_each(replicas)
    stream = replicas.stream([[*stems[0], i] for i in range(8)], greedy(200))
    seen = set()
    while len(seen) < 8:
        seen.add(next(stream).request_id)
    stream.close()
    assert (served_by_each(replicas) - before).tolist() == [4 * 41] * 2  # load outweighs a prefix
    wait_until_idle(replicas)


def test_all_replicas_take_an_update_and_sleep(replicas, tiny_folder, tmp_path):
    prompts, old = [[i] * 9 for i in range(4)], load_file(tiny_folder / "model.safetensors")
    before = replicas.generate(prompts, greedy(8))
    replicas.sleep()
    assert all(runner_of(replicas, i).state.pool.is_deleted() for i in range(2))
    replicas.update_weights(jax.tree.map(jnp.array, changed(old)))
    replicas.wake_up()
    with LLM(write_changed(tiny_folder, tmp_path), **SMALL) as fresh:
        assert_same(replicas.generate(prompts, greedy(8)), fresh.generate(prompts, greedy(8)))
    replicas.update_weights(old)
    assert tokens(replicas.generate(prompts, greedy(8))) == tokens(before)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [{"regex": "([a-z][0-9]){20}"}, {"grammar": "start: /[a-z]/~40"}])
def test_replicas_share_a_grammar(replicas, llm, rule):
    prompts, params = [f"p{i}" for i in range(16)], SamplingParams(seed=0, max_tokens=60, **rule)
    before = served_by_each(replicas)
    assert_same(replicas.generate(prompts, params), llm.generate(prompts, params))
    assert (served_by_each(replicas) - before).all()


def test_closing_on_a_replicas_thread_waits_for_no_other(tiny_folder):
    """As the garbage collector may, while that replica holds a grammar's lock."""
    llm, both, closed = LLM(tiny_folder, data_parallel_size=2, **SMALL), Barrier(2), Event()
    first, second = threads = llm._engine.replicas.threads
    first.loop.step = lambda: (both.wait(), llm.close(), closed.set())
    second.loop.step = lambda: (both.wait(), closed.wait())
    results = llm.generate([[1], [2]], greedy(2))
    assert [result.outputs[0].finish_reason for result in results] == ["abort", "abort"]
    for thread in threads:
        thread.join()


def test_a_replica_that_dies_stops_the_others(tiny_folder):
    with LLM(tiny_folder, data_parallel_size=2, **SMALL) as llm:
        healthy, broken = llm._engine.replicas.threads
        broken.loop.step = lambda: 1 / 0
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            llm.generate([[1], [2]], greedy(200))
        healthy._thread.join()
        assert "ZeroDivisionError" in healthy.end_reason


@pytest.mark.slow
def test_simulated_devices_get_no_long_queue_of_readings(tmp_path, monkeypatch):
    """It would hang XLA's CPU client, but only now and then."""
    folder, launch, unfinished = write_model(tmp_path, vocab_size=16384), Runner.launch, []

    def watched(runner, key, *arguments):
        result = launch(runner, key, *arguments)
        if isinstance(key, ComputeLogits):
            unfinished.append(not result.logits.is_ready())
        return result

    prompts, params = [[i, 2, 3] * 64 for i in range(12)], greedy(1, prompt_logprobs=1)
    options = {"max_num_batched_tokens": 4096, "kv_cache_tokens": 4096}
    with LLM(folder, **options) as one:
        expected = one.generate(prompts, params)
    monkeypatch.setattr(Runner, "launch", watched)
    with LLM(folder, tensor_parallel_size=4, **options) as four:
        assert_same_scores(four.generate(prompts, params), expected)
    assert len(unfinished) > 32 and not any(unfinished)


@pytest.mark.slow
def test_simulated_devices_get_no_long_queue_of_training_calls(tiny_folder):
    features = Features(load_model(tiny_folder, tensor_parallel_size=4), [Example([1] * 256, 1)], 1)
    run, x = features.jit(lambda model, ids: model(ids)), np.ones((32, 256), np.int32)
    assert all(run(x).is_ready() for _ in range(3))
