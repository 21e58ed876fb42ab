"""Splits an answer into reasoning, content and tool calls while it is being written.

Whatever only looked like the start of a call stays content.
"""

import re
from typing import NamedTuple

from jaxllm.inputs.chat.formats import (
    ARGS,
    CALL_ID,
    FUNCTION,
    HARMONY,
    PLAIN_JSON,
    QWEN3_XML,
    TOOL_NAME,
    ReasoningFormat,
    Thinking,
    ToolFormat,
)
from jaxllm.inputs.chat.harmony_messages import MessageReader
from jaxllm.inputs.chat.literals import read_arguments
from jaxllm.inputs.chat.parts import Parts, PartsWriter
from jaxllm.inputs.chat.raw_values import Parameters, read_pairs
from jaxllm.inputs.chat.scanner import SPACE, Scanner, Sink, Waits, words
from jaxllm.inputs.chat.spelling import PUNCTUATION, Punctuation
from jaxllm.inputs.chat.tools import ToolUse
from jaxllm.inputs.chat.xml_calls import read_parameters
from jaxllm.outputs import FinishReason

_LINE_BREAKS = re.compile(r"\n*")
_SEPARATORS = re.compile(r"[\s,;]*")
_NAME = re.compile(r"[\w.:-]*")
_ARGUMENTS_KEYS = ("arguments", "parameters")
# What only looked like a call is read again, which in a loop would take quadratic time.
_LONG_MISS, _MAX_LONG_MISSES = 256, 8


class AnswerFormat(NamedTuple):
    reasoning: ReasoningFormat | None
    thinking: Thinking
    use: ToolUse | None = None
    style: ToolFormat = PLAIN_JSON
    is_formatted: bool = False  # a grammar shapes the content, so nothing within it is a call


