"""The forms that `LLM`'s arguments may take, and their reading as one value for each prompt."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Number
from typing import Any, TypedDict

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.messages import Conversation
from jaxllm.inputs.prompts import as_list
from jaxllm.models.model import Model
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams
from jaxllm.scheduler.request import Request

type OnePrompt = str | Sequence[int] | Mapping[str, Any]
type Prompts = OnePrompt | Sequence[OnePrompt]
type Params = SamplingParams | Sequence[SamplingParams] | None
type PoolingPrompts = Prompts | Conversation | Sequence[Conversation]
type PoolingSettings = PoolingParams | Sequence[PoolingParams] | None
type RequestIds = str | Sequence[str] | None
type Adapter = str | os.PathLike[str] | Model | None

_check = Checks(RequestError)


class ChatOptions(TypedDict, total=False):
    """The keyword arguments of `LLM.chat`. The last four are vLLM's names for others."""

    tools: Sequence[Any] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    adapter: Adapter | Sequence[Adapter]
    request_id: RequestIds
    lora_request: Adapter | Sequence[Adapter]
    chat_template: str | None
    add_generation_prompt: bool
    continue_final_message: bool


class PoolingOptions(TypedDict, total=False):
    """The keyword arguments of `LLM.embed` and `classify`. The last two are for conversations."""

    request_id: RequestIds
    lora_request: Adapter | Sequence[Adapter]
    truncate_prompt_tokens: int | None
    tools: Sequence[Any] | None
    chat_template_kwargs: Mapping[str, Any] | None


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Adds the prompt's index to a `RequestError`, if there are several prompts."""
    try:
        yield
    except RequestError as error:
        if count == 1:
            raise
        raise error.located(f"prompts[{index}]") from None


def template_variables(given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        _check.refuse("chat_template_kwargs", "a dict", given)
    return given or {}


def list_prompts(prompts: object) -> list[Any]:
    """Returns a list of prompts for one prompt or many."""
    prompts = as_list(prompts)
    is_many = isinstance(prompts, list) and not (prompts and isinstance(prompts[0], Number))
    return prompts if is_many and isinstance(prompts, list) else [prompts]


def in_own_form(prompt: object, lora_request: object) -> dict[str, Any]:
    """Returns a prompt as a dict, with our keys for vLLM's `lora_request` and images."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    own = dict(prompt)
    media = own.pop("multi_modal_data", None) or {}
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        _check.refuse("multi_modal_data", 'a dict with only "image"', media)
    images = media.get("image")
    images = images if isinstance(images, list | tuple | None) else [images]
    for key, name, value in (
        ("images", "multi_modal_data", images),
        ("adapter", "lora_request", lora_request),
    ):
        if value is not None:
            if own.get(key) is not None:
                raise RequestError.about(f"{name} and {key}", "exclude each other")
            own[key] = value
    return own


def with_own_ids(requests: list[Request], request_id: object) -> list[Request]:
    """Gives the requests their caller's ids: none, one for all, or a list with one for each."""
    if request_id is None:
        return requests
    given = for_each("request_id", request_id, len(requests))
    ids = [_check.text("request_id", each) for each in given]
    return [replace(request, own_id=own) for request, own in zip(requests, ids, strict=True)]


def for_each(name: str, value: object, count: int) -> Sequence[object]:
    """Returns a value for each prompt. `value` is one for all, or a list with one for each."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError.about(name, f"has {len(value)} entries for {count} prompts")
    return value
