"""Reads and enforces the headers of Harmony, gpt-oss's format, in which an answer is a series of
messages: `<|start|>assistant<|channel|>commentary to=functions.f json<|message|>{}<|call|>`.

The prompt ends within the first header, after the role.
"""

import re
from typing import NamedTuple

from jaxllm.inputs.chat.formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    HARMONY,
    MESSAGE,
    START,
    TOOL_NAME,
)
from jaxllm.inputs.chat.lark import Rules
from jaxllm.inputs.chat.scanner import SPACE, Scanner, Waits
from jaxllm.inputs.chat.tools import Tool, ToolUse
from jaxllm.sampling.grammar.compiler import json_expression

_CHANNELS = "analysis", "commentary", "final"
_WORDS = (*_CHANNELS, "assistant", "json", "code")
_WORD = re.compile("|".join(_WORDS), re.IGNORECASE)
_HEADER_STARTS = (*HARMONY.marks, "to=", *(f"{word}<|" for word in _WORDS), "commentary to=")
# What follows one mark of a header: a channel, role or content type, then perhaps a recipient.
_FIELDS = re.compile(
    r"\s*+(?P<word>analysis|commentary|final|assistant|json)?"
    r"(?:[\s?]*+(?:to=|(?=functions\.))(?P<recipient>[\w.:-]*)(?:\s+(?:json|code)\b)?)?"
)
_GLUED = re.compile(f"({_WORD.pattern}|[.:-])*")
_LETTER = re.compile(r"[^\W\d_]")


class Header(NamedTuple):
    channel: str = ""  # empty if it is missing or unknown
    recipient: str = ""
    stray: str = ""  # text that is no part of a header. Without `<|message|>`, this is the body
    has_body: bool = True  # it ended in `<|message|>`

    def tool_name(self, use: ToolUse | None) -> str | None:
        """Returns the tool that the message calls. A built-in recipient, such as `python`, counts
        only if the request has a tool of that name."""
        name = self.recipient.removeprefix("functions.")
        if not use or not TOOL_NAME.fullmatch(name):
            return None
        known = {tool.name for tool in use.allowed}
        for end in range(len(name), 0, -1):  # the next word of the header may be glued to it
            if name[:end] in known and _GLUED.fullmatch(name[end:]):
                return name[:end]
        return name if name != self.recipient else None


def starts_with_header(text: Scanner) -> Waits[bool]:
    """Looks ahead without consuming, so that an answer with no header can stream."""
    return text.sees(*_HEADER_STARTS)


def read_header(text: Scanner) -> Waits[Header]:
    """Reads through `<|message|>`, or else to the end of the message. gpt-oss garbles a few headers
    in a hundred, so any order is accepted. The last channel counts, and the first recipient."""
    channel, recipient, rests, mark = "", "", list[str](), None
    while mark in (CHANNEL, CONSTRAIN) or not rests:
        pieces: list[str] = []
        mark = yield from text.until(HARMONY.marks, pieces.append)
        fields = _FIELDS.match(written := "".join(pieces))
        assert fields  # all of the pattern is optional
        channel = fields["word"] if fields["word"] in _CHANNELS else channel
        if not recipient and fields["recipient"] != "assistant":
            recipient = fields["recipient"] or ""
        rests.append(written[fields.end() :].strip())
        yield from text.run(SPACE)
        yield from text.take(mark or "")
    body = "" if mark == MESSAGE else rests.pop()
    if not mark and channel != "final" and any(w.startswith(body) for w in (*_WORDS, "to=")):
        body = ""  # the output was cut off within a word of the header
    stray = [rest for rest in rests if _LETTER.search(_WORD.sub("", rest))]
    return Header(channel, recipient, " ".join([*stray, body]).strip(), mark == MESSAGE)


def turn_rule(rules: Rules, use: ToolUse | None, content: str | None, may_reason: bool) -> str:
    """Returns a rule for free reasoning, then one call or a final message that fits `content`.
    The output ends with the call, as it does at `<|call|>`."""
    channel, message = rules.mark(CHANNEL), rules.mark(MESSAGE)
    through_next_role = f'{rules.text_through(END, *HARMONY.marks)} {rules.mark(START)} "assistant"'
    json_type = f'(" "? {rules.mark(CONSTRAIN)} "json" | " json")?'

    def call(tool: Tool) -> str:
        arguments = json_expression(f"tools: the parameters of {tool.name}", tool.schema)
        to = f'" to=functions.{tool.name}"'
        header = f'({channel} ("commentary" | "analysis") {to} | {to} {channel} "commentary")'
        return f"{header} {json_type} {message} {rules.add(arguments)}"

    options = [rules.add(" | ".join(map(call, use.allowed)))] if use else []
    preamble = ""
    if not (use and use.is_required):
        body = rules.add(content) if content else rules.text_without(*HARMONY.marks)
        options.append(f'{channel} "final" {json_type} {message} {body}')
        preamble = "" if content else f'({channel} "commentary" {message} {through_next_role})?'
    reasoning = f'({channel} "analysis" {message} {through_next_role})?' if may_reason else ""
    return f"{reasoning} {preamble} ({' | '.join(options)})"
