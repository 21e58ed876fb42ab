"""Finds the prefixes that a step's sequences share, so that attention reads each once for all.

Sequences come to hold the same page only through the prefix cache or a beam's fork. Either way they
have the same KV up to its end, in every page table, so one page's number stands for all before it.
A prompt's last page is each sequence's own, but as far as the tokens agree, any of them will do.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from operator import eq

from jaxllm.cache.page_pool import PagePool
from jaxllm.scheduler.plan import Limits, SharedPrefix, StepPlan
from jaxllm.scheduler.sequence import Sequence

# Fewer would save less than it takes to share. The GPU's L2 cache serves them well anyway.
_FEWEST_SEQUENCES, _FEWEST_TOKENS = 4, 128


class SharedPrefixFinder:
    """Searches only if some pages are shared, and the batch is not that of the step before."""

    def __init__(self, limits: Limits, pool: PagePool) -> None:
        self._limits, self._pool = limits, pool
        self._last_decodes: dict[int, int] | None = None  # if that step had nothing else
        self._found: list[SharedPrefix] = []

    def find(self, plan: StepPlan, running: Iterable[Sequence]) -> list[SharedPrefix]:
        """Looks among a step's decodes and beams. A prefill chunk has enough queries of its own."""
        last, self._last_decodes = self._last_decodes, None if plan.chunks else plan.decodes
        fewest_pages = -(-_FEWEST_TOKENS // self._limits.page_size)
        has_enough = self._pool.num_extra_refs >= (_FEWEST_SEQUENCES - 1) * fewest_pages
        if not has_enough or None not in self._limits.windows:  # a table with none comes first
            self._found = []
        elif plan.chunks or last is None or last.keys() != plan.decodes.keys():
            slots = plan.decodes.keys() | {c.slot for c in plan.chunks if len(c.token_ids) == 1}
            rows = [s for s in running if s.slot in slots and s.next_chunk_start is None]
            self._found = list(_search(rows, plan, self._limits.page_size, fewest_pages))
        return self._found


def _search(
    sequences: list[Sequence], plan: StepPlan, page_size: int, fewest_pages: int
) -> Iterator[SharedPrefix]:
    """Yields each prefix before the longer ones among its sequences."""
    groups = deque([(0, 0, sequences)])
    siblings = {slot: fork.slots for fork in plan.forks for slot in fork.slots}
    while groups:
        num_shared, shared_length, members = groups.popleft()
        index = num_shared + fewest_pages - 1
        by_page, page_end = defaultdict(list), (index + 1) * page_size
        for sequence in members:
            if len(sequence.token_ids) > page_end:
                by_page[sequence.pages[0][index]].append(sequence)
        for group in by_page.values():
            if siblings:  # any of them may be a predicted beam's parent, so all must share
                slots = {sequence.slot for sequence in group}
                group = [each for each in group if slots.issuperset(siblings.get(each.slot, ()))]
            if len(group) >= _FEWEST_SEQUENCES:
                num_pages = _count_common_pages(group, index + 1, page_size)
                length = num_pages * page_size
                length += _count_common_tokens(group, plan.decodes, length, page_size)
                if length > shared_length:
                    yield SharedPrefix(length, [sequence.slot for sequence in group])
                groups.append((num_pages, length, group))


def _count_common_pages(group: list[Sequence], known: int, page_size: int) -> int:
    """Counts the full pages that all have in common, which are at least `known`."""
    tables = [sequence.pages[0] for sequence in group]
    most = (min([len(sequence.token_ids) for sequence in group]) - 1) // page_size
    return bisect_left(range(most), True, known, key=lambda i: len({t[i] for t in tables}) > 1)


def _count_common_tokens(
    group: list[Sequence], decodes: Container[int], start: int, page_size: int
) -> int:
    """Counts the prompt tokens that all have in common in one page, and have KV for already."""
    prompt = group[0].request.prompt
    others = [other for s in group if (other := s.request.prompt) is not prompt]
    if others and any(each.blocks for each in (prompt, *others)):
        return 0  # equal ids may stand for different embeddings
    ends = (min(s.prompt_length, len(s.token_ids) - (s.slot not in decodes)) for s in group)
    end = min(start + page_size, *ends)
    tails = [each.token_ids[start:end] for each in (prompt, *others)]
    first, last = min(tails), max(tails)  # in sorted order, so these differ soonest
    return len(first) if first == last else list(map(eq, first, last)).index(False)
