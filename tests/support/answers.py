"""Runs the parser of reasoning and tool calls."""

from jaxllm.inputs.chat.formats import PLAIN_JSON, TOOL_FORMATS, ReasoningFormat
from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.tools import Tool, ToolUse

THINK = ReasoningFormat("<think>", "</think>")
F = '{"name": "f", "arguments": {"a": 1}}'


def parse(pieces, tool_format, thinking="may begin", finish_reason="stop", marks=THINK):
    tools = Tool("f", "{}", False), Tool("g", "{}", False)
    use, style = tool_format and ToolUse([], tools), TOOL_FORMATS.get(tool_format, PLAIN_JSON)
    parser = AnswerParser(AnswerFormat(marks, thinking, use, style))
    reasoning, content, calls = "", "", {}
    for count, piece in enumerate(pieces, 1):
        parts = parser.feed(piece, finish_reason if count == len(pieces) else None)
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for index, call in parts.calls.items():
            assert ("id" in call) == (index not in calls)
            name, arguments = calls.get(index) or (call["function"]["name"], "")
            calls[index] = name, arguments + call["function"]["arguments"]
    return reasoning, content, list(calls.values())
