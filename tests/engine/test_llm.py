import gc
import json
import math
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, EngineError, RequestError, SamplingParams
from jaxllm.sampling.grammar.matcher_pool import ForkServer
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
from tests.support.tiny_models import write_model

LONG = SamplingParams(n=64, ignore_eos=True)  # far more than runs at once


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def test_result_fields(llm):
    [result] = llm.generate("Hi", greedy(5, logprobs=2))
    [output] = result.outputs
    tokenizer = llm.get_tokenizer()
    assert (result.prompt, result.finished) == ("Hi", True)
    assert result.prompt_token_ids == tokenizer.encode("Hi")
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert (output.finish_reason, output.stop_reason, output.num_steps) == ("length", None, 5)
    chosen = [entry[i] for entry, i in zip(output.logprobs, output.token_ids, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(c.logprob for c in chosen))
    assert [c.decoded_token for c in chosen] == [tokenizer.decode([i]) for i in output.token_ids]

    [output] = llm.generate("Hi", greedy(0))[0].outputs
    assert (output.token_ids, output.finish_reason, output.logprobs) == ([], "length", None)


@pytest.mark.parametrize("seed", range(3))
def test_joined_streams_equal_whole_answers(seed, llm):
    prompts, params = random_requests(seed)
    for prompt, settings, whole in zip(prompts, params, llm.generate(prompts, params), strict=True):
        deltas = list(llm.stream(prompt, settings))
        assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
        for output in whole.outputs:
            parts = [o for delta in deltas for o in delta.outputs if o.index == output.index]
            assert "".join(part.text for part in parts) == output.text
            assert [i for part in parts for i in part.token_ids] == output.token_ids
            assert [p.finish_reason for p in parts if p.finish_reason] == [output.finish_reason]
            assert sum(len(part.logprobs or ()) for part in parts) == len(output.logprobs or ())


def test_a_stream_holds_back_what_may_become_a_stop_string(llm):
    def pieces(**settings):
        params = greedy(**{"max_tokens": 40, "regex": " four five six seven"} | settings)
        return [delta.outputs[0] for delta in llm.stream("one two three", params)]

    stopped = pieces(stop=" five six")
    assert ("".join(p.text for p in stopped), stopped[-1].stop_reason) == (" four", " five six")

    count = sum(len(piece.token_ids) for piece in pieces(stop=" five"))
    *early, last = pieces(stop=" five zebra", max_tokens=count)
    assert "".join(piece.text for piece in early) == " four"
    assert (last.text, last.finish_reason) == (" five", "length")


def test_choices_and_seeds(llm):
    def draw(**settings):
        return tokens(llm.generate("Hi", SamplingParams(max_tokens=12, **settings)))[0]

    three = draw(seed=5, n=3)
    assert len({tuple(ids) for ids in three}) == 3
    assert draw(seed=5, n=3) == three
    assert draw(seed=5) == three[:1] != draw(seed=6)
    assert len({tuple(draw(ignore_eos=True)[0]) for _ in range(10)}) == 10


def test_choices_share_their_prompt(tiny_folder):
    with LLM(tiny_folder, **SMALL) as llm:
        llm.generate([3] * 65, greedy(1, n=4))
        stats = llm.stats()
    assert stats.num_steps == 5  # 65 tokens and three more, at 16 a step
    assert (stats.num_prompt_tokens, stats.num_generated_tokens) == (65, 4)


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}]
    + [{"temperature": t} for t in (1e-4, 1e-5, 1e-8, 1e-40)],
)
def test_edges_that_mean_greedy(settings, llm):
    drawn = llm.generate("Hi", greedy(16, **{"temperature": 1, "seed": 0} | settings))
    assert tokens(drawn) == tokens(llm.generate("Hi", greedy(16)))


def test_tiny_temperatures_are_greedy_in_float16(tiny_folder):
    temperatures = 0, 1e-3, 1e-4, 1e-5, 1e-8, 1e-40
    params = [greedy(12, temperature=t, seed=0, logprobs=2) for t in temperatures]
    with LLM(tiny_folder, dtype="float16", **SMALL) as llm:
        expected, *outputs = (llm.generate("Water boils at", p)[0].outputs[0] for p in params)
    for output in outputs:
        assert output.token_ids == expected.token_ids
        assert np.isfinite([v.logprob for entry in output.logprobs for v in entry.values()]).all()


