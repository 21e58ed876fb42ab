"""Checks messages, and brings them from OpenAI's form into the one that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import PromptTooLongError, RequestError

type Conversation = Sequence[Mapping[str, Any]]
# Its content is always a list of parts. `tool_calls` is there only if it has any.
type Message = dict[str, Any]
type Part = dict[str, str]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_TOOL_ROLES = ("ipython", "function")  # Llama's and OpenAI's older names
_IMAGE_TYPES = ("image", "image_url", "image_pil")
_IMAGE_KEYS = (*_IMAGE_TYPES, "url", "path")
# Far more than fits, since templates drop the reasoning of earlier turns.
_CHARACTERS_A_TOKEN, _MIN_CHARACTERS, _MIN_VALUES = 32, 2**22, 2**18
_check = Checks(RequestError)


def split_conversations(messages: object) -> list[Any]:
    """Returns one conversation, or a list of them, as a list of them."""
    if not isinstance(messages, list | tuple) or not messages:
        _check.refuse("messages", "a list of messages, or a list of such lists", messages)
    return list(messages) if isinstance(messages[0], list | tuple) else [messages]


def read_messages(given: object, reads_images: bool) -> tuple[list[Message], list[object]]:
    """Returns the messages, and the images taken out of them, which are not decoded yet."""
    if not isinstance(given, list | tuple) or not given:
        _check.refuse("messages", "a list of at least one message", given)
    images: list[object] | None = [] if reads_images else None
    messages = [_message(f"messages[{at}]", each, images) for at, each in enumerate(given)]
    return messages, images or []


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def has_text(part: Part) -> bool:
    """Whether a part has text. White space does not count, since templates trim it."""
    return bool(part.get("text", "").strip())


def join_texts(parts: list[Part], separator: str) -> list[Part]:
    """Makes one part of each run of texts."""
    joined: list[Part] = []
    for is_text, group in groupby(parts, lambda part: "text" in part):
        run = list(group)
        joined += [text_part(separator.join(part["text"] for part in run))] if is_text else run
    return joined


def check_size(given: object, max_tokens: int) -> None:
    """Refuses messages and tools that are far too large for the context, before any work is
    done on them. Images do not count."""
    characters = max(_MIN_CHARACTERS, _CHARACTERS_A_TOKEN * max_tokens)
    values, todo = max(_MIN_VALUES, 2 * max_tokens), [given]
    while todo and characters >= 0 and values >= 0:
        value, values = todo.pop(), values - 1
        if isinstance(value, str):
            characters -= len(value)
        elif isinstance(value, list | tuple):
            todo += value
        elif isinstance(value, Mapping):
            is_image = value.get("type") in _IMAGE_TYPES
            for key, item in value.items():
                is_picture = is_image and key in _IMAGE_KEYS and _is_data_url(_located(item))
                todo += [key] if is_picture else [key, item]
            if isinstance(arguments := value.get("arguments"), str):  # they will be parsed
                values -= sum(map(arguments.count, ",[{"))
    if characters < 0 or values < 0:
        raise PromptTooLongError.of("messages", None, max_tokens)


def _message(name: str, given: object, images: list[object] | None) -> Message:
    if not isinstance(given, Mapping):
        _check.refuse(name, "a dict with a role and content", given)
    message = {key: value for key, value in given.items() if value is not None}
    role = _check.text(f"{name}.role", message.get("role"))
    if (usual := role.strip().lower()) in ROLES:
        message["role"] = "tool" if usual in _TOOL_ROLES else usual
    for key in "audio", "function_call":
        if key in message:
            raise RequestError.about(f"{name}.{key}:", "not supported")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])

    content = message.get("content")
    if message["role"] == "assistant" and content in (None, ""):
        content = message.get("refusal", "")
    if not isinstance(content, list | tuple):
        content = [text_part(_check.text(f"{name}.content", content))]
    parts = [_part(f"{name}.content[{at}]", part, images) for at, part in enumerate(content)]
    # Kept apart, two texts could each hold half of a special token for the template to join.
    message["content"] = join_texts(parts, "\n" if images is None else "")

    calls = message.pop("tool_calls", [])  # templates test for the key
    if not isinstance(calls, list | tuple):
        _check.refuse(f"{name}.tool_calls", "a list", calls)
    if calls:
        message["tool_calls"] = [_call(f"{name}.tool_calls[{i}]", c) for i, c in enumerate(calls)]
    return message


def _part(name: str, part: object, images: list[object] | None) -> Part:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if images is None and kind not in ("text", "refusal"):
        _check.refuse(name, "text parts only, since this model reads only text", part)
    if not isinstance(part, Mapping):
        _check.refuse(name, "a dict with a type", part)
    if kind in ("text", "refusal"):
        return text_part(_check.text(f"{name}.{kind}", part.get(kind)))
    _check.choice(f"{name}.type", kind, ("text", *_IMAGE_TYPES))
    assert images is not None
    images.append(_image(name, part))
    return {"type": "image"}


def _image(name: str, part: Mapping[str, object]) -> object:
    given = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
    if len(given) != 1:
        raise RequestError.about(
            name, f"must have its image under just one of {', '.join(_IMAGE_KEYS)}"
        )
    image = _located(given[0])
    # Messages may come from a server's clients, who must not read its files. JSON has no Path.
    if isinstance(image, str) and not _is_data_url(image):
        raise RequestError.about(
            f"{name}:",
            "in a message, an image that is a string must be a data: URL. Web addresses "
            "are never fetched, and a file must be given as a pathlib.Path",
        )
    return image


def _located(image: object) -> object:
    return image.get("url") if isinstance(image, Mapping) else image


def _is_data_url(value: object) -> bool:
    return isinstance(value, str) and value[:5].lower() == "data:"


def _call(name: str, call: object) -> dict[str, Any]:
    """Normalises a tool call, which may also be its function alone, as `transformers` allows."""
    if not isinstance(call, Mapping):
        _check.refuse(name, "a dict with a function", call)
    function = call.get("function", {key: call.get(key) for key in ("name", "arguments")})
    if not isinstance(function, Mapping):
        _check.refuse(f"{name}.function", "a dict with a name and arguments", function)
    _check.text(f"{name}.function.name", function.get("name"))
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's own may be cut short or broken
            arguments = json.loads(arguments)
    rest = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return rest | {"type": "function", "function": {**function, "arguments": arguments}}
