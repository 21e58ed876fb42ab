"""The processes that run grammars: how many there are, and whom a slow or dead one affects."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock

import pytest

from jaxllm import SamplingParams
from jaxllm.engine.client import Call
from jaxllm.errors import CLOSED
from jaxllm.sampling.grammar import matcher_pool
from jaxllm.sampling.grammar.state import GrammarState
from tests.support.engines import greedy, tokens, wait_until_idle
from tests.support.grammars import VOCAB, accepts, allowed, guided_request, new_compiler
from tests.support.waiting import eventually

X, Y = 87, 88  # the tokens "x" and "y"
LONG = {"grammar": "start: /[a-k]{40}/", "seed": 3, "max_tokens": 60, "frequency_penalty": 0.5}


@pytest.fixture(scope="module")
def compiler(tiny_folder):
    return new_compiler(tiny_folder)


def pid_of(request):
    return request.grammar.matcher.job.workers[0].process.pid


@contextmanager
def frozen(pid):
    """The process is as slow as can be."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_many_requests_share_a_few_processes(compiler):
    requests = [guided_request(compiler, grammar=f'start: "x{i % 2 * i}"') for i in range(40)]
    assert all(accepts(request, f"x{i % 2 * i}") for i, request in enumerate(requests))
    fork_server = compiler._pool._fork_server.process.pid
    children = Path(f"/proc/{fork_server}/task/{fork_server}/children").read_text().split()
    assert 1 < len(children) <= 8


def test_a_grammar_is_compiled_once_and_the_caches_are_bounded(tiny_folder, monkeypatch):
    monkeypatch.setattr("jaxllm.sampling.grammar.compiler._CACHED_GRAMMARS", 3)
    monkeypatch.setattr(matcher_pool, "_GRAMMARS_A_PROCESS", 3)
    monkeypatch.setattr(matcher_pool, "MAX_PROCESSES", 1)
    compiler, compiled, encode = new_compiler(tiny_folder), [], matcher_pool._Process._encode

    def watched(self, batch):
        compilation, queries = encode(self, batch)
        compiled.extend([compilation[1][8]] if compilation else [])
        return compilation, queries

    monkeypatch.setattr(matcher_pool._Process, "_encode", watched)
    for letter in "aaabacadab":
        assert accepts(guided_request(compiler, grammar=f'start: "{letter}"'), letter)
    assert "".join(compiled) == "abcdb"
    assert len(compiler._cache) == 3


def two_guides_in_one_process(compiler):
    requests = [guided_request(compiler, regex=regex) for regex in ("x+", "xxy")]
    jobs = [request.grammar.matcher.job for request in requests]
    guides = [GrammarState(request, VOCAB) for request in requests]
    guides[0].push(X)
    jobs[1].workers[0] = jobs[0].workers[0]
    guides[1].push(X)
    return pid_of(requests[0]), *guides


def test_a_long_message_that_is_not_read_holds_nobody_up(compiler):
    large = guided_request(compiler, grammar="start: /x+/\n// " + "x" * 10**6)
    pid, _, other = two_guides_in_one_process(compiler)
    worker = next(w for w in compiler._pool.workers if w.process and w.process.pid == pid)
    worker.process._compiled.clear()
    large.grammar.matcher.job.workers[0] = worker
    with frozen(pid):
        matcher = GrammarState(large, VOCAB).look_ahead([X])
        assert not matcher.wait(0.01)
        assert other.look_ahead([X]).wait(20)
    assert matcher.wait(20) and not matcher.error


def test_an_output_leaves_a_process_that_another_holds_up(compiler):
    pid, slow, other = two_guides_in_one_process(compiler)
    with frozen(pid):
        late = slow.look_ahead([X])
        other.push(X)
        assert allowed(other).tolist() == [Y]
        assert not late.is_ready
    slow.push(X)
    assert X in allowed(slow)


def test_quick_masks_are_sent_together_and_need_no_other_thread(tiny_folder, monkeypatch):
    monkeypatch.setattr(matcher_pool, "_ATTEND_SECONDS", 60)  # on a busy machine too
    request = guided_request(new_compiler(tiny_folder), regex="x+")
    guides = [GrammarState(request, VOCAB) for _ in range(200)]
    for guide in guides:
        guide.push(X)
    workers = set(request.grammar.matcher.job.workers.values())
    eventually(lambda: all(w._wakes.empty() and not w._talking.locked() for w in workers), "rest")
    senders, send = [], matcher_pool._Process.send

    def watched(self, batches):
        senders.append(threading.current_thread())
        send(self, batches)

    monkeypatch.setattr(matcher_pool._Process, "send", watched)
    matchers = [guide.look_ahead([X]) for guide in guides]
    assert matchers[0].wait()
    assert senders == [threading.current_thread()] * len(workers)
    assert all(matcher.wait() and not matcher.error for matcher in matchers)


def test_a_late_answer_comes_with_nobody_waiting(compiler):
    pid, guide, _ = two_guides_in_one_process(compiler)
    with frozen(pid):
        late = guide.look_ahead([X])
        assert not late.wait(0)
    eventually(lambda: late.is_ready, "the answer")


