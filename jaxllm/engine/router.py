"""Chooses a replica for each request, by load and by shared prefix. Both are counted in tokens."""

from collections import deque
from itertools import takewhile

from cachetools import LRUCache

from jaxllm.scheduler.plan import HostLimits, Limits
from jaxllm.scheduler.request import Request
from jaxllm.scheduler.sequence import Sequence

_LONGEST_EXPECTED_OUTPUT = 256  # most outputs end long before their `max_tokens`
# Loads even out with later requests, while a prompt that is prefilled twice is work lost for good.
_WEIGHT_OF_PROMPT = 4


class Router:
    """Estimates each replica's prefix cache from the hashes of the pages that were routed to it.

    Only `finish` may be called from another thread.
    """

    def __init__(
        self, count: int, limits: Limits, prefix_caching: bool, host: HostLimits | None = None
    ) -> None:
        self._limits, self._prefix_caching = limits, prefix_caching
        self._loads = [0] * count
        on_host = host.num_bytes // host.page_bytes[0] if host else 0
        capacity = (limits.num_pages + on_host) // len(limits.windows)
        self._pages = [LRUCache[bytes, None](capacity) for _ in range(count)]
        self._open: dict[str, tuple[int, int]] = {}  # each request's replica and load
        self._finished: deque[str] = deque()
        self._turns = list(range(count))  # among equals, the one that has waited longest is first

    def choose(self, request: Request) -> int:
        if len(self._loads) == 1:
            return 0
        while self._finished:
            replica, load = self._open.pop(self._finished.popleft())
            self._loads[replica] -= load
        sequence, size = Sequence(request, 0), self._limits.page_size
        length = len(sequence.token_ids)
        hashes = [sequence.page_hash(i, size) for i in range(length // size * self._prefix_caching)]
        reusable = hashes[: sequence.num_reusable_tokens // size]
        to_run = [
            length - size * sum(1 for _ in takewhile(pages.__contains__, reusable))
            for pages in self._pages
        ]
        replica = min(self._turns, key=lambda i: self._loads[i] + _WEIGHT_OF_PROMPT * to_run[i])

        outputs = max(request.params.n, request.beam_width)
        load = to_run[replica] + outputs * min(request.max_tokens, _LONGEST_EXPECTED_OUTPUT)
        self._loads[replica] += load
        self._open[request.request_id] = replica, load
        self._turns.remove(replica)
        self._turns.append(replica)
        # As in the pool, a prompt's last page is evicted first.
        self._pages[replica].update(dict.fromkeys(reversed(hashes)))
        return replica

    def finish(self, request_id: str) -> None:
        if request_id in self._open:
            self._finished.append(request_id)

    def reset_prefix_cache(self) -> None:
        for pages in self._pages:
            pages.clear()
