"""Rewrites a JSON schema of any draft into the keywords that llguidance enforces exactly.

A keyword that cannot be enforced raises a `ValueError` that names it. In a lenient schema it is
left out instead. What llguidance itself refuses is dealt with in `schema_relaxation.py`.
"""

import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from jaxllm.sampling.grammar.schema_cycles import has_finite_value
from jaxllm.sampling.grammar.schema_patterns import translate

type Schema = dict[str, Any] | bool

# Keywords whose value is one schema, a list of them, or a mapping to them.
ONE_SCHEMA = "items", "additionalProperties"
SCHEMA_LISTS = "prefixItems", "allOf", "anyOf", "oneOf"
SCHEMA_MAPS = "properties", "patternProperties"

_TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
_COPIED = "type", "required", "const", "enum", "multipleOf"
_COUNTS = [f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties")]
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # inwards
_UNENFORCED = {"not", "if", "contains", "uniqueItems", "propertyNames", "dependencies"}
_UNENFORCED |= {"dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
_UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties"}
_SHAPES: dict[str, Any] = {"required": list | bool, "enum": list, "multipleOf": int | float}
_SHAPES |= dict.fromkeys(SCHEMA_LISTS, list) | dict.fromkeys(SCHEMA_MAPS, dict)
_SHAPES |= dict.fromkeys([*_COUNTS, *_BOUNDS], int | float)
_SHAPES |= dict.fromkeys(["pattern", "format", "$ref"], str) | {"type": str | list}
_MAX_SIZE = 2**21  # about in characters. References can make the result far larger than the schema
_MAX_LENIENT_DEPTH = 50  # llguidance reads JSON that is nested up to 128 levels
# llguidance holds numbers as doubles, and a bound's whole part as a 64-bit integer.
_LARGEST_EXACT, _LARGEST_BOUND = 2**53, 2**63

# llguidance's own forms of these allow February 29 in any year, and second 60 in any minute.
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])"
    rf"|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[tT]{_TIME}$"}


def rewrite(root: Schema, is_lenient: bool) -> dict[str, Any]:
    """The result has no annotations, and each of its `$ref`s names an entry of its `$defs`. Its
    `x-guidance` has the options that it needs."""
    schema = _Rewriter(root, is_lenient).run()
    if has_finite_value(schema):
        return schema
    if not is_lenient:
        raise ValueError("it requires a value that contains itself")
    return _Rewriter(root, is_lenient).run(follows_chains=False)