def test_edges_that_filter_nothing(llm):
    params = [SamplingParams(seed=1, max_tokens=16, top_k=k) for k in (0, -1, 320, 2**70)]
    first, *rest = tokens(llm.generate(["Hi"] * 4, params))
    assert rest == [first] * 3


def test_logprobs_come_before_the_filters(llm):
    plain, cold = llm.generate(
        ["Hi"] * 2, [greedy(1, logprobs=5), greedy(1, logprobs=5, temperature=0.01, top_p=0.3)]
    )
    assert plain.outputs[0].logprobs == cold.outputs[0].logprobs

    [hot] = llm.generate("Hi", SamplingParams(max_tokens=1, n=16, seed=0, logprobs=0))
    [top] = llm.generate("Hi", greedy(1, logprobs=20))[0].outputs[0].logprobs
    drawn = {i: entry for output in hot.outputs for i, entry in output.logprobs[0].items()}
    assert drawn.keys() & top.keys()
    for i, entry in drawn.items():
        assert entry.rank == top[i].rank if i in top else entry.rank > 20
        assert math.isfinite(entry.logprob)


def test_padding_rows_are_never_drawn(llm):
    params = SamplingParams(temperature=1e300, n=16, seed=0, max_tokens=200, ignore_eos=True)
    assert set(np.ravel(tokens(llm.generate("Hi", params)))) == set(range(300))


def test_checkpoint_defaults_and_end_tokens(llm, folder):
    [[ids]] = tokens(llm.generate("Hi", greedy(12)))
    (folder / "generation_config.json").write_text(
        json.dumps({"top_k": 1, "eos_token_id": [319, ids[5]]})
    )
    with LLM(folder, **SMALL) as other:
        [output] = other.generate("Hi")[0].outputs
        assert (output.token_ids, output.finish_reason) == (ids[: ids.index(ids[5]) + 1], "stop")
        assert tokens(other.generate("Hi", greedy(12))) == [[ids]]
        assert tokens(other.generate("Hi", greedy(12, temperature=1, seed=0))) != [[ids]]


def test_a_small_pool_limits_the_context(tiny_folder, caplog):
    with LLM(tiny_folder, **SMALL | {"kv_cache_tokens": 64, "max_model_len": 128}) as llm:
        assert "max_model_len is cut to 64" in caplog.text
        with pytest.raises(RequestError, match="max_model_len=64"):
            llm.generate([1] * 90)
        [output] = llm.generate([1] * 60, greedy(None))[0].outputs
        assert (len(output.token_ids), output.finish_reason) == (4, "length")


def test_calls_from_several_threads(llm):
    prompts, params = random_requests(7, count=12)
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda *request: llm.generate(*request)[0], prompts, params))
    assert_same(results, alone(llm, prompts, params))


def test_a_bad_request_harms_no_other(llm):
    stream = llm.stream("Hi", greedy(40))
    ids = next(stream).outputs[0].token_ids
    with pytest.raises(RequestError):
        llm.generate(["fine", [320]])
    ids += [i for delta in stream for i in delta.outputs[0].token_ids]
    assert [[ids]] == tokens(llm.generate("Hi", greedy(40)))


def test_closing_a_stream_aborts_it(llm):
    before, stream = llm.stats().num_generated_tokens, llm.stream("Hi", LONG)
    next(stream)
    stream.close()
    wait_until_idle(llm)
    assert llm.stats().num_generated_tokens - before < 64 * 200


def test_abort_by_id_ends_running_and_waiting_choices(llm):
    stream = llm.stream("Hi", LONG)
    llm.abort(next(stream).request_id)
    endings = {o.index: o.finish_reason for delta in stream for o in delta.outputs}
    assert sorted(endings) == list(range(64))
    assert endings[63] == "abort"
    assert llm.stats().kv_pages_used == 0


def test_close_ends_open_requests_and_frees_the_pool(tiny_folder):
    llm = LLM(tiny_folder, **SMALL)
    stream = llm.stream("Hi", LONG)
    next(stream)
    llm.close()
    assert list(stream)[-1].outputs[-1].finish_reason == "abort"
    assert llm._engine.replicas.threads[0].loop is None
    with pytest.raises(EngineError, match="closed"):
        llm.generate("Hi")
    llm.close()


