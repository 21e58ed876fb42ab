"""The pool of KV pages, and the prefix cache that lives in it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from jaxllm.scheduler.plan import NULL_PAGE

type PageKey = tuple[int, bytes]  # the page table, and the hash of the prefix that the page ends

# A long sequence leaves many pages behind its windows, and few are ever hit. Beyond this share of
# the pool they are evicted first, so that they do not push other conversations out.
_SHARE_OF_UNLIKELY = 1 / 4


class PagePool:
    """Counts the references to each page. A page with none is free. If it is in the prefix cache it
    stays there, *idle*, until no blank page is left and it is evicted."""

    def __init__(self, num_pages: int, share_of_unlikely: float = _SHARE_OF_UNLIKELY) -> None:
        self.num_pages = num_pages
        self._blank = list(range(NULL_PAGE + num_pages, NULL_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # some of those
        self._outdated: set[int] = set()  # some others, whose place a newer one has taken
        self._most_unlikely = share_of_unlikely * num_pages
        self._ref_count: dict[int, int] = {}
        self.num_extra_refs = 0  # beyond each page's first
        self._page_of: dict[PageKey, int] = {}
        self._key_of: dict[int, PageKey] = {}
        self.protected = Counter[PageKey]()  # are evicted only when nothing else can be
        # These serve the host tier, if there is one. It resets the count of allocations.
        self.on_evict: Callable[[int, PageKey], None] = lambda page, key: None
        self.is_on_host: Callable[[PageKey], bool] = lambda key: False
        self.num_taken = 0

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_used(self) -> int:
        return len(self._ref_count)

    @property
    def has_unprotected(self) -> bool:
        """Whether a page can be had without evicting a protected one."""
        return bool(self._blank or self._oldest_unprotected())

    def allocate(self, count: int) -> list[int]:
        """Takes free pages, evicting idle ones if need be. The caller has checked `num_free`."""
        while len(self._blank) < count:
            are_too_many = len(self._unlikely) > self._most_unlikely
            victim = next(iter(self._unlikely)) if are_too_many else self._oldest_unprotected()
            # Of protected pages, the oldest would be needed soonest, and so none would ever be hit.
            victim = victim or next(reversed(self._idle))
            if self._is_worth_keeping(victim):
                self.on_evict(victim, self._key_of[victim])
            self._evict(victim)
        self.num_taken += count
        pages = [self._blank.pop() for _ in range(count)]
        self._ref_count.update(dict.fromkeys(pages, 1))
        return pages

    def find(self, keys: Iterable[PageKey], with_host: bool = False) -> list[int]:
        """Returns the cached pages for the longest run of `keys` from the start. `with_host`, the
        run goes on past those that only the host tier has, which are given as the null page."""
        pages = []
        for key in keys:
            if key not in self._page_of and not (with_host and self.is_on_host(key)):
                break
            pages.append(self._page_of.get(key, NULL_PAGE))
        return pages

    def next_evictions(self, count: int) -> Iterator[tuple[int, PageKey]]:
        """Yields the pages worth keeping that allocating this many would be likely to evict."""
        oldest = islice(self._idle, max(0, count - len(self._blank)))
        return ((page, self._key_of[page]) for page in oldest if self._is_worth_keeping(page))

    def is_shared(self, page: int) -> bool:
        return self._ref_count[page] > 1

    def count_idle(self, pages: list[int]) -> int:
        """Counts the free pages that sharing `pages` would take, or restoring the null ones."""
        return sum(page in self._idle or page == NULL_PAGE for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._unlikely.pop(page, None)
            self._outdated.discard(page)
            self.num_extra_refs += page in self._ref_count
            self._ref_count[page] = self._ref_count.get(page, 0) + 1

    def release(self, pages: list[int], are_unlikely: bool = False) -> None:
        # Last page first, so that it is evicted first: it is useless without those before it.
        for page in reversed(pages):
            self._ref_count[page] -= 1
            if self._ref_count[page]:
                self.num_extra_refs -= 1
            else:
                del self._ref_count[page]
                if page in self._key_of:
                    self._idle[page] = None
                    if are_unlikely:
                        self._unlikely[page] = None
                else:
                    self._blank.append(page)

    def reorder(self, key: PageKey, is_wanted: bool) -> None:
        """Has this key's page, if it is idle, evicted last or else first."""
        if (page := self._page_of.get(key, NULL_PAGE)) in self._idle:
            self._idle.move_to_end(page, last=is_wanted)
            self._unlikely.pop(page, None)
            (self._outdated.discard if is_wanted else self._outdated.add)(page)

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache. The pages that are in use stay so."""
        self._blank += self._idle
        for table in self._idle, self._unlikely, self._outdated, self._page_of, self._key_of:
            table.clear()

    def cache_page(self, page: int, key: PageKey) -> None:
        """Enters a page in the prefix cache, unless one with its key is in use."""
        if (twin := self._page_of.get(key, NULL_PAGE)) in self._idle:
            self._evict(twin)  # or it could age out, while the sequence that it serves still runs
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def _oldest_unprotected(self) -> int | None:
        for page in self._idle:
            if not self.protected.get(self._key_of[page]):
                return page
        return None

    def _is_worth_keeping(self, page: int) -> bool:
        return page not in self._unlikely and page not in self._outdated

    def _evict(self, page: int) -> None:
        del self._idle[page], self._page_of[self._key_of.pop(page)]
        self._unlikely.pop(page, None)
        self._outdated.discard(page)
        self._blank.append(page)
