"""Reads arguments that are not JSON, `(a='b')` or `{a:<|"|>b<|"|>}`, and spells them as JSON.

Models mix the literals of JSON, Python and their own format, so all are read in any call. Each
function returns `None` if the text is malformed or ends too early.
"""

import json
import re

from jaxllm.inputs.chat.formats import GEMMA_QUOTE
from jaxllm.inputs.chat.scanner import SPACE, Scanner, Waits
from jaxllm.inputs.chat.spelling import Punctuation

_MAX_DEPTH = 100
_QUOTES = GEMMA_QUOTE, '"""', "'''", '"', "'"
_PLAIN = re.compile(r"""[^\\"'<]*""")
_KEY = re.compile(r"""[^\n:=,(){}\[\]<"']*""")
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-7]{1,3}|.)", re.DOTALL)
_ESCAPED = dict(zip("avbfnrt\\/\"'", "\a\v\b\f\n\r\t\\/\"'", strict=True)) | {"\n": ""}


def read_arguments(text: Scanner, marks: Punctuation) -> Waits[str | None]:
    if not (yield from text.take(marks.begin)):
        return None
    return (yield from _items(text, marks.after_key, marks.end, 0))


def literal_as_json(literal: str) -> str | None:
    """Converts a text that is one whole value."""
    text = Scanner()
    text.text, text.is_complete = literal, True
    try:
        next(_value(text, 0))  # which never waits, as the text is complete
    except StopIteration as result:
        return result.value if text.at == len(literal) else None
    return None


def _items(text: Scanner, after_key: str, end: str, depth: int) -> Waits[str | None]:
    """Reads the rest of an object or, without `after_key`, of an array."""
    items: list[str] = []
    has_comma = True
    yield from text.run(SPACE)
    while not (yield from text.take(end)):
        key = (yield from _key(text, after_key)) if after_key else ""
        if not has_comma or key is None or (value := (yield from _value(text, depth))) is None:
            return None
        items.append(key + value)
        yield from text.run(SPACE)
        has_comma = yield from text.take(",")
        yield from text.run(SPACE)
    return f"{{{', '.join(items)}}}" if after_key else f"[{', '.join(items)}]"


def _key(text: Scanner, after_key: str) -> Waits[str | None]:
    bare = (yield from text.run(_KEY)).rstrip()
    key = json.dumps(bare, ensure_ascii=False) if bare else (yield from _string(text))
    yield from text.run(SPACE)
    return f"{key}: " if key and (yield from text.take(after_key)) else None


def _value(text: Scanner, depth: int) -> Waits[str | None]:
    yield from text.run(SPACE)
    if depth < _MAX_DEPTH and (yield from text.take("{")):
        return (yield from _items(text, ":", "}", depth + 1))
    if depth < _MAX_DEPTH and (yield from text.take("[")):
        return (yield from _items(text, "", "]", depth + 1))
    if word := (yield from text.run(_WORD)):
        return word if _SCALAR.fullmatch(word) else PYTHON_WORDS.get(word)
    return (yield from _string(text))


def _string(text: Scanner) -> Waits[str | None]:
    for quote in _QUOTES:
        if (yield from text.take(quote)):
            break
    else:
        return None
    start, has_escapes = text.at, quote != GEMMA_QUOTE
    while not (yield from text.take(quote)):
        if has_escapes:
            yield from text.take("\\")
        if not (yield from text.peek()):
            return None
        text.at += 1
        yield from text.run(_PLAIN)
    value = text.text[start : text.at - len(quote)]
    try:
        if has_escapes:  # the round trip joins surrogate pairs, and fails on half of one
            value = _ESCAPE.sub(_unescaped, value)
            value = value.encode("utf-16", "surrogatepass").decode("utf-16")
    except (ValueError, OverflowError):
        return None
    return json.dumps(value, ensure_ascii=False)


def _unescaped(match: re.Match[str]) -> str:
    """An unknown escape keeps its backslash, as in Python."""
    code = match[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, match[0])
