"""Collects an answer's reasoning, content and tool calls as a parser finds them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from jaxllm.inputs.chat.formats import ToolFormat
from jaxllm.inputs.chat.scanner import Scanner, Waits
from jaxllm.inputs.chat.tools import ToolUse

type Place = Literal["reasoning", "content"] | int  # or the arguments of the call with this index


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: dict[int, dict[str, Any]] = field(default_factory=dict)  # as in a chunk, by index
    in_order: list[tuple[Place, str]] = field(default_factory=list)  # the same texts, as written


class PartsWriter:
    def __init__(self, style: ToolFormat) -> None:
        self.num_calls = 0
        self.is_in_call = False
        self._is_dropping = self._has_content = False
        self._gap = ""  # the white space around calls, in case there is content on both sides
        self._style, self._parts = style, Parts()

    def take(self) -> Parts:
        """Returns what has been added since the last time."""
        parts, self._parts = self._parts, Parts()
        return parts

    def end_calls(self, gap: str) -> None:
        self._gap = gap if self._has_content else ""

    def copy_arguments(self, text: Scanner, held: list[str] | None = None) -> Waits[bool]:
        """Copies JSON to the open call, or else to `held`. Returns whether it was whole."""
        sink = self.add_arguments if held is None else held.append
        if (yield from text.peek()) == '"':  # some models write them as a string
            sink((value := (yield from text.string())) or "")
            is_whole = value is not None
        else:
            is_whole = yield from text.value(sink)
        self.is_in_call = self.is_in_call and not is_whole
        return is_whole

    def open(self, use: ToolUse, name: str) -> bool:
        self._is_dropping = use.is_single and self.num_calls > 0
        if not self._is_dropping:
            self._parts.calls[self.num_calls] = {
                "id": self._style.new_call_id(),
                "type": "function",
                "function": {"name": name, "arguments": ""},
            }
            self._parts.in_order.append((self.num_calls, ""))
            self.num_calls += 1
            self.is_in_call = True
        return True

    def add_whole_call(self, use: ToolUse, name: str, arguments: str) -> bool:
        self.open(use, name)
        self.add_arguments(arguments)
        self.is_in_call = False
        return True

    def add_arguments(self, text: str) -> None:
        if text and not self._is_dropping:
            call = self._parts.calls.setdefault(self.num_calls - 1, {"function": {"arguments": ""}})
            call["function"]["arguments"] += text
            self._parts.in_order.append((self.num_calls - 1, text))

    def add_content(self, text: str) -> None:
        if text:
            self._parts.content += self._gap + text
            self._parts.in_order.append(("content", self._gap + text))
            self._gap, self._has_content = "", True

    def add_reasoning(self, text: str) -> None:
        if text:
            self._parts.reasoning += text
            self._parts.in_order.append(("reasoning", text))
