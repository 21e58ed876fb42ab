import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.inputs.chat.formats import HARMONY, TOOL_FORMATS
from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.spelling import spell_calls
from jaxllm.inputs.chat.tools import Tool, ToolUse
from tests.support.answers import THINK, F, parse
from tests.support.limits import at_most
from tests.support.mutations import ANY_JSON

FRAGMENTS = [*THINK.marks, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
FRAGMENTS += ["<|python_tag|>", F, "<tool_call>f<arg_key>", "</arg_key><arg_value>"]
FRAGMENTS += ["<function=f>", "<parameter=a>", "</parameter>", "</function>"]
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
XML = "qwen3_xml", "<function=f><parameter=a>", "</parameter></function>"


@settings(max_examples=200)
@given(
    st.sampled_from([("olmo3", "f(a=", ")"), ("gemma4", "call:f{a:", "}"), GLM, XML]),
    st.lists(st.sampled_from(LITERALS), max_size=6).map("".join),
)
def test_any_keyword_call_gives_json_or_stays_text(call, value):
    tool_format, begin, end = call
    text = TOOL_FORMATS[tool_format].opener + begin + value + end
    _, content, calls = whole = parse([text], tool_format)
    assert parse([*text, ""], tool_format) == whole
    assert "a" in json.loads(calls[0][1]) if calls else content == text


XML_PIECES = ["<tool_call>\n<function=f>\n", "<parameter=a>\n", "<parameter=b>", "\n</parameter>\n"]
XML_PIECES += ["</function>\n</tool_call>", "<function=f>", "</think>", "Text", "\n", "<"]
XML_PIECES += TOOL_FORMATS["qwen3_xml"].marks
STRINGS = json.dumps({"properties": {"a": {"type": "string"}, "b": {"type": "string"}}})


def parse_xml(pieces, thinking, reason):
    """Parses with a tool whose parameters are strings."""
    use = ToolUse([], (Tool("f", STRINGS, False),))
    parser = AnswerParser(AnswerFormat(THINK, thinking, use, TOOL_FORMATS["qwen3_xml"]))
    parts = [*(parser.feed(piece, None) for piece in pieces), parser.feed("", reason)]
    functions = [call["function"] for part in parts for call in part.calls.values()]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(XML_PIECES), max_size=10).map("".join),
    st.sampled_from(["", "".join(XML_PIECES[:2])]),
    st.sampled_from(["has begun", "is over"]),
    st.sampled_from(["stop", "length"]),
)
def test_any_xml_parses_alike_and_keeps_its_text(rest, start, thinking, reason):
    text = start + rest
    whole = parse_xml([text], thinking, reason)
    assert parse_xml(text, thinking, reason) == whole
    # A parameter that is given twice keeps its last value.
    keys = re.findall("<parameter=([^<>]*)>", text)
    if len(keys) == len(set(keys)):
        assert str(whole).count("Text") == text.count("Text")


PIECES = st.sampled_from([*"\n <1", "true", "None", "[]", "</function>", "<tool_call>"])
TEXTS = st.lists(PIECES, max_size=8).map("".join) | st.text(max_size=8)


@given(st.dictionaries(st.sampled_from("ab"), TEXTS))
def test_any_string_comes_back_from_xml(arguments):
    text = spell_calls([{"name": "f", "arguments": arguments}], TOOL_FORMATS["qwen3_xml"])
    assert parse_xml(text, "is over", "stop") == ("", "", [("f", arguments)])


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
    st.sampled_from(sorted(TOOL_FORMATS.keys() - {"glm", "qwen3_xml"})),  # which need a schema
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
        ("qwen3_xml", "<tool_call><function=f><parameter=a>"),
        ("qwen3_xml", "<function=f>\n<parameter=a>\n</parameter>."),
        ("qwen3_xml", "<function=f><parameter="),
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
