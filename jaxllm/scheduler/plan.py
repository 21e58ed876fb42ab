"""A step's plan, which the scheduler gives to the runner, and the result that comes back."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from jaxllm.scheduler.request import PackedLora, Request, RowBlock

NULL_PAGE = 0  # takes the writes of padding; no sequence owns it
NO_TOKEN = -1  # in results, after an accepted path; in a chunk, for a `PredictedFork`'s token
BAD_LOGITS = -2  # in results, where the model's output was not finite
NO_CHOICE = -3  # in results, where the logits processors allowed no token
NO_ADAPTER = -1
MOST_PROPOSING_ROWS = 64  # a drafter with KV runs for these first rows at most
MOST_MULTI_STEP_ROWS = 64  # a larger batch takes longer to run than to launch

type PageEdit = tuple[int, int, int, int]  # table, slot, index, page
# A slot, a node of its tree, and the tokens that may be sampled there (`token_mask.py`). At a node
# without a mask, all may.
type Mask = tuple[int, int, bytes]


class StateColumn(IntEnum):
    """The columns of a slot's row in the state table, which follows the page tables. The first two
    and the snapshots are recurrent states."""

    OWN = 0
    SOURCE = 1  # what a chunk starts from. A decode starts from its own
    DEFERS = 2  # 1 if even a decode of one token is deferred
    SNAPSHOTS = 3  # and on: for each page, where the state at its end is stored


@dataclass(frozen=True)
class Limits:
    """The sizes that an engine is built for."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_nodes: int  # tree nodes in one step, over all sequences
    page_size: int
    num_pages: int  # without the null page
    windows: tuple[int | None, ...] = (None,)  # for each page table, that of its layers
    max_loras: int = 0
    lora_rank: int = 0  # the LoRA bank's; adapters of lower rank are padded
    adapts_experts: bool = False  # whether that bank has room for the experts' adapters
    # With LongRoPE, a sequence that grows past this length needs all its KV computed anew.
    short_context: int | None = None
    num_states: int = 0  # of the recurrent layers: one for each slot, and more for snapshots
    lookahead: int = 0  # a drafter writes KV for this many tokens, from the newest on
    num_stages: int = 1  # of the pipeline, and so of the batches in flight
    steps_a_launch: int = 1  # for a batch that only decodes

    @property
    def predicts_forks(self) -> bool:
        """Whether `PredictedFork`s are possible. They cannot fork recurrent states or stages."""
        return self.num_stages == 1 and not self.num_states

    def pages_to_hold(self, length: int, margin: int = 0) -> int:
        """Counts a sequence's pages in all tables, if each window spans `margin` more tokens."""
        spans = (min(length, window + margin) if window else length for window in self.windows)
        return sum(-(-span // self.page_size) for span in spans)


@dataclass(frozen=True)
class StepCosts:
    """What a step costs on top of reading one token's weights, which costs 1."""

    per_token: float
    drafting: float
    token_buckets: tuple[int, ...]  # a step is padded to one of these sizes
    other_experts: float = 0.0  # reading all that the first token has not chosen
    expert_share: float = 0.0  # of the experts, that a token chooses
    drafting_per_row: float = 0.0

    def of_experts(self, num_tokens: int) -> float:
        """The cost of the experts that more tokens add, if they choose at random."""
        return self.other_experts * (1 - (1 - self.expert_share) ** (num_tokens - 1))


class SlotSetup(NamedTuple):
    """Initialises a slot on the devices for the sequence that now occupies it."""

    slot: int
    request: Request
    token_ids: list[int]  # all so far
    noise_key: tuple[int, int]  # two unsigned 32-bit words
    adapter: int  # its slot in the LoRA bank


class Chunk(NamedTuple):
    """Tokens that the host knows: a prefill chunk, or a beam's or withdrawn row's newest token."""

    slot: int
    start: int
    token_ids: list[int]
    samples: bool  # whether a token is sampled after it
    blocks: tuple[RowBlock, ...] = ()  # the prompt's embeddings
    rope_offsets: np.ndarray | None = None  # the prompt's


class PredictedFork(NamedTuple):
    """Has the device replace a search's beams by their best continuations, before `forward`."""

    request: Request
    slots: list[int]  # in the order of the beams
    scores: list[float]  # less the first one's, which keeps them precise in float32
    position: int  # of the new tokens
    pages: list[list[int]]  # for each child, a new last page in each table


class LogitsRequest(NamedTuple):
    """Asks a batch row for more than a sampled token: a prompt's log-probabilities, the logits
    along an accepted path, a beam's best continuations, or a pooled token's vector."""

    kind: Literal["prompt", "path", "beam", "pooled"]
    slot: int
    offset: int  # of the first token to read, within the row
    targets: list[int]  # for each token to read, the next one, whose score is wanted
    logprobs: int | None
    wants_logits: bool


class ExpertsRequest(NamedTuple):
    """Asks for the experts of a sequence's tokens at these positions, once the step has ended."""

    slot: int
    positions: range


class SharedPrefix(NamedTuple):
    """Rows of a step that have the same KV for their first tokens."""

    length: int  # in tokens
    slots: list[int]  # all read the first one's pages


class HostLimits(NamedTuple):
    """The sizes of the prefix cache's host tier. Pool 0 has KV pages, and pool 1 any states."""

    num_bytes: int
    staging_bytes: int  # of device memory, for the copies under way
    page_bytes: tuple[int, ...]  # for each pool
    block_sizes: tuple[int, ...]  # for each pool, the pages that one launch copies


class HostCopy(NamedTuple):
    pool: int
    page: int
    handle: int  # names the copy on the host


@dataclass
class HostMoves:
    """The host tier's work before a step, in this order."""

    drops: list[int] = field(default_factory=list)  # handles
    landings: list[HostCopy] = field(default_factory=list)  # from staging memory to the pool
    stores: dict[int, HostCopy] = field(
        default_factory=dict
    )  # by handle; from the pool to the host
    fetches: list[HostCopy] = field(default_factory=list)  # from the host to staging memory


class HostProgress(NamedTuple):
    storing_bytes: int = 0  # that have yet to reach the host
    num_arrived: int = 0  # of the oldest fetches that have not been landed


@dataclass
class StepPlan:
    """One step's work. Its result has a row for each decode, then for each chunk that samples."""

    setups: list[SlotSetup] = field(default_factory=list)
    page_edits: list[PageEdit] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # source, destination
    forks: list[PredictedFork] = field(default_factory=list)
    adapter_loads: list[tuple[int, PackedLora]] = field(default_factory=list)  # by LoRA slot
    # By slot, how many of the tree's first nodes run. Only the device knows their tokens.
    decodes: dict[int, int] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    shared_prefixes: list[SharedPrefix] = field(default_factory=list)  # the shorter ones first
    logits_requests: list[LogitsRequest] = field(default_factory=list)
    experts_requests: list[ExpertsRequest] = field(default_factory=list)
    # The slots of the decodes whose recurrent states are updated only after sampling.
    deferred: set[int] = field(default_factory=set)
    drafts: bool = False  # whether the step is speculative; if not, every decode is one node
    proposing: set[int] = field(default_factory=set)  # the slots with pages for `Limits.lookahead`
    host_moves: HostMoves | None = None  # to be run even if the step has no row
    num_steps: int = 1  # if more, it has only decodes, and each gives that many tokens

    @property
    def num_rows(self) -> int:
        return len(self.decodes) + len(self.chunks)


class Logprobs[Array](NamedTuple):
    """Log-probabilities. Leading axes are those of the tokens."""

    logprob: Array
    rank: Array
    top_ids: Array  # [..., MAX_LOGPROBS]
    top_logprobs: Array


class LogitsResult(NamedTuple):
    """The answer to a `LogitsRequest`. The leading axis is that of its tokens."""

    scores: Logprobs[np.ndarray]  # the target's; a beam has each continuation's `logprob`, no rank
    logits: np.ndarray | None
    best_ids: np.ndarray | None = None  # a beam's continuations, best first
    best_gains: np.ndarray | None = None  # what each adds to the beam's score


class StepResult(NamedTuple):
    token_ids: list[list[int]]  # by row, a token a step, or the accepted path and `NO_TOKEN`s
    scores: Logprobs[np.ndarray] | None
    nodes: list[list[int]] | None  # if trees were verified: the node where each token was sampled
    next_trees: np.ndarray | None  # [rows, 2, nodes]: tokens and parents, if masks may need them
    logits_results: list[LogitsResult | np.ndarray]  # the latter if pooled
    routed_experts: list[np.ndarray]  # for each `ExpertsRequest`, [positions, layers, top-k]
    weight_version: int
