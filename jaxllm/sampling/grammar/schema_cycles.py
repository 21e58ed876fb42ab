"""Finds JSON schemas whose required parts refer to themselves. llguidance accepts those, and an
answer would nest until it is cut off."""

import time
from typing import Any

_MAX_SECONDS = 0.2  # a chain of n references takes n passes


def has_finite_value(root: dict[str, Any]) -> bool:
    """Errs towards yes: what is not understood here, or not soon, is left to llguidance."""
    finite = {"#": False}  # by reference; an entry only ever turns true
    deadline = time.thread_time() + _MAX_SECONDS

    def ends(schema: object) -> bool:
        if not isinstance(schema, dict) or time.thread_time() > deadline:
            return True
        needed = _listed(schema.get("allOf"))
        if schema.get("type") in ("object", ["object"]) and isinstance(
            schema.get("properties"), dict
        ):
            required = {name for name in _listed(schema.get("required")) if isinstance(name, str)}
            needed += [value for name, value in schema["properties"].items() if name in required]
        if schema.get("type") in ("array", ["array"]) and schema.get("minItems"):
            needed.append((_listed(schema.get("prefixItems")) or [schema.get("items")])[0])
        choices = [_listed(schema.get(keyword)) for keyword in ("anyOf", "oneOf")]
        reference = schema.get("$ref")
        if isinstance(reference, str) and not finite.setdefault(reference, False):
            return False
        return all(map(ends, needed)) and all(any(map(ends, c)) for c in choices if c)

    before = None
    while not finite["#"] and finite != before:
        before = dict(finite)
        for reference in reversed(before):
            finite[reference] = finite[reference] or ends(_resolve(root, reference))
    return finite["#"]


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list) else []


def _resolve(root: object, reference: str) -> object:
    anchor, *path = reference.split("/")
    for key in path:
        root = root.get(key) if isinstance(root, dict) else None
    return root if anchor == "#" else None
