"""Infers from a model's chat template how it writes tool calls and reasoning."""

import re
import secrets
import string
from collections.abc import Container
from typing import Any, Literal, NamedTuple

ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
GEMMA_CALL, GEMMA_QUOTE = "call:", '<|"|>'
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"  # each ends a message of Harmony
ARG_KEY, ARG_VALUE = ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>")
FUNCTION, PARAMETER = ("<function=", "</function>"), ("<parameter=", "</parameter>")
TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")

type Thinking = Literal["may begin", "has begun", "is over"]
# One call: `{"name": "f", ...}`, `f[ARGS]{"a": 1}`, `f(a=1)`, `call:f{a:1}`,
# `f<arg_key>a</arg_key><arg_value>1</arg_value>`, `<function=f><parameter=a>1</parameter>...`,
# or a message.
type Syntax = Literal["json", "named", "python", "gemma", "glm", "xml", "harmony"]


class ToolFormat(NamedTuple):
    name: str
    opener: str
    closer: str = ""
    syntax: Syntax = "json"
    arguments_key: str = "arguments"
    separator: str | None = None  # between calls that share one opener. Else each has its own
    is_list: bool = False  # those calls are in square brackets
    padding: str = ""  # between a call and its marks, and between a closer and the next opener
    lead: str = ""  # white space that may come before the reasoning, and before a later opener
    is_bare: bool = False  # calls come first in the answer, and need no opener
    other_opener: str = ""  # which some models write instead
    other_marks: tuple[str, ...] = ()
    frame: tuple[str, str, str] = ("", ARGS, "")  # around a "named" call's name and arguments

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, self.other_opener) if self.other_opener else (self.opener,)

    @property
    def marks(self) -> tuple[str, ...]:
        """All that a tokenizer may have added tokens for."""
        return *self.openers, self.closer, *self.other_marks

    @property
    def call_starts(self) -> tuple[str, ...]:
        """The texts that give away a call in the midst of reasoning."""
        return ('{"name"',) if self.is_bare else self.openers

    def new_call_id(self) -> str:
        """Makes an id for a call. Mistral's templates accept only nine letters and digits."""
        nine = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return nine if self.name == "mistral" else f"call_{nine}{secrets.token_hex(7)}"


_LIST: dict[str, Any] = {"separator": ", ", "is_list": True}
_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool▁{word}\uff5c>"  # between full-width bars
    for word in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
_DEEPSEEK_V31 = ToolFormat(
    "deepseek_v31",
    _CALLS_BEGIN,
    _CALLS_END,
    "named",
    separator="",
    other_marks=(_CALL_BEGIN, _SEP, _CALL_END),
    frame=(_CALL_BEGIN, _SEP, _CALL_END),
)
_DEEPSEEK_V3 = _DEEPSEEK_V31._replace(
    name="deepseek_v3",
    separator="\n",
    frame=(f"{_CALL_BEGIN}function{_SEP}", "\n```json\n", f"\n```{_CALL_END}"),
)
HARMONY = ToolFormat(
    "harmony", CHANNEL, CALL, "harmony", other_marks=(START, CONSTRAIN, MESSAGE, END, RETURN)
)
QWEN3_XML = ToolFormat(
    "qwen3_xml",
    "<tool_call>",
    "</tool_call>",
    "xml",
    padding="\n",
    other_marks=FUNCTION + PARAMETER,
)
TOOL_FORMATS = {
    each.name: each
    for each in (
        ToolFormat("hermes", "<tool_call>", "</tool_call>", padding="\n"),
        ToolFormat("llama3", "<|python_tag|>", arguments_key="parameters", is_bare=True),
        ToolFormat("mistral", "[TOOL_CALLS]", other_marks=(ARGS, CALL_ID), **_LIST),
        ToolFormat("granite3", "<|tool_call|>", other_opener="<tool_call>", **_LIST),
        ToolFormat(
            "phi4", "<|tool_call|>", "<|/tool_call|>", other_marks=("<|tool_response|>",), **_LIST
        ),
        ToolFormat("functools", "functools[", "]", separator=", "),
        ToolFormat("olmo3", "<function_calls>", "</function_calls>", "python", separator="\n"),
        ToolFormat("gemma4", "<|tool_call>", "<tool_call|>", "gemma", other_marks=(GEMMA_QUOTE,)),
        ToolFormat(
            "glm", "<tool_call>", "</tool_call>", "glm", lead="\n", other_marks=ARG_KEY + ARG_VALUE
        ),
        QWEN3_XML,
        _DEEPSEEK_V3,
        _DEEPSEEK_V31,
        HARMONY,
    )
}
PLAIN_JSON = TOOL_FORMATS["llama3"]  # for a model that has no format
# The first format whose texts are all in a chat template is its format.
_SIGNS = (
    ("harmony", START, CHANNEL, MESSAGE),
    ("qwen3_xml", "<tool_call>", FUNCTION[0], PARAMETER[0]),
    ("", "<tool_call>", FUNCTION[0]),  # neither that format nor Hermes
    ("glm", "<tool_call>", "<arg_key>"),
    ("hermes", "<tool_call>"),
    ("mistral", "[TOOL_CALLS]"),
    ("functools", "functools["),
    ("llama3", "<|start_header_id|>", "ipython"),
    ("granite3", "<|start_of_role|>", "<|tool_call|>"),
    ("phi4", "<|/tool|>"),
    ("olmo3", "<function_calls>", "<functions>", "environment"),
    ("gemma4", "<|tool_call>", GEMMA_QUOTE),
    ("deepseek_v3", _CALLS_BEGIN, "```json"),
    ("deepseek_v31", _CALLS_BEGIN),
)