def test_close_waits_for_the_step_in_flight(tiny_folder):
    with LLM(tiny_folder, **SMALL) as llm:
        sample_and_draft, pending = runner_of(llm).sample_and_draft, []

        def watched(*arguments):
            pending.append(Mock(wraps=sample_and_draft(*arguments)))
            return pending[-1]

        runner_of(llm).sample_and_draft = watched
        stream = llm.stream("Hi", LONG)
        next(stream)
    assert {result.read.call_count for result in pending} == {1}


def test_close_while_the_grammars_process_starts(tiny_folder, monkeypatch):
    """As a signal handler would call it."""
    llm, started = LLM(tiny_folder, **SMALL), []

    def start(arguments):
        llm.close()
        fork_server = ForkServer(arguments)
        started.append(fork_server.process)
        return fork_server

    monkeypatch.setattr("jaxllm.sampling.grammar.matcher_pool.ForkServer", start)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("Hi", greedy(1, regex="a"))
    assert started[0].poll() is not None


def test_a_request_that_cannot_begin_fails_alone(llm, monkeypatch):
    stream = llm.stream("Hi", greedy(40))
    first = next(stream)
    monkeypatch.setattr("jaxllm.engine.output.completion.TextWriter", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match=r"request .* failed: ZeroDivisionError"):
        llm.generate("Hi", greedy(1))
    monkeypatch.undo()
    ids = [i for delta in (first, *stream) for i in delta.outputs[0].token_ids]
    assert ids == llm.generate("Hi", greedy(40))[0].outputs[0].token_ids


def test_a_dropped_llm_ends_its_thread(tiny_folder):
    before = threading.active_count()
    LLM(tiny_folder, **SMALL)
    gc.collect()
    assert threading.active_count() == before


def test_if_the_loop_dies_every_caller_hears(tiny_folder):
    with LLM(tiny_folder, **SMALL) as llm:
        stream = llm.stream("Hi", LONG)
        next(stream)
        runner_of(llm).sample_and_draft = lambda *_: 1 / 0
        for call in lambda: list(stream), lambda: llm.generate("Hi"), llm.warmup:
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                call()


def check_overflow_fails_only_its_own_request(llm, folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][319] = np.inf
    save_file(tensors, folder / "model.safetensors")
    prompt = list(range(9))
    with LLM(folder, dtype="float32", **SMALL) as broken:
        for settings in greedy(8), SamplingParams(top_p=0.5, n=2):
            with pytest.raises(EngineError, match="not finite"):
                broken.generate([*prompt, 319, 1], settings)
        results = broken.generate(prompt, greedy(8))
        assert results[0].num_cached_tokens == 8  # computed beside the token that overflowed
        assert_same(results, llm.generate(prompt, greedy(8)))
        wait_until_idle(broken)


@pytest.mark.real_compiler
def test_overflow_fails_only_its_own_request(llm, folder, usual_buckets):
    check_overflow_fails_only_its_own_request(llm, folder)


@pytest.mark.gpu
def test_overflow_on_gpu(llm, folder):
    check_overflow_fails_only_its_own_request(llm, folder)


def test_a_host_program_with_settings_and_threads_of_its_own(llm, tiny_folder):
    program = f"""
import threading, jax, jaxllm
jax.set_mesh(jax.make_mesh((4,), ("data",)))
for name, value in dict(
    numpy_rank_promotion="raise", numpy_dtype_promotion="strict", transfer_guard="disallow",
    threefry_partitionable=False, enable_x64=True, default_device=jax.devices()[2],
).items():
    jax.config.update("jax_" + name, value)
llm = jaxllm.LLM({str(tiny_folder)!r}, **{SMALL})
assert list(llm._engine.spec.mesh.devices) == [jax.devices()[2]]

def after_the_main_thread():
    threading.main_thread().join()
    params = jaxllm.SamplingParams(seed=1, top_p=0.9, max_tokens=8)
    print(llm.generate("Hi", params)[0].outputs[0].token_ids)

threading.Thread(target=after_the_main_thread).start()
"""
    printed = subprocess.check_output([sys.executable, "-c", program])
    expected = llm.generate("Hi", SamplingParams(seed=1, top_p=0.9, max_tokens=8))
    assert [[json.loads(printed)]] == tokens(expected)


def test_one_logit_that_is_not_a_number_fails_its_request(tmp_path):
    tensors = load_file(write_model(tmp_path, vocab_size=8192) / "model.safetensors")
    tensors["lm_head.weight"][77] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(tmp_path, **SMALL) as llm, pytest.raises(EngineError, match="not finite"):
        llm.generate([1], greedy(2))
