"""Grammars that would crash or stall a process that simply ran llguidance on them."""

import gc
import json
import os
import signal
import time
from unittest.mock import Mock

import pytest

from jaxllm import RequestError, SamplingParams
from jaxllm.sampling.grammar import matcher_host, schema_cycles
from tests.support.grammars import new_compiler
from tests.support.waiting import eventually

PAREN, A = 7, 64  # the tokens "(" and "a"


@pytest.fixture(scope="module")
def compiler(tiny_folder):
    return new_compiler(tiny_folder)


def answered(matcher):
    assert matcher.wait()
    return matcher


def rule_chain(length):
    rules = (f"r{i}: r{i + 1}" for i in range(length))
    return "\n".join(["start: r0", *rules, f'r{length}: "a"'])


def reference_chain(length, wrap=lambda reference: reference):
    links = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"grammar": rule_chain(17000)}, id="stack of rules"),
        pytest.param(
            {"json_schema": reference_chain(3500, lambda items: {"type": "array", "items": items})},
            id="stack of references",
        ),
        pytest.param({"regex": "a?" * 120000}, id="time"),
        pytest.param({"choice": [f"{i**3:x}" for i in range(20000)], "n": 1024}, id="copies"),
    ],
)
def test_what_kills_its_process_is_refused(settings, compiler):
    with pytest.raises(RequestError, match=f"{next(iter(settings))} cannot be used: it takes too"):
        compiler.compile(SamplingParams(**settings))
    assert compiler.compile(SamplingParams(regex="a")).matcher.masks[0]


def test_large_but_reasonable_grammars_pass(compiler):
    fields = {f"field{i}": {"type": "string", "maxLength": 50} for i in range(30)}
    for settings in (
        {"grammar": rule_chain(100)},
        {"json_schema": reference_chain(100)},
        {"json_schema": {"type": "object", "properties": fields}, "n": 1024},
        {"choice": [f"{i**3:x}" for i in range(20000)]},
    ):
        assert compiler.compile(SamplingParams(**settings)).matcher.masks[0]


def test_a_panic_is_an_ordinary_error(compiler):
    with pytest.raises(RequestError, match="grammar cannot be used") as caught:
        compiler.compile(SamplingParams(grammar='start: p::0\np::_: p::incr([0:64]) | "a"'))
    assert "backtrace" not in str(caught.value)


def test_no_file_is_read(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiler = new_compiler(tiny_folder)
    (tmp_path / "schema.json").write_text('{"const": 1}')
    (tmp_path / "rules.lark").write_text('A: "a"')
    schema = json.dumps({"$ref": (tmp_path / "schema.json").as_uri()})
    for settings in (
        {"json_schema": schema},
        {"grammar": f"start: %json {schema}"},
        {"grammar": "%import rules.A\nstart: A"},
    ):
        with pytest.raises(RequestError, match="cannot be used"):
            compiler.compile(SamplingParams(**settings))


def test_one_token_that_takes_minutes_fails_its_grammar_alone(compiler):
    """The last token ends 300 rules at once, and each leaves 600 parser items."""
    grammar = f"""start: p::0
p::_: "(" p::incr([0:9]) {"a? " * 600} %if lt([0:9], 300)
    | <[70]> <[71]> %if ge([0:9], 300)
a: "z"
"""
    matcher = compiler.compile(SamplingParams(grammar=grammar)).matcher
    other = compiler.compile(SamplingParams(grammar='start: "a"')).matcher
    for token_id in *[PAREN] * 300, 70:
        matcher = answered(matcher.after([token_id]))
    assert not matcher.error
    matcher = answered(matcher.after([71]))
    assert (matcher.masks, "too much time" in matcher.error) == ({}, True)
    assert answered(other.after([A])).is_complete


@pytest.mark.parametrize(("seconds", "num_masks"), [(0.02, 200), (0.3, 3)])
def test_slow_masks_use_up_a_reserve_that_outputs_share(seconds, num_masks, compiler):
    first = compiler.compile(SamplingParams(regex="a+")).matcher
    outputs = [first.for_new_output() for _ in range(200)]
    for matcher in outputs:
        matcher.resolve(({0: 0}, 0, False, "", seconds), [b"mask"])
    assert sum(not matcher.error for matcher in outputs) == num_masks
    assert bool(answered(first.after([A])).error) == (num_masks < 200)
    assert not answered(compiler.compile(SamplingParams(regex="a+")).matcher.after([A])).error


def test_the_timer_is_left_alone_only_while_the_reserve_is_full(monkeypatch):
    clock, signals = Mock(), Mock()
    monkeypatch.setattr(matcher_host, "time", clock)
    monkeypatch.setattr(matcher_host, "signal", signals)
    timer = matcher_host._CpuTimer()
    for now, left in (1, 1), (1.001, 0.999), (1.5, 0.5), (1.501, 0.524), (9, 0.99), (9.001, 0.999):
        clock.monotonic.return_value, signals.getitimer.return_value = now, (left, 0)
        timer.allow_one_call()
    allowed = [call.args[1] for call in signals.setitimer.call_args_list]
    assert allowed == pytest.approx([1, 0.525, 0.549, 1])


def test_time_off_the_cpu_is_not_charged():
    timer = matcher_host._CpuTimer()
    timer.lap()
    assert timer.spent_since(time.monotonic() - 60) < 1


def test_the_search_for_cycles_gives_up(monkeypatch):
    assert not schema_cycles.has_finite_value({"$ref": "#"})
    monkeypatch.setattr(schema_cycles, "_MAX_SECONDS", -1)
    assert schema_cycles.has_finite_value({"$ref": "#"})


def test_the_fork_server_is_replaced_if_it_dies_and_ends_with_its_compiler(tiny_folder):
    compiler = new_compiler(tiny_folder)
    first = compiler.compile(SamplingParams(grammar='start: "a"')).matcher
    compiler._pool._fork_server.process.kill()
    compiler._pool._fork_server.process.wait()
    os.kill(compiler._pool.workers[0].process.pid, signal.SIGKILL)
    assert answered(first.after([A])).is_complete
    process, threads = (
        compiler._pool._fork_server.process,
        [w.thread for w in compiler._pool.workers],
    )
    del compiler, first
    eventually(lambda: (gc.collect(), process.returncode is not None)[1], "the fork_server's end")
    eventually(lambda: not any(thread.is_alive() for thread in threads), "the threads' end")
