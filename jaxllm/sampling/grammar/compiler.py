"""Turns a request's grammar into Lark text, and has the pool of grammar processes compile it."""

import json
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from cachetools import LRUCache

from jaxllm.errors import CLOSED, EngineError, RequestError
from jaxllm.sampling.grammar.matcher import COMPILE_SECONDS, GrammarJob, Matcher
from jaxllm.sampling.grammar.matcher_pool import NO_PROCESS, MatcherPool
from jaxllm.sampling.grammar.schema import rewrite
from jaxllm.sampling.grammar.schema_relaxation import relax
from jaxllm.sampling.grammar.token_mask import allows_any, first_ids
from jaxllm.sampling_params import GRAMMAR_FIELDS, SamplingParams, num_outputs
from jaxllm.scheduler.request import Grammar
from jaxllm.tokenizer.tokenizer import Tokenizer

_CACHED_GRAMMARS, _CACHED_CHARACTERS = 256, 2**24
# For the search for what can be enforced of a lenient schema: CPU time of a trial, and all time.
_TRIAL_SECONDS, _SEARCH_SECONDS = 1, 10
# Where any white space is allowed, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise text that the grammar dictates goes through the tokenizer, which would turn the
# spelling of a special token into that token.
_OPTIONS = '%llguidance {"no_forcing": true}'


def expression(params: SamplingParams) -> str | None:
    """Returns the Lark expression for `json_schema`, `regex` or `choice`, if one is set."""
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
    options = schema.get("x-guidance", {})
    return schema | {
        "x-guidance": {"lenient": True} | options if isinstance(options, dict) else options
    }


def json_expression(name: str, schema_text: str) -> str:
    """Returns the Lark expression for a schema. An error calls the schema `name`."""
    try:
        return f"%json {json.dumps(prepared_schema(schema_text), allow_nan=False)}"
    except (ValueError, RecursionError) as error:
        raise RequestError.about(name, f"cannot be used: {error!s:.500}") from error


type _Key = tuple[str, Any]  # a grammar field's name and value


def _key(params: SamplingParams) -> _Key | None:
    given = ((name, getattr(params, name)) for name in GRAMMAR_FIELDS)
    return next((key for key in given if key[1] is not None), None)


class _Compiled(NamedTuple):
    source: str  # without what cannot be enforced
    first_mask: bytes
    num_copies: int  # that are known to fit in a process


