"""What the engine gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from jaxllm.errors import EngineError

type FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability, as `logprobs_mode` says. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` outputs.

    In a stream, `text` and the fields with an entry for each token hold only what is new, while
    `cumulative_logprob` and `num_steps` are running totals. `routed_experts` come whole with the
    last piece.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | list[int] | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    num_steps: int = 0
    generation_logits: np.ndarray | None = None  # [tokens, vocab]
    beam_score: float | None = None
    # [tokens, layers, top-k] for the prompt and all of the output but its last token.
    routed_experts: np.ndarray | None = None
    # For each token, how many updates the weights had had when it was sampled.
    weight_versions: list[int] = field(default_factory=list)


@dataclass(slots=True)
class ChatOutput(CompletionOutput):
    """An output of a chat: its `text` is also split into reasoning, content and tool calls.

    In a stream, the two texts hold only what is new, and the calls come whole with the last piece.
    """

    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form


class Pooled(NamedTuple):
    """An embedding or a classification, as the engine gives it."""

    values: np.ndarray
    logits: np.ndarray | None = None  # a classifier's
    label: str = ""


@dataclass(slots=True)
class RequestOutput:
    """A request's result.

    In a stream, `outputs` lists only those that have news, and only the first result has
    `prompt_logprobs` and `context_logits`.
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    context_logits: np.ndarray | None = None  # [prompt tokens, vocab]
    pooled: Pooled | None = field(default=None, repr=False)  # `embed` and `classify` read it


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @classmethod
    def of(cls, pooled: Pooled) -> Self:
        return cls(pooled.values.tolist())

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    logits: list[float]  # before the softmax or sigmoid; a reward model has one, the reward
    label: str  # that of the largest logit

    @classmethod
    def of(cls, pooled: Pooled) -> Self:
        assert pooled.logits is not None
        return cls(pooled.values.tolist(), pooled.logits.tolist(), pooled.label)

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class PoolingRequestOutput[Output: (EmbeddingOutput, ClassificationOutput)]:
    """The result of `embed` or `classify` for one prompt."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True

    @classmethod
    def of(cls, kind: type[Output], result: RequestOutput) -> Self:
        if result.pooled is None:
            raise EngineError(f"request {result.request_id} was aborted")
        output = kind.of(result.pooled)
        return cls(result.request_id, output, result.prompt_token_ids, result.num_cached_tokens)


@dataclass(frozen=True)
class EngineStats:
    """The engine's state between two steps, and its totals since the start."""

    num_running: int
    num_waiting: int
    kv_pages_used: int  # held by running sequences; pages kept only for reuse count as free
    kv_pages_total: int
    num_steps: int
    num_prompt_tokens: int
    num_cached_tokens: int  # prompt tokens found in the prefix cache
    num_generated_tokens: int
    num_preemptions: int
    num_compilations: int
    num_drafted_tokens: int  # draft tokens that were verified
    num_accepted_tokens: int  # draft tokens that saved a step
    accepted_by_path: dict[tuple[int, ...], int]  # the same for each node of a fixed tree
    kv_host_bytes: int = 0  # that the prefix cache's host tier holds
    num_restored_pages: int = 0  # from that tier, recurrent states included

    @property
    def tokens_per_step(self) -> float:
        """What a sequence gets from a step, on average. Without drafts it is 1."""
        steps = self.num_generated_tokens - self.num_accepted_tokens
        return self.num_generated_tokens / steps if steps else 1.0


def chosen_logprobs(output: CompletionOutput) -> list[float]:
    """Returns the log-probability of each token of an output that has `logprobs`."""
    entries = zip(output.token_ids, output.logprobs or (), strict=True)
    return [entry[token_id].logprob for token_id, entry in entries]
