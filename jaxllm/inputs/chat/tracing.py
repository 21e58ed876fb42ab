"""Finds the parts of a conversation that a chat template leaves out.

A template is a program, so the only way to know is to run it. A copy of the conversation gets a
numbered tag in every text, call, tool and document, and a tag that does not come out was dropped.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from jaxllm.inputs.chat.messages import Message, has_text, text_part
from jaxllm.inputs.chat.rewrites import Chat
from jaxllm.inputs.chat.tools import function_of

_TAG = f"t{secrets.token_hex(4)}x"
_TAGS = re.compile(rf"{_TAG}(\d+)x", re.IGNORECASE)


def untagged(text: str) -> str:
    return _TAGS.sub("", text)


class Tracer:
    def __init__(self, chat: Chat) -> None:
        self._names: list[str] = []  # of the tagged parts, as an error calls them
        messages = [self._message(f"messages[{at}]", m) for at, m in enumerate(chat.messages)]
        tools = chat.tools and [self._tool(f"tools[{at}]", t) for at, t in enumerate(chat.tools)]
        documents = chat.documents
        if isinstance(documents, list):
            documents = [self._document(f"documents[{at}]", d) for at, d in enumerate(documents)]
        self.tagged = Chat(messages, tools, documents)

    def missing_from(self, rendered: str) -> set[int]:
        return set(range(len(self._names))).difference(map(int, _TAGS.findall(rendered)))

    def name(self, number: int) -> str:
        return self._names[number]

    def _tag(self, name: str) -> str:
        self._names.append(name)
        return f"{_TAG}{len(self._names) - 1}x"

    def _message(self, name: str, message: Message) -> Message:
        """Tags the end of each text, since templates rightly drop reasoning at the start."""
        where, tagged = f"{name} (role {message['role'][:50]!r})", dict(message)
        tagged["content"] = [
            text_part(part["text"] + self._tag(where)) if has_text(part) else part
            for part in message["content"]
        ]
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [self._call(f"{name}.tool_calls", call) for call in calls]
        return tagged

    def _call(self, name: str, call: dict[str, Any]) -> dict[str, Any]:
        arguments, tag = call["function"]["arguments"], self._tag(name)
        arguments = arguments | {tag: "a"} if isinstance(arguments, dict) else f"{arguments}{tag}"
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _tool(self, name: str, tool: dict[str, Any]) -> dict[str, Any]:
        function = function_of(tool)
        function = function | {"name": function["name"] + self._tag(name)}
        return tool | {"function": function} if "function" in tool else function

    def _document(self, name: str, document: object) -> object:
        """Tags every text of a document: templates read different keys, so any one counts."""
        if not isinstance(document, Mapping):
            return document
        tag = self._tag(f"chat_template_kwargs.{name}")
        return {key: v + tag if isinstance(v, str) else v for key, v in document.items()}
