"""Translates the content blocks of Anthropic's messages into chat messages."""

from collections.abc import Iterator

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.messages import text_part
from jaxllm.inputs.openai_request import Fields
from serve.translation.request import ChatBuilder, Json, each_object

_TYPES_BY_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_FAILED = "Error:"  # a chat's tool result has no flag for this
_check = Checks(RequestError)


def add_content(chat: ChatBuilder, name: str, role: str, content: object) -> None:
    """Adds a message's blocks. They continue the last turn if that has the same role."""
    for path, kind, block in _blocks(name, content, _TYPES_BY_ROLE[role]):
        match kind:
            case "thinking":
                block.drop("signature")
                chat.add_reasoning(path, block.text("thinking"))
            case "redacted_thinking":
                block.drop("data")  # only its author can read it
            case "tool_use":
                block.drop_if("caller", {"type": "direct"})
                if not isinstance(arguments := block.take("input"), dict):
                    _check.refuse(f"{path}.input", "an object", arguments)
                chat.add_call(path, block.text("id"), block.text("name"), arguments)
            case "tool_result":
                chat.add(path, _tool_result(chat, path, block))
            case "text" if role == "assistant":
                chat.add_answer(path, block.text("text"))
            case _:
                chat.turn(path, role)["content"].append(_part(chat, path, kind, block))


def add_messages(chat: ChatBuilder, messages: object) -> None:
    for path, message in each_object("messages", messages):
        role = message.choice("role", tuple(_TYPES_BY_ROLE))
        add_content(chat, f"{path}.content", role, content := message.take("content"))
        if role == "user" and not content:  # or the answer before it would become a prefill
            chat.turn(path, role)


def _blocks(
    name: str, content: object, types: tuple[str, ...]
) -> Iterator[tuple[str, str, Fields]]:
    """Yields each block's path, type and other fields. A string is one block of text."""
    if isinstance(content, str):
        yield name, "text", Fields(name, {"text": content})
        return
    if not isinstance(content, list):
        _check.refuse(name, "a string or a list of blocks", content)
    for path, block in each_object(name, content):
        block.drop("cache_control", "citations", "parsed_output")
        yield path, block.choice("type", types), block


def _tool_result(chat: ChatBuilder, path: str, block: Fields) -> Json:
    parts: list[Json] = [text_part(_FAILED)] if block.flag("is_error") else []
    inner = _blocks(f"{path}.content", block.take("content", ""), ("text", "image"))
    parts += [_part(chat, *each) for each in inner]
    return {"role": "tool", "tool_call_id": block.text("tool_use_id"), "content": parts}


def _part(chat: ChatBuilder, path: str, kind: str, block: Fields) -> Json:
    if kind == "text":
        return text_part(block.text("text"))
    with block.nested("source") as source:
        if source.choice("type", ("base64", "url")) == "url":
            return chat.image_part(path, source.text("url"))
        media_type = source.choice("media_type", _IMAGE_TYPES)
        return chat.image_part(path, f"data:{media_type};base64,{source.text('data')}")