class GrammarCompiler:
    """Compiles and caches grammars. Any thread may call it, and waits for one that is new."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, end_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_token_ids
        self._vocabulary: Any = None  # takes about a second to build, so not before it is needed
        self._pool: MatcherPool | None = None
        # Each grammar, with the number of characters that it counts as.
        self._cache = LRUCache[_Key, tuple[_Compiled, int]](_CACHED_CHARACTERS, lambda e: e[1])
        self._is_closed = False
        self._cache_lock, self._pool_lock = threading.Lock(), threading.Lock()

    def compile(self, params: SamplingParams) -> Grammar | None:
        if (key := _key(params)) is None:
            return None
        self._start_pool(name := key[0])
        if (compiled := self._cached(key, params)) is None:
            rules = f"start: {expression(params)}" if params.grammar is None else params.grammar
            if rules.lstrip().startswith("{"):
                raise RequestError.about(name, "must be Lark text, not JSON")
            source = f"{rules}\n{_OPTIONS}"  # last, so that an error's line number is the user's
            compiled = self._compile(name, source, num_outputs(params))
        self._remember(key, compiled)
        first = Matcher(GrammarJob(compiled.source, self._submit))
        first.masks, first.is_ready = {0: compiled.first_mask}, True
        return Grammar(first, self._vocabulary)

    def must_compile(self, params: SamplingParams) -> bool:
        """Whether `compile` would wait for a process."""
        return (key := _key(params)) is not None and self._cached(key, params) is None

    def close(self) -> None:
        """Takes no lock, since a signal handler may call it on the thread that holds it."""
        self._is_closed = True
        if self._pool:
            self._pool.close()

    def _cached(self, key: _Key, params: SamplingParams) -> _Compiled | None:
        with self._cache_lock:
            compiled, _ = self._cache.get(key, (None, 0))
        return compiled if compiled and compiled.num_copies >= num_outputs(params) else None

    def _compile(self, name: str, source: str, num_copies: int) -> _Compiled:
        first, reason = self._try(name, source, num_copies, COMPILE_SECONDS)
        if first:
            return first
        best, deadline = None, time.monotonic() + _SEARCH_SECONDS

        def compiles(candidate: str) -> bool | None:
            nonlocal best, reason
            if best and time.monotonic() > deadline:
                return None
            found, why_not = self._try(name, candidate, num_copies, _TRIAL_SECONDS)
            best, reason = found or best, why_not
            return bool(found)

        relax(source, compiles)
        if best is None:
            raise RequestError.about(name, f"cannot be used: {reason:.500}")
        return best

    def _try(
        self, name: str, source: str, num_copies: int, seconds: float
    ) -> tuple[_Compiled | None, str]:
        """Returns the compiled grammar, or why it cannot be used."""
        matcher = Matcher(GrammarJob(source, self._submit, seconds))
        matcher.num_copies = num_copies
        self._submit(matcher)
        matcher.wait()
        if self._is_closed:
            raise EngineError(CLOSED)
        if matcher.error.startswith(NO_PROCESS):
            raise EngineError(f"{name} cannot be used: {matcher.error}")
        if allows_any(bits := matcher.masks.get(0, b"")):
            return _Compiled(source, bits, num_copies), ""
        reason = matcher.error
        return None, "no text fits it" if not reason or "NoExtension" in reason else reason

    def _submit(self, matcher: Matcher) -> None:
        """Each grammar holds this method, and so keeps the compiler and its pool alive."""
        assert self._pool is not None
        self._pool.submit(matcher)

    def _remember(self, key: _Key, compiled: _Compiled) -> None:
        size = max(len(key[1]), len(compiled.source), _CACHED_CHARACTERS // _CACHED_GRAMMARS)
        with self._cache_lock, suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = compiled, size

    def _start_pool(self, name: str) -> None:
        from llguidance import LLTokenizer

        num_ids = min(self._vocab_size, self._tokenizer.num_ids) if self._tokenizer else 0
        end_ids = sorted(i for i in self._end_ids if i < num_ids)  # no other is ever sampled
        if self._tokenizer is None or not end_ids:
            raise RequestError.about(name, "needs a model with a tokenizer and an end token")
        with self._pool_lock:
            if self._pool is None and not self._is_closed:
                size = max(self._vocab_size, self._tokenizer.num_ids)
                arguments = self._tokenizer.to_json(), size, end_ids
                try:
                    self._vocabulary = LLTokenizer(*arguments)
                except ValueError as error:
                    raise RequestError.about(name, f"cannot use this tokenizer: {error}") from error
                self._pool = MatcherPool(arguments, first_ids(num_ids, self._vocab_size))
                weakref.finalize(self, self._pool.close).atexit = False
        if self._is_closed:
            raise EngineError(CLOSED)


def prepared_schema(text: str) -> dict[str, Any]:
    """Returns a schema as `rewrite` leaves it, with all of llguidance's options."""
    schema = json.loads(text)
    if not isinstance(schema, dict | bool):
        raise ValueError("a schema must be a JSON object")
    options = schema.get("x-guidance", {}) if isinstance(schema, dict) else {}
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be an object")
    is_lenient = options.get("lenient") is True
    rewritten = rewrite(schema, is_lenient)
    # The mark comes first, where `relax` looks for it.
    options = {"lenient": is_lenient} | _JSON_STYLE | rewritten.pop("x-guidance") | options
    return {"x-guidance": options} | rewritten
