import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.inputs.chat.formats import HARMONY, TOOL_FORMATS
from jaxllm.inputs.chat.spelling import spell_calls
from tests.support.answers import THINK, F, parse
from tests.support.limits import at_most
from tests.support.mutations import ANY_JSON

FRAGMENTS = [*THINK.marks, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
FRAGMENTS += ["<|python_tag|>", F, "<tool_call>f<arg_key>", "</arg_key><arg_value>"]
FRAGMENTS += ['{"name": "f"', '"arguments":', *'{}[],;:"\\<f \n']


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.sampled_from(list(TOOL_FORMATS)),
)
def test_any_text_parses_alike_whole_or_letter_by_letter(text, tool_format):
    reasoning, content, calls = parse([text], tool_format)
    assert parse([*text, ""], tool_format) == (reasoning, content, calls)
    assert content == text or calls or text.lstrip().startswith("<think>")


LITERALS = ["f(a=", "call:f{a:", '<|"|>', "1", "None", "b=", "b:", "\\u00", *"(){}[],'\"\\ <"]

GLM = "glm", "f<arg_key>a</arg_key><arg_value>", "</arg_value>"


@settings(max_examples=200)
@given(
    st.sampled_from([("olmo3", "f(a=", ")"), ("gemma4", "call:f{a:", "}"), GLM]),
    st.lists(st.sampled_from(LITERALS), max_size=6).map("".join),
)
def test_any_keyword_call_gives_json_or_stays_text(call, value):
    tool_format, begin, end = call
    text = TOOL_FORMATS[tool_format].opener + begin + value + end
    _, content, calls = whole = parse([text], tool_format)
    assert parse([*text, ""], tool_format) == whole
    assert "a" in json.loads(calls[0][1]) if calls else content == text


HEADER_WORDS = ["assistant", "analysis", "commentary", "final", " to=functions.f", " to=python"]
HEADER_WORDS += [*HARMONY.marks, " json", '{"a": 1}', " Text", *'{"? \n']


@settings(max_examples=300)
@given(st.lists(st.sampled_from(HEADER_WORDS), max_size=12), st.sampled_from(["stop", "length"]))
def test_any_harmony_keeps_its_text_and_shows_no_mark(words, reason):
    text = "".join(words)
    reasoning, content, _ = whole = parse([text], "harmony", finish_reason=reason)
    assert parse([*text, ""], "harmony", finish_reason=reason) == whole
    assert "<|" not in reasoning + content
    assert str(whole).count("Text") == text.count("Text")


SPELLINGS = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls),
    "llama3": lambda calls: "; ".join(calls),
    "mistral": lambda calls: f"[TOOL_CALLS][{', '.join(calls)}]",
}
ARGUMENTS = st.dictionaries(
    st.sampled_from(FRAGMENTS), ANY_JSON | st.sampled_from(FRAGMENTS), max_size=3
)


@given(
    st.lists(st.tuples(st.sampled_from("fg"), ARGUMENTS), min_size=1, max_size=3),
    st.sampled_from(list(SPELLINGS)),
    st.sampled_from([None, 2]),
    st.integers(1, 30),
)
def test_any_calls_come_back_as_they_were_written(calls, tool_format, indent, size):
    spelled = [json.dumps({"name": n, "arguments": a}, indent=indent) for n, a in calls]
    text = SPELLINGS[tool_format](spelled)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    _, content, found = parse(pieces, tool_format)
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@given(
    st.lists(st.tuples(st.sampled_from("fg"), ARGUMENTS), min_size=1, max_size=3),
    st.sampled_from([name for name in TOOL_FORMATS if name != "glm"]),  # which needs a schema
)
def test_calls_that_are_written_into_a_prompt_can_be_read(calls, tool_format):
    text = spell_calls([{"name": n, "arguments": a} for n, a in calls], TOOL_FORMATS[tool_format])
    _, content, found = parse([*text, ""], tool_format)
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@pytest.mark.parametrize(
    ("tool_format", "loop"),
    [
        ("mistral", '[TOOL_CALLS]{"a":['),
        ("hermes", '<tool_call>{"\\"":["\\"'),
        ("hermes", "<tool_call>"),
        ("llama3", '{"parameters":['),
        ("granite3", '<tool_call>[{"a":['),
        ("olmo3", "<function_calls>f(a='''\\"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>'),
        ("glm", "<tool_call>f<arg_key>a</arg_key><arg_value>"),
        ("glm", "<tool_call>f<arg_key>"),
        ("deepseek_v31", "".join(TOOL_FORMATS["deepseek_v31"].marks)),
    ],
)
def test_a_model_that_loops_costs_no_more_than_its_length(tool_format, loop):
    text = loop * 300
    with at_most(lines=200 * len(text), megabytes=1):
        assert parse([text], tool_format) == ("", text, [])


@pytest.mark.parametrize("loop", ["<|channel|>commentary?", "<|end|>", " to=functions.json", "? "])
def test_a_harmony_header_that_loops_costs_no_more_than_its_length(loop):
    text = f"<|channel|>{loop * 1000}<|end|><|channel|>final<|message|>Yes"
    with at_most(lines=200 * len(text), megabytes=1):
        assert parse([text], "harmony")[1].endswith("Yes")


def test_arguments_that_nest_without_end_stay_text():
    text = "<function_calls>f(a=" + "[" * 5000
    assert parse([text], "olmo3") == ("", text, [])


def test_short_misses_never_hide_a_call():
    prose = "Write <tool_call> first. " * 100
    assert parse([f"{prose}<tool_call>{F}"], "hermes") == ("", prose.rstrip(), [("f", '{"a": 1}')])