class _Rewriter:
    def __init__(self, root: Schema, is_lenient: bool) -> None:
        self._root, self._is_lenient = root, is_lenient
        self._resources: dict[str, Any] = {"": root}  # by `$id` or anchor
        self._bases: dict[int, str] = {}  # by `id`, the URI that a subschema's `$ref` starts from
        self._has_key_patterns = False
        self._index(root)
        self._options: dict[str, str] = {}
        self._names: dict[int, str] = {}  # of the schemas that are referred to, by their `id`
        self._targets: list[Any] = []
        self._follows_references = True
        self._size = 0

    def run(self, follows_chains: bool = True) -> dict[str, Any]:
        schema, definitions = self._schema(self._root, 0), {}
        self._follows_references = follows_chains
        for target in self._targets:  # which grows meanwhile
            definitions[self._names[id(target)]] = self._schema(target, 0)
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return schema | {"$defs": definitions, "x-guidance": self._options}

    def _index(self, root: Schema) -> None:
        todo: list[tuple[Any, str]] = [(root, "")]
        while todo:
            node, base = todo.pop()
            if isinstance(node, dict):
                if isinstance(own := node.get("$id"), str):
                    self._resources.setdefault(urljoin(base, own).removesuffix("#"), node)
                    base = urldefrag(urljoin(base, own)).url
                if isinstance(anchor := node.get("$anchor"), str):
                    self._resources[f"{base}#{anchor}"] = node
                self._bases[id(node)] = base
                self._has_key_patterns |= "patternProperties" in node or "propertyNames" in node
                node = list(node.values())
            if isinstance(node, list):
                todo += [(child, base) for child in node if isinstance(child, dict | list)]

    def _target(self, node: Any) -> Any:
        """What the node's `$ref` names: `None` if that is missing, or the node if it has none."""
        if not isinstance(node, dict) or not isinstance(reference := node.get("$ref"), str):
            return node
        base, (address, _, fragment) = self._bases.get(id(node), ""), reference.partition("#")
        address, fragment = urljoin(base, address) if address else base, unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return self._resources.get(f"{address}#{fragment}")
        found: Any = self._resources.get(address)
        for key in fragment.split("/")[1:]:
            key = key.replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(key) if isinstance(found, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return found

    def _skip(self, reason: str) -> None:
        if not self._is_lenient:
            raise ValueError(reason)

    def _has_room(self, value: object) -> bool:
        """Counts a value that is about to be worked on. Of a mapping, only the keys count."""
        if self._size <= _MAX_SIZE:
            self._size += len(str(list(value) if isinstance(value, dict) else value))
        if self._size > _MAX_SIZE:
            self._skip("it is too large")
        return self._size <= _MAX_SIZE

    def _schema(self, given: Any, depth: int) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {given!r:.100}")
        if (self._is_lenient and depth > _MAX_LENIENT_DEPTH) or not self._has_room(given):
            return True
        if given.get("not") in ({}, True):
            return False
        for keyword, value in given.items():
            if not isinstance(value, _SHAPES.get(keyword, object)):
                raise ValueError(f"{keyword} cannot be {value!r:.100}")
        schema: dict[str, Any] = {}
        for keyword, value in self._with_key_rules(_in_newest_draft(given)).items():
            if keyword in (*_COPIED, *SCHEMA_MAPS, "pattern", "format") and not self._has_room(
                value
            ):
                return True
            # The order of the keywords is that of the properties in the answer.
            for name, rewritten in self._keyword(given, keyword, value, depth + 1):
                if name in schema:  # two keywords have become the same one
                    schema["allOf"] = [*schema.get("allOf", []), {name: rewritten}]
                else:
                    schema[name] = rewritten
        return self._with_plain_keys(schema)

    def _with_plain_keys(self, schema: dict[str, Any]) -> dict[str, Any]:
        r"""llguidance takes "\u0061" for an additional key even if "a" has rules of its own. Keys
        that match a pattern have no such escapes, but two patterns must not overlap."""
        others = schema.get("additionalProperties", True)
        if others is False or not any(map(schema.get, SCHEMA_MAPS)):
            return schema
        if others in (True, {}) and not self._has_key_patterns:
            return schema | {"patternProperties": {"^": True}, "additionalProperties": False}
        if not self._is_lenient:
            self._options["json_allowed_escapes"] = 'nrbtf"\\'
        return schema

    def _keyword(
        self, given: dict[str, Any], keyword: str, value: Any, depth: int
    ) -> Iterator[tuple[str, Any]]:
        """What stands for one keyword. Annotations and unknown keywords give nothing."""
        if keyword in ONE_SCHEMA:
            yield keyword, self._schema(value, depth)
        elif keyword in SCHEMA_LISTS:
            is_any_of = keyword == "oneOf" and self._are_tagged(value)
            yield "anyOf" if is_any_of else keyword, [self._schema(v, depth) for v in value]
        elif keyword == "properties":
            yield keyword, {name: self._schema(v, depth) for name, v in value.items()}
        elif keyword == "patternProperties":
            patterns = map(self._key_pattern, value)
            yield (
                keyword,
                {p: self._schema(v, depth) for p, v in zip(patterns, value.values(), strict=True)},
            )
        elif keyword == "$ref":
            yield from self._reference(given)
        elif keyword == "pattern":
            yield keyword, translate(value, self._is_lenient)
        elif keyword == "format":
            yield ("pattern", _FORMATS[value]) if value in _FORMATS else (keyword, value)
        elif keyword in ("const", "enum") and not _is_exact(value):
            self._skip(f"llguidance would round a number in the {keyword} {value!r:.200}")
        elif keyword in _BOUNDS:
            types = kind if isinstance(kind := given.get("type"), list) else [kind]
            yield from self._bound(keyword, value, "integer" in types and "number" not in types)
        elif keyword in _COUNTS:
            # A grammar cannot keep free keys apart, and a key that is written twice counts once.
            if keyword == "minProperties" and value > len(_required(given)) + 1:
                self._skip("minProperties can exceed the number of required ones by 1 at most")
            yield keyword, int(min(value, 2**63))
        elif keyword in _COPIED:
            types = [value] if isinstance(value, str) else value
            if keyword == "type" and not all(name in _TYPES for name in types):
                raise ValueError(f"type cannot be {value!r:.100}")
            yield keyword, value
        elif keyword in _UNENFORCED and not _allows_all(keyword, value):
            self._skip(f"{keyword} cannot be enforced")

    def _key_pattern(self, pattern: str) -> str:
        """A wider pattern would bind keys that the schema leaves free. So one that cannot be
        enforced stays as it is, for llguidance to refuse and `relax` to leave out."""
        try:
            return translate(pattern, is_lenient=False)
        except ValueError as error:
            self._skip(str(error))
            return pattern

    def _bound(self, keyword: str, value: float, is_integer: bool) -> Iterator[tuple[str, Any]]:
        """A bound that llguidance would round is moved inwards, where all that it allows is valid.
        A strict schema's integers stay within 64 bits, however wide their range is."""
        inwards = _BOUNDS[keyword]
        if is_integer and value * inwards < -_LARGEST_BOUND and not self._is_lenient:
            value = -_LARGEST_BOUND * inwards
        if abs(value) < _LARGEST_EXACT:
            yield keyword, value
        elif abs(value) <= _LARGEST_BOUND:
            yield keyword, int(math.nextafter(value, math.inf * inwards))
        else:
            self._skip(f"a {keyword} beyond 64-bit integers cannot be enforced")

    def _reference(self, node: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        if (target := self._target(node)) is None:
            self._skip(f"the $ref {node['$ref']!r:.200} names nothing within the schema")
        elif self._follows_references:
            if id(target) not in self._names:
                self._names[id(target)] = str(len(self._targets))
                self._targets.append(target)
            yield "$ref", f"#/$defs/{self._names[id(target)]}"

    def _are_tagged(self, cases: list[Any]) -> bool:
        """Whether a required property has another constant in each case, so that none overlap.
        llguidance sees that too, but not through a `$ref`."""
        tags = []
        for case in map(self._target, cases):
            if not isinstance(case, dict) or case.get("type") != "object":
                return False
            fields, required = case.get("properties"), case.get("required")
            if not isinstance(fields, dict) or not isinstance(required, list):
                return False
            if not self._has_room([*fields, *required]):
                return False
            own = {
                n: f.get("const")
                for n in map(str, required)
                if isinstance(f := fields.get(n), dict)
            }
            tags.append({n: tag for n, tag in own.items() if isinstance(tag, str)})
        names = min(tags, key=len, default={})
        return any(len({each.get(name) for each in tags} - {None}) == len(tags) for name in names)

    def _with_key_rules(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Turns the usual `propertyNames` of a mapping into keywords that llguidance has."""
        keys = self._target(schema.get("propertyNames"))
        if not isinstance(keys, dict) or schema.keys() & {"properties", "patternProperties"}:
            return schema
        rules = {name: keys[name] for name in keys.keys() - {"title", "description"}}
        if rules.pop("type", "string") != "string":
            return schema
        values = schema.get("additionalProperties", True)
        rest = {name: value for name, value in schema.items() if name != "propertyNames"}
        closed = rest | {"additionalProperties": False}
        if not rules:
            return rest
        if rules.keys() == {"enum"} and isinstance(names := rules["enum"], list):
            return closed | {"properties": {n: values for n in names if isinstance(n, str)}}
        if rules.keys() <= {"minLength", "maxLength"}:
            counts = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
            return closed | {"patternProperties": {f"^[^]{{{counts}}}$": values}}
        if isinstance(rules.get("pattern"), str) and (len(rules) == 1 or self._is_lenient):
            return closed | {"patternProperties": {rules["pattern"]: values}}
        return schema


def _required(schema: dict[str, Any]) -> list[Any]:
    """In draft 3, a property says of itself that it is required."""
    listed = listed if isinstance(listed := schema.get("required"), list) else []
    fields, known = schema.get("properties", {}).items(), set(map(str, listed))
    own = (name for name, f in fields if isinstance(f, dict) and f.get("required") is True)
    return listed + [name for name in own if name not in known]


def _in_newest_draft(schema: dict[str, Any]) -> dict[str, Any]:
    if (required := _required(schema)) or "required" in schema:
        schema = schema | {"required": required}
    if isinstance(schema.get("items"), list):
        names = {"items": "prefixItems", "additionalItems": "items"}
        return {names.get(keyword, keyword): value for keyword, value in schema.items()}
    return schema


def _allows_all(keyword: str, value: object) -> bool:
    if keyword in ("uniqueItems", "not"):
        return value is False
    return keyword not in ("if", "contains") and value in (True, {})


def _is_exact(value: object) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or abs(value) <= _LARGEST_EXACT
