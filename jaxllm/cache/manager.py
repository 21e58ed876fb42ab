"""Allocates and frees each sequence's KV pages, looks up the prefix cache, and records the edits to
the device's page tables.

A sequence has a list of pages in each table (`layout.py`). The lists grow together, from one pool,
and one with a sliding window gives its first pages back.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from jaxllm.cache.host_tier import HostTier
from jaxllm.cache.page_pool import PageKey, PagePool
from jaxllm.cache.state_manager import StateManager
from jaxllm.scheduler.plan import NULL_PAGE, HostLimits, Limits, StepPlan
from jaxllm.scheduler.sequence import Sequence

# An n-gram drafter reads all of this table's pages. So those that left a window must be null there,
# or it would find the tokens of their next owner. Attention never reads them.
_HISTORY_TABLE = 0
# Others may start while a sequence's hit is restored, and evict it again. That must not go on.
_MOST_RESTORES = 3


class Allocation(NamedTuple):
    """The pages that a sequence would start with."""

    num_skipped: int  # the length of its hit in the prefix cache, in pages
    cached: list[list[int]]  # for each table, the last of those pages, as far as its window reaches
    num_new: int  # in each table
    num_matched: int  # how long the hit would be, but for windows and recurrent states
    needs_restore: bool  # whether part of the hit is on the host, so that it cannot start yet


class KVCacheManager:
    def __init__(self, limits: Limits, prefix_caching: bool, host: HostLimits | None) -> None:
        self.pool = PagePool(limits.num_pages)
        self.states = StateManager(limits, prefix_caching) if limits.num_states else None
        pools = [self.pool, self.states.pool] if self.states else [self.pool]
        self.host = host and HostTier(host, pools)
        self.num_tables = len(limits.windows)
        self._limits = limits
        self._prefix_caching = prefix_caching
        self._epoch = 0  # counts the resets
        self._windows = {table: window for table, window in enumerate(limits.windows) if window}
        # How many tables keep each number of pages at most. A window's ends lie within pages.
        spans = (window + limits.page_size if window else 2**40 for window in limits.windows)
        self._table_counts = Counter(map(self.pages_for, spans)).items()

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._limits.page_size)

    def pages_to_grow(self, length: int, end: int) -> int:
        """Counts the pages that a sequence adds in all tables, from this length up to `end`."""
        now, then = -(-length // self._limits.page_size), -(-end // self._limits.page_size)
        if not self._windows:
            return (then - now) * self.num_tables
        return sum(n * (min(then, most) - min(now, most - 1)) for most, n in self._table_counts)

    @property
    def room(self) -> int:
        """Counts the free pages, as the number that could be added to each of the tables."""
        return self.pool.num_free // self.num_tables

    def plan_allocation(self, sequence: Sequence, spare: int) -> Allocation | None:
        """Plans a sequence's pages, or returns None if its prefill would leave fewer than `spare`
        free. If any layer has a sliding window, the pages cover only the first chunk."""
        limits = self._limits
        sequence.choose_context(limits.short_context, self._epoch)
        states, with_host = self.states, sequence.num_restores < _MOST_RESTORES
        num_skipped, cached, num_matched = self._find_cached_prefix(sequence, with_host)
        while states and (end := states.find(sequence, num_skipped, with_host)) < num_skipped:
            num_skipped, cached, _ = self._find_cached_prefix(sequence, with_host, end)
        if states and not states.has_room_for(sequence, num_skipped):
            return None
        remaining = self.pages_for(len(sequence.token_ids)) - num_skipped
        chunk, shared = self.pages_for(limits.max_num_batched_tokens), list(chain(*cached))
        needed = sum(
            min(remaining, max(chunk, self.pages_for(window))) if window else remaining
            for window in limits.windows
        )
        needed = min(needed, limits.num_pages - len(shared))  # a small pool takes smaller chunks
        if needed + self.pool.count_idle(shared) + spare > self.pool.num_free:
            return None
        num_new = min(remaining, chunk, needed // self.num_tables) if self._windows else remaining
        shared += states.snapshot(sequence, num_skipped) if states else []
        return Allocation(num_skipped, cached, num_new, num_matched, NULL_PAGE in shared)

    def restore(self, sequence: Sequence, allocation: Allocation) -> None:
        """Has the host tier bring a hit back to the device. The sequence `must_wait` until then."""
        end, keys = allocation.num_skipped, list[PageKey]()
        for table, pages in enumerate(allocation.cached):
            keys += self._keys(sequence, table, end - len(pages), end)
        snapshots = [self.states.snapshot_keys(sequence, end)] if self.states else []
        assert self.host is not None
        self.host.restore(sequence, [keys, *snapshots])

    def start(self, sequence: Sequence, allocation: Allocation) -> None:
        num_skipped, cached, num_new, num_matched, _ = allocation
        self.pool.share(list(chain(*cached)))
        sequence.num_dropped_pages = [num_skipped - len(pages) for pages in cached]
        sequence.pages = [[NULL_PAGE] * (num_skipped - len(pages)) + pages for pages in cached]
        sequence.num_pages = sequence.num_hashed_pages = num_skipped
        sequence.forks = num_skipped, num_matched, sequence.prompt_length // self._limits.page_size
        sequence.next_drop = sequence.num_restores = 0
        self._append(sequence, num_new)
        if self.states:
            self.states.start(sequence, num_skipped)

    def inherit(self, child: Sequence, parent: Sequence) -> None:
        child.pages = [list(pages) for pages in parent.pages]
        child.num_dropped_pages = list(parent.num_dropped_pages)
        for pages, num_dropped in zip(child.pages, child.num_dropped_pages, strict=True):
            self.pool.share(pages[num_dropped:])
        if self.states:
            self.states.inherit(child, parent)

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether a later step will give it a longer hit, by storing or restoring it."""
        if self.host and sequence in self.host.waiting:
            return True
        return self.states is not None and self.states.is_waiting(sequence)

    def reset_prefix_cache(self) -> None:
        """Running sequences keep their KV. All that they go on to cache depends on it, so their
        hashes keep the old epoch, which no sequence that is admitted later can hit."""
        self._epoch += 1
        if self.host:
            self.host.reset()
        self.pool.reset_prefix_cache()
        if self.states:
            self.states.begin_step()
            self.states.pool.reset_prefix_cache()

    def send_page_tables(self, sequence: Sequence, plan: StepPlan, first: int = 0) -> None:
        """Has the plan write the sequence's pages, from index `first` on, to its slot."""
        for table, pages in enumerate(sequence.pages):
            start = max(first, sequence.num_dropped_pages[table] if table != _HISTORY_TABLE else 0)
            own = enumerate(pages[start:], start)
            plan.page_edits += [(table, sequence.slot, index, page) for index, page in own]

    def extend(self, sequence: Sequence, count: int, plan: StepPlan) -> None:
        self._append(sequence, count)
        self.send_page_tables(sequence, plan, sequence.num_pages - count)

    def must_copy(self, sequence: Sequence) -> bool:
        """Whether a beam's newest token falls in pages that another beam holds too."""
        index = (len(sequence.token_ids) - 1) // self._limits.page_size
        return index < sequence.num_pages and self.pool.is_shared(sequence.pages[0][index])

    def copy_last(self, sequence: Sequence, plan: StepPlan) -> None:
        for pages, own in zip(sequence.pages, self.pool.allocate(self.num_tables), strict=True):
            plan.page_copies.append((pages[-1], own))
            self.pool.release(pages[-1:])
            pages[-1] = own

    def replace_last_pages(self, sequence: Sequence, new: list[int]) -> None:
        """Gives a beam the pages, one for each table, in which its newest token has run."""
        position = len(sequence.token_ids) - 1
        self.free(sequence, position - position % self._limits.page_size)
        for pages, page in zip(sequence.pages, new, strict=True):
            pages.append(page)
        sequence.num_pages += 1

    def free(self, sequence: Sequence, keep_tokens: int = 0) -> None:
        """Frees a sequence's KV pages, except those that hold its first `keep_tokens` tokens."""
        keep = self.pages_for(keep_tokens)
        if keep < sequence.num_pages:
            # Windows first, so that they are evicted first. The other pages still show a fork.
            for table, pages in reversed(list(enumerate(sequence.pages))):
                self.pool.release(pages[max(keep, sequence.num_dropped_pages[table]) :])
                del pages[keep:]
            sequence.num_pages = keep

    def free_outside_windows(self, sequence: Sequence, position: int, plan: StepPlan) -> None:
        """Frees the pages that have left the sliding window of every query from `position` on."""
        if not self._windows or position < sequence.next_drop:
            return
        dropped, page_size = sequence.num_dropped_pages, self._limits.page_size
        ends = {table: self._first_page_in_window(table, position) for table in self._windows}
        leaving = ((i, table) for table, end in ends.items() for i in range(dropped[table], end))
        for index, table in sorted(leaving):
            pages = sequence.pages[table]
            self.pool.release([pages[index]], not self._may_be_hit(sequence, table, index))
            pages[index], dropped[table] = NULL_PAGE, index + 1
            if table == _HISTORY_TABLE:
                plan.page_edits.append((table, sequence.slot, index, NULL_PAGE))
        sequence.next_drop = min(
            (dropped[table] + 1) * page_size + window - 1 for table, window in self._windows.items()
        )

    def cache_full_pages(self, sequence: Sequence, num_tokens: int) -> None:
        page_size = self._limits.page_size
        while self._prefix_caching and sequence.num_hashed_pages < num_tokens // page_size:
            index = sequence.num_hashed_pages
            page_hash = sequence.page_hash(index, page_size)
            for table, pages in enumerate(sequence.pages):
                self.pool.cache_page(pages[index], (table, page_hash))
            sequence.num_hashed_pages += 1

    def _append(self, sequence: Sequence, count: int) -> None:
        for pages in sequence.pages:
            pages += self.pool.allocate(count)
        sequence.num_pages += count

    def _first_page_in_window(self, table: int, position: int) -> int:
        window = self._windows.get(table)
        return max(0, position - window + 1) // self._limits.page_size if window else 0

    def _may_be_hit(self, sequence: Sequence, table: int, index: int) -> bool:
        """Whether a page is in the window of one of the sequence's `forks`, or of a point a little
        earlier. Without a full layer, nothing shows where requests part."""
        page_size = self._limits.page_size
        return 0 in self._windows or any(
            self._first_page_in_window(table, (fork - 1) * page_size) <= index < fork
            for fork in sequence.forks
        )

    def _keys(self, sequence: Sequence, table: int, first: int, end: int) -> Iterator[PageKey]:
        return ((table, sequence.page_hash(i, self._limits.page_size)) for i in range(first, end))

    def _find_cached_prefix(
        self, sequence: Sequence, with_host: bool, most_pages: int = 2**40
    ) -> tuple[int, list[list[int]], int]:
        """Finds the longest prefix whose next token finds all the pages that it attends to. Returns
        its length in pages, those pages for each table, and `Allocation.num_matched`."""
        page_size, num_full = self._limits.page_size, self.num_tables - len(self._windows)
        end = (
            min(most_pages, sequence.num_reusable_tokens // page_size)
            if self._prefix_caching
            else 0
        )
        if sequence.returns_experts and not num_full:  # they lie with the first table's pages
            end = min(end, sequence.num_routed // page_size)
        cached: list[list[int]] = []
        while len(cached) < self.num_tables:
            table = len(cached)
            first = self._first_page_in_window(table, end * page_size)
            cached.append(self.pool.find(self._keys(sequence, table, first, end), with_host))
            if (found_end := first + len(cached[-1])) < end:
                # A shorter prefix has other windows, so their tables, which are last, start again.
                end, cached = found_end, cached[:num_full]
        num_matched = min(map(len, cached[:num_full]), default=end)
        return end, [pages[:end] for pages in cached], num_matched
