"""The settings of a request for an embedding or a classification."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.fields import validate_fields
from jaxllm.sampling_params import SamplingParams

type PoolingTask = Literal["embed", "classify"]
_check = Checks(RequestError)


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """Settings of `embed` and `classify`. A field that is left out is as the checkpoint says."""

    # Keep an embedding's first values, before it is normalised (Matryoshka).
    dimensions: Annotated[int, Field(ge=1)] | None = None
    # Normalise an embedding, or apply a classifier's softmax or sigmoid.
    use_activation: bool | None = None
    normalize: bool | None = None  # the same, for embeddings alone
    # Keep this many of the prompt's last tokens. -1 keeps what fits the context.
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    priority: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)] = 0

    def __post_init__(self) -> None:
        validate_fields(PoolingParams, self, _check)
        if self.truncate_prompt_tokens == 0:
            _check.refuse("truncate_prompt_tokens", "-1, or at least 1", 0)
        if {self.normalize, self.use_activation} == {True, False}:
            raise RequestError.about("normalize and use_activation", "contradict each other")

    def prompt_limit(self, context: int) -> int | None:
        """Returns how many of a prompt's last tokens are kept, if it is to be truncated."""
        return context if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens


@lru_cache  # making one costs more than the rest of a short request
def no_output(priority: int) -> SamplingParams:
    """Returns the sampling settings that a pooled request runs with."""
    return SamplingParams(max_tokens=0, temperature=0, detokenize=False, priority=priority)
