"""What a chat template shows of a model's ways, and what is done where it has none."""

import pytest

from jaxllm.frontend import chat
from jaxllm.frontend.tokenizer import Tokenizer
from serve.openai.dialect import TOOL_FORMATS, Dialect
from serve.openai.tool_text import fit_to_template, probed
from tests.support.tokenizers import TEMPLATE, write_tokenizer

THINK = "<think>", "</think>"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Łódź"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "</s>"}'}}
HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "5"}]},
]


def test_a_template_without_tools_gets_them_as_text(tmp_path):
    template = "{% for m in messages %}{{ m.tools }}<{{ m.role }}>{{ m.content }}{% endfor %}"
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, template=template))
    dialect = probed(Dialect.of(template, None, None), tokenizer, False)
    messages = fit_to_template([*HISTORY, HISTORY[-1]], TOOLS, dialect)
    text, ids, _ = chat.render(tokenizer, messages, TOOLS, None)
    assert text == (
        '<user>You have these tools: [{"type": "function", "function": {"name": "f", '
        '"description": "Łódź"}}]\nTo use one, answer with nothing but: '
        '{"name": "NAME", "parameters": {"KEY": "VALUE"}}\n\nHi'
        '<assistant>{"name": "f", "parameters": {"a": "</s>"}}'
        "<user>The tool's result:\n5\nThe tool's result:\n5"
    )
    assert tokenizer.pretrained.eos_token_id not in ids
    tokenizer.pretrained.chat_template = TEMPLATE
    assert fit_to_template(HISTORY, TOOLS, probed(dialect, tokenizer, False)) == HISTORY


def test_llama_gets_one_call_a_turn():
    question, call, result = HISTORY
    twice = [question, call | {"tool_calls": [CALL, CALL]}, result, result]
    fitted = fit_to_template(twice, TOOLS, Dialect.of(TEMPLATE, "llama3", None))
    assert fitted == [question, call, result, call, result]


def test_a_continued_message_may_be_within_its_reasoning():
    dialect = Dialect.of("</think>", None, None)
    assert dialect.thinking_after("<think>Let me", "<think>Let me") == "has begun"
    assert dialect.thinking_after("<think>a</think>So", "<think>a</think>So") == "is over"
    assert dialect.thinking_after("Write <think> first.", None) == "may begin"


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("<tool_call> </think>", "hermes", THINK),
        ("<tool_call><function=", None, None),
        ("<|start_header_id|> ipython", "llama3", None),
        ("<|start_header_id|>", None, None),
        ({"default": "[/THINK]", "tool_use": "[TOOL_CALLS]"}, "mistral", ("[THINK]", "[/THINK]")),
        (None, None, None),
    ],
)
def test_a_template_shows_its_dialect(template, tools, reasoning):
    dialect = Dialect.of(template, None, None)
    assert (dialect.tools, dialect.reasoning) == (TOOL_FORMATS.get(tools), reasoning)
    told = Dialect.of(template, "hermes", not reasoning)
    assert (told.tools.name, told.reasoning) == ("hermes", None if reasoning else THINK)
