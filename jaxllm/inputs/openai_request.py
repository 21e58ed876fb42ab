"""Reads the sampling settings of an OpenAI request, for the server and for batch files."""

from dataclasses import fields, replace
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError, renamed
from jaxllm.sampling.grammar.compiler import lenient
from jaxllm.sampling_params import GRAMMAR_FIELDS, MAX_LOGPROBS, SamplingParams
from jaxllm.vllm_arguments import grammar_field

_SAMPLING_FIELDS = tuple(field.name for field in fields(SamplingParams))
# These cannot change an answer.
_BOOKKEEPING = (
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    "guided_decoding_backend",
)
# Unsupported fields, each with the one value that is accepted because it changes nothing.
_NEUTRAL = {
    "functions": [],
    "function_call": "none",
    "use_beam_search": False,
    "include_reasoning": True,
    "spaces_between_special_tokens": True,
    # vllm-router adds these to the requests that it forwards.
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
}
_check = Checks(RequestError)


class Fields:
    """Hands out the fields of a JSON object, so that none can be ignored by mistake.

    Leaving the `with` block refuses any field that was not taken. A null counts as left out.
    """

    def __init__(self, path: str, value: object) -> None:
        if not isinstance(value, dict):
            _check.refuse(path, "an object", value)
        self._prefix = f"{path}." if path else ""
        self._left = {key: item for key, item in value.items() if item is not None}

    def __enter__(self) -> "Fields":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._left and not error_type:
            names = ", ".join(f"{self._prefix}{key:.100}" for key in list(self._left)[:5])
            raise RequestError.about(f"{names}:", "not supported")

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        return _check.flag(self._prefix + key, self.take(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        return _check.text(self._prefix + key, self.take(key, default))

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        return _check.choice(self._prefix + key, self.take(key), choices)

    def nested(self, key: str, default: Any = None) -> "Fields":
        return Fields(self._prefix + key, self.take(key, default))

    def drop(self, *keys: str) -> None:
        """Ignores fields that cannot change the answer."""
        for key in keys:
            self.take(key)

    def drop_if(self, key: str, *neutral: Any) -> None:
        """Ignores a field if it has one of the `neutral` values."""
        if self._left.get(key) in neutral:
            self.take(key)


class SamplingOverrides:
    """The fields of `SamplingParams` that a request sets. It takes them out of `body`."""

    def __init__(self, body: Fields, *, is_chat: bool) -> None:
        body.drop_if("stop", "", [""])
        self.values = {name: v for name in _SAMPLING_FIELDS if (v := body.take(name)) is not None}
        self.names: dict[str, str] = {}  # the request's own, where they differ from ours
        if is_chat:
            self._take_chat_logprobs(body)
        self._take_structured_outputs(body)
        self._take_response_format(body)
        body.drop(*_BOOKKEEPING)
        body.drop_if("best_of", 1, self.values.get("n", 1))
        for name, value in _NEUTRAL.items():
            body.drop_if(name, value)

    def take_max_completion_tokens(self, body: Fields) -> None:
        if (most := body.take(name := "max_completion_tokens")) is not None:
            self.values["max_tokens"], self.names["max_tokens"] = most, name

    def apply_to(self, defaults: SamplingParams, max_tokens: int | None = None) -> SamplingParams:
        """Returns `defaults` with these values. `max_tokens` applies if neither sets one."""
        changes: dict[str, Any] = {}
        if defaults.max_tokens is None and max_tokens:
            changes["max_tokens"] = max(max_tokens, defaults.min_tokens)
        most = self.values.get("max_tokens")
        if isinstance(most, int) and 0 <= most < defaults.min_tokens:
            changes["min_tokens"] = most
        if self.values.keys() & GRAMMAR_FIELDS:
            changes |= dict.fromkeys(GRAMMAR_FIELDS)
        changes |= self.values
        with renamed(self.names):
            return replace(defaults, **changes) if changes else defaults

    def _take_chat_logprobs(self, body: Fields) -> None:
        """In a chat `logprobs` is a switch, and `top_logprobs` has the number."""
        num_top = _check.integer("top_logprobs", body.take("top_logprobs", 0), 0, MAX_LOGPROBS)
        is_wanted = _check.flag("logprobs", self.values.get("logprobs", False))
        if num_top and not is_wanted:
            raise RequestError.about("top_logprobs", "needs logprobs to be true")
        if "logprobs" in self.values:
            self.values["logprobs"] = num_top if is_wanted else None

    def _take_structured_outputs(self, body: Fields) -> None:
        """Reads vLLM's grammar fields, the current one and the older `guided_` ones."""
        given = {"structured_outputs": body.take("structured_outputs")}
        for kind in "json", "regex", "choice", "grammar":
            if (value := body.take(f"guided_{kind}")) is not None:
                given[f"guided_{kind}"] = {kind: value}
        for name, structured in given.items():
            if structured is not None:
                self._set_grammar(name, *grammar_field(structured, name))

    def _set_grammar(self, name: str, field: str, value: object) -> None:
        for other in self.values.keys() & GRAMMAR_FIELDS:
            raise RequestError.about(
                f"{name} and {self.names.get(other, other)}", "exclude each other"
            )
        self.values[field], self.names[field] = value, name

    def _take_response_format(self, body: Fields) -> None:
        with body.nested("response_format", {"type": "text"}) as wanted:
            if (kind := wanted.choice("type", ("text", "json_object", "json_schema"))) == "text":
                return
            schema: Any = {"type": "object"}
            if kind == "json_schema":
                with wanted.nested("json_schema") as named:
                    named.drop("name", "description")
                    schema = named.take("schema", schema)
                    if not named.flag("strict") and isinstance(schema, dict):
                        schema = lenient(schema)
        self._set_grammar("response_format", "json_schema", schema)
