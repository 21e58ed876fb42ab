"""The prefix cache's second tier: evicted pages and recurrent states, in host memory.

This file decides what moves, and `runner/host_copies.py` moves it. Here a state counts as a page of
a second pool. No step waits for a copy to the device: a waiting sequence's hit is *restored* to
the device's prefix cache in the background, and the sequence then starts like any other.
"""

import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jaxllm.cache.page_pool import PageKey, PagePool
from jaxllm.scheduler.plan import NULL_PAGE, HostCopy, HostLimits, HostMoves, HostProgress
from jaxllm.scheduler.sequence import Sequence

# A long prompt evicts more at once than the staging memory holds. So the pages that are next to be
# evicted are copied ahead, up to these shares of their pool and of the tier.
_AHEAD_OF_POOL, _AHEAD_OF_TIER = 1 / 8, 1 / 4

type _Name = tuple[int, PageKey]  # the pool's number, and the key in that pool


@dataclass(eq=False)
class _Restore:
    held: list[list[int]]  # in each pool, all the pages of the hit
    num_missing: int  # of those, how many have yet to arrive


class _Transfer(NamedTuple):
    copy: HostCopy
    name: _Name


class HostTier:
    def __init__(self, limits: HostLimits, pools: list[PagePool]) -> None:
        self.num_bytes = self.num_restored_pages = 0
        self._limits, self._pools = limits, pools
        self._handles: OrderedDict[_Name, int] = OrderedDict()  # least recently used first
        self._new_handles = itertools.count()
        self._queued: deque[_Transfer] = deque()  # for room in the staging memory
        self._fetched: deque[_Transfer] = deque()  # on their way there
        self._coming: dict[_Name, _Restore] = {}
        self.waiting: set[Sequence] = set()  # until the next restore ends
        self._storing_bytes = self._fetching_bytes = 0
        self._moves = HostMoves()
        for number, pool in enumerate(pools):
            pool.on_evict = partial(self._store, number)
            pool.is_on_host = partial(self._has, number)

    @property
    def is_restoring(self) -> bool:
        return bool(self._coming)

    def note_progress(self, progress: HostProgress) -> None:
        """Has the next step land the copies that have reached the device."""
        self._storing_bytes = progress.storing_bytes
        for _ in range(progress.num_arrived):
            self._land(self._fetched.popleft())

    def begin_step(self) -> None:
        self._fetch()
        for number in range(len(self._pools)):
            self._store_ahead(number)

    def end_step(self) -> HostMoves:
        moves, self._moves = self._moves, HostMoves()
        return moves

    def restore(self, sequence: Sequence, keys: list[list[PageKey]]) -> None:
        """Brings each pool's missing pages back, and holds the others meanwhile. The caller has
        checked that there is room. If some are coming already, the sequence only waits."""
        self.waiting.add(sequence)
        names = [(number, key) for number, own in enumerate(keys) for key in own]
        if any(name in self._coming for name in names):
            return
        sequence.num_restores += 1
        hit = [pool.find(own, with_host=True) for pool, own in zip(self._pools, keys, strict=True)]
        found = zip(names, itertools.chain(*hit), strict=True)
        # These leave the tier first, or the evictions below could push them out.
        handles = {name: self._handles.pop(name) for name, page in found if page == NULL_PAGE}
        self._coming |= dict.fromkeys(handles, _Restore(hit, len(handles)))
        for number, (pool, held) in enumerate(zip(self._pools, hit, strict=True)):
            pool.share([page for page in held if page != NULL_PAGE])
            for index, key in enumerate(keys[number]):
                if (name := (number, key)) in handles:
                    [held[index]] = pool.allocate(1)
                    copy = HostCopy(number, held[index], handles[name])
                    self._queued.append(_Transfer(copy, name))
        self._fetch()

    def reset(self) -> None:
        """Forgets everything, as the runner must too."""
        for restore in dict.fromkeys(self._coming.values()):
            self._release(restore)
        for table in self._handles, self._queued, self._fetched, self._coming, self.waiting:
            table.clear()
        self.num_bytes = self._storing_bytes = self._fetching_bytes = 0

    @property
    def _free_staging(self) -> int:
        return self._limits.staging_bytes - self._storing_bytes - self._fetching_bytes

    def _has(self, number: int, key: PageKey) -> bool:
        return (number, key) in self._handles or (number, key) in self._coming

    def _store(self, number: int, page: int, key: PageKey) -> None:
        name, size = (number, key), self._limits.page_bytes[number]
        if name in self._handles:
            self._handles.move_to_end(name)
            return
        while self.num_bytes + size > self._limits.num_bytes and self._handles:
            (its_number, _), handle = self._handles.popitem(last=False)
            self.num_bytes -= self._limits.page_bytes[its_number]
            if not self._moves.stores.pop(handle, None):
                self._moves.drops.append(handle)
        if self.num_bytes + size <= self._limits.num_bytes:  # restores may hold all of it
            handle = self._handles[name] = next(self._new_handles)
            self._moves.stores[handle] = HostCopy(number, page, handle)
            self.num_bytes += size
            self._storing_bytes += size

    def _store_ahead(self, number: int) -> None:
        """Copies whole blocks only, since each takes a launch."""
        pool, limits = self._pools[number], self._limits
        size, block = limits.page_bytes[number], limits.block_sizes[number]
        depth = min(_AHEAD_OF_POOL * pool.num_pages, _AHEAD_OF_TIER * limits.num_bytes / size)
        if pool.num_taken < block:  # so that a large pool is not searched in every step
            return
        due = [pair for pair in pool.next_evictions(int(depth)) if not self._has(number, pair[1])]
        count = min(len(due), max(0, self._free_staging) // size) // block * block
        for page, key in due[:count]:
            self._store(number, page, key)
        if len(due) - count < block:
            pool.num_taken = 0

    def _fetch(self) -> None:
        """Leaves half of the staging memory to evictions, which cannot wait."""
        while self._queued:
            copy = self._queued[0].copy
            size = self._limits.page_bytes[copy.pool]
            if size > min(
                self._free_staging, self._limits.staging_bytes / 2 - self._fetching_bytes
            ):
                return
            self._fetched.append(self._queued.popleft())
            self._moves.fetches.append(copy)
            self._fetching_bytes += size

    def _land(self, transfer: _Transfer) -> None:
        copy, name = transfer
        self._moves.landings.append(copy)
        self._fetching_bytes -= self._limits.page_bytes[copy.pool]
        self.num_bytes -= self._limits.page_bytes[copy.pool]
        self.num_restored_pages += 1
        self._pools[copy.pool].cache_page(copy.page, name[1])
        restore = self._coming.pop(name)
        restore.num_missing -= 1
        if not restore.num_missing:
            self._release(restore)
            self.waiting.clear()

    def _release(self, restore: _Restore) -> None:
        for pool, pages in zip(self._pools, restore.held, strict=True):
            pool.release(pages)
