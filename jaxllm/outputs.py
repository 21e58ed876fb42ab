"""What the engine gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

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

    @property
    def tokens_per_step(self) -> float:
        """What a sequence gets from a step, on average. Without drafts it is 1."""
        steps = self.num_generated_tokens - self.num_accepted_tokens
        return self.num_generated_tokens / steps if steps else 1.0


def chosen_logprobs(output: CompletionOutput) -> list[float]:
    """Returns the log-probability of each token of an output that has `logprobs`."""
    entries = zip(output.token_ids, output.logprobs or (), strict=True)
    return [entry[token_id].logprob for token_id, entry in entries]
