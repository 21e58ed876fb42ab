"""Works out which tokens may come next, where a grammar or a bad word's start decides that."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxllm.types.request import Request


class Guide:
    """Follows one output."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._matcher = request.grammar and request.grammar.deep_copy()
        self._banned_after = request.banned_after or {}
        self._lengths = sorted({len(start) for start in self._banned_after})
        self._recent = self._trimmed(request.prompt.token_ids)
        self._num_words = -(-vocab_size // 32)

    @property
    def is_complete(self) -> bool:
        """Whether the grammar is fulfilled, and allows nothing more."""
        return bool(self._matcher and self._matcher.is_stopped() and not self._matcher.is_error())

    @property
    def error(self) -> str:
        """Why the grammar cannot go on, such as a limit of its parser."""
        return " ".join(self._matcher.get_error().split()) if self._matcher else ""

    def push(self, token_id: int) -> None:
        self._recent = self._trimmed((*self._recent, token_id))
        if self._matcher:
            self._matcher.consume_token(token_id)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def masks(self, guesses: Sequence[int], parent: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Each node of a tree that needs a mask, and its bits. Node 0 is the newest token.

        A node that its parent's mask rules out is never reached, and neither are those below it.
        """
        reached: dict[int, tuple[Guide, np.ndarray | None]] = {}
        for node, token in enumerate(guesses):
            guide = self
            if node:
                if parent[node] not in reached:
                    continue
                above, bits = reached[parent[node]]
                word, bit = divmod(token, 32)
                if bits is not None and (word >= len(bits) or not bits[word] >> bit & 1):
                    continue
                guide = above.fork()
                guide.push(token)
            bits = guide._mask()
            reached[node] = guide, bits
            if bits is not None:
                yield node, bits

    def _mask(self) -> np.ndarray | None:
        starts = (self._recent[-length:] for length in self._lengths)
        banned = np.array([i for start in starts for i in self._banned_after.get(start, ())], int)
        if not self._matcher and not len(banned):
            return None
        bits = np.full(self._num_words, -1, np.int32)
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(bits))
            bits &= 0 if self._matcher.is_error() else allowed
        np.bitwise_and.at(bits, banned // 32, (~(1 << banned % 32)).astype(np.int32))
        return bits

    def _trimmed(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(token_ids[-self._lengths[-1] :]) if self._lengths else ()
