"""Sorts the messages of an answer in Harmony into reasoning, content and tool calls."""

from jaxllm.inputs.chat.formats import CONSTRAIN, HARMONY, MESSAGE
from jaxllm.inputs.chat.harmony import Header, read_header, starts_with_header
from jaxllm.inputs.chat.parts import PartsWriter
from jaxllm.inputs.chat.scanner import SPACE, Scanner, Sink, Waits
from jaxllm.inputs.chat.tools import ToolUse


class _Lines:
    """Passes text on, with a line break wherever more follows `end_line`."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._gap, self._has_text = sink, "", False

    def add(self, text: str) -> None:
        if text:
            self._sink(self._gap + text)
            self._gap, self._has_text = "", True

    def end_line(self) -> None:
        self._gap = "\n" if self._has_text else ""


class MessageReader:
    def __init__(self, text: Scanner, out: PartsWriter, use: ToolUse | None) -> None:
        self._text, self._out, self._use = text, out, use

    def read(self, has_reasoning: bool, is_formatted: bool) -> Waits[None]:
        """A line break separates two messages in the same part."""
        text = self._text
        content = _Lines(self._out.add_content)
        reasoning = _Lines(self._out.add_reasoning) if has_reasoning else content
        if not (yield from starts_with_header(text)):
            yield from self._body(content.add)
        while (yield from text.peek()):
            header = yield from read_header(text)
            content.end_line()
            reasoning.end_line()
            part = reasoning if header.channel == "analysis" else content
            if not header.has_body:
                is_last = not (yield from text.peek())
                part = part if header.channel or is_last else reasoning  # as an answer may follow
                self._unopened_message(header, part.add, is_last and text.has_stopped)
                continue
            reasoning.add(header.stray)
            reasoning.end_line()
            if self._use and (name := header.tool_name(self._use)):
                self._out.open(self._use, name)
                yield from self._call_body(content.add)
            elif is_formatted and header.channel == "final":
                yield from text.rest(part.add)
            else:
                part.add(header.recipient and f"{header.recipient}: ")
                yield from self._body(part.add)

    def _unopened_message(self, header: Header, sink: Sink, ends_turn: bool) -> None:
        """Handles a message that lacks `<|message|>`, and so has its body in the header."""
        arguments = header.stray or ("{}" if ends_turn else "")
        if self._use and arguments.startswith("{") and (name := header.tool_name(self._use)):
            self._out.open(self._use, name)
            self._out.add_arguments(arguments)
            self._out.is_in_call = not arguments.endswith("}")
        elif header.stray:
            sink(f"{header.recipient}: {header.stray}" if header.recipient else header.stray)

    def _call_body(self, sink: Sink) -> Waits[None]:
        """Reads a message as a call's arguments, and gives `sink` any text after their JSON."""
        text = self._text
        yield from text.run(SPACE)
        if (first := (yield from text.peek())) == "{":
            yield from self._out.copy_arguments(text)
            yield from text.run(SPACE)
            yield from self._body(self._out.add_arguments if self._out.is_in_call else sink)
            return
        pieces: list[str] = []  # not JSON, such as the code for a tool named `python`
        yield from self._body(pieces.append)
        self._out.is_in_call = not first and not text.has_stopped
        self._out.add_arguments("".join(pieces) or ("" if self._out.is_in_call else "{}"))

    def _body(self, sink: Sink) -> Waits[None]:
        """Reads to the end of a message, or to the next header if the end is missing."""
        text = self._text
        while mark := (yield from text.until(HARMONY.marks, sink)):
            gap = yield from text.run(SPACE)
            if mark not in (MESSAGE, CONSTRAIN):
                return
            sink(gap)
            yield from text.take(mark)