def test_threads_share_processes_that_keep_dying(tiny_folder, monkeypatch):
    monkeypatch.setattr(matcher_pool, "MAX_PROCESSES", 2)
    compiler = new_compiler(tiny_folder)

    def follow(length):
        request = guided_request(compiler, regex=f"x{{{length}}}y")
        guides = [GrammarState(request, VOCAB) for _ in range(40)]
        for step in range(length):
            for guide in guides:
                guide.look_ahead([X])
            for guide in guides:
                guide.push(X)
            if length == 60 and step % 10 == 5:
                worker = request.grammar.matcher.job.workers[0]
                with worker._talking:  # a process that dies before its first answer fails a job
                    if worker.process and not worker.process.is_fresh:
                        with suppress(ProcessLookupError):
                            os.kill(worker.process.pid, signal.SIGKILL)
        return [allowed(guide).tolist() for guide in guides]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(follow, range(60, 64))) == [[[Y]] * 40] * 4


def test_outputs_outlive_their_process(compiler):
    pid, *guides = two_guides_in_one_process(compiler)
    os.kill(pid, signal.SIGKILL)
    for guide in guides:
        guide.look_ahead([X])
    for guide in guides:
        guide.push(X)
    assert (X in allowed(guides[0]), allowed(guides[1]).tolist()) == (True, [Y])


def test_an_output_that_moves_while_the_pool_closes_is_answered(tiny_folder, monkeypatch):
    compiler, place = new_compiler(tiny_folder), matcher_pool.MatcherPool.place
    pid, slow, other = two_guides_in_one_process(compiler)

    def place_and_close(pool, matcher):
        worker = place(pool, matcher)
        compiler.close()
        worker.thread.join()
        return worker

    monkeypatch.setattr(matcher_pool.MatcherPool, "place", place_and_close)
    os.kill(pid, signal.SIGSTOP)  # the pool kills it as it closes
    for matcher in slow.look_ahead([X]), other.look_ahead([X]):
        assert matcher.wait(20) and matcher.error == CLOSED


def test_a_process_that_hangs_is_replaced(compiler, monkeypatch):
    pid, guide, _ = two_guides_in_one_process(compiler)
    replace = Mock(side_effect=matcher_pool._Process.kill)

    def kill(self):
        monkeypatch.setattr(matcher_pool, "_HANG_SECONDS", 60)
        replace(self)

    monkeypatch.setattr(matcher_pool._Process, "kill", kill)
    monkeypatch.setattr(matcher_pool, "_HANG_SECONDS", 0)
    os.kill(pid, signal.SIGSTOP)
    guide.push(X)
    assert (X in allowed(guide), replace.call_count) == (True, 1)


def start_slowly(llm, params):
    """A request whose grammar has a process, the list of its updates, and what submits it."""
    [request] = llm._engine.requests.from_prompts("Hi", params)
    GrammarState(request, VOCAB).push(allowed(GrammarState(request, VOCAB))[0])
    updates = []
    call = Call(llm, lambda tagged: updates.extend(update for _, update in tagged), False)
    return request, updates, lambda: call.submit([(0, request)])


@pytest.mark.parametrize("settings", [{"n": 2}, {"beam_width": 2}], ids=str)
def test_a_slow_grammar_delays_only_its_own_request(settings, llm):
    params, others = SamplingParams(**LONG | settings), [greedy(20), greedy(20, regex="x+")]
    [expected] = llm.generate("Hi", params)
    request, updates, submit = start_slowly(llm, params)
    with frozen(pid_of(request)):
        submit()
        results = llm.generate(["Hi"] * 2, others)
        assert [len(result.outputs[0].token_ids) for result in results] == [20, 20]
        assert updates == []
    eventually(lambda: updates, "the slow request")
    assert tokens(updates) == tokens([expected])


@pytest.mark.parametrize("settings", [{}, {"beam_width": 2}], ids=str)
def test_a_request_that_waits_for_its_grammar_can_be_aborted(settings, llm):
    request, updates, submit = start_slowly(llm, SamplingParams(**LONG | settings))
    with frozen(pid_of(request)):
        submit()
        llm.generate("Hi", greedy(5))
        llm.abort(request.request_id)
        eventually(lambda: updates, "the abort")
        wait_until_idle(llm)
        with llm._engine.replicas.paused():  # as for new weights or sleep
            assert updates[0].outputs[0].finish_reason == "abort"


def test_quick_grammars_take_one_step_a_token(llm, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.loop._PATIENCE_SECONDS", 60)  # on a busy machine too
    monkeypatch.setattr("jaxllm.sampling.grammar.matcher._QUICK_SECONDS", 60)
    before = llm.stats().num_steps
    results = llm.generate(["Hi"] * 4, greedy(20, json_schema={"type": "string", "minLength": 99}))
    wait_until_idle(llm)
    assert [len(result.outputs[0].token_ids) for result in results] == [20] * 4
    assert llm.stats().num_steps - before <= 21
