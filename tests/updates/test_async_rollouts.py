"""Weight updates, pauses and sleeps amid open requests."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import LLM, AsyncLLM, CheckpointError, ConfigError, EngineError, NGram, RequestError
from jaxllm.engine.loop import EngineLoop
from tests.support.engines import (
    alone,
    assert_same,
    compilations,
    greedy,
    runner_of,
    tokens,
    wait_until_idle,
)
from tests.support.features import combinations, write_adapters
from tests.support.tiny_models import BASE, VARIANTS, changed, write_model
from tests.support.updates import OPTIONS, PARAMS, PROMPT
from tests.support.waiting import eventually

LONG = greedy(40, logprobs=0)
ON_GPU = pytest.param(1, id="GPU", marks=pytest.mark.gpu)


@contextmanager
def midway(engine, *calls, num_tokens=10):
    """Starts each call on a thread, and lets the engine run no further than this many tokens
    until something has paused it. Yields the calls' futures."""
    threads, step = engine._engine.replicas.threads, EngineLoop.step
    goal, was_paused = engine.stats().num_generated_tokens + num_tokens, threading.Event()
    pause = engine._engine.replicas.paused

    def has_arrived():
        return engine.stats().num_generated_tokens >= goal

    def gated(loop):
        if all(loop is not t.loop for t in threads) or not has_arrived() or was_paused.wait(0.005):
            step(loop)

    @contextmanager
    def paused(mode):
        if mode == "wait":
            was_paused.set()
        with pause(mode) as loops:
            was_paused.set()
            yield loops

    with (
        mock.patch.object(EngineLoop, "step", gated),
        mock.patch.object(engine._engine.replicas, "paused", paused),
        ThreadPoolExecutor() as pool,
    ):
        futures = [pool.submit(call) for call in calls]
        try:
            eventually(has_arrived, "the first tokens")
            yield futures
        except BaseException:
            engine.abort_all()
            raise
        finally:
            was_paused.set()


def split(output):
    """Returns how many tokens the first weights gave. All others must come from the next."""
    first, count = (
        output.weight_versions[0],
        output.weight_versions.count(output.weight_versions[0]),
    )
    assert output.weight_versions == [first] * count + [first + 1] * (len(output.token_ids) - count)
    return count


@pytest.fixture(scope="module")
def fresh(new_folder):
    with LLM(new_folder, **OPTIONS) as llm:
        yield llm


@pytest.mark.parametrize("engine", [1, 4, ON_GPU], indirect=True)
def test_kept_requests_go_on_and_their_kv_serves_nobody(engine, llm, fresh, new):
    before = engine.stats()
    with midway(engine, lambda: engine.generate([PROMPT] * 6, LONG)) as [call]:
        engine.update_weights(new, mode="keep")
    *running, _, waiting = (result.outputs[0] for result in call.result())
    old_ids = llm.generate(PROMPT, LONG)[0].outputs[0].token_ids
    for output in running:
        assert 0 < (count := split(output)) < 40 == len(output.token_ids)
        assert output.token_ids[:count] == old_ids[:count] and output.token_ids != old_ids
    assert [[waiting.token_ids]] == tokens(fresh.generate(PROMPT, LONG))
    assert set(waiting.weight_versions) == {running[0].weight_versions[-1]}
    assert engine.stats().num_preemptions == before.num_preemptions

    longer = PROMPT + running[0].token_ids  # the new cache has the prompt, but none of that answer
    [result] = engine.generate(longer, PARAMS)
    assert_same([result], fresh.generate(longer, PARAMS))
    assert result.num_cached_tokens == len(PROMPT)


def test_kept_kv_is_not_recomputed(engine, llm, old):
    """Only the keys change, so the next token shows whose keys it attends to."""
    keys = {name: 2 * tensor for name, tensor in old.items() if "k_proj" in name}
    scores = []
    for recompute in False, True:
        engine.update_weights(old)
        with midway(engine, lambda: engine.generate(PROMPT, LONG)) as [call]:
            engine.pause()
            engine.update_weights(keys)
            assert engine.reset_prefix_cache(reset_running_requests=recompute)
            engine.resume()
        [output] = call.result()[0].outputs
        count = split(output)
        [again] = engine.generate(PROMPT + output.token_ids[:count], greedy(1, logprobs=0))
        [first] = output.logprobs[count].values()
        scores.append(abs(first.logprob - again.outputs[0].cumulative_logprob))
    assert scores[0] > 1e-2 and scores[1] < 1e-3


