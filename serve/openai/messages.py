"""From a request's messages to a prompt."""

import inspect
from typing import Any, NamedTuple

from jaxllm.frontend import chat
from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError
from serve.http.bodies import dumps
from serve.limits import MAX_TEMPLATE_WORK
from serve.openai.dialect import Dialect, Thinking
from serve.openai.fields import Fields
from serve.openai.tool_text import fit_to_template
from serve.service import Service

_check = Checks(RequestError)
# A template would drop a message of any other role without a word.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SWITCHES = ("add_generation_prompt", "continue_final_message")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    images: list[object]
    thinking: Thinking


def read_prompt(
    body: Fields, service: Service, dialect: Dialect, tools: Any, max_tokens: int
) -> ChatPrompt:
    tokenizer, messages = service.tokenizer("messages"), body.take("messages")
    if not dialect.template:
        raise RequestError("messages: this model has no chat template; use /v1/completions")
    if not isinstance(messages, list):
        _check.refuse("messages", "a list of at least one message", messages)
    variables = _template_variables(body, dialect, tokenizer.pretrained)
    if len(messages) * len(dumps([tools, variables])) > MAX_TEMPLATE_WORK:
        raise RequestError("messages are too many for tools and chat_template_kwargs of this size")
    messages = [_message(f"messages[{at}]", each, dialect) for at, each in enumerate(messages)]
    text, ids, images = chat.render(
        tokenizer,
        fit_to_template(messages, tools, dialect),
        tools,
        variables,
        reads_images=service.model.reads_images,
        max_tokens=max_tokens,
    )
    continued = str(messages[-1].get("content")) if variables.get(_SWITCHES[1]) else None
    return ChatPrompt(ids, images, dialect.thinking_after(text, continued))


def _message(path: str, given: object, dialect: Dialect) -> dict[str, Any]:
    if not isinstance(given, dict):
        _check.refuse(path, "an object with a role and content", given)
    message = dict(given)
    role = _check.choice(f"{path}.role", message.get("role"), _ROLES)
    if role == "developer" and not dialect.reads(role):
        message["role"] = "system"
    if message.get("reasoning_content") is None:
        message["reasoning_content"] = message.get("reasoning")
    for key in "audio", "function_call":
        if message.get(key) is not None:
            raise RequestError(f"{path}.{key}: not supported")
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        match part:
            case {"image_url": {"detail": detail}} if detail not in (None, "auto", "high"):
                _check.refuse(f"{path}: an image's detail", "auto or high", detail)
    return message


def _template_variables(body: Fields, dialect: Dialect, pretrained: Any) -> dict[str, Any]:
    variables = body.take("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        _check.refuse("chat_template_kwargs", "an object", variables)
    # The others are not for the template. One of them would run a client's own.
    reserved = inspect.signature(pretrained.apply_chat_template).parameters.keys()
    if refused := (variables.keys() & {*reserved, "messages"}) - {*_SWITCHES, "documents"}:
        raise RequestError(f"chat_template_kwargs.{refused.pop()}: not supported")
    for name in _SWITCHES:
        if (value := body.take(name, variables.get(name))) is not None:
            variables[name] = _check.flag(name, value)
    if (effort := body.take("reasoning_effort")) is not None:
        _check.choice("reasoning_effort", effort, _EFFORTS)
        if dialect.reads("reasoning_effort"):
            variables["reasoning_effort"] = effort
        elif effort == "none" and (dialect.reads("enable_thinking") or not dialect.reasoning):
            variables["enable_thinking"] = False
        else:
            raise RequestError(f"reasoning_effort: this model's chat template has no {effort!r}")
    return variables
