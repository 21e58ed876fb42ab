"""A validated request: all that the engine loop needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxllm.sampling_params import SamplingParams

BLOCK_ROWS = 64


class RowBlock(NamedTuple):
    """Embeddings that stand in for tokens, cut to one shape so that one program takes them all."""

    positions: np.ndarray  # rising; one for each row that is used
    rows: Any  # [BLOCK_ROWS, hidden], on the host or on one of the engine's devices
    digests: np.ndarray  # [BLOCK_ROWS, words] a hash of each row, for the prefix cache
    deepstack: np.ndarray | None = None  # [BLOCK_ROWS, layers * hidden], for an image's rows


class PackedLora(NamedTuple):
    """A LoRA adapter in the layout of the devices' bank."""

    digest: bytes
    factors: list[Any]


class Grammar(NamedTuple):
    matcher: Any  # the front end's `Matcher` at its start, which each output goes on from
    vocabulary: Any  # llguidance's


class PenaltyRule(NamedTuple):
    """The effects of `SamplingParams.penalty_rule` on one request. The defaults are OpenAI's."""

    counts_prompt: bool = False  # in the presence and frequency penalties
    scale: float = 1.0  # multiplies those two
    min_tokens_delays_stop: bool = True  # if not, `min_tokens` only bans end tokens


class Pooling(NamedTuple):
    """Asks for one token's embedding, or for its logits from a classifier's head."""

    position: int
    dimensions: int | None
    activation: Literal["normalize", "softmax", "sigmoid"] | None


class Caller(NamedTuple):
    """Who sent a request. The scheduler shares the engine among keys, and then among calls."""

    key: int = 0  # the index of the server's API key
    call: int = 0


_OPENAI_RULE, _ANYBODY = PenaltyRule(), Caller()


@dataclass(frozen=True)
class Prompt:
    text: str | None
    shown_ids: list[int]  # what the result reports
    # The tokens that run. Any rows of a prompt-tuning adapter come first, and the id `vocab_size`
    # stands wherever `blocks` has a row.
    token_ids: list[int]
    blocks: tuple[RowBlock, ...] = ()
    lora: PackedLora | None = None
    cache_salt: str | None = None  # a digest of the user's salt
    # [tokens + 1, 3] what M-RoPE adds to each token's index. The last holds for all later tokens.
    rope_offsets: np.ndarray | None = None

    @property
    def first_shown(self) -> int:
        return len(self.token_ids) - len(self.shown_ids)

    @cached_property
    def row_digests(self) -> dict[int, bytes]:
        return {
            position: digest.tobytes()
            for block in self.blocks
            for position, digest in zip(block.positions.tolist(), block.digests, strict=False)
        }


@dataclass(frozen=True)
class Request:
    request_id: str
    prompt: Prompt
    params: SamplingParams
    max_tokens: int  # cut to what the context has room for
    seed: int  # the user's, or a fresh one
    end_token_ids: frozenset[int]  # empty with `ignore_eos`, unless a grammar needs them
    banned_ids: frozenset[int] = frozenset()  # bad words of one token
    banned_after: Mapping[tuple[int, ...], list[int]] | None = None  # the longer ones' last tokens
    grammar: Grammar | None = None
    penalty_rule: PenaltyRule = _OPENAI_RULE
    own_id: str | None = None  # the caller's, which need not be unique
    caller: Caller = _ANYBODY
    pooling: Pooling | None = None  # such a request generates nothing

    @property
    def public_id(self) -> str:
        return self.request_id if self.own_id is None else self.own_id

    @property
    def beam_width(self) -> int:
        return self.params.beam_width if self.max_tokens else 1

    @property
    def has_masks(self) -> bool:
        """Whether the host must compute a mask of allowed tokens for each step."""
        return bool(self.grammar or self.banned_after or self.params.begin_suppress_tokens)

    @property
    def scores_prompt(self) -> bool:
        return self.params.prompt_logprobs is not None or self.params.return_context_logits
