"""JSON schemas as libraries emit them: none is refused when lenient, and what is enforced holds."""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, Field

from jaxllm import RequestError
from jaxllm.sampling.grammar.compiler import json_expression, lenient
from tests.support.grammars import accepts, guided_request, new_compiler, random_texts


@pytest.fixture(scope="module")
def compiler(tiny_folder):
    return new_compiler(tiny_folder)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=90.5)


class Node(BaseModel):
    label: str = Field(description="Any text", examples=[{"const": 2**60}])
    children: list["Node"] = Field([], max_length=2)
    parent: "Node | None" = None


class Box[T](BaseModel):
    content: T


class Point(NamedTuple):
    x: int
    y: float = 0


def constrained(kind, **limits):
    return Annotated[kind, Field(**limits)]


TYPES = [
    *(bool, int, float, str, bytes, None, Any, complex, Decimal, Fraction, Path, re.Pattern),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, pydantic.AwareDatetime),
    *(uuid.UUID, pydantic.UUID4, pydantic.AnyUrl, pydantic.HttpUrl, pydantic.PostgresDsn),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, pydantic.IPvAnyAddress),
    *(pydantic.SecretStr, pydantic.ByteSize, pydantic.Base64Bytes, pydantic.JsonValue),
    *(pydantic.Json[list[int]], pydantic.FilePath, pydantic.PositiveInt, pydantic.NegativeFloat),
    *(Colour, enum.IntEnum("Level", "LOW HIGH"), Literal["a", 1, None, True], Literal["é\n"]),
    *(tuple[int, str], tuple[int, ...], tuple[()], Point, set[int], frozenset[Colour], deque[bool]),
    *(dict, dict[int, bool], dict[Colour, int], dict[Literal["a", "b"], int], Counter[str]),
    *(dict[uuid.UUID, int], dict[constrained(str, pattern="^[a-c]+$"), int]),
    *(dict[constrained(str, min_length=2, max_length=3), int], int | str | None, Cat | Dog),
    *(constrained(Cat | Dog, discriminator="kind"), Node, Box[list[Box[int]]]),
    *(constrained(int, gt=-7, le=1000, multiple_of=3), constrained(int, ge=0, le=2**64 - 1)),
    *(constrained(int, ge=-(2**63), lt=2**63), constrained(float, ge=-1e308, le=1e308)),
    *(constrained(float, ge=0, le=9, multiple_of=0.25), constrained(float, gt=1e-9, lt=0.5)),
    *(constrained(Decimal, max_digits=5, decimal_places=2), constrained(Decimal, ge=0)),
    *(constrained(str, min_length=3, max_length=5), constrained(str, pattern=r"^\d{3}-\w+$")),
    *(constrained(str, pattern="(?i)^ab$"), constrained(bytes, max_length=4)),
    *(constrained(list[int], min_length=2, max_length=3), constrained(dict, min_length=1)),
    constrained(dict[str, int], min_length=2, max_length=3),
]


def pydantic_schemas():
    found = {}
    for kind in TYPES:
        for mode in "validation", "serialization":
            schema = pydantic.TypeAdapter(kind).json_schema(mode=mode)
            found.setdefault(json.dumps(schema), schema)
    return list(found.values())


