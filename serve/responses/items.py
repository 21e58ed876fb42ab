"""Translates the items of a Responses conversation into chat messages."""

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.messages import text_part
from jaxllm.inputs.openai_request import Fields
from serve.translation.request import ChatBuilder, Json, each_object

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_TEXT_TYPES = ("input_text", "output_text", "refusal")
_ROLES = ("user", "assistant", "system", "developer")
_check = Checks(RequestError)


def add_items(chat: ChatBuilder, name: str, items: object) -> None:
    """Adds a list of items. Those of one answer, with its reasoning and calls, make one message."""
    follows_message = True
    for path, item in each_object(name, items):
        item.drop("id", "status", "phase")
        item.drop_if("caller", {"type": "direct"})
        match kind := _check.choice(f"{path}.type", item.take("type", "message"), _ITEM_TYPES):
            case "message":
                _add_message(chat, path, item, follows_message)
            case "reasoning":
                if not (text := _reasoning(path, item)):
                    continue
                if follows_message:
                    chat.add(path, {"role": "assistant", "content": []})
                chat.add_reasoning(path, text)
            case "function_call":
                item.drop("parsed_arguments")  # the SDK's addition
                item.drop_if("async", False)
                chat.add_call(path, item.text("call_id"), item.text("name"), item.text("arguments"))
            case "function_call_output":
                item.drop("name")
                result = {"role": "tool", "tool_call_id": item.text("call_id")}
                parts = _parts(chat, f"{path}.output", item.take("output"), has_images=True)
                chat.add(path, result | {"content": parts})
        follows_message = kind == "message"


def _add_message(chat: ChatBuilder, path: str, item: Fields, is_own_turn: bool) -> None:
    role = item.choice("role", _ROLES)
    parts = _parts(chat, f"{path}.content", item.take("content"), has_images=role != "assistant")
    if role != "assistant":
        chat.add(path, {"role": role, "content": parts})
        return
    if is_own_turn:
        chat.add(path, {"role": role, "content": []})
    chat.add_answer(path, "\n".join(part["text"] for part in parts))


def _reasoning(path: str, item: Fields) -> str:
    """A summary stands in for reasoning that the client has not kept."""
    item.drop("encrypted_content")  # only another server's items have it
    texts: dict[str, list[str]] = {"content": [], "summary": []}
    for key, kind in ("content", "reasoning_text"), ("summary", "summary_text"):
        for _, part in each_object(f"{path}.{key}", item.take(key, [])):
            part.choice("type", (kind,))
            texts[key].append(part.text("text"))
    return "\n".join(texts["content"] or texts["summary"])


def _parts(chat: ChatBuilder, name: str, content: object, *, has_images: bool) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        _check.refuse(name, "a string or a list of parts", content)
    parts: list[Json] = []
    for path, part in each_object(name, content):
        part.drop("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
        kind = part.choice("type", _TEXT_TYPES + ("input_image",) * has_images)
        if kind == "input_image":
            _check.choice(
                f"{path}.detail", part.take("detail", "auto"), ("auto", "high", "original")
            )
            parts.append(chat.image_part(path, part.text("image_url")))
        else:
            parts.append(text_part(part.text("refusal" if kind == "refusal" else "text")))
    return parts
