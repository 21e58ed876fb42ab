"""A validated request: all that the engine loop needs, as plain data."""

from dataclasses import dataclass

from jaxllm.types.params import SamplingParams


@dataclass(frozen=True)
class Request:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    max_tokens: int  # cut to what the context has room for
    seed: int  # the user's, or a fresh one
    end_token_ids: frozenset[int]  # empty with `ignore_eos`
    cache_salt: str | None = None
