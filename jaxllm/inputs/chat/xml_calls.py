"""Reads the parameters of a call in Qwen's XML, which escapes nothing.

    <function=name>
    <parameter=key>
    value
    </parameter>
    </function>

A value may contain the format's own tags, and models at times leave a closing tag out, so what
follows a tag decides whether it ends the value.
"""

import re
from collections.abc import Set

from jaxllm.inputs.chat.formats import FUNCTION, PARAMETER, QWEN3_XML
from jaxllm.inputs.chat.scanner import SPACE, Scanner, Waits

KEY = re.compile(r"[^<>\n]*")
_CALL_END = f"{FUNCTION[1]}\n{QWEN3_XML.closer}"
VALUE_ENDS = *PARAMETER, _CALL_END  # a value that has none of these is read back as it is


def read_parameters(text: Scanner, names: Set[str]) -> Waits[dict[str, str] | None]:
    """Reads from the end of the function's name to the end of its last parameter. Returns each key
    with its value's text, or `None` if they are malformed or cut off. The tool lists `names`."""
    pairs: dict[str, str] = {}
    if not (yield from text.take(">")):
        return None
    while (yield from text.take_words(PARAMETER[0])):
        if (key := (yield from _key(text))) is None:
            return None
        if (value := (yield from _value(text, names - {key, *pairs}))) is None:
            return None
        pairs[key] = value.removeprefix("\n").removesuffix("\n")
    return pairs


def _key(text: Scanner) -> Waits[str | None]:
    key = yield from text.run(KEY)
    return key if (yield from text.take(">")) else None


def _value(text: Scanner, awaited: Set[str]) -> Waits[str | None]:
    """A value ends at a closing tag that the rest of a call follows. If that is missing, it ends
    at a line that ends the call or opens one of the `awaited` parameters."""
    start = text.at
    while mark := (yield from text.past(*VALUE_ENDS)):
        end = text.at - len(mark)
        if mark == PARAMETER[1]:
            yield from text.run(SPACE)
            is_last = not (yield from text.peek())
            if is_last or (yield from text.sees(PARAMETER[0], FUNCTION[1], QWEN3_XML.closer)):
                return text.text[start:end]
        elif text.text[end - 1] == "\n" and (
            mark == _CALL_END or (yield from _key(text)) in awaited
        ):
            text.at = end
            return text.text[start:end]
    return None
