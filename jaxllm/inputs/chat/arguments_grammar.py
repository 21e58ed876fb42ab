"""Turns a tool's JSON schema into Lark rules, for the formats whose arguments are not JSON.

llguidance enforces whatever is still spelled as JSON: all values of a Python call, Gemma's
numbers, and all but the strings of GLM and of Qwen's XML. Elsewhere, a keyword with no rule here is
refused in a strict tool and skipped in others.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllm.errors import RequestError
from jaxllm.inputs.chat.formats import GEMMA_QUOTE, ToolFormat
from jaxllm.inputs.chat.lark import ANY_TEXT, Rules
from jaxllm.inputs.chat.literals import PYTHON_WORDS
from jaxllm.inputs.chat.raw_values import CLASSES, Case, cases
from jaxllm.inputs.chat.spelling import (
    BARE_KEY,
    PUNCTUATION,
    spell_arguments,
    spell_key,
    spell_value,
)
from jaxllm.inputs.chat.tools import Tool
from jaxllm.inputs.chat.xml_calls import KEY, VALUE_ENDS
from jaxllm.sampling.grammar.compiler import prepared_schema
from jaxllm.sampling.grammar.schema import Schema

_CHOICES = "const", "enum", "$ref", "anyOf", "oneOf", "allOf"
_OF_NUMBERS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
# A string without quotes must not look like a value of another type that its parameter allows.
_LOOKS = {"object": r"\{(?s:.*)", "array": r"\[(?s:.*)", "boolean": "true|false"}
_LOOKS |= dict.fromkeys(("integer", "number"), "-?[0-9][0-9.eE+-]*")
# In XML, nor must its first line: the lexer would read on in the string, and never end the value.
_XML_LOOKS = _LOOKS | {"boolean": "[Tt]rue|[Ff]alse", "null": "null|None"}
_XML_LOOKS = {name: rf"({look})([\n<](?s:.*))?" for name, look in _XML_LOOKS.items()}
_ANY_OTHER_KEY = {"^": True}  # how a prepared schema's `patternProperties` allow any
_MAX_COUNT = 2**20  # of characters or items; no output is that long
_MAX_SIZE = 2**24  # in characters. Each value that refers to a definition has a copy of them all


def arguments_rule(rules: Rules, tool: Tool, style: ToolFormat) -> str:
    try:
        schema = prepared_schema(tool.schema)
        json.dumps(schema, allow_nan=False)  # which refuses a constant that JSON cannot spell
        return _Translator(rules, tool, style, schema).value(schema, {"object"}, is_top=True)
    except (ValueError, RecursionError) as error:
        raise RequestError.about(
            f"tools: the parameters of {tool.name}", f"cannot be used: {error!s:.500}"
        ) from error


def _python_words(found: list[Case]) -> list[str]:
    """Lists those of `True`, `False` and `None` that surely fit a schema with these cases."""
    for case in found:
        if len(case.schema.keys() & _CHOICES) > 1 or len(case.schema.get("allOf", ())) > 1:
            return []  # a value must fit several cases at once

    def fits(case: Case, value: bool | None) -> bool:
        is_listed = case.constants is None or any(each is value for each in case.constants)
        return case.is_leaf and is_listed and ("null" if value is None else "boolean") in case.types

    values = {word: json.loads(spelling) for word, spelling in PYTHON_WORDS.items()}
    return [word for word, value in values.items() if any(fits(case, value) for case in found)]


class _Run(NamedTuple):
    """The rules for some adjacent properties of an object."""

    first: str  # at least one of them, with no comma in front
    later: str  # after an earlier property
    is_optional: bool


class _Translator:
    """Each method returns a Lark expression. `is_top` means the object of all arguments."""

    def __init__(self, rules: Rules, tool: Tool, style: ToolFormat, root: dict[str, Any]) -> None:
        self._rules, self._style, self._is_strict = rules, style, tool.is_strict
        self._options, self._definitions = root.pop("x-guidance"), root.pop("$defs")
        self._marks = PUNCTUATION[style.syntax]
        self._is_xml = style.syntax == "xml"
        self._comma = self._punctuation(self._marks.comma)
        self._named: dict[object, str] = {}

    def value(self, schema: Schema, types: set[str] | None = None, is_top: bool = False) -> str:
        """`types` are those that an enclosing schema allows."""
        if self._style.syntax == "python" and not is_top:
            return self._json(schema)
        if schema is False:
            self._skip("a schema that nothing fits")
        if isinstance(schema, bool) or not schema:
            key = (is_top, *sorted(types or ()))
            return self._once(key, lambda: self.value({"type": list(CLASSES)}, types, is_top))
        if schema.get("type") == []:
            self._skip("an empty list of types")
        own = schema.get("type") or list(CLASSES)
        own = {own} if isinstance(own, str) else set(own)
        own |= {"integer"} if "number" in own else set()
        if not (types := own & (types or own)):
            self._skip("a type that contradicts another")
            types = {"object"} if is_top else own
        if choice := next((keyword for keyword in _CHOICES if keyword in schema), None):
            if others := sorted(schema.keys() - {choice, "type"}):
                self._skip(f"{choice} beside {others[0]}")
            options = [] if "properties" in schema else self._choice(schema, choice, types, is_top)
            if options:
                return self._rules.add(" | ".join(options))
        types -= {"integer"} if "number" in types else set()
        options = [self._typed(schema, name) for name in CLASSES if name in types]
        return self._rules.add(" | ".join(options))

    def _choice(
        self, schema: dict[str, Any], keyword: str, types: set[str], is_top: bool
    ) -> list[str]:
        given = schema[keyword]
        if keyword == "$ref":
            target = self._definitions[given.rpartition("/")[2]]
            key = (given, is_top, *sorted(types))
            return [self._once(key, lambda: self.value(target, types, is_top))]
        if keyword in ("const", "enum"):
            spell, classes = spell_arguments if is_top else spell_value, map(CLASSES.get, types)
            fits = {*classes}.__contains__
            values = [v for v in ([given] if keyword == "const" else given) if fits(type(v))]
            options = [self._literal(spell(value, self._style.syntax)) for value in values]
        else:
            if keyword != "anyOf" and len(given) > 1:
                self._skip(keyword)
            options = [self.value(case, types, is_top) for case in given if case is not False]
        if not options:
            self._skip(f"{keyword} with no value that fits")
        return options

    def _typed(self, schema: dict[str, Any], name: str) -> str:
        match name:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return self._rules.quoted(GEMMA_QUOTE, self._string(schema))
        return self._json({"type": name} | {k: schema[k] for k in _OF_NUMBERS if k in schema})

    def _object(self, schema: dict[str, Any]) -> str:
        """Properties come in a fixed order, and any others after them."""
        for keyword in schema.keys() & {"minProperties", "maxProperties"}:
            self._skip(keyword)
        others = schema.get("additionalProperties", True)
        if patterns := schema.get("patternProperties"):
            others = True
            if patterns != _ANY_OTHER_KEY:
                self._skip("patternProperties")
        required = dict.fromkeys(map(str, schema.get("required", ())), others)
        listed = schema.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        keys = [key for key in listed if listed[key] is not False or key in required]
        if self._style.syntax == "gemma":  # its template sorts them
            keys.sort(key=str.lower)
        if self._is_xml and not all(map(KEY.fullmatch, keys)):
            self._skip("a property name with <, > or a line break")
            keys = list(filter(KEY.fullmatch, keys))

        runs = []
        for key in keys:
            pair = self._pair(self._literal(spell_key(key, self._style.syntax)), listed[key])
            is_optional = key not in required
            runs.append(_Run(pair, f"({self._comma} {pair}){'?' * is_optional}", is_optional))
        if others is not False:
            taken = " | ".join(json.dumps(key) for key in listed if key)
            free = self._rules.terminal(f"/{BARE_KEY}/" + (f" & ~({taken})" if taken else ""))
            later = f"({self._comma} {(pair := self._pair(free, others))})*"
            runs.append(_Run(f"{pair} {later}", later, True))
        pairs = f"({self._joined(runs).first}){'' if required else '?'}" if runs else ""
        return (
            f"{self._punctuation(self._marks.begin)} {pairs} {self._punctuation(self._marks.end)}"
        )

    def _pair(self, key: str, schema: Schema) -> str:
        before, after = map(self._punctuation, (self._marks.before_key, self._marks.after_key))
        value = self._raw_value(schema) if self._marks.after_value else self.value(schema)
        return f"{before} {key} {after} {self._literal(self._marks.padding)} {value}"

    def _raw_value(self, schema: Schema) -> str:
        """A string without quotes or other JSON, and the mark after it."""
        found, end = list(cases(schema, self._definitions)), self._marks.after_value
        types = {name for case in found if case.is_leaf for name in case.types}
        if not types:
            self._skip("a schema that nothing fits")
            return self._raw_value(True)
        options, others = [], sorted(types - {"string"})
        ending = self._punctuation(self._marks.padding + end)
        if others:
            narrowed = {"allOf": [schema], "type": others} if "string" in types else schema
            options.append(f"{self._json(narrowed)} {ending}")
        if self._is_xml:
            options += [f"{json.dumps(word)} {ending}" for word in _python_words(found)]
        looks, ends = (_XML_LOOKS, VALUE_ENDS) if self._is_xml else (_LOOKS, (end,))
        unlike = "".join(f" & ~/{looks[name]}/" for name in others if name in looks)
        for case in (case for case in found if "string" in case.types & types):
            if choice := next((keyword for keyword in _CHOICES if keyword in case.schema), None):
                if beside := sorted(case.schema.keys() - {choice, "type"}):
                    self._skip(f"{choice} beside {beside[0]}")
                if choice in ("oneOf", "allOf") and len(case.schema[choice]) > 1:
                    self._skip(choice)
            if case.constants is not None:
                texts = [value for value in case.constants if isinstance(value, str)]
                for mark in (mark for mark in ends if any(mark in text for text in texts)):
                    self._skip(f"a constant that contains {mark}")
                options += [self._literal(text + self._marks.padding + end) for text in texts]
            elif case.is_leaf:
                among = self._padded(self._string(case.schema) + unlike)
                options.append(self._rules.text_through(end, *ends, among=among))
        return self._rules.add(" | ".join(options))

    def _padded(self, string: str) -> str:
        """Adds the padding after a string. It is optional unless the string itself ends so."""
        if not self._marks.padding:
            return string
        text, pad = self._rules.terminal(string), json.dumps(self._marks.padding)
        return self._rules.terminal(f"{text} {pad} | ({text} & ~({ANY_TEXT} {pad}))")

    def _joined(self, runs: list[_Run]) -> _Run:
        """Joins by halves, since llguidance cannot compile a long chain of rules."""
        if not (half := len(runs) // 2):
            return runs[0]
        left, right = self._joined(runs[:half]), self._joined(runs[half:])
        first = f"{left.first} {right.later}" + (f" | {right.first}" if left.is_optional else "")
        later = self._rules.add(f"{left.later} {right.later}")
        return _Run(self._rules.add(first), later, left.is_optional and right.is_optional)

    def _array(self, schema: dict[str, Any]) -> str:
        items = schema.get("items", True)
        if "prefixItems" in schema:
            self._skip("prefixItems")
            items = True
        least, most = self._counts(schema | ({"maxItems": 0} if items is False else {}), "Items")
        if most == 0:
            return '"[" "]"'
        item, count = self.value(items), f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        more = "" if most == 1 else f"({self._comma} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, schema: dict[str, Any]) -> str:
        """Returns the conditions on a string's characters, as the body of a terminal."""
        from llguidance import regex_to_lark

        if "format" in schema:
            self._skip(f"the format {schema['format']!r:.50}")
        conditions = [ANY_TEXT]
        if (counts := self._counts(schema, "Length")) != (0, None):
            conditions = [f"/(?s:.){{{counts[0]},{'' if counts[1] is None else counts[1]}}}/"]
        # llguidance may refuse a pattern, which only a strict tool may suffer from.
        if self._is_strict and (pattern := schema.get("pattern")):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "")
            conditions.append(f"/{before}(?:{inner}){after}/")
        return " & ".join(conditions)

    def _counts(self, schema: dict[str, Any], of: str) -> tuple[int, int | None]:
        least, most = max(schema.get(f"min{of}", 0), 0), schema.get(f"max{of}", _MAX_COUNT)
        if least > min(most, _MAX_COUNT):
            self._skip(f"a min{of} that nothing fits")
            return 0, None
        return least, most if most < _MAX_COUNT else None

    def _literal(self, text: str) -> str:
        return self._rules.literal(text, self._style.other_marks)

    def _punctuation(self, text: str) -> str:
        return ' "\\n"? '.join(map(self._literal, text.split("\n")))

    def _json(self, schema: Schema) -> str:
        whole = {"x-guidance": self._options} | (
            schema if isinstance(schema, dict) else {"allOf": [schema]}
        )
        if '"$ref"' in json.dumps(schema):
            whole["$defs"] = self._definitions
        if self._rules.size > _MAX_SIZE:
            raise ValueError("it is too large")
        return self._rules.add(f"%json {json.dumps(whole)}")

    def _once(self, key: object, body: Callable[[], str]) -> str:
        """Names a rule before its body is made, so that the body may refer to it."""
        if key not in self._named:
            self._named[key] = self._rules.new_name()
            self._rules.define(self._named[key], body())
        return self._named[key]

    def _skip(self, what: str) -> None:
        if self._is_strict:
            raise ValueError(f"{what} cannot be enforced in the {self._style.name} format")
