"""Applies a record's own settings, which are spelled as in an OpenAI request."""

from dataclasses import fields, replace
from typing import Any

from jaxllm.checks import Checks
from jaxllm.cli.records import CHAT_KEYS, Record
from jaxllm.errors import RequestError
from jaxllm.sampling.grammar.compiler import lenient
from jaxllm.sampling_params import GRAMMAR_FIELDS, SamplingParams

SAMPLING_FIELDS = tuple(field.name for field in fields(SamplingParams))
# These cannot change an answer.
BOOKKEEPING = (
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# The command names the model, and decides how results are delivered.
_UNUSED = {*BOOKKEEPING, "model", "stream", "stream_options"}
_NEUTRAL = {"stop": "", "best_of": 1, "echo": False, "suffix": "", "modalities": ["text"]}
_check = Checks(RequestError)


def sampling_params(record: Record, defaults: SamplingParams) -> SamplingParams:
    """Returns `defaults` with the record's settings. One that cannot be honoured is refused."""
    taken_elsewhere = _UNUSED.union(CHAT_KEYS if record.is_conversation else ())
    given = {
        key: value
        for key, value in record.body.items()
        if key not in taken_elsewhere and value != _NEUTRAL.get(key)
    }
    if "max_completion_tokens" in given:
        given["max_tokens"] = given.pop("max_completion_tokens")
    if record.is_conversation and given.keys() & {"logprobs", "top_logprobs"}:
        is_wanted = _check.flag("logprobs", given.get("logprobs", False))
        if (num_top := given.pop("top_logprobs", 0)) and not is_wanted:
            raise RequestError("top_logprobs needs logprobs to be true")
        given["logprobs"] = num_top if is_wanted else None
    if (schema := _schema(given.pop("response_format", {"type": "text"}))) is not None:
        if clashing := given.keys() & GRAMMAR_FIELDS:
            raise RequestError(f"response_format and {clashing.pop()} exclude each other")
        given["json_schema"] = schema
    if unknown := sorted(given.keys() - SAMPLING_FIELDS):
        raise RequestError(f"{', '.join(unknown):.200}: not supported")
    if given.keys() & GRAMMAR_FIELDS:
        given = dict.fromkeys(GRAMMAR_FIELDS) | given
    return replace(defaults, **given) if given else defaults


def _schema(response_format: object) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **named}}:
            is_strict = _check.flag("response_format's strict", named.get("strict") or False)
            return schema if is_strict else lenient(schema)
    wanted = "of the type text, json_object, or json_schema with a schema"
    return _check.refuse("response_format", wanted, response_format)
