"""Grammars that would crash or stall a process that simply ran llguidance on them."""

import gc
import itertools
import json

import pytest

from jaxllm import RequestError, SamplingParams
from jaxllm.frontend import matcher_host, schema_cycles
from jaxllm.frontend.grammar import GrammarCompiler
from jaxllm.frontend.tokenizer import Tokenizer

PAREN = 7  # the token "("


def new_compiler(folder):
    return GrammarCompiler(Tokenizer.load(folder), 320, frozenset({297}))


@pytest.fixture(scope="module")
def compiler(tiny_folder):
    return new_compiler(tiny_folder)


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
    assert compiler.compile(SamplingParams(regex="a")).matcher.mask()


def test_large_but_reasonable_grammars_pass(compiler):
    fields = {f"field{i}": {"type": "string", "maxLength": 50} for i in range(30)}
    for settings in (
        {"grammar": rule_chain(100)},
        {"json_schema": reference_chain(100)},
        {"json_schema": {"type": "object", "properties": fields}, "n": 1024},
        {"choice": [f"{i**3:x}" for i in range(20000)]},
    ):
        assert compiler.compile(SamplingParams(**settings)).matcher.mask()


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
    matcher.consume(*[PAREN] * 300, 70)
    assert not matcher.error
    matcher.consume(71)
    assert (matcher.mask(), "too much time" in matcher.error) == (None, True)
    assert other.mask()


@pytest.mark.parametrize(("seconds", "num_masks"), [(0.02, 200), (0.3, 3)])
def test_slow_masks_use_up_a_reserve_that_copies_share(seconds, num_masks, compiler, monkeypatch):
    matcher = compiler.compile(SamplingParams(regex="a+")).matcher
    copies = [matcher.copy() for _ in range(200)]
    monkeypatch.setattr(matcher_host.time, "thread_time", itertools.count(0, seconds).__next__)
    assert sum(copy.mask() is not None for copy in copies) == num_masks
    assert bool(matcher.error) == (num_masks < 200)


def test_the_search_for_cycles_gives_up(monkeypatch):
    assert not schema_cycles.has_finite_value({"$ref": "#"})
    monkeypatch.setattr(schema_cycles, "_MAX_SECONDS", -1)
    assert schema_cycles.has_finite_value({"$ref": "#"})


def test_the_launcher_is_replaced_if_it_dies_and_ends_with_its_compiler(tiny_folder):
    compiler, params = new_compiler(tiny_folder), SamplingParams(grammar='start: "a"')
    first = compiler.compile(params).matcher
    compiler._launcher.process.kill()
    compiler._launcher.process.wait()
    assert compiler.compile(params).matcher.mask() == first.mask()
    process = compiler._launcher.process
    del compiler
    gc.collect()
    assert process.returncode is not None