class AnswerParser:
    def __init__(self, answer: AnswerFormat) -> None:
        self._num_long_misses = 0
        self._use, self._style = answer.use, answer.style
        # Qwen3-Coder at times leaves out the opener. No grammar would check such a call.
        is_free = self._use and not (self._use.is_enforced or answer.is_formatted)
        self._unmarked_starts = (FUNCTION[0],) if self._style == QWEN3_XML and is_free else ()
        self._text, self._out = Scanner(), PartsWriter(answer.style)
        self._parameters: dict[str, Parameters] = {}  # by the text of a tool's schema
        if self._style == HARMONY:
            messages = MessageReader(self._text, self._out, self._use)
            self._reading = messages.read(bool(answer.reasoning), answer.is_formatted)
        else:
            self._reading = self._answer(answer)

    @property
    def num_calls(self) -> int:
        return self._out.num_calls

    @property
    def is_in_call(self) -> bool:
        return self._out.is_in_call

    def feed(self, text: str, finish_reason: FinishReason | None) -> Parts:
        """Returns what `text` adds to each part."""
        self._text.text += text
        self._text.is_complete = finish_reason is not None
        self._text.has_stopped = finish_reason == "stop"
        next(self._reading, None)
        return self._out.take()

    def _answer(self, answer: AnswerFormat) -> Waits[None]:
        if (marks := answer.reasoning) and answer.thinking != "is over":
            has_reasoned = yield from self._reasoning(marks, answer.thinking == "has begun")
            if has_reasoned and marks.around_answer and not answer.is_formatted:
                yield from self._marked_answer(*marks.around_answer)
        if self._use and (self._style.is_bare or answer.is_formatted):
            yield from self._calls(self._use)
        elif self._use:
            yield from self._calls_among(self._style.openers, self._out.add_content)
        yield from self._text.rest(self._out.add_content)

    def _reasoning(self, marks: ReasoningFormat, has_begun: bool) -> Waits[bool]:
        """Returns whether there was any."""
        text, (begin, end, _) = self._text, marks
        yield from text.run(SPACE)
        if not (yield from text.take(begin)) and not has_begun:
            text.at = 0
            return False
        yield from text.run(SPACE)
        stops = (end, *self._style.call_starts, *self._unmarked_starts) if self._use else (end,)
        held: list[str] = []
        if (yield from text.until(stops, self._out.add_reasoning)) not in (end, None):
            yield from text.until((end,), held.append)
        yield from text.run(SPACE)
        is_closed = yield from text.take(end)
        yield from text.run(SPACE if end.endswith(":") else _LINE_BREAKS)  # a phrase has a space
        if held:
            yield from self._call_in_reasoning("".join(held), is_closed)
        return True

    def _marked_answer(self, begin: str, end: str) -> Waits[None]:
        """Reads what Granite 3.3 puts in `<response>` tags, if the answer starts with one."""
        text, start = self._text, self._text.at
        yield from text.run(SPACE)
        if not (yield from text.take(begin)):
            text.at = start
            return
        yield from text.run(_LINE_BREAKS)
        if self._use and not self._style.is_bare:
            yield from self._calls_among(self._style.openers, self._out.add_content, end)
        if (yield from text.until((end,), self._out.add_content)):
            yield from text.run(SPACE)
            yield from text.take(end)

    def _call_in_reasoning(self, held: str, is_closed: bool) -> Waits[None]:
        """Qwen's models at times call a tool while they reason, and then stop. If an answer
        follows, or the output was cut off, the model was only thinking about that call. In XML,
        the same goes for a model that reasons on after the call and then closes its reasoning."""
        text, start = self._text, self._text.at
        yield from text.run(SPACE)
        has_answer, text.at = bool((yield from text.peek())), start
        went_on = self._style == QWEN3_XML and is_closed and not held.endswith(self._style.closer)
        if has_answer or went_on or not text.has_stopped or not self._use:
            self._out.add_reasoning(held)
            return
        text.text, text.at = held, 0
        yield from self._calls_among(self._style.call_starts, self._out.add_reasoning)
        yield from text.rest(self._out.add_reasoning)

    def _calls_among(self, starts: tuple[str, ...], sink: Sink, *ends: str) -> Waits[None]:
        """Reads the calls that begin with one of `starts`, up to any of `ends`, and gives the text
        between them to `sink`."""
        text, use, starts = self._text, self._use, starts + self._unmarked_starts
        while use and self._num_long_misses < _MAX_LONG_MISSES:
            if not (start := (yield from text.until((*starts, *ends), sink))) or start in ends:
                return
            if not (yield from self._calls(use)):
                sink((yield from text.run(SPACE)) + start)
                yield from text.take(start)

    def _calls(self, use: ToolUse) -> Waits[bool]:
        """Reads all calls that follow one opener. If there are none, it consumes nothing."""
        text, found = self._text, False
        after_last = text.at
        gap = yield from text.run(SPACE)
        is_marked = False
        for opener in self._style.openers:
            is_marked = is_marked or (yield from text.take(opener))
        yield from text.run(SPACE)
        is_list = is_marked and (yield from text.take("["))
        while is_marked or self._style.is_bare or self._unmarked_starts:
            yield from text.run(_SEPARATORS if found else SPACE)
            if self._style == QWEN3_XML:
                is_call = yield from self._xml_call(use, is_marked)
            elif marks := PUNCTUATION.get(self._style.syntax):
                is_call = yield from self._keyword_call(use, marks)
            elif (yield from text.take("{")):
                is_call = yield from self._json_call(use, is_marked)
            elif self._style.frame[0]:
                is_call = yield from self._framed_call(use)
            else:
                is_named = self._style.name == "mistral" and not found
                is_call = is_named and (yield from self._named_call(use))
            if not is_call:
                break
            found, after_last = True, text.at
        self._num_long_misses += text.at - after_last > _LONG_MISS
        text.at = after_last
        if found:
            for ending in "]" if is_list else "", self._style.closer, "":
                gap = (yield from text.run(SPACE)) or gap
                yield from text.take(ending)
            self._out.end_calls(gap)
        return found

    def _json_call(self, use: ToolUse, is_marked: bool) -> Waits[bool]:
        """Reads a JSON call, keys in any order. Unmarked, it needs a known name and arguments."""
        text, name, is_open = self._text, None, False
        may_be_empty = is_marked  # unless it has its arguments in some way that we do not know
        early: list[str] = []  # arguments that came before the name
        while (key := (yield from self._key())) is not None:
            if key == "name" and name is None:
                name = (yield from text.string()) or ""
                if not _may_be_called(name, use, is_marked):
                    return False
            elif key in _ARGUMENTS_KEYS and not is_open and not early:
                if name is not None:
                    is_open = self._out.open(use, name)
                if not (yield from self._out.copy_arguments(text, early if name is None else None)):
                    return is_open
            elif not (is_marked or is_open or key == "type"):
                return False
            elif (yield from text.value(str)):
                may_be_empty &= key in ("type", "id")
            else:
                return is_open
        is_closed = yield from text.take("}")
        if name is not None and not is_open and is_closed and (early or may_be_empty):
            is_open = self._out.open(use, name)
            self._out.add_arguments("".join(early) or "{}")
            self._out.is_in_call = False
        return is_open

    def _named_call(self, use: ToolUse) -> Waits[bool]:
        """Reads a call as newer Mistral models write it: `name[ARGS]{...}`."""
        text = self._text
        name = yield from text.run(_NAME)
        if (yield from text.take(CALL_ID)):
            yield from text.run(_NAME)
        yield from text.take(ARGS)
        if not TOOL_NAME.fullmatch(name) or (yield from text.peek()) != "{":
            return False
        self._out.open(use, name)
        yield from self._out.copy_arguments(text)
        return True

    def _framed_call(self, use: ToolUse) -> Waits[bool]:
        """Reads a call as DeepSeek's models write it, with marks around its name and arguments."""
        text, (before, between, after) = self._text, self._style.frame
        if not (yield from text.take_words(before)):
            return False
        name = yield from text.run(_NAME)
        if not TOOL_NAME.fullmatch(name) or not (yield from text.take_words(between)):
            return False
        yield from text.run(SPACE)
        if (yield from text.peek()) != "{":
            return False
        self._out.open(use, name)
        yield from self._out.copy_arguments(text)
        for word in words(after):
            yield from text.take_words(word)
        return True

    def _keyword_call(self, use: ToolUse, marks: Punctuation) -> Waits[bool]:
        """Reads a call whose arguments are not JSON, such as `f(a=1)`. It counts only once it is
        whole, since arguments that are malformed or cut off have no spelling in JSON."""
        text = self._text
        if not (yield from text.take(marks.before_name)):
            return False
        if not TOOL_NAME.fullmatch(name := (yield from text.run(_NAME))):
            return False
        if marks.after_value:
            arguments = yield from self._raw_arguments(use, name, marks)
        else:
            arguments = yield from read_arguments(text, marks)
        return arguments is not None and self._out.add_whole_call(use, name, arguments)

    def _xml_call(self, use: ToolUse, is_marked: bool) -> Waits[bool]:
        """Reads a call in Qwen's XML, which counts only once it is whole. With no opener, it needs
        a known name, and the closer or the end of the turn after it."""
        text = self._text
        if not (yield from text.take(FUNCTION[0])):
            return False
        name = yield from text.run(_NAME)
        if not _may_be_called(name, use, is_marked):
            return False
        parameters = self._parameters_of(use, name)
        if (pairs := (yield from read_parameters(text, parameters.names))) is None:
            return False
        is_closed = yield from text.take_words(FUNCTION[1])
        if not (is_closed and is_marked) and not (
            yield from self._call_ends(bool(is_closed or pairs))
        ):
            return False
        return self._out.add_whole_call(use, name, parameters.as_json(pairs))

    def _raw_arguments(self, use: ToolUse, name: str, marks: Punctuation) -> Waits[str | None]:
        pairs = yield from read_pairs(self._text, marks)
        if pairs is None or not (yield from self._call_ends(bool(pairs))):
            return None
        return self._parameters_of(use, name).as_json(pairs)

    def _call_ends(self, may_be_unclosed: bool) -> Waits[bool]:
        """Only the closer, or the end of the turn, shows that no more arguments were to come."""
        text = self._text
        yield from text.run(SPACE)
        is_last = not (yield from text.peek()) and text.has_stopped
        return (may_be_unclosed and is_last) or (yield from text.sees(self._style.closer))

    def _parameters_of(self, use: ToolUse, name: str) -> Parameters:
        schema = next((tool.schema for tool in use.allowed if tool.name == name), "{}")
        if schema not in self._parameters:
            self._parameters[schema] = Parameters(schema, reads_python=self._style == QWEN3_XML)
        return self._parameters[schema]

    def _key(self) -> Waits[str | None]:
        text = self._text
        yield from text.run(_SEPARATORS)
        key = yield from text.string()
        yield from text.run(SPACE)
        if key is None or not (yield from text.take(":")):
            return None
        yield from text.run(SPACE)
        return key


def _may_be_called(name: str, use: ToolUse, is_marked: bool) -> bool:
    """After an opener, any name will do. Without one, it must be a tool's."""
    is_known = any(name == tool.name for tool in use.allowed)
    return is_known or (is_marked and bool(TOOL_NAME.fullmatch(name)))
