"""What a chat template shows of a model's ways, and what is done where it has none."""

import pytest

from jaxllm.frontend import chat
from jaxllm.frontend.tokenizer import Tokenizer
from serve.openai.dialect import TOOL_FORMATS, Dialect
from serve.openai.tool_text import with_tools_as_text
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
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, template=template))
    messages = with_tools_as_text(HISTORY, TOOLS, Dialect.of(template, None, None))
    text, ids, _ = chat.render(tokenizer, messages, TOOLS, None)
    assert text == (
        '<user>You have these tools: [{"type": "function", "function": {"name": "f", '
        '"description": "Łódź"}}]\nTo use one, answer with nothing but: '
        '{"name": "NAME", "parameters": {"KEY": "VALUE"}}\n\nHi'
        '<assistant>{"name": "f", "parameters": {"a": "</s>"}}'
        "<user>The tool's result:\n5"
    )
    assert tokenizer.pretrained.eos_token_id not in ids
    assert with_tools_as_text(HISTORY, TOOLS, Dialect.of(TEMPLATE, None, None)) == HISTORY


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
