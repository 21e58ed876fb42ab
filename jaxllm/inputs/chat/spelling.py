"""Writes tool calls as a model would."""

import json
import re
from typing import Any, NamedTuple

from jaxllm.inputs.chat.formats import (
    ARG_KEY,
    ARG_VALUE,
    FUNCTION,
    GEMMA_CALL,
    GEMMA_QUOTE,
    MESSAGE,
    PARAMETER,
    Syntax,
    ToolFormat,
)

BARE_KEY = r"""[^\s\x00-\x1f:=,(){}\[\]<>"']+"""  # valid in Python and in a grammar


class Punctuation(NamedTuple):
    """Of arguments that are not a JSON object. The model may leave out any line break in it."""

    before_name: str
    begin: str
    after_key: str
    comma: str
    end: str
    before_key: str = ""
    after_value: str = ""  # if there is one, strings have no quotes and other values are JSON
    padding: str = ""  # on each side of such a value, and no part of it


PUNCTUATION: dict[Syntax, Punctuation] = {
    "python": Punctuation("", "(", "=", ", ", ")"),
    "gemma": Punctuation(GEMMA_CALL, "{", ":", ",", "}"),
    "glm": Punctuation(
        "", "", f"{ARG_KEY[1]}\n{ARG_VALUE[0]}", "", "\n", f"\n{ARG_KEY[0]}", ARG_VALUE[1]
    ),
    "xml": Punctuation(
        FUNCTION[0], ">", ">", "", f"\n{FUNCTION[1]}", f"\n{PARAMETER[0]}", PARAMETER[1], "\n"
    ),
}


def spell_calls(functions: list[dict[str, Any]], style: ToolFormat) -> str:
    calls = [_call(function["name"], function["arguments"], style) for function in functions]
    if style.is_bare:
        return "\n".join(calls)
    if style.separator is not None:
        joined = style.separator.join(calls)
        calls = [f"[{joined}]" if style.is_list else joined]
    pad = style.padding
    return pad.join(f"{style.opener}{pad}{call}{pad}{style.closer}" for call in calls)


def spell_arguments(arguments: dict[str, Any], syntax: Syntax) -> str:
    _, begin, after_key, comma, end, before_key, after_value, pad = PUNCTUATION[syntax]
    after_key, after_value = after_key + pad, pad + after_value
    pairs = ((spell_key(k, syntax), spell_value(v, syntax)) for k, v in arguments.items())
    return begin + comma.join(before_key + after_key.join(p) + after_value for p in pairs) + end


def spell_key(key: str, syntax: Syntax) -> str:
    return key if re.fullmatch(BARE_KEY, key) else spell_value(key, syntax)


def spell_value(value: Any, syntax: Syntax) -> str:
    """OLMo's template writes JSON, even in a Python call."""
    if isinstance(value, str) and PUNCTUATION[syntax].after_value:
        return value
    if syntax == "gemma":
        if isinstance(value, str) and GEMMA_QUOTE not in value:
            return GEMMA_QUOTE + value + GEMMA_QUOTE
        if isinstance(value, dict):
            return spell_arguments(value, syntax)
        if isinstance(value, list):
            return f"[{','.join(spell_value(item, syntax) for item in value)}]"
    return json.dumps(value, ensure_ascii=False)


def _call(name: str, arguments: Any, style: ToolFormat) -> str:
    """Arguments that are a string were broken, and stay as they are."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if marks := PUNCTUATION.get(style.syntax):
        if isinstance(arguments, dict):
            return marks.before_name + name + spell_arguments(json.loads(text), style.syntax)
        return marks.before_name + name + marks.begin + text + marks.end
    if style.syntax == "harmony":
        return f"commentary to=functions.{name} json{MESSAGE}{text}"
    if style.syntax == "named":
        before, between, after = style.frame
        return before + name + between + text + after
    return f'{{"name": {json.dumps(name)}, "{style.arguments_key}": {text}}}'
