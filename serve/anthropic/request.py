"""Translates a request to `/v1/messages` into a chat request."""

from typing import NamedTuple

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.messages import has_text
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.openai_request import Fields
from serve.anthropic.blocks import add_content, add_messages
from serve.field_limits import UNTRANSLATED
from serve.http.bodies import parse_unchecked
from serve.service import Service
from serve.translation.request import ChatBuilder, Json, each_object, function_tool

_NAMES = {
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
    "response_format.json_schema": "output_config.format",
    "function.name": "name",
    "function.parameters": "input_schema",
    "function.strict": "strict",
}
# These cannot change an answer.
_BOOKKEEPING = (
    *("metadata", "cache_control", "diagnostics", "service_tier", "speed", "inference_geo"),
    *("user_profile_id", "workspace_id"),
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_check = Checks(RequestError)


class MessagesRequest(NamedTuple):
    chat: ChatBuilder
    shows_thinking: bool


def translate(service: Service, template: ChatTemplate | None, data: bytes) -> MessagesRequest:
    given = parse_unchecked(data)
    service.field_limits.check_all(given.items(), messages=UNTRANSLATED)
    stops = {"stop": "stop_sequences"} if given.get("stop_sequences") is not None else {}
    with Fields("", given) as body:
        chat = ChatBuilder(service, template, body, "messages", _NAMES | stops)
        body.drop(*_BOOKKEEPING)
        body.drop_if("mcp_servers", [])
        _check_context_management(body)
        chat.set("max_tokens", body.take("max_tokens"))
        chat.set("stop", body.take("stop_sequences"))
        shows_thinking = _take_output_settings(chat, body)
        _take_tools(chat, body)
        add_content(chat, "system", "system", body.take("system") or [])
        add_messages(chat, body.take("messages"))
    _continue_prefill(chat)
    return MessagesRequest(chat, shows_thinking)


def _check_context_management(body: Fields) -> None:
    """Accepts only edits of earlier thinking, which the chat template shows or drops by itself."""
    with body.nested("context_management", {}) as management:
        for path, edit in each_object("context_management.edits", management.take("edits", [])):
            if not (kind := edit.text("type")).startswith("clear_thinking"):
                _check.refuse(f"{path}.type", "a clear_thinking edit", kind)
            edit.drop("keep")


def _take_output_settings(chat: ChatBuilder, body: Fields) -> bool:
    """Returns false if thinking is disabled."""
    with body.nested("output_config", {}) as config:
        if (effort := config.take("effort")) is not None:
            chat.set_effort(_check.choice("output_config.effort", effort, _EFFORTS))
        if (wanted := config.take("format")) is not None:
            with Fields("output_config.format", wanted) as output_format:
                kind = output_format.choice("type", ("json_schema",))
                chat.set(
                    "response_format",
                    {"type": kind, kind: {"schema": output_format.take("schema")}},
                )
    if (given := body.take("thinking")) is None:
        return True
    with Fields("thinking", given) as thinking:
        thinking.drop("budget_tokens", "display")
        is_on = thinking.choice("type", ("enabled", "adaptive", "disabled")) != "disabled"
    chat.set_thinking(is_on)
    return is_on


def _take_tools(chat: ChatBuilder, body: Fields) -> None:
    tools = []
    for path, tool in each_object("tools", body.take("tools", [])):
        if (kind := tool.take("type", "custom")) != "custom":
            _check.refuse(f"{path}.type", "custom, since this server has no built-in tools", kind)
        tool.drop("cache_control", "eager_input_streaming")
        tool.drop_if("defer_loading", False)
        tool.drop_if("allowed_callers", ["direct"])
        tool.drop_if("input_examples", [])
        tools.append(function_tool(tool, "input_schema"))
    chat.set("tools", tools)
    with body.nested("tool_choice", {"type": "auto"}) as choice:
        chat.set("parallel_tool_calls", not choice.flag("disable_parallel_tool_use"))
        if (kind := choice.choice("type", (*_CHOICES, "tool"))) == "tool":
            named: Json = {"type": "function", "function": {"name": choice.text("name")}}
            chat.set("tool_choice", named)
        else:
            chat.set("tool_choice", _CHOICES[kind])


def _continue_prefill(chat: ChatBuilder) -> None:
    """In this protocol, the answer continues a last message that is the assistant's."""
    match chat.messages:
        case [*_, {"role": "assistant", "content": parts} as last] if "tool_calls" not in last:
            if any(map(has_text, parts)):
                chat.set("continue_final_message", True)
            else:
                chat.messages.pop()