def test_an_fp8_cache_is_recomputed_since_its_scales_follow_the_weights(tmp_path):
    folder = write_model(tmp_path, **VARIANTS["qwen3"])
    old = load_file(folder / "model.safetensors")
    factors = {"k_norm": 256, "q_norm": 1 / 256}  # the scores stay, and the keys' scale does not
    same = {n: t * f for n, t in old.items() for part, f in factors.items() if part in n}
    with LLM(folder, kv_cache_dtype="fp8", **OPTIONS) as llm:
        with midway(llm, lambda: llm.generate(PROMPT, LONG)) as [call]:
            llm.update_weights(same, mode="keep")
        [output] = call.result()[0].outputs
        count = split(output)
        [again] = llm.generate(PROMPT + output.token_ids[:count], greedy(40 - count))
    assert output.token_ids[count:] == again.outputs[0].token_ids


def test_aborted_requests_keep_their_tokens(engine, llm, new, expected):
    with midway(engine, lambda: engine.generate([PROMPT] * 6, LONG)) as [call]:
        engine.update_weights(new, mode="abort")
    old_ids = llm.generate(PROMPT, LONG)[0].outputs[0].token_ids
    outputs = [result.outputs[0] for result in call.result()]
    assert sum(len(output.token_ids) for output in outputs) >= 10
    for output in outputs:
        count = len(output.token_ids)
        assert (output.finish_reason, output.token_ids) == ("abort", old_ids[:count])
        assert len(output.logprobs) == len(output.weight_versions) == count
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_a_bad_update_leaves_open_requests_as_they_were(mode, engine, llm, new):
    bad = new | {"model.norm.weight": np.full(64, np.nan)}
    with midway(engine, lambda: engine.generate(PROMPT, LONG)) as [call]:
        with pytest.raises(ConfigError, match="mode must be one of wait, keep, abort"):
            engine.update_weights(new, mode="kep")
        with pytest.raises(CheckpointError, match="not finite"):
            engine.update_weights(bad, mode=mode)
    assert_same(call.result(), llm.generate(PROMPT, LONG))
    assert len(set(call.result()[0].outputs[0].weight_versions)) == 1


def test_a_pause_holds_old_and_new_requests(engine, llm):
    with midway(engine, lambda: engine.generate(PROMPT, LONG)) as [early]:
        for _ in range(2):
            engine.pause()
        steps = engine.stats().num_steps
        with ThreadPoolExecutor() as pool:
            late, dropped = (
                pool.submit(engine.generate, PROMPT, LONG, request_id=name) for name in "ab"
            )
            eventually(lambda: engine.stats().num_waiting == 2, "the late requests")
            engine.abort("b")
            assert dropped.result()[0].outputs[0].finish_reason == "abort"
            engine.sleep()  # a paused engine refuses nothing, even asleep
            assert engine.is_paused()
            for _ in range(2):
                engine.resume()
            assert engine.stats().num_steps == steps
            engine.wake_up()
    assert_same(early.result() + late.result(), llm.generate(PROMPT, LONG) * 2)
    assert not engine.is_paused()


@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "abort")])
def test_a_pause_may_end_the_open_requests(mode, reason, engine):
    with midway(engine, lambda: engine.generate(PROMPT, LONG)) as [call]:
        engine.pause(mode)
        assert call.result()[0].outputs[0].finish_reason == reason
        engine.resume()