def text(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def record(keys, values=None):
    return {"type": "object", "propertyNames": keys, "additionalProperties": values or NULL}


def closed(**fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return schema | {"additionalProperties": False}


NULL, DRAFT_7 = {"type": "null"}, {"$schema": "http://json-schema.org/draft-07/schema#"}
ZOD_STYLE = [
    text(r"^(?!\.)[a-z.]+@[a-z]+\.org$", format="email"),
    text(r"^[qQ][^\s-]{3,}$", format="short-id"),
    text(r"^$|^(?:[a-d+/]{2})+=?$", contentEncoding="base64"),
    text(r"^[a-f0-3-_]+\.[a-f-_]*$"),
    {"type": "string", "allOf": [{"pattern": r"^x\-y\/"}, {"pattern": r"\!$"}], "maxLength": 8},
    {"type": "string", "anyOf": [{"format": "ipv4"}, {"format": "date"}]},
    {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
    {"type": "integer", "format": "int64"},
    {"type": "number", "minimum": -3.4e38, "maximum": 3.4e38},
    {"type": ["string", "null"], "default": None},
    DRAFT_7 | {"type": "array", "minItems": 1, "items": [NULL], "additionalItems": {"const": 1}},
    {"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "boolean"}]}},
    record({"type": "string"}),
    record({"type": "string", "enum": ["a", "b"]}) | {"required": ["a", "b"]},
    record({"type": "string", "pattern": "^k[0-9]$"}),
    {"oneOf": [closed(k={"const": "a"}), closed(k={"const": "b"}, n={"type": "number"})]},
    {"allOf": [{"type": "object", "properties": {n: NULL}, "required": [n]} for n in "ab"]},
    closed(a=closed(x=NULL), b={"$ref": "#/properties/a"}),
    DRAFT_7 | {"$ref": "#/definitions/A b~1c", "definitions": {"A b/c": closed(x=NULL)}},
    {"anyOf": [NULL, {"type": "array", "items": {"$ref": "#"}}, record({}, {"$ref": "#"})]},
    {"$ref": "#here", "$defs": {"a": {"$anchor": "here", "type": "boolean"}}},
    {"$id": "urn:a", "items": {"$ref": "urn:b"}, "$defs": {"b": {"$id": "urn:b", "const": 2}}},
]
# A word in a strict schema's refusal, and the keywords that the lenient one then skips.
SKIPPED = {word: [word] for word in ("format", "uniqueItems", "minProperties")}
SKIPPED |= {"propertyNames": ["format"]}
SKIPPED |= {"in the pattern": ["pattern"], "beyond 64-bit": ["minimum", "maximum"]}


def broken_keywords(errors):
    """Of an `anyOf`, those of the case that comes closest."""
    for error in errors:
        inner = [each for each in error.context if each.validator != "type"]
        yield from broken_keywords(inner[:1]) if inner else [error.validator]


@pytest.mark.parametrize("schema", pydantic_schemas() + ZOD_STYLE, ids=json.dumps)
def test_what_libraries_emit_is_accepted_and_enforced(schema, compiler):
    import jsonschema  # here, so that the GPU tests can be collected without it

    validator = jsonschema.validators.validator_for(schema)(
        schema, format_checker=jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid"])
    )
    skipped, requests = [], [guided_request(compiler, json_schema=lenient(schema))]
    try:
        requests.append(guided_request(compiler, json_schema=schema))
    except RequestError as error:
        [skipped] = [SKIPPED[word] for word in SKIPPED if word in str(error).partition("|")[0]]
    for request in requests:
        texts = random_texts(request, 6)
        assert len(texts) >= 3
        for each in texts:
            value = json.loads(each.replace("\ufeff", " "))  # a space to ECMA-262, but not to `re`
            assert set(broken_keywords(validator.iter_errors(value))) <= set(skipped), each


NUMBER = {"type": "integer"}
# A schema, the word that its refusal has when it is strict, a valid value, and one that stays
# ruled out when it is lenient.
BEYOND_A_GRAMMAR = [
    (text(r"^(?!\.)[a-z.]+@[a-z]+\.org$"), r"\(\?!", "a.b@c.org", "a@c.com"),
    (text(r"\bcat\b"), r"\\b", "a cat!", "dog"),
    (text(r"^(a|b)\1(?<=(a|b))c$"), r"\\1", "aac", "aad"),
    (text(r"^\p{Nothing}$", maxLength=1), "Nothing", "a", "ab"),
    (text("^a+$", format="shoe"), "format", "aa", "b"),
    ({"type": "array", "items": NUMBER, "uniqueItems": True}, "uniqueItems", [1, 2], [None]),
    ({"type": "array", "contains": NUMBER, "maxItems": 1}, "contains", [1], [1, 1]),
    (NUMBER | {"not": {"const": 1}}, "not", 2, "a"),
    (NUMBER | {"if": {"minimum": 5}, "then": {"maximum": 7}}, "if", 6, "a"),
    ({"oneOf": [NUMBER | {"minimum": 2}, NUMBER | {"maximum": 4}]}, "oneOf", 9, "a"),
    (NUMBER | {"enum": [2**53 + 1]}, "enum", 2**53 + 1, "a"),
    ({"type": "array", "const": [2**53 + 1]}, "const", [2**53 + 1], 1),
    (NUMBER | {"minimum": 10**30}, "min", 10**31, "a"),
    ({"type": "number", "multipleOf": 1e-30, "minimum": 0}, "multipleOf", 0, -1),
    (closed(a=NULL) | {"dependencies": {"a": ["a"]}}, "dependencies", {"a": None}, {}),
    ({"type": "object", "minProperties": 2}, "minProperties", {"a": 1, "b": 2}, {"a": 1}),
    (
        closed(c=NULL) | {"patternProperties": {"^a": NUMBER, "b$": NUMBER}},
        "patternPropert",
        {"c": None, "ab": 1},
        {"c": 1},
    ),
    (closed(a={"$ref": "other.json"}, b=NULL), r"\$ref", {"a": 1, "b": None}, {"a": 1, "b": 1}),
    (closed(a=NULL) | {"patternProperties": {"^(?!a)": False}}, r"\(\?!", {"a": None}, {}),
    (closed(a={"$ref": "#"}), "contains itself", {"a": {"a": 1}}, {}),
    (
        {"type": "array", "items": {"maxItems": 1, "$ref": "#"}},
        "circular references",
        [[]],
        [[1, 2]],
    ),
    (NUMBER | {"minimum": 5, "maximum": 4}, "minimum", 5, "a"),
]


@pytest.mark.parametrize(("schema", "word", "good", "bad"), BEYOND_A_GRAMMAR, ids=str)
def test_what_cannot_be_enforced_is_named_or_skipped(schema, word, good, bad, compiler):
    with pytest.raises(RequestError, match=f"json_schema cannot be used: .*{word}"):
        guided_request(compiler, json_schema=schema)
    arguments = json_expression("tools", json.dumps(lenient(schema)))
    other = json_expression("tools", json.dumps(lenient(text("^x$"))))
    alone = guided_request(compiler, json_schema=lenient(schema))
    embedded = guided_request(
        compiler, grammar=f'start: "<" one two\none: {arguments}\ntwo: {other}'
    )
    for value, is_accepted in (good, True), (bad, False):
        assert accepts(alone, json.dumps(value)) == is_accepted
        assert accepts(embedded, f'<{json.dumps(value)}"x"') == is_accepted
    assert not accepts(embedded, f'<{json.dumps(good)}"y"')


def test_a_lenient_schema_that_kills_its_process_keeps_the_rest(compiler):
    links = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1500)}
    schema = closed(a={"$ref": "#/$defs/0"}, b=NULL) | {"$defs": links | {"1500": NULL}}
    request = guided_request(compiler, json_schema=lenient(schema))
    assert accepts(request, '{"a": [[]], "b": null}')
    assert not accepts(request, '{"a": [[1]], "b": null}')
    assert not accepts(request, '{"a": [], "b": 1}')


def test_a_deep_lenient_schema_is_enforced_at_its_top(compiler):
    schema = NULL
    for _ in range(200):
        schema = {"type": "array", "items": schema}
    request = guided_request(compiler, json_schema=lenient(schema))
    assert (accepts(request, "[[[]]]"), accepts(request, "[[1]]")) == (True, False)


def test_references_cannot_inflate_a_schema():
    keys = {"enum": [f"{i:0100}" for i in range(1000)]}
    fields = {str(i): record({"$ref": "#/$defs/keys"}) for i in range(1000)}
    schema = closed(**fields) | {"$defs": {"keys": keys}}
    assert len(json_expression("tools", json.dumps(lenient(schema)))) < 3 * 2**20
    with pytest.raises(RequestError, match="tools cannot be used: it is too large"):
        json_expression("tools", json.dumps(schema))


def test_leniency_hides_no_other_fault(compiler):
    arguments = json_expression("tools", json.dumps(lenient(NULL)))
    with pytest.raises(RequestError, match=r"grammar cannot be used: .*missing"):
        guided_request(compiler, grammar=f"start: one missing\none: {arguments}")
    with pytest.raises(RequestError, match="type cannot be 'dict'"):
        guided_request(compiler, json_schema=lenient({"type": "dict"}))


# A pattern, then texts that it matches in ECMA-262, and texts that it does not.
PATTERNS = [
    ("b", ["abc", "\nb\n"], ["a"]),
    ("^a|b$", ["ax", "xb"], ["xa", "bx", "b\n"]),
    ("(^a|b)c", ["acx", "xbc"], ["xac"]),
    ("^$|^ab$", ["", "ab"], ["a", "abc"]),
    (r"^\d\w$", ["1_"], ["\u0661a", "1é"]),
    (r"^[\D][^\W]$", ["\u0661a"], ["1a", "aé"]),
    (r"^\s$", ["\ufeff", "\t"], ["\x85"]),
    (r"^\S$", ["\x85"], ["\ufeff"]),
    ("^.$", ["🦔"], ["\r", "\n", "\u2028"]),
    ("^[^]$", ["\n"], [""]),
    ("^[[a&&b~~]$", ["[", "&", "a", "~"], ["c"]),
    # These two are Python's and Rust's. To ECMA-262 with Unicode, the last `]` is an error.
    (r"^\[[^]]*\]$", ["[]", "[ab]"], ["[a]]"]),
    ("^[]a]+$", ["]a"], ["b"]),
    ("^[^][a]$", ["]a", "ba"], ["b"]),
    (r"^[\w-.]$", ["-", ".", "a"], [","]),
    (r"^[+--]\/\<[\b]\cJ\0$", [",/<\b\n\0"], ["a"]),
    (r"^\u00e9\x41\ud83e\udd94$", ["éA🦔"], ["é"]),
    ("^a{,2}}{$", ["a{,2}}{"], ["a}{"]),
    (r"^(?<year>\d{2,}?)\p{Lu}$", ["123É"], ["1A"]),
]


@pytest.mark.parametrize(("pattern", "matched", "unmatched"), PATTERNS, ids=ascii)
def test_patterns_are_read_as_in_ecma_262(pattern, matched, unmatched, compiler):
    request = guided_request(compiler, json_schema=text(pattern))
    found = [t for t in matched + unmatched if accepts(request, json.dumps(t, ensure_ascii=False))]
    assert found == matched


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
        ({"format": "date"}, ['"0001-12-31"'], ['"0000-01-01"', '"2024-04-31"']),
        ({"format": "time"}, ['"23:59:59Z"'], ['"12:00:60Z"']),
        ({"format": "date-time"}, ['"2024-01-31T00:00:00.5+01:00"'], ['"2023-02-29T00:00:00Z"']),
        (NUMBER | {"minimum": 2**53 + 1}, [str(2**53 + 2)], [str(2**53)]),
        (NUMBER | {"maximum": 2**60 - 1}, ["5"], [str(2**60)]),
        (NUMBER | {"minimum": 0, "maximum": 2**64 - 1}, [str(2**62)], [str(2**64), "-1"]),
        ({"properties": {"a": NULL}}, ['{"b": 1}'], ['{"a": 1}', r'{"\u0061": 1}']),
        ({"patternProperties": {"^a": NULL}}, ['{"b": 1}'], [r'{"\u0061": 1}']),
        ({"properties": {"a": NULL}}, [r'{"b": "\u0001"}'], []),
        (NUMBER | {"exclusiveMinimum": 2**53}, [str(2**60)], [str(2**53)]),
        ({"type": ["integer", "null"], "maximum": 2**64 - 1}, ["5", "null"], [str(2**64)]),
        ({"properties": {"a": NULL | {"required": True}}}, ['{"a": null}'], ["{}"]),
        ({"properties": {"a": NULL | {"required": False}}}, ["{}"], ['{"a": 1}']),
        (closed(a=NULL | {"required": True}), ['{"a": null}'], ["{}"]),
        ({"const": "\x01"}, [r'"\u0001"'], ['""']),
        ({"type": "array", "uniqueItems": False, "maxItems": 2.0}, ["[1, 1]"], ["[1, 1, 1]"]),
    ],
    ids=str,
)
def test_a_strict_schema_allows_nothing_invalid(schema, good, bad, compiler):
    request = guided_request(compiler, json_schema=schema)
    assert [each for each in good + bad if accepts(request, each)] == good
