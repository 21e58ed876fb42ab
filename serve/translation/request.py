"""Builds a chat request from another protocol's fields, and names those fields in its errors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError, renamed
from jaxllm.inputs.chat.messages import text_part
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.openai_request import Fields
from jaxllm.sampling_params import SamplingParams
from serve.openai.messages import required_template
from serve.service import Service

type Json = dict[str, Any]

# These protocols have one output, made of text, and their own name for its limit.
_NO_PLACE = re.compile(r"n|max_tokens|detokenize|return_.*|.*logprobs.*")
# These keep their name and meaning.
_SHARED_FIELDS = (
    *("model", "stream", "cache_salt", "request_id", "chat_template_kwargs", "structured_outputs"),
    *(field.name for field in fields(SamplingParams) if not _NO_PLACE.fullmatch(field.name)),
)
_MESSAGE_PATH = re.compile(r"messages\[(\d+)\]")
_check = Checks(RequestError)


def each_object(path: str, listed: object) -> Iterator[tuple[str, Fields]]:
    """Yields the path and the fields of each object in a list. All fields must be taken."""
    if not isinstance(listed, list):
        _check.refuse(path, "a list", listed)
    for at, value in enumerate(listed):
        with Fields(own := f"{path}[{at}]", value) as each:
            yield own, each


def function_tool(tool: Fields, schema_key: str) -> Json:
    """Makes a chat's tool of these fields, which the chat route then checks."""
    function = {"name": tool.take("name"), "description": tool.take("description")}
    function |= {"parameters": tool.take(schema_key), "strict": tool.take("strict")}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


class ChatBuilder:
    """Collects the fields of a chat request, and the place in the client's request of each."""

    def __init__(
        self,
        service: Service,
        template: ChatTemplate | None,
        body: Fields,
        conversation: str,
        names: Mapping[str, str],
    ) -> None:
        """Takes the shared fields out of `body`. `conversation` is the client's name for the
        messages, and `names` has its names for other paths of the chat request."""
        with renamed({"messages": conversation}):
            self.template = required_template(template)
        self._service = service
        self._fields = {name: v for name in _SHARED_FIELDS if (v := body.take(name)) is not None}
        self._names = dict.fromkeys(("messages", "continue_final_message"), conversation)
        self._names |= {"images": f"{conversation}: images", **names}
        self.messages: list[Json] = []  # the assistant's texts are still in pieces
        self._origins: list[str] = []  # of each message
        self.has_images = False

    def set(self, name: str, value: object) -> None:
        if value is None:
            return
        if name in self._fields:
            raise RequestError.about(f"{self._names[name]} and {name}", "exclude each other")
        self._fields[name] = value

    def set_thinking(self, is_on: bool) -> None:
        """Turns reasoning on or off, if the template has a switch for it."""
        variables = self._fields.get("chat_template_kwargs", {})
        if (switch := self.template.format.thinking_switch) and isinstance(variables, dict):
            self._fields["chat_template_kwargs"] = {switch: is_on} | variables

    def set_effort(self, effort: str) -> None:
        """Passes on an effort only if the template reads it, since agents send one to any model."""
        if self.template.format.reads("reasoning_effort"):
            self.set("reasoning_effort", "xhigh" if effort == "max" else effort)

    def add(self, origin: str, message: Json) -> None:
        self.messages.append(message)
        self._origins.append(origin)

    def turn(self, origin: str, role: str) -> Json:
        """Returns the last message if it has this role, and otherwise adds an empty one."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.add(origin, {"role": role, "content": []})
        return self.messages[-1]

    def add_answer(self, origin: str, text: str) -> None:
        """Continues the assistant's text, which a tool call may have interrupted."""
        self.turn(origin, "assistant")["content"].append(text_part(text))

    def add_reasoning(self, origin: str, text: str) -> None:
        if text:
            self.turn(origin, "assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, origin: str, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self.turn(origin, "assistant").setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def image_part(self, origin: str, url: str) -> Json:
        if not self._service.model.reads_images:
            raise RequestError.about(origin, "is an image, and this model reads only text")
        if url[:5].lower() != "data:":
            _check.refuse(origin, "an image as a data: URL, since none is fetched", url[:100])
        self.has_images = True
        return {"type": "image_url", "image_url": {"url": url}}

    def build(self) -> Json:
        """Returns the chat request, after the size checks that one from a client would get."""
        if not self.messages:
            raise RequestError.about("messages", "must have at least one message")
        messages = [_joined(m) if m["role"] == "assistant" else m for m in self.messages]
        self._service.field_limits.check("messages", messages)
        return self._fields | {"messages": messages, "n": 1}

    @contextmanager
    def own_names(self) -> Iterator[None]:
        """Makes an error about the chat request name the client's field instead."""
        try:
            yield
        except RequestError as error:
            raise error.with_path(self._own_path) from None

    def _own_path(self, path: str) -> str:
        if found := _MESSAGE_PATH.match(path):
            return self._origins[int(found[1])] + ":" * path.endswith(":")
        names = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        head, colon, rest = path.partition(":")
        head = re.sub(rf"(?<!\w\.)\b({names})\b", lambda name: self._names[name[0]], head)
        return head + colon + rest


def _joined(answer: Json) -> Json:
    whole = answer | {"content": "".join(part["text"] for part in answer["content"])}
    if pieces := answer.get("reasoning_content"):
        whole["reasoning_content"] = "".join(pieces)
    return whole
