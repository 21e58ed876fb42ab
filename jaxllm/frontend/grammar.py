"""Compiles `json_schema`, `regex` and `choice` with llguidance, on the caller's thread."""

import json
import threading
from typing import Any

import numpy as np

from jaxllm.frontend.schema_cycles import has_finite_value
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.errors import RequestError
from jaxllm.types.params import GRAMMAR_FIELDS, SamplingParams
from jaxllm.types.request import Grammar

# Where any white space is allowed, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, end_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_token_ids
        self._vocabulary: Any = None  # takes about a second to build, so not before it is needed
        self._lock = threading.Lock()

    def compile(self, params: SamplingParams) -> Grammar | None:
        name = next((name for name in GRAMMAR_FIELDS if getattr(params, name) is not None), None)
        if name is None:
            return None
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, limits = self._get_vocabulary(name), LLParserLimits(verbose_errors=False)
        try:
            matcher = LLMatcher(vocabulary, _source(params), log_level=0, limits=limits)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{name} cannot be used: {error!s:.500}") from error
        trial = matcher.deep_copy()
        can_start = np.frombuffer(trial.compute_bitmask(), np.int32).any()
        if trial.is_error() or not can_start:
            reason = " ".join(trial.get_error().split())
            reason = "no text fits it" if not reason or "NoExtension" in reason else reason
            raise RequestError(f"{name} cannot be used: {reason:.500}")
        return Grammar(matcher, vocabulary)

    def _get_vocabulary(self, name: str) -> Any:
        from llguidance import LLTokenizer

        if self._tokenizer is None or not self._end_ids:
            raise RequestError(f"{name} needs a model with a tokenizer and an end token")
        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, self._tokenizer.num_ids)
                try:
                    self._vocabulary = LLTokenizer(
                        self._tokenizer.to_json(), n_vocab=size, eos_token=sorted(self._end_ids)
                    )
                except ValueError as error:
                    raise RequestError(f"{name} cannot use this tokenizer: {error}") from error
            return self._vocabulary


def _source(params: SamplingParams) -> str:
    from llguidance import regex_to_lark

    if params.regex is not None:
        start = f"/{regex_to_lark(params.regex, '') or '()'}/"
    elif params.choice is not None:
        escaped = ("".join(f"\\x{{{ord(c):x}}}" for c in choice) for choice in params.choice)
        start = f"/({'|'.join(escaped)})/"
    else:
        start = f"%json {json.dumps(_prepared_schema(params.json_schema))}"
    # Otherwise text that the grammar dictates goes through the tokenizer, which would turn the
    # spelling of a special token into that token.
    return f'%llguidance {{"no_forcing": true}}\nstart: {start}'


def _prepared_schema(text: str) -> dict[str, Any]:
    schema = json.loads(text, object_hook=_with_exact_constants)
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not has_finite_value(schema):
        raise ValueError("it requires a value that contains itself")
    if not isinstance(style := schema.get("x-guidance", {}), dict):
        raise ValueError("x-guidance must be an object")
    return schema | {"x-guidance": _JSON_STYLE | style}


def _with_exact_constants(schema: dict[str, Any]) -> dict[str, Any]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    for value in schema.get("const"), *listed:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"llguidance would round the constant {value}")
    return schema
