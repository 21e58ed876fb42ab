"""How a model writes tool calls and reasoning. Its chat template shows that."""

import re
import secrets
import string
from dataclasses import dataclass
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

    def new_call_id(self) -> str:
        """Mistral's templates refuse all but nine letters and digits."""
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


@dataclass(frozen=True)
class Dialect:
    template: str
    tools: ToolFormat | None
    reasoning: tuple[str, str] | None  # the marks around it
    shows_tools: bool = True
    shows_calls: bool = True  # and their results

    @classmethod
    def of(cls, chat_template: Any, tool_format: str | None, reasoning: bool | None) -> "Dialect":
        named = chat_template if isinstance(chat_template, dict) else {"": chat_template or ""}
        template = "\n".join(named.values())
        marks = next((marks for marks in _REASONING if marks[1] in template), None)
        if reasoning is not None:
            marks = (marks or _REASONING[0]) if reasoning else None
        return cls(template, TOOL_FORMATS.get(tool_format or _tool_format(template)), marks)

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.template))

    def thinking_after(self, prompt: str, continued: str | None) -> Thinking:
        """Some templates write the first mark themselves, or both. So may a `continued` message."""
        if not self.reasoning:
            return "is over"
        (begin, end), prompt = self.reasoning, prompt.rstrip()
        if prompt.endswith(begin) or (continued and continued.rfind(begin) > continued.rfind(end)):
            return "has begun"
        return "is over" if continued or prompt.endswith(end) else "may begin"


def _tool_format(template: str) -> str:
    if "<tool_call>" in template:
        has_xml_arguments = "<function=" in template or "<arg_key>" in template
        return "" if has_xml_arguments else "hermes"
    if "[TOOL_CALLS]" in template:
        return "mistral"
    return "llama3" if "<|start_header_id|>" in template and "ipython" in template else ""
