"""The pool of KV pages, and the prefix cache that lives in it."""

from collections import OrderedDict
from collections.abc import Iterable

from jaxllm.scheduler.plan import NULL_PAGE


class PagePool:
    """Counts the references to each page. A page with none is free. If it is in the prefix cache it
    stays there, *idle*, until no blank page is left and it is evicted."""

    def __init__(self, num_pages: int) -> None:
        self._blank = list(range(NULL_PAGE + num_pages, NULL_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_count: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_used(self) -> int:
        return len(self._ref_count)

    def allocate(self, count: int) -> list[int]:
        """Takes free pages, evicting idle ones if need be. The caller has checked `num_free`."""
        while len(self._blank) < count:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
            self._blank.append(page)
        pages = [self._blank.pop() for _ in range(count)]
        self._ref_count.update(dict.fromkeys(pages, 1))
        return pages

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the cached pages for the longest run of `hashes` from the start."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of:
                break
            pages.append(self._page_of[page_hash])
        return pages

    def is_shared(self, page: int) -> bool:
        return self._ref_count[page] > 1

    def count_idle(self, pages: list[int]) -> int:
        """Counts the free pages that sharing `pages` would take."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._ref_count[page] = self._ref_count.get(page, 0) + 1

    def release(self, pages: list[int]) -> None:
        # Last page first, so that it is evicted first: it is useless without those before it.
        for page in reversed(pages):
            self._ref_count[page] -= 1
            if not self._ref_count[page]:
                del self._ref_count[page]
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache. No page may be in use."""
        self._blank += self._idle
        for table in self._idle, self._page_of, self._hash_of:
            table.clear()

    def cache_page(self, page: int, page_hash: bytes) -> None:
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash
