"""Hands out each step's token budget: running sequences first, then prompt chunks.

A step is planned while the one before is still on the device. So the scheduler knows only an
upper bound on a decoding sequence's length, and reserves pages for that.
"""

import itertools
from collections import OrderedDict
from typing import NamedTuple

from jaxllm.scheduling.pages import PagePool
from jaxllm.scheduling.sequence import Sequence
from jaxllm.scheduling.tree_size import TreeSizer
from jaxllm.types.plan import Chunk, Decode, Limits, SlotSetup, StepPlan


class Ticket(NamedTuple):
    """Says whose one row of a step's result is."""

    sequence: Sequence
    admission: int
    num_nodes: int

    @property
    def is_valid(self) -> bool:
        """False if the sequence ended or was preempted while the step ran."""
        return self.admission == self.sequence.admission


class Scheduler:
    def __init__(self, limits: Limits, sizer: TreeSizer, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.num_preemptions = 0
        self._limits = limits
        self._sizer = sizer
        self._prefix_caching = prefix_caching
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._admissions = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def schedule(self) -> tuple[StepPlan, list[Ticket]]:
        """The plan must be run: pages that it fills are published already."""
        tree_size = 1
        if self._sizer.max_size > 1:
            if self.pool.num_free < len(self.running):
                self._take_back_pages_of_guesses()
            tree_size = self._sizer.choose(len(self.running), self._ready_prompt_tokens())
        plan = StepPlan(drafts=tree_size > 1)
        tickets: list[Ticket] = []
        preemptions_before = self.num_preemptions
        for sequence in list(self.running):
            if sequence.admission and sequence.next_chunk_start is None:
                self._plan_decode(sequence, tree_size, plan, tickets)

        budget = self._limits.max_num_batched_tokens - sum(d.num_nodes for d in plan.decodes)
        if budget and (sequence_in_prompt := self._within_prompt()):
            budget -= self._plan_chunk(sequence_in_prompt, budget, plan, tickets)
        while budget and self.waiting and self.num_preemptions == preemptions_before:
            sequence = next(iter(self.waiting))
            if not self._admit(sequence, plan):
                break
            budget -= self._plan_chunk(sequence, budget, plan, tickets)
        return plan, tickets

    def advance(self, ticket: Ticket, token_ids: list[int]) -> None:
        """Record the tokens that were committed from a ticket's row."""
        sequence = ticket.sequence
        sequence.max_tokens_in_flight -= self._sizer.depth(ticket.num_nodes) + 1
        if ticket.num_nodes > 1:
            self._sizer.record(ticket.num_nodes, max(0, len(token_ids) - 1))
        sequence.token_ids += token_ids
        self._publish(sequence, len(sequence.token_ids) - 1)  # the newest token has no KV yet

    def release(self, sequence: Sequence) -> None:
        """Take back all that a sequence holds, however it ended.

        A step in flight may still write to its pages. That harms nobody: the writes lie beyond
        what is published, and the device runs that step before any that reuses the pages.
        """
        self.waiting.pop(sequence, None)
        if sequence.admission:
            del self.running[sequence]
            self.pool.release(sequence.pages)
            self._free_slots.append(sequence.slot)
            sequence.admission, sequence.pages = 0, []

    def _within_prompt(self) -> Sequence | None:
        youngest = next(reversed(self.running), None)  # no other can be
        return youngest if youngest and youngest.next_chunk_start is not None else None

    def _ready_prompt_tokens(self) -> int:
        """Roughly how many could run now. Counting ends at the token budget."""
        begun = self._within_prompt()
        count = len(begun.token_ids) - (begun.next_chunk_start or 0) if begun else 0
        for sequence in itertools.islice(self.waiting, len(self._free_slots)):
            is_enough = count >= self._limits.max_num_batched_tokens
            if is_enough or (cached := self._cached_pages_if_it_fits(sequence)) is None:
                break
            count += len(sequence.token_ids) - len(cached) * self._limits.page_size
        return count

    def _take_back_pages_of_guesses(self) -> None:
        """The step in flight may use them, but ends before any that reuses them starts."""
        for sequence in self.running:
            needed = self._pages_for(len(sequence.token_ids) + sequence.max_tokens_in_flight)
            self.pool.release(sequence.pages[needed:])
            del sequence.pages[needed:]

    def _plan_decode(
        self, sequence: Sequence, tree_size: int, plan: StepPlan, tickets: list[Ticket]
    ) -> None:
        length = len(sequence.token_ids)
        if sequence.max_tokens_in_flight and length + 1 == sequence.max_length:
            return  # the step in flight is sure to finish it
        latest_root = length - 1 + sequence.max_tokens_in_flight
        room = self._limits.max_model_len
        num_nodes = 1
        if tree_size > 1 and sequence.has_drafts:
            # Guesses are no reason to preempt: they leave a free page for every other sequence.
            pages = len(sequence.pages) + max(0, self.pool.num_free - len(self.running) + 1)
            end = min(room, pages * self._limits.page_size)
            num_nodes = max(1, min(tree_size, end - latest_root))
        missing = self._pages_for(min(latest_root + num_nodes, room)) - len(sequence.pages)
        if missing > 0:
            while self.pool.num_free < missing:
                if self._preempt_youngest() is sequence:
                    return
            self._extend(sequence, self.pool.allocate(missing), plan)
        plan.decodes.append(Decode(sequence.slot, num_nodes))
        tickets.append(self._ticket(sequence, num_nodes, plan))

    def _plan_chunk(
        self, sequence: Sequence, budget: int, plan: StepPlan, tickets: list[Ticket]
    ) -> int:
        start = sequence.next_chunk_start or 0
        end = min(start + budget, len(sequence.token_ids))
        is_last = end == len(sequence.token_ids)
        plan.chunks.append(Chunk(sequence.slot, start, sequence.token_ids[start:end], is_last))
        sequence.next_chunk_start = None if is_last else end
        if is_last:
            tickets.append(self._ticket(sequence, 1, plan))
        # Each layer writes all new KV before any row reads, so later rows of this very step may
        # share these pages. That is how the `n` outputs of a request share their prompt.
        self._publish(sequence, end)
        return end - start

    def _cached_pages_if_it_fits(self, sequence: Sequence) -> list[int] | None:
        """It fits if pages for all its tokens leave the others room to grow."""
        page_size, length = self._limits.page_size, len(sequence.token_ids)
        # The last token always runs, since its logits are needed.
        reusable = (length - 1) // page_size if self._prefix_caching else 0
        cached = self.pool.find(sequence.page_hash(i, page_size) for i in range(reusable))
        missing = self._pages_for(length) - len(cached)
        needed = missing + self.pool.count_idle(cached) + len(self.running)
        return cached if needed <= self.pool.num_free else None

    def _admit(self, sequence: Sequence, plan: StepPlan) -> bool:
        if not self._free_slots or (cached := self._cached_pages_if_it_fits(sequence)) is None:
            return False
        missing = self._pages_for(len(sequence.token_ids)) - len(cached)
        del self.waiting[sequence]
        self.running[sequence] = None
        sequence.admission = next(self._admissions)
        sequence.slot = self._free_slots.pop()
        sequence.num_published_pages = len(cached)
        sequence.next_chunk_start = len(cached) * self._limits.page_size
        sequence.max_tokens_in_flight = 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.next_chunk_start
        self.pool.share(cached)
        self._extend(sequence, cached + self.pool.allocate(missing), plan)
        plan.setups.append(SlotSetup(sequence.slot, sequence.request.params, sequence.noise_key()))
        return True

    def _preempt_youngest(self) -> Sequence:
        sequence = next(reversed(self.running))
        self.release(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        self.num_preemptions += 1
        return sequence

    def _publish(self, sequence: Sequence, num_tokens: int) -> None:
        page_size = self._limits.page_size
        while self._prefix_caching and sequence.num_published_pages < num_tokens // page_size:
            index = sequence.num_published_pages
            self.pool.publish(sequence.pages[index], sequence.page_hash(index, page_size))
            sequence.num_published_pages += 1

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._limits.page_size)

    @staticmethod
    def _extend(sequence: Sequence, pages: list[int], plan: StepPlan) -> None:
        first = len(sequence.pages)
        plan.page_edits += [(sequence.slot, i, page) for i, page in enumerate(pages, first)]
        sequence.pages += pages

    def _ticket(self, sequence: Sequence, num_nodes: int, plan: StepPlan) -> Ticket:
        sequence.max_tokens_in_flight += self._sizer.depth(num_nodes) + 1
        sequence.has_drafts = plan.drafts
        return Ticket(sequence, sequence.admission, num_nodes)