class ReasoningFormat(NamedTuple):
    begin: str
    end: str
    around_answer: tuple[str, ...] = ()  # two more marks, around the answer that follows

    @property
    def marks(self) -> tuple[str, ...]:
        return self.begin, self.end, *self.around_answer


_THINK = ReasoningFormat("<think>", "</think>")
_ANALYSIS = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", END)
# Each follows the text that shows it in a template. OLMo 3 Think's has only the first mark.
_REASONING = {
    "<response></response>": _THINK._replace(around_answer=("<response>", "</response>")),
    "</think>": _THINK,
    "[/THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "<channel|>": ReasoningFormat("<|channel>thought", "<channel|>"),
    "Here is my response:": ReasoningFormat("Here is my thought process:", "Here is my response:"),
    "<think>": _THINK,
}
# What a model writes within its own turn. None of these can end a turn or begin one.
ANSWER_MARKS = frozenset(
    [mark for each in _REASONING.values() for mark in each.marks]
    + [mark for f in TOOL_FORMATS.values() if f != HARMONY for mark in (f.opener, f.closer)]
)


def split_mark(mark: str) -> tuple[str, str]:
    """Returns the part of a mark that may be one token, and the word after it, if any."""
    tag, bracket, word = mark.partition(">")
    return tag + bracket, word


class ChatFormat(NamedTuple):
    source: str  # of the chat template
    tools: ToolFormat | None
    reasoning: ReasoningFormat | None

    @classmethod
    def of(
        cls,
        chat_template: Any,
        tool_format: str | None = None,
        reasoning: bool | None = None,
        tokens: Container[str] = (),
    ) -> "ChatFormat":
        """Infers the format. `tool_format` and `reasoning` override what the template shows.
        `tokens` are the tokenizer's added ones."""
        named = chat_template if isinstance(chat_template, dict) else {"": chat_template or ""}
        source = "\n".join(named.values())
        shown = (name for name, *signs in _SIGNS if all(sign in source for sign in signs))
        tools = TOOL_FORMATS.get(tool_format or next(shown, ""))
        if tools and tools.opener == _CALLS_BEGIN and not (tool_format or _CALLS_BEGIN in tokens):
            tools = None  # the models distilled from R1 have its template, but not its tokens
        if tools and tools.name == "mistral" and ARGS in source:
            tools = tools._replace(syntax="named", separator=None, is_list=False)
        marks = next((marks for sign, marks in _REASONING.items() if sign in source), None)
        marks = _ANALYSIS if tools == HARMONY else marks
        if reasoning is not None:
            marks = (marks or _THINK) if reasoning else None
        return cls(source, tools, marks)

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    @property
    def thinking_switch(self) -> str | None:
        """The template's variable that turns reasoning on and off. That of Granite 3 and
        DeepSeek-V3.1 is `thinking`."""
        if self.reads("enable_thinking"):
            return "enable_thinking"
        return "thinking" if re.search(r"if (not )?thinking\s*-?%}", self.source) else None

    def thinking_after(self, prompt: str, continued: str | None) -> Thinking:
        """Says whether reasoning has begun or ended in the prompt. Some templates write the first
        mark themselves, or both. So may a `continued` message."""
        if not self.reasoning:
            return "is over"
        (begin, end, _), prompt = self.reasoning, prompt.rstrip()
        if prompt.endswith(begin) or (continued and continued.rfind(begin) > continued.rfind(end)):
            return "has begun"
        return "is over" if continued or prompt.endswith(end) else "may begin"
