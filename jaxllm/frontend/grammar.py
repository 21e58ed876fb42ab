"""Compiles a request's grammar with llguidance, on the caller's thread."""

import json
import threading
from typing import Any

import numpy as np

from jaxllm.frontend.matcher import Launcher, Matcher, RemoteMatchers
from jaxllm.frontend.matcher_host import Matchers
from jaxllm.frontend.schema_cycles import has_finite_value
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.errors import CLOSED, EngineError, RequestError
from jaxllm.types.params import GRAMMAR_FIELDS, SamplingParams, num_outputs
from jaxllm.types.request import Grammar

# Where any white space is allowed, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise text that the grammar dictates goes through the tokenizer, which would turn the
# spelling of a special token into that token.
_OPTIONS = '%llguidance {"no_forcing": true}'


def expression(params: SamplingParams) -> str | None:
    """The right-hand side of a Lark rule for `json_schema`, `regex` or `choice`, if one is set."""
    if params.regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(params.regex, '') or '()'}/"
    if params.choice is not None:
        escaped = ("".join(f"\\x{{{ord(c):x}}}" for c in choice) for choice in params.choice)
        return f"/({'|'.join(escaped)})/"
    if params.json_schema is not None:
        return json_expression("json_schema", params.json_schema)
    return None


def lenient(schema: dict[str, Any]) -> dict[str, Any]:
    """Marks a schema as not strict: what a grammar cannot enforce is skipped, not refused."""
    return {"x-guidance": {"lenient": True, "coerce_one_of": True}} | schema


def json_expression(name: str, schema_text: str) -> str:
    """The same for any schema. An error calls it `name`."""
    try:
        return f"%json {json.dumps(_prepared_schema(schema_text), allow_nan=False)}"
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} cannot be used: {error!s:.500}") from error


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, end_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_token_ids
        self._vocabulary: Any = None  # takes about a second to build, so not before it is needed
        self._launcher: Launcher | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        num_ids = min(vocab_size, tokenizer.num_ids) if tokenizer else 0
        is_drawable = np.arange(-(-vocab_size // 32) * 32) < num_ids
        self._drawable = np.packbits(is_drawable, bitorder="little").view(np.int32)

    def compile(self, params: SamplingParams) -> Grammar | None:
        name = next((name for name in GRAMMAR_FIELDS if getattr(params, name) is not None), None)
        if name is None:
            return None
        rules = f"start: {expression(params)}" if params.grammar is None else params.grammar
        if rules.lstrip().startswith("{"):
            raise RequestError(f"{name} must be Lark text, not JSON")
        source = f"{rules}\n{_OPTIONS}"  # last, so that an error's line number is the user's
        try:
            matcher = Matcher.first_of(RemoteMatchers(self._get_launcher(name).fork(), source))
        except (EOFError, OSError) as error:
            raise EngineError(f"{name} needs a process, and none could start: {error!r}") from error
        if reason := self._why_unusable(matcher, num_outputs(params)):
            raise RequestError(f"{name} cannot be used: {reason:.500}")
        # Nothing bounds the work of one token under free-form rules, so those stay where they can
        # be killed. For the others, llguidance's own limits do, and a call costs less here.
        if params.grammar is None:
            matcher = Matcher.first_of(Matchers(self._vocabulary, source))
        return Grammar(matcher, self._vocabulary, self._drawable)

    def close(self) -> None:
        """Takes no lock, since a signal handler may call it on the thread that holds it."""
        self._is_closed = True
        self._launcher = None

    def _why_unusable(self, matcher: Matcher, num_copies: int) -> str:
        copies = [matcher.copy() for _ in range(num_copies)]  # all must fit in memory at once
        bits, drawable = copies[0].mask(), self._drawable
        if bits and (np.frombuffer(bits, np.int32, len(drawable)) & drawable).any():
            return ""
        reason = copies[0].error
        return "no text fits it" if not reason or "NoExtension" in reason else reason

    def _get_launcher(self, name: str) -> Launcher:
        from llguidance import LLTokenizer

        if self._tokenizer is None or not self._end_ids:
            raise RequestError(f"{name} needs a model with a tokenizer and an end token")
        with self._lock:
            launcher = self._launcher
            if not self._is_closed and (launcher is None or launcher.process.poll() is not None):
                size = max(self._vocab_size, self._tokenizer.num_ids)
                arguments = self._tokenizer.to_json(), size, sorted(self._end_ids)
                try:
                    self._vocabulary = self._vocabulary or LLTokenizer(*arguments)
                except ValueError as error:
                    raise RequestError(f"{name} cannot use this tokenizer: {error}") from error
                launcher = self._launcher = Launcher(arguments)
            if self._is_closed or launcher is None:
                launcher = self._launcher = None  # it may have started during `close`
                raise EngineError(CLOSED)
            return launcher


def _prepared_schema(text: str) -> dict[str, Any]:
    schema = json.loads(text, object_hook=_with_exact_constants)
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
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
