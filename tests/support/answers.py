"""Runs the parser of reasoning and tool calls."""

from serve.openai.dialect import TOOL_FORMATS
from serve.openai.parser import AnswerParser
from serve.openai.tools import Tool, ToolUse

THINK = "<think>", "</think>"
F = '{"name": "f", "arguments": {"a": 1}}'


def parse(pieces, tool_format, thinking="may begin"):
    tools = Tool("f", "{}", False), Tool("g", "{}", False)
    use = tool_format and ToolUse([], tools, TOOL_FORMATS[tool_format], False, False)
    parser, reasoning, content, calls = AnswerParser(THINK, thinking, use, False), "", "", {}
    for count, piece in enumerate(pieces, 1):
        parts = parser.feed(piece, count == len(pieces))
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for index, call in parts.calls.items():
            assert ("id" in call) == (index not in calls)
            name, arguments = calls.get(index) or (call["function"]["name"], "")
            calls[index] = name, arguments + call["function"]["arguments"]
    return reasoning, content, list(calls.values())
