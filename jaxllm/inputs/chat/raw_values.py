"""Reads arguments whose strings have no quotes, and spells them as JSON. In
`<arg_key>a</arg_key><arg_value>1</arg_value>`, only the tool's schema says if 1 is a string."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from jaxllm.inputs.chat.literals import PYTHON_WORDS, literal_as_json
from jaxllm.inputs.chat.scanner import Scanner, Waits, words
from jaxllm.inputs.chat.spelling import Punctuation
from jaxllm.sampling.grammar.compiler import prepared_schema
from jaxllm.sampling.grammar.schema import Schema

CLASSES: dict[str, Any] = {"object": dict, "array": list, "string": str, "number": float}
CLASSES |= {"integer": int, "boolean": bool, "null": type(None)}
_TYPE_NAMES = {cls: name for name, cls in CLASSES.items()}


class Case(NamedTuple):
    """A schema that a value may fit, with the types that it and those around it allow."""

    schema: dict[str, Any]
    types: frozenset[str]
    is_leaf: bool  # it has no further cases

    @property
    def constants(self) -> list[Any] | None:
        return [self.schema["const"]] if "const" in self.schema else self.schema.get("enum")


def cases(schema: Schema, definitions: dict[str, Schema]) -> Iterator[Case]:
    """Yields a prepared schema and all that `$ref`, `anyOf`, `oneOf` and `allOf` lead to."""
    todo, seen = [(schema, frozenset(CLASSES))], set()
    while todo:
        given, types = todo.pop()
        if given is False or (id(given), types) in seen:
            continue
        seen.add((id(given), types))
        node = {} if given is True else given
        own = node.get("type") or list(CLASSES)
        own = [own] if isinstance(own, str) else own
        types &= {*own, "integer"} if "number" in own else {*own}
        if (constants := Case(node, types, True).constants) is not None:
            types &= {_TYPE_NAMES[type(value)] for value in constants}
        inner = [each for key in ("anyOf", "oneOf", "allOf") for each in node.get(key, ())]
        inner += [definitions[node["$ref"].rpartition("/")[2]]] if "$ref" in node else []
        todo += [(each, types) for each in inner]
        yield Case(node, types, not inner)


def read_pairs(text: Scanner, marks: Punctuation) -> Waits[dict[str, str] | None]:
    """Returns each key with its value's text, or `None` if they are malformed or cut off."""
    pairs, key_end = {}, words(marks.after_key)[0]
    if not (yield from text.take_words(marks.begin)):
        return None
    while (yield from text.take_words(marks.before_key)):
        if (key := (yield from text.through(key_end))) is None:
            return None
        if not (yield from text.take_words(marks.after_key.removeprefix(key_end))):
            return None
        if (value := (yield from text.through(marks.after_value))) is None:
            return None
        pairs[key] = value
    return pairs if (yield from text.take_words(marks.end)) else None


class Parameters:
    """Gives a tool's arguments their types. With `reads_python`, values may be Python's too."""

    def __init__(self, schema_text: str, reads_python: bool) -> None:
        self._reads_python = reads_python
        try:
            root = prepared_schema(schema_text)
        except (ValueError, RecursionError):  # a tool that is not enforced may have any schema
            root = {"$defs": {}}
        self._definitions = root["$defs"]
        self._objects = [case.schema for case in cases(root, self._definitions)]
        others = (each.get("additionalProperties") for each in self._objects)
        self._others: list[Schema] = list(filter(None, others)) or [True]  # for unlisted keys
        self.names = {key for each in self._objects for key in each.get("properties", ())}

    def as_json(self, pairs: dict[str, str]) -> str:
        items = (f"{_quoted(key)}: {self._value(key, text)}" for key, text in pairs.items())
        return f"{{{', '.join(items)}}}"

    def _value(self, key: str, text: str) -> str:
        """Text that is not JSON is a string. Where a string is allowed, so is any text but JSON of
        another type that is allowed."""
        bare = text.strip()
        value = PYTHON_WORDS.get(bare, bare) if self._reads_python else bare
        kind = _json_type(value)
        schemas = [o["properties"][key] for o in self._objects if key in o.get("properties", ())]
        schemas = schemas or self._others
        leaves = [case for s in schemas for case in cases(s, self._definitions) if case.is_leaf]
        types = {name for case in leaves for name in case.types}
        is_other = kind in types - {"string"} and text == bare
        is_listed = any(text in (case.constants or ()) for case in leaves)
        if is_listed or ("string" in types and not is_other):
            return _quoted(text)
        if not kind and self._reads_python and bare.startswith(("[", "{")):
            return literal_as_json(bare) or _quoted(text)
        return value if kind else _quoted(text)


def _json_type(text: str) -> str | None:
    try:
        return _TYPE_NAMES[type(json.loads(text, parse_constant=_refuse))]
    except (ValueError, RecursionError):
        return None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
