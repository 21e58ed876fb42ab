"""Compiles `json_schema`, `regex` and `choice` with llguidance, on the caller's thread."""

import json
import threading
from typing import Any

import numpy as np

from jaxllm.frontend.schema_cycles import has_finite_value
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.errors import RequestError
from jaxllm.types.params import GRAMMAR_FIELDS, SamplingParams

# Where any white space is allowed, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, end_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_token_ids
        self._vocabulary: Any = None  # takes about a second to build, so not before it is needed
        self._lock = threading.Lock()

    def compile(self, params: SamplingParams) -> Any:
        """A matcher at its start, or `None` if the request has no grammar."""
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
            reason = " ".join(trial.get_error().split()) or "no text fits it"
            raise RequestError(f"{name} cannot be used: {reason:.500}")
        return matcher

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
    from llguidance import LLMatcher

    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.choice is not None:
        escaped = ("".join(f"\\x{{{ord(c):x}}}" for c in choice) for choice in params.choice)
        return LLMatcher.grammar_from_regex("|".join(escaped))
    schema = json.loads(params.json_schema)
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not has_finite_value(schema):
        raise ValueError("it requires a value that contains itself")
    return LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_STYLE)  # type: ignore[arg-type]
