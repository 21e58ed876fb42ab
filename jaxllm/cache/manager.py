"""Allocates and frees each sequence's KV pages, looks up the prefix cache, and records the edits to
the device's page table."""

from typing import NamedTuple

from jaxllm.cache.page_pool import PagePool
from jaxllm.scheduler.plan import NULL_PAGE, Limits, StepPlan
from jaxllm.scheduler.sequence import Sequence


class Allocation(NamedTuple):
    """The pages that a sequence would start with."""

    num_dropped: int  # pages before the sliding window of the first token that runs
    cached: list[int]
    num_new: int

    @property
    def num_skipped(self) -> int:
        return self.num_dropped + len(self.cached)


class KVCacheManager:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_pages)
        self._limits = limits
        self._prefix_caching = prefix_caching

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._limits.page_size)

    def plan_allocation(self, sequence: Sequence, spare: int) -> Allocation | None:
        """Plans a sequence's pages, or returns None if fewer than `spare` would stay free. With a
        sliding window, it covers only the first prefill chunk."""
        limits = self._limits
        sequence.choose_context(limits.short_context)
        num_dropped, cached = self._find_cached_prefix(sequence)
        skipped, total = num_dropped + len(cached), self.pages_for(len(sequence.token_ids))
        if limits.window:
            chunk = self.pages_for(limits.max_num_batched_tokens)
            total = min(total, skipped + chunk, num_dropped + limits.num_pages)
        fits = total - skipped + self.pool.count_idle(cached) + spare <= self.pool.num_free
        return Allocation(num_dropped, cached, total - skipped) if fits else None

    def start(self, sequence: Sequence, allocation: Allocation) -> None:
        self.pool.share(allocation.cached)
        sequence.pages = [NULL_PAGE] * allocation.num_dropped + allocation.cached
        sequence.pages += self.pool.allocate(allocation.num_new)
        sequence.num_dropped_pages = allocation.num_dropped
        sequence.num_hashed_pages = allocation.num_skipped

    def inherit(self, child: Sequence, parent: Sequence) -> None:
        child.pages = list(parent.pages)
        self.pool.share(child.pages[child.num_dropped_pages :])

    def send_page_table(self, sequence: Sequence, plan: StepPlan, first: int = 0) -> None:
        """Has the plan write the sequence's pages, from index `first` on, into its slot's table."""
        pages = enumerate(sequence.pages[first:], first)
        plan.page_edits += [(sequence.slot, index, page) for index, page in pages]

    def extend(self, sequence: Sequence, count: int, plan: StepPlan) -> None:
        sequence.pages += self.pool.allocate(count)
        self.send_page_table(sequence, plan, len(sequence.pages) - count)

    def must_copy(self, sequence: Sequence) -> bool:
        """Whether a beam's newest token falls in a page that another beam holds too."""
        index = (len(sequence.token_ids) - 1) // self._limits.page_size
        return index < len(sequence.pages) and self.pool.is_shared(sequence.pages[index])

    def copy_last(self, sequence: Sequence, plan: StepPlan) -> None:
        [own] = self.pool.allocate(1)
        plan.page_copies.append((sequence.pages[-1], own))
        self.pool.release(sequence.pages[-1:])
        sequence.pages[-1] = own

    def free(self, sequence: Sequence, keep_tokens: int = 0) -> None:
        """Frees a sequence's KV pages, except those that hold its first `keep_tokens` tokens."""
        keep = self.pages_for(keep_tokens)
        self.pool.release(sequence.pages[max(keep, sequence.num_dropped_pages) :])
        del sequence.pages[keep:]

    def free_outside_window(self, sequence: Sequence, position: int, plan: StepPlan) -> None:
        """Frees the pages that have left the sliding window of every query from `position` on."""
        for index in range(sequence.num_dropped_pages, self._first_page_in_window(position)):
            self.pool.release([sequence.pages[index]])
            sequence.pages[index], sequence.num_dropped_pages = NULL_PAGE, index + 1
            # Otherwise an n-gram drafter would find the tokens of the page's next owner.
            plan.page_edits.append((sequence.slot, index, NULL_PAGE))

    def cache_full_pages(self, sequence: Sequence, num_tokens: int) -> None:
        page_size = self._limits.page_size
        while self._prefix_caching and sequence.num_hashed_pages < num_tokens // page_size:
            index = sequence.num_hashed_pages
            self.pool.cache_page(sequence.pages[index], sequence.page_hash(index, page_size))
            sequence.num_hashed_pages += 1

    def _first_page_in_window(self, position: int) -> int:
        window = self._limits.window
        return max(0, position - window + 1) // self._limits.page_size if window else 0

    def _find_cached_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        """Finds the longest hit in the prefix cache. Returns the number of its pages that lie
        before the sliding window, and the cached pages after those."""
        page_size = self._limits.page_size
        reusable = sequence.num_reusable_tokens // page_size if self._prefix_caching else 0
        end = reusable
        while end:
            first = self._first_page_in_window(end * page_size)
            found = self.pool.find(sequence.page_hash(i, page_size) for i in range(first, end))
            if first == 0 or first + len(found) == end:
                return first, found
            end = first + len(found)
        return 0, []
