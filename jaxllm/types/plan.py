"""What the scheduler asks of the devices in one step, and what they answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxllm.types.params import SamplingParams

NULL_PAGE = 0  # takes the writes of padding; no sequence owns it
NO_TOKEN = -1  # in results, after the end of an accepted path
BAD_LOGITS = -2  # in results, where the model's output was not finite


@dataclass(frozen=True)
class Limits:
    """The sizes that an engine is built for."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_nodes: int  # tree nodes in one step, over all sequences
    page_size: int
    num_pages: int  # without the null page


@dataclass(frozen=True)
class StepCosts:
    """What a step costs on top of reading the weights, which costs 1."""

    per_token: float
    drafting: float
    token_buckets: tuple[int, ...]  # a step is padded to one of these sizes


class SlotSetup(NamedTuple):
    """A sequence moves into a slot."""

    slot: int
    params: SamplingParams
    noise_key: tuple[int, int]  # two unsigned 32-bit words


class Chunk(NamedTuple):
    """Tokens that the host knows: part of a prompt, or of a sequence that is being rebuilt."""

    slot: int
    start: int
    token_ids: list[int]
    is_last: bool  # so a token is sampled after it


class Decode(NamedTuple):
    """The first `num_nodes` of the tree, whose tokens and positions only the device knows."""

    slot: int
    num_nodes: int


@dataclass
class StepPlan:
    """Results have one row for each decode, then one for each last chunk."""

    setups: list[SlotSetup] = field(default_factory=list)
    page_edits: list[tuple[int, int, int]] = field(default_factory=list)  # slot, index, page
    decodes: list[Decode] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # only the final one may not be a last one
    drafts: bool = False  # whether trees are walked and drafted; if not, every decode is one node


class Scores[Array](NamedTuple):
    """Log-probabilities under the raw model. Leading axes are those of the tokens."""

    logprob: Array
    rank: Array
    top_ids: Array  # [..., MAX_LOGPROBS]
    top_logprobs: Array


class StepResult(NamedTuple):
    token_ids: list[list[int]]  # [rows][depth + 1]: each accepted path, then `NO_TOKEN`
    scores: Scores[np.ndarray] | None
    nodes: list[list[int]] | None  # if trees were walked: where each token was drawn
