"""One output of a request, or one beam, as the scheduler sees it."""

import copy
import hashlib
from array import array
from typing import NamedTuple

from jaxllm.scheduler.plan import NO_ADAPTER, NULL_PAGE, Limits
from jaxllm.scheduler.request import Request


class BeamChoice(NamedTuple):
    parent: int  # a beam's index
    token: int
    score: float  # the child's, before any length penalty


class Sequence:
    """Its tokens are its only lasting state: after preemption, its KV is recomputed from them."""

    def __init__(self, request: Request, index: int) -> None:
        prompt = request.prompt
        self.request = request
        self.index = index
        self.token_ids = list(prompt.token_ids)  # then the committed ones
        self.prompt_length = len(self.token_ids)
        self.max_length = len(self.token_ids) + request.max_tokens
        self.arrival = 0  # orders the sequences that a scheduler was given
        self.num_cached_tokens: int | None = None  # at its first admission
        self.is_beam = request.beam_width > 1
        # Copied from the request, which each step would otherwise miss in the CPU's cache.
        self.request_id, self.has_masks = request.request_id, request.has_masks
        self.returns_logits = request.params.return_generation_logits
        self.returns_experts = request.params.return_routed_experts
        self.num_routed = 0  # tokens whose experts a step has been asked for
        self.is_parked = False  # a beam that has run, and waits for the others of its search
        self.parent, self.score = 0, 0.0  # a beam's; see `BeamChoice`
        self.has_grammar = request.grammar is not None
        self.awaits_grammar = False  # it sits steps out until its newest tokens are committed
        # The prompt's positions whose scores no step has been asked for yet.
        scored = request.scores_prompt and index == 0
        self.unscored = range(prompt.first_shown, len(self.token_ids) if scored else 0)
        if request.pooling:
            self.unscored = range(request.pooling.position, request.pooling.position + 1)
        self._hashes: list[bytes] = []  # the chain's origin, then one for each page
        self.accepted = self.promised = 0.0  # recent draft tokens, and how many were expected
        self.is_long = False  # whether its KV is for a context longer than `Limits.short_context`
        self._epoch = 0  # the prefix cache's, when its KV was begun

        # These describe its current admission to a slot.
        self.admission = 0  # the admission's serial number; 0 while it has no slot
        self.slot = -1
        self.adapter = NO_ADAPTER
        self.pages: list[list[int]] = []  # for each page table
        self.num_pages = 0  # the length of each of those lists
        self.num_dropped_pages: list[int] = []  # the first ones, which left a window and are null
        self.next_drop = 0  # no page leaves a window for a query before this position
        # In pages, where other requests are likely to part from it: where earlier ones did, and at
        # the end of its prompt.
        self.forks: tuple[int, ...] = ()
        self.num_hashed_pages = 0
        self.state = self.source_state = NULL_PAGE  # of recurrent layers; see `StateColumn`
        self.num_planned_snapshots = 0  # pages whose column in the state table is set
        self.snapshots: dict[int, int] = {}  # by page, those that decodes will store
        self.last_snapshot: tuple[int, bytes] | None = None  # the key of the newest one stored
        self.protected: list[tuple[int, bytes]] = []  # the keys of its prompt's snapshots
        self.waits_in_step = 0  # in which a snapshot that it can start from is being stored
        self.num_restores = 0  # from the host tier, while it has waited for this admission
        self.next_chunk_start: int | None = 0  # None once it decodes
        self.max_tokens_in_flight = 0  # the most that uncommitted steps can add
        self.has_drafts = False  # whether its last step leaves draft tokens on the device
        self.is_withdrawn = False  # a step ran without its masks, so the slot's state is wrong

    @property
    def is_running(self) -> bool:
        return self.admission > 0

    @property
    def is_fresh(self) -> bool:
        """Whether it has no output token yet."""
        return len(self.token_ids) == self.prompt_length

    @property
    def num_reusable_tokens(self) -> int:
        """The most tokens that the prefix cache may supply. Those that need logits must run."""
        return self.unscored[0] if self.unscored else len(self.token_ids) - 1

    def longest_context(self, limits: Limits) -> int:
        """The most tokens that it can have KV for, without being recomputed."""
        short, longest = limits.short_context, limits.max_model_len
        return min(short, longest) if short and not self.is_long else longest

    def choose_context(self, short_context: int | None, epoch: int) -> None:
        """Call it only while the sequence has no KV."""
        is_long = bool(short_context and len(self.token_ids) > short_context)
        if (is_long, epoch) != (self.is_long, self._epoch):
            self.is_long, self._epoch, self._hashes = is_long, epoch, []

    def continued(self, token_id: int, score: float, index: int) -> "Sequence":
        """Returns a child beam that has one more token, and no slot or pages yet."""
        child = copy.copy(self)
        child.token_ids, child._hashes = [*self.token_ids, token_id], list(self._hashes)
        child.index, child.is_parked, child.admission, child.pages = index, False, 0, []
        child.awaits_grammar, child.snapshots = False, {}
        child.parent, child.score = self.index, score
        return child

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Returns a full page's key in the prefix cache. The hash chain covers all that shaped its
        KV: weights, salt, adapter, RoPE, and every token or embedding so far."""
        prompt = self.request.prompt
        if not self._hashes:
            origin = (
                self._epoch,
                prompt.cache_salt,
                prompt.lora and prompt.lora.digest,
                self.is_long,
            )
            self._hashes.append(hashlib.sha256(repr(origin).encode()).digest())
        for page in range(len(self._hashes) - 1, index + 1):
            start, end = page * page_size, (page + 1) * page_size
            content = array("i", self.token_ids[start:end]).tobytes()
            if prompt.blocks:
                rows = prompt.row_digests
                content += b"".join(rows.get(position, b"") for position in range(start, end))
            if prompt.rope_offsets is not None:
                offsets = prompt.rope_offsets.take(range(start, end), axis=0, mode="clip")
                content += offsets.tobytes() if offsets.any() else b""
            self._hashes.append(hashlib.sha256(self._hashes[-1] + content).digest())
        return self._hashes[index + 1]

    def noise_key(self) -> tuple[int, int]:
        digest = hashlib.sha256(f"{self.request.seed}/{self.index}".encode()).digest()
        return int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])
