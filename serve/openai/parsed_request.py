"""What completions and chat share in a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxllm.cli.request_body import BOOKKEEPING, SAMPLING_FIELDS
from jaxllm.errors import RequestError
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling.grammar.compiler import lenient
from jaxllm.sampling_params import GRAMMAR_FIELDS, SamplingParams
from serve.errors import ApiError
from serve.openai.fields import Fields
from serve.service import Service

# Fields that are not supported, with the value at which each asks for what happens anyway.
_NEUTRAL = {
    "functions": [],
    "function_call": "none",
    "use_beam_search": False,
    "priority": 0,
    "include_reasoning": True,
    "spaces_between_special_tokens": True,
}

# Turns one output's pieces, in order, into the part of a choice that is the route's own.
type Writer = Callable[[CompletionOutput], dict[str, Any]]


class Delivery(NamedTuple):
    model: str
    streams: bool
    ends_with_usage: bool
    always_has_usage: bool
    has_token_ids: bool
    has_prompt_logprobs: bool  # under that name, and not only for `echo`


class Kind(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str
    opening: Mapping[str, Any] | None = None  # a choice's first chunk, before any of its output


@dataclass(frozen=True)
class ParsedRequest:
    kind: Kind
    delivery: Delivery
    prompts: list[dict[str, Any]]
    params: SamplingParams
    names: Mapping[str, str]  # the client's, for fields of `params`
    make_writer: Callable[[int, RequestOutput], Writer]  # for an output of that prompt
    echoes: bool = False

    @property
    def shows_prompt(self) -> bool:
        return self.echoes or self.delivery.has_prompt_logprobs


class Common:
    """`given` holds fields of `SamplingParams`, and `prompt_extras` keys of a prompt."""

    def __init__(self, body: Fields, service: Service) -> None:
        self._defaults = service.model.defaults
        model = body.text("model", service.settings.names[0])
        self.prompt_extras = {
            "adapter": find_adapter(service, model),
            "cache_salt": body.take("cache_salt"),
        }
        body.drop_if("stop", "", [""])
        self.given = {name: v for name in SAMPLING_FIELDS if (v := body.take(name)) is not None}
        self.names: dict[str, str] = {}
        self._read_response_format(body)
        body.drop(*BOOKKEEPING)
        body.drop_if("best_of", 1, self.given.get("n", 1))
        for name, value in _NEUTRAL.items():
            body.drop_if(name, value)
        with body.nested("stream_options", {}) as options:
            options.drop("include_obfuscation")
            usage = options.flag("include_usage"), options.flag("continuous_usage_stats")
        has_token_ids = body.flag("return_token_ids") or self.given.get("detokenize") is False
        has_scores = self.given.get("prompt_logprobs", self._defaults.prompt_logprobs) is not None
        self.delivery = Delivery(model, body.flag("stream"), *usage, has_token_ids, has_scores)

    def params(self, max_tokens: int | None = None) -> SamplingParams:
        """The request's fields, then the flags', then the checkpoint's, then `max_tokens`."""
        defaults, given = self._defaults, self.given
        adapted: dict[str, Any] = {}
        if defaults.max_tokens is None and max_tokens:
            adapted["max_tokens"] = max(max_tokens, defaults.min_tokens)
        if isinstance(most := given.get("max_tokens"), int) and 0 <= most < defaults.min_tokens:
            adapted["min_tokens"] = most
        if given.keys() & GRAMMAR_FIELDS:
            adapted |= dict.fromkeys(GRAMMAR_FIELDS)
        return replace(defaults, **adapted | given)

    def _read_response_format(self, body: Fields) -> None:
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
        if clashing := self.given.keys() & GRAMMAR_FIELDS:
            raise RequestError.about("response_format", f"and {clashing.pop()} exclude each other")
        self.given["json_schema"], self.names["json_schema"] = schema, "response_format"


def find_adapter(service: Service, model: str) -> str | None:
    settings = service.settings
    if model not in settings.names and model not in settings.adapters:
        known = ", ".join([*settings.names, *settings.adapters])
        raise ApiError(404, f"model {model!r:.200} is not one of: {known}", "model_not_found")
    return settings.adapters.get(model)
