"""Infers from a model's chat template how it writes tool calls and reasoning."""

import re
import secrets
import string
from typing import Any, Literal, NamedTuple

ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")

type Thinking = Literal["may begin", "has begun", "is over"]


class ToolFormat(NamedTuple):
    name: str
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    is_bare: bool = False  # calls come first in the answer, and need no opener
    is_named: bool = False  # `name[ARGS]{...}`, as newer Mistral models write

    @property
    def call_start(self) -> str:
        """The text that gives away a call in the midst of reasoning."""
        return '{"name"' if self.is_bare else self.opener

    def new_call_id(self) -> str:
        """Makes an id for a call. Mistral's templates accept only nine letters and digits."""
        nine = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return nine if self.name == "mistral" else f"call_{nine}{secrets.token_hex(7)}"


TOOL_FORMATS = {
    each.name: each
    for each in (
        ToolFormat("hermes", "<tool_call>", "</tool_call>"),
        ToolFormat("llama3", "<|python_tag|>", arguments_key="parameters", is_bare=True),
        ToolFormat("mistral", "[TOOL_CALLS]"),
    )
}
PLAIN_JSON = TOOL_FORMATS["llama3"]  # for a model that has no format
_REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
# What a model writes within its own turn. None of these can end a turn or begin one.
ANSWER_MARKS = frozenset({"<tool_call>", "</tool_call>", *_REASONING[0], *_REASONING[1]})


class ChatFormat(NamedTuple):
    source: str  # of the chat template
    tools: ToolFormat | None
    reasoning: tuple[str, str] | None  # the marks around it

    @classmethod
    def of(
        cls, chat_template: Any, tool_format: str | None = None, reasoning: bool | None = None
    ) -> "ChatFormat":
        """Infers the format. `tool_format` and `reasoning` override what the template shows."""
        named = chat_template if isinstance(chat_template, dict) else {"": chat_template or ""}
        source = "\n".join(named.values())
        marks = next((marks for marks in _REASONING if marks[1] in source), None)
        if reasoning is not None:
            marks = (marks or _REASONING[0]) if reasoning else None
        tools = TOOL_FORMATS.get(tool_format or _tool_format(source))
        if tools and tools.name == "mistral" and ARGS in source:
            tools = tools._replace(is_named=True)
        return cls(source, tools, marks)

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    def thinking_after(self, prompt: str, continued: str | None) -> Thinking:
        """Says whether reasoning has begun or ended in the prompt. Some templates write the first
        mark themselves, or both. So may a `continued` message."""
        if not self.reasoning:
            return "is over"
        (begin, end), prompt = self.reasoning, prompt.rstrip()
        if prompt.endswith(begin) or (continued and continued.rfind(begin) > continued.rfind(end)):
            return "has begun"
        return "is over" if continued or prompt.endswith(end) else "may begin"


def _tool_format(source: str) -> str:
    if "<tool_call>" in source:
        has_xml_arguments = "<function=" in source or "<arg_key>" in source
        return "" if has_xml_arguments else "hermes"
    if "[TOOL_CALLS]" in source:
        return "mistral"
    return "llama3" if "<|start_header_id|>" in source and "ipython" in source else ""
