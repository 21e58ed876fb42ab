"""Finds how much of a grammar's lenient JSON schemas llguidance can enforce.

llguidance has many reasons to refuse a valid schema, among them its cost, and does not say which
keyword is at fault. So keywords are put back by bisection, starting from empty schemas.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from jaxllm.sampling.grammar.schema import ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS

# `json_expression` starts each lenient schema like this.
_LENIENT = re.compile(r'(?<=%json )\{"x-guidance": \{"lenient": true')
_ALWAYS_KEPT = "x-guidance", "$defs"
_STRUCTURE = "type", "required", "$ref", "const", "enum", *ONE_SCHEMA, *SCHEMA_LISTS, "properties"
# These apply to what the others leave over, so they would forbid too much alone.
_NEEDS = {"additionalProperties": SCHEMA_MAPS, "items": ("prefixItems",)}

type _Keyword = tuple[int, str]  # the `id` of a subschema, and one of its keys


def relax(source: str, compiles: Callable[[str], bool | None]) -> None:
    """Tries forms of a Lark grammar that lack some keywords of its lenient schemas.

    The last form that `compiles` is the one that enforces most. None does if those schemas are not
    at fault. `compiles` ends the search by returning `None`.
    """
    parts = _split(source)
    keywords = list(_keywords([part for part in parts if isinstance(part, dict)]))
    keywords.sort(key=lambda keyword: keyword[1] not in _STRUCTURE)

    def text(kept: set[_Keyword]) -> str:
        return "".join(p if isinstance(p, str) else json.dumps(_pruned(p, kept)) for p in parts)

    kept: set[_Keyword] = set()
    if not keywords or not compiles(text(kept)):
        return
    middle = sum(name in _STRUCTURE for _, name in keywords)
    todo = [keywords[middle:], keywords[:middle]]
    while todo:
        if not (tried := todo.pop()):
            continue
        if (is_fine := compiles(text(kept.union(tried)))) is None:
            break
        if is_fine:
            kept.update(tried)
        elif half := len(tried) // 2:
            todo += tried[half:], tried[:half]


def _split(source: str) -> list[str | dict[str, Any]]:
    """The lenient schemas, and the text around them."""
    parts: list[str | dict[str, Any]] = []
    end = 0
    with suppress(ValueError, RecursionError):  # a user's own grammar may only look like this
        while match := _LENIENT.search(source, end):
            schema, after = json.JSONDecoder().raw_decode(source, match.start())
            parts += source[end : match.start()], schema
            end = after
    return [*parts, source[end:]]


def _keywords(schemas: list[Any]) -> Iterator[_Keyword]:
    """Outer ones come first."""
    todo = deque(schemas)
    while todo:
        if isinstance(schema := todo.popleft(), dict):
            for name, value in schema.items():
                if name not in _ALWAYS_KEPT:
                    yield id(schema), name
                _map_subschemas(name, value, todo.append)


def _pruned(schema: Any, kept: set[_Keyword]) -> Any:
    if not isinstance(schema, dict):
        return schema

    def is_kept(name: str) -> bool:
        needs = (other for other in _NEEDS.get(name, ()) if other in schema)
        return name in _ALWAYS_KEPT or ((id(schema), name) in kept and all(map(is_kept, needs)))

    return {
        name: _map_subschemas(name, value, lambda child: _pruned(child, kept))
        for name, value in schema.items()
        if is_kept(name)
    }


def _map_subschemas(keyword: str, value: Any, function: Callable[[Any], Any]) -> Any:
    if keyword in ONE_SCHEMA:
        return function(value)
    if keyword in SCHEMA_LISTS and isinstance(value, list):
        return [function(child) for child in value]
    if keyword in (*SCHEMA_MAPS, "$defs") and isinstance(value, dict):
        return {name: function(child) for name, child in value.items()}
    return value
