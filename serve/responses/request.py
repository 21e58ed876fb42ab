"""Translates a request to `/v1/responses` into a chat request."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.openai_request import Fields
from serve.errors import ApiError
from serve.field_limits import UNTRANSLATED
from serve.http.bodies import dumps, parse_unchecked
from serve.openai.messages import EFFORTS
from serve.responses.items import add_items
from serve.responses.store import Stored
from serve.service import Service
from serve.translation.request import ChatBuilder, Json, each_object, function_tool

_NAMES = {
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
    "tool_choice.allowed_tools": "tool_choice",
    **{f"function.{key}": key for key in ("name", "parameters", "strict")},
}
# These cannot change an answer. `max_tool_calls` counts only the calls of hosted tools.
_BOOKKEEPING = (
    *("user", "safety_identifier", "metadata", "client_metadata", "service_tier", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream_options"),
)
# The fields that a response repeats, with their defaults.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "reasoning", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_LOGPROBS = "message.output_text.logprobs"
_check = Checks(RequestError)


class ResponsesRequest(NamedTuple):
    chat: ChatBuilder
    echoed: Json
    history: bytes | None  # the messages without the instructions, if they are to be stored
    num_bytes: int  # that the request holds beyond its body


def translate(
    service: Service, template: ChatTemplate | None, data: bytes, find: Callable[[str], Stored]
) -> ResponsesRequest:
    """`find` returns the client's stored response with an id."""
    given = parse_unchecked(data)
    service.field_limits.check_all(given.items(), input=UNTRANSLATED)
    with Fields("", given) as body:
        chat, num_bytes = ChatBuilder(service, template, body, "input", _NAMES), 0
        _take_settings(chat, body)
        _take_tools(chat, body)
        if instructions := body.text("instructions", ""):
            chat.add("instructions", {"role": "system", "content": instructions})
        if previous_id := body.text("previous_response_id", ""):
            num_bytes = (previous := find(previous_id)).num_bytes
            if num_bytes + len(data) > (most := service.settings.max_body_bytes):
                problem = f"and the body together are larger than the limit of {most} bytes"
                raise ApiError(413, f"previous_response_id's conversation {problem}")
            _add_history(chat, previous)
        if isinstance(items := body.take("input", []), str):
            chat.add("input", {"role": "user", "content": items})
        else:
            add_items(chat, "input", items)
        is_stored = body.flag("store", True)
    history = dumps(chat.messages[bool(instructions) :]) if is_stored else None
    echoed = _ECHOED | {name: given[name] for name in _ECHOED if given.get(name) is not None}
    return ResponsesRequest(chat, echoed, history, num_bytes + len(history or b""))


def _add_history(chat: ChatBuilder, previous: Stored) -> None:
    for message in from_json(previous.history):
        chat.add("previous_response_id", message)
    add_items(chat, "previous_response_id.output", from_json(previous.response)["output"])


def _take_settings(chat: ChatBuilder, body: Fields) -> None:
    body.drop(*_BOOKKEEPING)
    body.drop_if("background", False)
    body.drop_if("truncation", "disabled")
    body.drop_if("top_logprobs", 0)
    if not isinstance(included := body.take("include", []), list) or _LOGPROBS in included:
        _check.refuse("include", f"a list without {_LOGPROBS}", included)
    chat.set("max_tokens", body.take("max_output_tokens"))
    with body.nested("reasoning", {}) as reasoning:
        reasoning.drop("summary", "generate_summary", "context")
        reasoning.drop_if("mode", "standard")
        if (effort := reasoning.take("effort")) == "none":
            chat.set("reasoning_effort", effort)
        elif effort is not None:
            chat.set_effort(_check.choice("reasoning.effort", effort, (*EFFORTS, "max")))
            chat.set_thinking(True)
    with body.nested("text", {}) as text:
        text.drop("verbosity")
        match wanted := text.take("format"):
            case {"type": "json_schema", **named}:
                wanted = {"type": "json_schema", "json_schema": named}
        chat.set("response_format", wanted)


def _take_tools(chat: ChatBuilder, body: Fields) -> None:
    tools = []
    for path, tool in each_object("tools", body.take("tools", [])):
        if (kind := tool.take("type")) != "function":
            _check.refuse(f"{path}.type", "function, since this server runs no tools", kind)
        tool.drop("output_schema")
        tool.drop_if("defer_loading", False)
        tool.drop_if("allowed_callers", ["direct"])
        tools.append(function_tool(tool, "parameters"))
    chat.set("tools", tools)
    chat.set("parallel_tool_calls", body.take("parallel_tool_calls"))
    match choice := body.take("tool_choice"):
        case {"type": "allowed_tools", "mode": mode, "tools": list(listed)}:
            allowed = {"mode": mode, "tools": list(map(_named_tool, listed))}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
        case {}:
            choice = _named_tool(choice)
    chat.set("tool_choice", choice)


def _named_tool(choice: Any) -> Json:
    match choice:
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    return _check.refuse("tool_choice", 'a tool as {"type": "function", "name": ...}', choice)
