import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.inputs.chat.formats import TOOL_FORMATS
from tests.support.answers import THINK, F, parse
from tests.support.limits import at_most
from tests.support.mutations import ANY_JSON

FRAGMENTS = [*THINK, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", F]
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
    st.sampled_from(list(TOOL_FORMATS)),
    st.sampled_from([None, 2]),
    st.integers(1, 30),
)
def test_any_calls_come_back_as_they_were_written(calls, tool_format, indent, size):
    spelled = [json.dumps({"name": n, "arguments": a}, indent=indent) for n, a in calls]
    text = SPELLINGS[tool_format](spelled)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    _, content, found = parse(pieces, tool_format)
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@pytest.mark.parametrize(
    ("tool_format", "loop"),
    [
        ("mistral", '[TOOL_CALLS]{"a":['),
        ("hermes", '<tool_call>{"\\"":["\\"'),
        ("hermes", "<tool_call>"),
        ("llama3", '{"parameters":['),
    ],
)
def test_a_model_that_loops_costs_no_more_than_its_length(tool_format, loop):
    text = loop * 300
    with at_most(lines=200 * len(text), megabytes=1):
        assert parse([text], tool_format) == ("", text, [])


def test_short_misses_never_hide_a_call():
    prose = "Write <tool_call> first. " * 100
    assert parse([f"{prose}<tool_call>{F}"], "hermes") == ("", prose.rstrip(), [("f", '{"a": 1}')])
