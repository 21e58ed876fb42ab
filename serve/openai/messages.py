"""Renders a request's messages, tools and template variables into a prompt."""

import inspect
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.formats import ChatFormat
from jaxllm.inputs.chat.messages import ROLES
from jaxllm.inputs.chat.template import ChatPrompt, ChatTemplate
from jaxllm.inputs.chat.tools import ToolUse, read_tool_use
from jaxllm.inputs.openai_request import Fields
from serve.http.bodies import dumps
from serve.limits import MAX_TEMPLATE_WORK
from serve.service import Service

_check = Checks(RequestError)
_SWITCHES = ("add_generation_prompt", "continue_final_message")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")


def chat_template(service: Service) -> ChatTemplate | None:
    if service.model.tokenizer is None:
        return None
    return ChatTemplate(
        service.model.tokenizer,
        reads_images=service.model.reads_images,
        tool_format=service.settings.tool_format,
        reasoning=service.settings.reasoning,
    )


def required_template(template: ChatTemplate | None) -> ChatTemplate:
    if template is None:
        raise RequestError.about("messages", "needs a tokenizer, and this model has none")
    if not template.format.source:
        raise RequestError.about(
            "messages:", "this model has no chat template; use /v1/completions"
        )
    return template


def read_tools(body: Fields) -> ToolUse | None:
    tools = body.take("tools")
    return read_tool_use(tools, body.take("tool_choice"), body.take("parallel_tool_calls"))


def read_prompt(
    body: Fields, template: ChatTemplate, use: ToolUse | None, max_tokens: int
) -> ChatPrompt:
    if not isinstance(messages := body.take("messages"), list):
        _check.refuse("messages", "a list of at least one message", messages)
    variables = _template_variables(body, template.format, template.tokenizer.pretrained)
    if len(messages) * len(dumps([use and use.shown, variables])) > MAX_TEMPLATE_WORK:
        raise RequestError.about(
            "messages",
            "times the bytes of tools and chat_template_kwargs are more than the limit "
            f"of {MAX_TEMPLATE_WORK}",
        )
    for at, message in enumerate(messages):
        _check_message(f"messages[{at}]", message)
    return template.render(messages, use, variables, max_tokens)


def _check_message(path: str, message: object) -> None:
    """Applies the checks in which this protocol is stricter than `LLM.chat`."""
    if not isinstance(message, dict):
        _check.refuse(path, "an object with a role and content", message)
    role = message.get("role")
    _check.choice(f"{path}.role", role[:50].lower() if isinstance(role, str) else role, ROLES)
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        match part:
            case {"image_url": {"detail": detail}} if detail not in (None, "auto", "high"):
                _check.refuse(f"{path}: an image's detail", "auto or high", detail)


def _template_variables(body: Fields, model: ChatFormat, pretrained: Any) -> dict[str, Any]:
    variables = body.take("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        _check.refuse("chat_template_kwargs", "an object", variables)
    # These keys would be taken as arguments, and `chat_template` would run a client's template.
    reserved = inspect.signature(pretrained.apply_chat_template).parameters.keys()
    if refused := (variables.keys() & {*reserved, "messages"}) - {*_SWITCHES, "documents"}:
        raise RequestError.about(f"chat_template_kwargs.{refused.pop()}:", "not supported")
    for name in _SWITCHES:
        if (value := body.take(name, variables.get(name))) is not None:
            variables[name] = _check.flag(name, value)
    if (effort := body.take("reasoning_effort")) is not None:
        _check.choice("reasoning_effort", effort, EFFORTS)
        if model.reads("reasoning_effort"):
            variables["reasoning_effort"] = effort
        elif effort == "none" and (model.thinking_switch or not model.reasoning):
            variables[model.thinking_switch or "enable_thinking"] = False
        else:
            raise RequestError.about(
                "reasoning_effort:", f"this model's chat template has no {effort!r}"
            )
    return variables
