"""Finds the prefixes that a step's sequences share, so that attention reads each once for all.

Sequences come to hold the same page only through the prefix cache or a beam's fork. Either way they
have the same KV up to its end, in every page table, so one page's number stands for all before it.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator

from jaxllm.scheduler.plan import SharedPrefix
from jaxllm.scheduler.sequence import Sequence

# Fewer would save less than it takes to share. The GPU's L2 cache serves them well anyway.
_FEWEST_SEQUENCES, _FEWEST_TOKENS = 4, 128


def find_shared_prefixes(sequences: list[Sequence], page_size: int) -> Iterator[SharedPrefix]:
    """Yields each prefix before the longer ones among its sequences. These must have KV for all but
    their newest token, and their first page table must have no window."""
    fewest_pages = -(-_FEWEST_TOKENS // page_size)
    groups = deque([(0, sequences)])
    while groups:
        num_shared, members = groups.popleft()
        index = num_shared + fewest_pages - 1
        by_page, length = defaultdict(list), (index + 1) * page_size
        for sequence in members:
            if len(sequence.token_ids) > length:
                by_page[sequence.pages[0][index]].append(sequence)
        for group in by_page.values():
            if len(group) >= _FEWEST_SEQUENCES:
                num_pages = _count_common_pages(group, index + 1, page_size)
                yield SharedPrefix(num_pages * page_size, [sequence.slot for sequence in group])
                groups.append((num_pages, group))


def _count_common_pages(group: list[Sequence], known: int, page_size: int) -> int:
    """Counts the full pages that all have in common, which are at least `known`."""
    tables = [sequence.pages[0] for sequence in group]
    most = (min([len(sequence.token_ids) for sequence in group]) - 1) // page_size
    return bisect_left(range(most), True, known, key=lambda i: len({t[i] for t in tables}) > 1)
