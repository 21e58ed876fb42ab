"""Turns the back end's guided decoding inputs into grammar fields of `SamplingParams`."""

import json
from collections.abc import Collection
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.sampling.grammar.compiler import lenient
from jaxllm.vllm_arguments import MAX_EBNF_LENGTH, MAX_EBNF_RULES
from serve import limits

TYPE, GUIDE = "guided_decoding_guide_type", "guided_decoding_guide"
_TYPES = ("json", "json_schema", "regex", "ebnf_grammar")
_check = Checks(RequestError)

type GuidedDecoding = tuple[str, str]  # its type and its text, either of which may be empty


def read_guides(guides: Collection[GuidedDecoding]) -> dict[GuidedDecoding, dict[str, Any]]:
    """Reads the distinct guides of a batch."""
    limits.check_count(GUIDE, guides, limits.MAX_GUIDES, "different guides")
    ebnf = "".join(text for kind, text in guides if kind == "ebnf_grammar")
    limits.check_count(GUIDE, ebnf, MAX_EBNF_LENGTH, "characters of EBNF")
    limits.check_count(GUIDE, range(ebnf.count("::=")), MAX_EBNF_RULES, "rules")
    return {guide: _grammar_field(*guide) for guide in guides}


def _grammar_field(kind: str, text: str) -> dict[str, Any]:
    if not kind and not text:
        return {}
    if _check.choice(TYPE, kind, _TYPES) == "json":
        if text:
            raise RequestError(f"{GUIDE} must be empty for the type json; use json_schema")
        return {"json_schema": {"anyOf": [{"type": "object"}, {"type": "array"}]}}
    if not text:
        raise RequestError(f"{GUIDE} is needed for the type {kind}")
    if kind == "regex":
        return {"regex": text}
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        parsed = json.loads(text) if kind == "json_schema" else gbnf_to_lark(text)
    except Exception as error:  # the converter raises plain `Exception`s
        raise RequestError(f"{GUIDE} is not a valid {kind}: {error!s:.300}") from None
    if kind == "ebnf_grammar":
        return {"grammar": parsed}
    return {"json_schema": lenient(parsed) if isinstance(parsed, dict) else text}
