"""Rewrites of a conversation, for chat templates that would drop or refuse a part of it.

Each returns a new `Chat`. They look only at its structure, and keep all of its text.
"""

import hashlib
import json
import re
from collections import deque
from itertools import count, groupby
from typing import Any, NamedTuple

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.formats import CHANNEL, END, MESSAGE, START, ToolFormat
from jaxllm.inputs.chat.messages import Message, Part, has_text, text_part
from jaxllm.inputs.chat.spelling import spell_calls
from jaxllm.inputs.chat.tools import function_of

_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")
_BLANK_LINE = text_part("")  # parts are joined by line breaks
_HAS_TOOLS = text_part("You are a helpful assistant with tools.")
_THEN_PREAMBLE = f"{END}{START}assistant{CHANNEL}commentary{MESSAGE}"
_check = Checks(RequestError)


class Chat(NamedTuple):
    """The user's data that a chat template receives."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    documents: Any = None


def developer_as_system(chat: Chat) -> Chat:
    system = {"role": "system"}
    messages = [m | system if m["role"] == "developer" else m for m in chat.messages]
    return chat._replace(messages=messages)


def one_system_message(chat: Chat) -> Chat:
    """Joins all system messages into one at the start."""
    parts, others = _split_off_system(chat.messages)
    first = [{"role": "system", "content": parts}] if parts else []
    return chat._replace(messages=first + others)


def system_in_user_message(chat: Chat, which: int) -> Chat:
    """Puts all system messages before the text of the first user message (0), or the last (-1)."""
    parts, messages = _split_off_system(chat.messages)
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not parts or not users:
        return chat
    user = messages[users[which]]
    messages[users[which]] = user | {"content": [*parts, _BLANK_LINE, *user["content"]]}
    return chat._replace(messages=messages)


def tools_as_text(chat: Chat, style: ToolFormat) -> Chat:
    """Lists the tools in the first message, since some templates refuse a system message."""
    if not chat.tools:
        return chat
    listed = json.dumps(chat.tools, ensure_ascii=False)
    example = spell_calls([{"name": "NAME", "arguments": {"KEY": "VALUE"}}], style)
    text = f"You have these tools: {listed}\nTo use one, answer with nothing but: {example}\n"
    first, *later = chat.messages
    first = first | {"content": [text_part(text), *first["content"]]}
    return chat._replace(messages=[first, *later], tools=None)


def tools_in_system_message(chat: Chat, key: str) -> Chat:
    """Gives the tools to the first system message, as JSON text under `key`."""
    if not chat.tools:
        return chat
    listed = json.dumps(list(map(function_of, chat.tools)), ensure_ascii=False)
    first, *later = chat.messages
    if first["role"] != "system":
        first, later = {"role": "system", "content": [_HAS_TOOLS]}, chat.messages
    return chat._replace(messages=[first | {key: listed}, *later], tools=None)


def calls_as_text(chat: Chat, style: ToolFormat, keeps_results: bool = False) -> Chat:
    """Spells calls as the model would. Unless `keeps_results`, the user reports their results."""
    messages: list[Message] = []
    for is_result, run in groupby(chat.messages, lambda message: message["role"] == "tool"):
        if is_result and not keeps_results:  # in one turn, as some templates alternate roles
            lead = text_part("The tool's result:")
            results = [part for message in run for part in (lead, *message["content"])]
            messages.append({"role": "user", "content": results})
            continue
        for message in map(dict, run):
            if calls := message.pop("tool_calls", None):
                spelled = spell_calls([call["function"] for call in calls], style)
                message["content"] = [*_said(message), text_part(spelled)]
            messages.append(message)
    return chat._replace(messages=messages)


def text_before_calls(chat: Chat) -> Chat:
    """Gives the text of a message with calls a turn of its own."""
    messages: list[Message] = []
    for message in chat.messages:
        if "tool_calls" in message and _said(message):
            messages.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": []}
        messages.append(message)
    return chat._replace(messages=messages)


def arguments_as_text(chat: Chat) -> Chat:
    """Spells the arguments of calls as JSON, for templates that join them to other text."""

    def spelled(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], str):
            return call
        text = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    messages = [
        m | {"tool_calls": list(map(spelled, m["tool_calls"]))} if "tool_calls" in m else m
        for m in chat.messages
    ]
    return chat._replace(messages=messages)


def one_call_a_turn(chat: Chat) -> Chat:
    """Gives each call its own turn, followed by its result, as Llama and gpt-oss require."""
    todo, messages = deque(chat.messages), []
    while todo:
        if len(calls := (message := todo.popleft()).get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results: list[Message] = []
        while todo and todo[0]["role"] == "tool":
            results.append(todo.popleft())
        place = {str(call.get("id")): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: place.get(str(result.get("tool_call_id")), len(calls)))
        for at, call in enumerate(calls):
            head = {"role": message["role"], "content": []} if at else message
            messages += [head | {"tool_calls": [call]}, *results[at : at + 1]]
        messages += results[len(calls) :]
    return chat._replace(messages=messages)


def with_harmony_fields(chat: Chat) -> Chat:
    """Fits reasoning, and the text beside calls, to gpt-oss's template.

    That template reads reasoning from `thinking`. Beside a call it takes either that or text, and
    drops both once a final answer follows.
    """
    roles = [None if "tool_calls" in message else message["role"] for message in chat.messages]
    last_answer = max((at for at, role in enumerate(roles) if role == "assistant"), default=-1)
    messages: list[Message] = []
    for at, message in enumerate(map(dict, chat.messages)):
        key = "thinking" if "thinking" in message else "reasoning_content"
        thinking = _check.text(f"messages[{at}].{key}", message.pop(key, ""))
        if "tool_calls" in message:
            said = message["content"] = _said(message)
            if said and at < last_answer:
                messages.append({"role": message["role"], "content": said})
                message["content"] = []
            elif said and thinking:  # the template writes this text as an analysis message
                first = text_part(thinking + _THEN_PREAMBLE + said[0].get("text", ""))
                message["content"], thinking = [first, *said[1:]], ""
        messages.append(message | {"thinking": thinking} if thinking else message)
    return chat._replace(messages=messages)


def with_harmony_tools(chat: Chat) -> Chat:
    """Gives tools what gpt-oss's template takes for granted: a `function` with a description, and
    text as the default of a parameter that has an `enum` or a `oneOf`."""
    tools = []
    for function in map(dict, map(function_of, chat.tools or ())):
        function["description"] = function.get("description") or ""
        schema = function.get("parameters") or {}
        if isinstance(properties := schema.get("properties"), dict):
            properties = {key: _with_default_as_text(each) for key, each in properties.items()}
            function["parameters"] = schema | {"properties": properties}
        tools.append({"type": "function", "function": function})
    return chat._replace(tools=tools or None)


def _with_default_as_text(schema: Any) -> Any:
    if not isinstance(schema, dict) or isinstance(default := schema.get("default", ""), str):
        return schema
    is_choice = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": json.dumps(default, ensure_ascii=False)} if is_choice else schema


def with_mistral_ids(chat: Chat) -> Chat:
    """Gives calls ids of nine letters or digits, as Mistral's templates need. A call keeps its id
    from turn to turn, so the prefix cache still hits. Results with no id answer the calls in
    order."""
    numbers, unanswered, messages = count(), deque[object](), []
    for message in map(dict, chat.messages):
        if calls := message.get("tool_calls"):
            ids = [_mistral_id(call.get("id") or next(numbers)) for call in calls]
            message["tool_calls"] = [c | {"id": i} for c, i in zip(calls, ids, strict=True)]
            unanswered = deque(ids)
        elif message["role"] == "tool":
            next_in_order = unanswered.popleft() if unanswered else None
            message["tool_call_id"] = _mistral_id(message.get("tool_call_id") or next_in_order)
        messages.append(message)
    return chat._replace(messages=messages)


def _mistral_id(given: object) -> str:
    if isinstance(given, str) and _MISTRAL_ID.fullmatch(given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _split_off_system(messages: list[Message]) -> tuple[list[Part], list[Message]]:
    is_system = ("system", "developer").__contains__
    parts = [p for m in messages if is_system(m["role"]) for p in (_BLANK_LINE, *m["content"])]
    return parts[1:], [message for message in messages if not is_system(message["role"])]


def _said(message: Message) -> list[Part]:
    return [part for part in message["content"] if "text" not in part or has_text(part)]
