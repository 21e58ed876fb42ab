"""Applies a chat template to a conversation."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxllm.frontend.chat_parts import split_parts
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.checks import Checks
from jaxllm.types.errors import PromptTooLongError, RequestError

type Conversation = Sequence[Mapping[str, Any]]

_check = Checks(RequestError)


def split_conversations(messages: object) -> list[Any]:
    """One conversation or a list of them, as a list of them."""
    if not isinstance(messages, list | tuple) or not messages:
        _check.refuse("messages", "a list of messages, or a list of such lists", messages)
    return list(messages) if isinstance(messages[0], list | tuple) else [messages]


def render(
    tokenizer: Tokenizer | None,
    conversation: object,
    tools: Sequence[Any] | None,
    template_kwargs: Mapping[str, Any] | None,
    *,
    reads_images: bool = False,
    max_tokens: int | None = None,
) -> tuple[str, list[int], list[object]]:
    """The prompt's text, ids and images. Only the template can write special tokens: where a
    message spells one, it stays text, so a message cannot end its own turn and begin another's.

    A text that is far beyond `max_tokens` is refused before it is encoded.
    """
    if not isinstance(conversation, list | tuple) or not conversation:
        _check.refuse("messages", "a list of at least one message", conversation)
    if not isinstance(template_kwargs, Mapping | None):
        _check.refuse("chat_template_kwargs", "a dict", template_kwargs)
    if not isinstance(tools, list | tuple | None):
        _check.refuse("tools", "a list", tools)
    extra = dict(template_kwargs or {})
    if tokenizer is None or not (tokenizer.pretrained.chat_template or "chat_template" in extra):
        raise RequestError(
            "messages: this model has no chat template; use generate, or pass one as "
            "chat_template in chat_template_kwargs"
        )
    turns = [_normalize(f"messages[{i}]", m, reads_images) for i, m in enumerate(conversation)]
    settings = {"add_generation_prompt": not extra.get("continue_final_message")} | extra
    try:
        messages, tools = _protect([[message for message, _ in turns], tools], tokenizer)
        if "documents" in settings:
            settings["documents"] = _protect(settings["documents"], tokenizer)
        text = tokenizer.pretrained.apply_chat_template(
            messages, tools=tools, tokenize=False, **settings
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise RequestError(f"messages: the chat template refused them: {error}") from error
    if max_tokens and tokenizer.is_surely_longer(_check.text("messages", text), max_tokens):
        raise PromptTooLongError.of("messages", None, max_tokens)
    text, ids = tokenizer.encode_rendered(_check.text("messages", text))
    return text, ids, [image for _, images in turns for image in images]


def _normalize(
    name: str, message: object, reads_images: bool
) -> tuple[dict[str, Any], list[object]]:
    """From OpenAI's form to the one that templates expect, and the images taken out of it."""
    if not isinstance(message, Mapping):
        _check.refuse(name, "a dict with a role and content", message)
    _check.text(f"{name}.role", message.get("role"))
    result = {key: value for key, value in message.items() if value is not None}
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None and message["role"] == "assistant":
        content = ""
    if not isinstance(content, list | tuple):
        content = [{"type": "text", "text": _check.text(f"{name}.content", content)}]
    images: list[object] = []
    if reads_images:
        result["content"], images = split_parts(f"{name}.content", content)
    else:
        result["content"] = "\n".join(_part_text(f"{name}.content", part) for part in content)
    if calls is not None:
        if not isinstance(calls, list | tuple):
            _check.refuse(f"{name}.tool_calls", "a list", calls)
        result["tool_calls"] = list(map(_parse_arguments, calls))
    if not calls:
        result.pop("tool_calls", None)  # templates test for the key
    return result, images


def _part_text(name: str, part: object) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        _check.refuse(name, "text parts only, since this model reads only text", part)
    return _check.text(name, part.get("text"))


def _parse_arguments(call: object) -> object:
    match call:
        case {"function": {"arguments": str(arguments), **function}, **rest}:
            with suppress(ValueError, RecursionError):  # a model's own may be cut short or broken
                parsed = json.loads(arguments or "{}")
                return {**rest, "function": {**function, "arguments": parsed}}
    return call


def _protect(value: Any, tokenizer: Tokenizer) -> Any:
    if isinstance(value, str):
        return tokenizer.protect(value)
    if isinstance(value, Mapping):
        return {_protect(k, tokenizer): _protect(v, tokenizer) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_protect(item, tokenizer) for item in value]
    return value
