"""The parsed form of a completion or chat request, and the fields that the two share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxllm.errors import renamed
from jaxllm.inputs.openai_request import Fields, SamplingOverrides
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling_params import SamplingParams
from serve.engine.generation import Generation
from serve.errors import ApiError
from serve.service import RequestContext, Service

# Turns each delta of one output, in order, into the fields of a choice that differ by route.
type ChoiceWriter = Callable[[CompletionOutput], dict[str, Any]]


class ResponseOptions(NamedTuple):
    model: str
    request_id: str  # the client's, or empty
    stream: bool
    include_usage: bool
    continuous_usage_stats: bool
    return_token_ids: bool
    return_prompt_logprobs: bool  # under that name, and not only for `echo`


class ResponseKind(NamedTuple):
    """The constants in the responses of one route."""

    id_prefix: str
    object: str
    chunk_object: str
    first_chunk: Mapping[str, Any] | None = None  # of each choice, sent before any of its output


@dataclass(frozen=True)
class ParsedRequest:
    kind: ResponseKind
    options: ResponseOptions
    prompts: list[dict[str, Any]]
    params: SamplingParams
    names: Mapping[str, str]  # from the engine's name of a field to the client's
    make_writer: Callable[[int, RequestOutput], ChoiceWriter]  # takes a prompt's index and result
    echo: bool = False

    @property
    def shows_prompt(self) -> bool:
        return self.echo or self.options.return_prompt_logprobs

    async def submit(self, service: Service, request_context: RequestContext) -> Generation:
        params, request_id = [self.params] * len(self.prompts), self.options.request_id
        with renamed(self.names):
            return await service.generate(
                request_context, self.prompts, params, request_id=request_id
            )


class SharedFields:
    """Takes the fields that both routes have out of `body`."""

    def __init__(self, body: Fields, service: Service, *, is_chat: bool) -> None:
        model = body.text("model", service.settings.names[0])
        self.prompt_extras = {  # keys that each of the request's prompts gets
            "adapter": find_adapter(service, model),
            "cache_salt": body.take("cache_salt"),
        }
        self.sampling = SamplingOverrides(body, is_chat=is_chat)
        given = self.sampling.values
        prompt_logprobs = given.get("prompt_logprobs", service.model.defaults.prompt_logprobs)
        with body.nested("stream_options", {}) as stream_options:
            stream_options.drop("include_obfuscation")
            self.options = ResponseOptions(
                model=model,
                request_id=body.text("request_id", ""),
                stream=body.flag("stream"),
                include_usage=stream_options.flag("include_usage"),
                continuous_usage_stats=stream_options.flag("continuous_usage_stats"),
                return_token_ids=body.flag("return_token_ids") or given.get("detokenize") is False,
                return_prompt_logprobs=prompt_logprobs is not None,
            )


def find_adapter(service: Service, model: str) -> str | None:
    """Returns the adapter that `model` names, or `None` for the base model."""
    settings = service.settings
    if model not in settings.names and model not in settings.adapters:
        known = ", ".join([*settings.names, *settings.adapters])
        raise ApiError(404, f"model {model!r:.200} is not one of: {known}", "model_not_found")
    return settings.adapters.get(model)
