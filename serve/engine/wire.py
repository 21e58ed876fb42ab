"""The messages between the server and the engine's process. Only those two hold the connection."""

from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

from jaxllm.errors import RequestError
from jaxllm.outputs import CompletionOutput, EngineStats, RequestOutput
from jaxllm.pooling_params import PoolingParams, PoolingTask
from jaxllm.sampling_params import SamplingParams
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve.settings import Settings

EXIT_SECONDS = 10  # the longest that the engine's process takes to end


class Pooling(NamedTuple):
    task: PoolingTask
    params: PoolingParams


class Submit(NamedTuple):
    call: int
    prompts: list[dict[str, Any]]
    params: list[SamplingParams]
    request_id: str = ""  # the client's, if it gave one
    key_index: int = 0
    pooling: Pooling | None = None  # if set, it takes the place of `params`


class Abort(NamedTuple):
    call: int


class Control(NamedTuple):
    """Calls a method of the `LLM`. `update_weights` gets the tensors in the upload file."""

    call: int
    method: str
    arguments: dict[str, Any]


class Controlled(NamedTuple):
    """Answers a `Control`, after a `Status` that shows its effect."""

    call: int
    error: tuple[int, str] | None  # an HTTP status and a message


class Probe:
    """Asks for a `Status`."""


class ModelInfo(NamedTuple):
    """Describes the model. The engine sends it once it is ready."""

    vocab_size: int
    hidden_size: int
    max_model_len: int
    num_slots: int  # of all replicas
    page_size: int
    max_loras: int
    reads_images: bool
    defaults: SamplingParams
    tokenizer: Tokenizer | None
    end_token_ids: frozenset[int]
    experts_per_token: int  # over all layers
    num_weights: int  # as a checkpoint holds them; counted only for the trainer's routes
    text_is_message: bool = False  # see `PoolerConfig`


class Accepted(NamedTuple):
    call: int


class Failed(NamedTuple):
    """Ends a call, accepted or not."""

    call: int
    error: RequestError | str  # a message alone if the fault is the server's
    status: int = 500  # for such a message


class Step(NamedTuple):
    """Carries one step's outputs for all calls, as plain tuples, which pickle many times as fast.

    A row holds the call, the prompt's index, whether that prompt is finished, its outputs as `flat`
    gives them, and in the prompt's first row the rest of its result.
    """

    rows: list[tuple[int, int, bool, list[tuple[Any, ...]], RequestOutput | None]]


class Status(NamedTuple):
    stats: EngineStats
    num_compilations: int  # all that JAX has compiled, steps or not
    busy_seconds: float
    end_reason: str | None
    weight_version: int
    is_paused: bool
    is_sleeping: bool
    refusal: str | None  # why a new request would fail


type ToEngine = Settings | Submit | Abort | Control | Probe
type FromEngine = ModelInfo | Exception | Accepted | Failed | Controlled | Step | Status

flat = attrgetter(*(field.name for field in fields(CompletionOutput)))
