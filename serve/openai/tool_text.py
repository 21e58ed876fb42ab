"""Writes tools and earlier calls into the messages, for a template that would leave them out."""

import json
from typing import Any

from serve.openai.dialect import PLAIN_JSON, Dialect, ToolFormat

type Message = dict[str, Any]


def with_tools_as_text(messages: list[Message], tools: Any, dialect: Dialect) -> list[Message]:
    """What is malformed is left as it is, to be refused with the rest of the messages."""
    style = dialect.tools or PLAIN_JSON
    if not dialect.reads("tool_calls"):
        messages = [_without_calls(message, style) for message in messages]
    if tools and messages and not dialect.reads("tools"):
        listed = json.dumps(tools, ensure_ascii=False)
        example = _spelled({"name": "NAME", "arguments": {"KEY": "VALUE"}}, style)
        text = f"You have these tools: {listed}\nTo use one, answer with nothing but: {example}\n"
        # Not in a system message of its own, which some templates refuse.
        messages = [_with_text(messages[0], before=text), *messages[1:]]
    return messages


def _without_calls(message: Message, style: ToolFormat) -> Message:
    match message:
        case {"role": "tool"}:
            return _with_text(message | {"role": "user"}, before="The tool's result:")
        case {"tool_calls": [_, *_] as calls} if all(map(_is_call, calls)):
            text = "\n".join(_spelled(call["function"], style) for call in calls)
            return _with_text(message, after=text)
    return message


def _is_call(call: object) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _spelled(function: dict[str, Any], style: ToolFormat) -> str:
    arguments = function.get("arguments") or {}
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = f'{{"name": {json.dumps(function.get("name"))}, "{style.arguments_key}": {arguments}}}'
    return call if style.is_bare else f"{style.opener}\n{call}\n{style.closer}".strip()


def _with_text(message: Message, before: str = "", after: str = "") -> Message:
    content = message.get("content") or []
    parts = content if isinstance(content, list) else [_part(content)]
    return message | {
        "content": [_part(before)] * bool(before) + parts + [_part(after)] * bool(after)
    }


def _part(text: object) -> dict[str, object]:
    return {"type": "text", "text": text}