def test_only_the_engines_thread_ends_requests_and_waiting_ones_end_too(engine, old, monkeypatch):
    """Another thread's outputs could be lost while that one delivers."""
    aborters, abort = set(), EngineLoop.abort
    monkeypatch.setattr(
        EngineLoop,
        "abort",
        lambda *given: aborters.add(threading.current_thread().name) or abort(*given),
    )
    with (
        midway(engine, lambda: engine.generate(PROMPT, LONG)) as [early],
        ThreadPoolExecutor() as pool,
    ):
        engine.pause()
        late = pool.submit(engine.generate, PROMPT, LONG)
        eventually(lambda: engine.stats().num_waiting, "the late request")
        engine.update_weights(old, mode="abort")
        engine.resume()
    assert [call.result()[0].outputs[0].finish_reason for call in (early, late)] == ["abort"] * 2
    assert aborters == {"jaxllm-engine"}


def test_an_abort_reaches_a_request_that_is_still_being_built(engine, monkeypatch):
    builder = engine._engine.requests
    engine.abort("b")  # too early to count
    build = builder.from_prompts
    monkeypatch.setattr(builder, "from_prompts", lambda *given: engine.abort("a") or build(*given))
    results = engine.generate([PROMPT] * 2, greedy(150), request_id=["a", "b"])
    assert [result.outputs[0].finish_reason for result in results] == ["abort", "length"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("threads", "is_abandoned"),
    [
        ("Thread(target=ask).start()", True),
        ("(pool := ThreadPoolExecutor()).submit(ask)", True),
        ("Thread(target=ask).start(); Timer(3, llm.resume).start()", False),
    ],
)
def test_a_program_that_fails_while_paused_exits(threads, is_abandoned, tiny_folder):
    program = f"""if True:
        from concurrent.futures import ThreadPoolExecutor
        from threading import Thread, Timer
        import jaxllm
        llm = jaxllm.LLM("{tiny_folder}", **{OPTIONS})
        llm.generate("Hi")
        def ask():
            try:
                print(llm.generate("Hi")[0].finished)
            except jaxllm.EngineError as error:
                print(error)
        llm.pause()
        {threads}
        raise RuntimeError("the training step has failed")"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1
    assert ("ended while the engine was paused" if is_abandoned else "True") in done.stdout


def test_an_abort_during_the_copy_takes_effect_after_it(engine):
    replicas = engine._engine.replicas
    with midway(engine, lambda: engine.generate(PROMPT, LONG)) as [call], replicas.paused("keep"):
        engine.abort_all()
        eventually(lambda: replicas.threads[0]._deferred, "the abort")
        assert engine.stats().num_running == 1
    assert call.result()[0].outputs[0].finish_reason == "abort"


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_every_feature_survives_being_interrupted(name, tiny_folder, tmp_path, monkeypatch):
    """The new weights equal the old, so each request must equal its solo run."""
    variant = VARIANTS.get(name, {})
    folder = write_model(tmp_path / "model", **variant) if variant else tiny_folder
    weights, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    adapters = write_adapters(tmp_path, config=BASE | variant)[3:]
    options = OPTIONS | {"tokenizer": tiny_folder, "kv_cache_tokens": 160, "drafter": NGram()}
    prompts, params = combinations(1, adapters, count=14)
    with LLM(folder, **options) as llm:
        expected, wait, step = alone(llm, prompts, params), EngineLoop._wait, EngineLoop.step
        interruptions = [
            lambda: llm.update_weights(weights, mode="keep"),
            lambda: (llm.pause(clear_cache=True), llm.resume()),
            lambda: (llm.sleep(2, mode="keep"), llm.update_weights(weights), llm.wake_up()),
            llm.reset_prefix_cache,
        ]
        turns = threading.Semaphore(0)  # so that a few steps run between two interruptions
        monkeypatch.setattr(
            EngineLoop, "step", lambda it: turns.acquire(timeout=0.002) and step(it)
        )
        monkeypatch.setattr(EngineLoop, "_wait", lambda *given: rng.random() < 0.6 and wait(*given))
        with ThreadPoolExecutor() as pool:
            call, count = pool.submit(llm.generate, prompts, params), 0
            eventually(lambda: llm.stats().num_waiting, "the requests")
            while not call.done():
                turns.release(9 + count % 7)
                eventually(lambda: call.done() or not turns._value, "the steps")
                interruptions[count % 4]()
                count += 1
            turns.release(9)
        wait_until_idle(llm)
    assert_same(call.result(), expected)
    outputs = [output for result in call.result() for output in result.outputs]
    assert all(len(o.weight_versions) == len(o.token_ids) for o in outputs)
    assert all(o.weight_versions == sorted(o.weight_versions) for o in outputs)
    assert sum(len(set(o.weight_versions)) > 1 for o in outputs) > 3


@pytest.mark.parametrize("engine", [1, 4, ON_GPU], indirect=True)
def test_level_2_frees_the_weights_and_serves_nothing_without_them(engine, old, new, expected):
    engine.generate(PROMPT, PARAMS)
    engine.sleep(level=2)
    assert all(
        leaf.is_deleted() for leaf in jax.tree.leaves(runner_of(engine).programs.weights.model)
    )
    engine.wake_up()
    assert not engine.is_sleeping()
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight"):
        engine.update_weights({n: t for n, t in new.items() if n != "model.norm.weight"})
    with pytest.raises(EngineError, match="freed the weights"):
        engine.generate(PROMPT)
    engine.update_weights(new)
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])

    with compilations() as events:
        engine.sleep(level=2)
        engine.wake_up(tags=["weights"])
        engine.update_weights(old)
        assert engine.is_sleeping()
        engine.wake_up(tags=["kv_cache"])
        assert_same(engine.generate(PROMPT, PARAMS), expected["old"])
    assert events == []


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama3", {"quantization": "int4"}), ("qwen3 moe", {"quantization": "fp8"})],
)
def test_level_2_with_quantised_weights_and_experts(name, options, tmp_path):
    folder = write_model(tmp_path, **VARIANTS[name])
    with LLM(folder, **OPTIONS | options) as llm:
        expected = llm.generate(PROMPT, PARAMS)
        llm.update_weights(changed(load_file(folder / "model.safetensors")))
        llm.sleep(level=2)
        llm.update_weights(folder)
        llm.wake_up()
        assert_same(llm.generate(PROMPT, PARAMS), expected)


def test_without_room_for_the_weights_nothing_is_lost(engine, old, expected, monkeypatch):
    engine.sleep(level=2)
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.runner.executor.allocate", lambda *_: None)
        with pytest.raises(EngineError, match="GiB of weights"):
            engine.update_weights(old)
    engine.update_weights(old)
    engine.wake_up()
    assert_same(engine.generate(PROMPT, PARAMS), expected["old"])


def test_own_ids_name_results_and_abort_groups(tiny_folder):
    ids = ["group", "other", "group", "third"]
    with LLM(tiny_folder, data_parallel_size=2, **OPTIONS) as llm:
        prompts = [[i] * 9 for i in range(4)]
        with midway(llm, lambda: llm.generate(prompts, LONG, request_id=ids)) as [call]:
            llm.abort(["group", "third", "unknown", "1"])  # "1" is what "other" has inside
        assert [result.request_id for result in call.result()] == ids
        reasons = [result.outputs[0].finish_reason for result in call.result()]
        assert reasons == ["abort", "length", "abort", "abort"]
        chat = [{"role": "user", "content": "Hi"}]
        assert {each.request_id for each in llm.stream_chat(chat, PARAMS, request_id="c")} == {"c"}
        for bad, named in (["a"], "1 entries for 4 prompts"), (5, "request_id must be a string"):
            with pytest.raises(RequestError, match=named):
                llm.generate(prompts, request_id=bad)


def test_asyncio(tiny_folder, new):
    async def main():
        async with AsyncLLM(tiny_folder, **OPTIONS) as llm:
            await llm.pause()
            stream = llm.stream(PROMPT, PARAMS, request_id="mine")
            first = asyncio.create_task(anext(stream))
            while not llm.stats().num_waiting:
                await asyncio.sleep(0.01)
            await llm.update_weights(new, mode="keep")
            assert await llm.reset_prefix_cache()
            await llm.resume()
            return [await first, *[delta async for delta in stream]]

    deltas = asyncio.run(main())
    assert {delta.request_id for delta in deltas} == {"mine"}
    assert [v for delta in deltas for v in delta.outputs[0].weight_versions] == [1] * 12
