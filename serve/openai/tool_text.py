"""Fits tools, earlier calls and their results to a template that would drop or refuse them."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from jaxllm.frontend import chat
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.errors import RequestError
from serve.openai.dialect import PLAIN_JSON, Dialect, ToolFormat

type Message = dict[str, Any]


def probed(dialect: Dialect, tokenizer: Tokenizer, reads_images: bool) -> Dialect:
    """Finds out what the template shows, by trying it."""

    def rendered(*messages: Message) -> str:
        schema = {"type": "object", "properties": {}, "required": []}
        function = {"name": "the_tool", "description": "A tool.", "parameters": schema}
        tools = [{"type": "function", "function": function}]
        try:
            return chat.render(tokenizer, messages, tools, None, reads_images=reads_images)[0]
        except RequestError:
            return ""

    question, call_id = {"role": "user", "content": "Hi"}, "123456789"
    function = {"name": "the_tool", "arguments": {"the_argument": 1}}
    call = {
        "role": "assistant",
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    }
    result = {"role": "tool", "tool_call_id": call_id, "content": "the_result"}
    history = rendered(question, call, result)
    shows_calls = "the_argument" in history and "the_result" in history
    return replace(dialect, shows_tools="the_tool" in rendered(question), shows_calls=shows_calls)


def fit_to_template(messages: list[Message], tools: Any, dialect: Dialect) -> list[Message]:
    """What is malformed is left as it is, to be refused with the rest of the messages."""
    style = dialect.tools or PLAIN_JSON
    if not dialect.shows_calls:
        messages = list(_calls_as_text(messages, style))
    elif style.is_bare:
        messages = list(_one_call_a_turn(deque(messages)))
    if tools and messages and not dialect.shows_tools:
        listed = json.dumps(tools, ensure_ascii=False)
        example = _spelled({"name": "NAME", "arguments": {"KEY": "VALUE"}}, style)
        text = f"You have these tools: {listed}\nTo use one, answer with nothing but: {example}\n"
        # Not in a system message of its own, which some templates refuse.
        messages = [messages[0] | {"content": [_part(text), *_parts(messages[0])]}, *messages[1:]]
    return messages


def _calls_as_text(messages: list[Message], style: ToolFormat) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:  # in one turn, since some templates want the roles to alternate
            results = [
                part for each in run for part in (_part("The tool's result:"), *_parts(each))
            ]
            yield {"role": "user", "content": results}
            continue
        for message in run:
            spelled = [_part(_spelled(call["function"], style)) for call in _calls(message)]
            parts = _parts(message) + spelled
            yield message | {"content": parts, "tool_calls": None} if spelled else message


def _one_call_a_turn(messages: deque[Message]) -> Iterator[Message]:
    """Llama's templates take no more. Each call is followed by its result."""
    while messages:
        calls = _calls(message := messages.popleft())
        for call in calls[:-1]:
            yield message | {"content": None, "tool_calls": [call]}
            if messages and messages[0]["role"] == "tool":
                yield messages.popleft()
        yield message | {"tool_calls": calls[-1:]} if calls else message


def _calls(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) and all(map(_is_call, calls)) else []


def _is_call(call: object) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _spelled(function: dict[str, Any], style: ToolFormat) -> str:
    arguments = function.get("arguments") or {}
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = f'{{"name": {json.dumps(function.get("name"))}, "{style.arguments_key}": {arguments}}}'
    return call if style.is_bare else f"{style.opener}\n{call}\n{style.closer}".strip()


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or []
    return content if isinstance(content, list) else [_part(content)]


def _part(text: object) -> dict[str, object]:
    return {"type": "text", "text": text}
