"""Works out which tokens may come next, where a grammar or a bad word's start decides that."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxllm.frontend.matcher import Matcher
from jaxllm.types.request import Request


class Guide:
    """Follows one output."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._matcher: Matcher | None = request.grammar.matcher.copy() if request.grammar else None
        self._drawable = request.grammar.drawable if request.grammar else -1
        self._banned_after = request.banned_after or {}
        self._lengths = sorted({len(start) for start in self._banned_after})
        self._recent = self._trimmed(request.prompt.token_ids)
        self._vocab_size = vocab_size
        self._end_ids = request.end_token_ids
        self._puts_off_end = request.params.ignore_eos

    @property
    def is_complete(self) -> bool:
        """Whether the grammar is fulfilled, and allows nothing more."""
        return bool(self._matcher and self._matcher.is_stopped and not self._matcher.error)

    @property
    def error(self) -> str:
        """Why the grammar cannot go on, such as a limit of its parser."""
        return self._matcher.error if self._matcher else ""

    def push(self, token_id: int) -> None:
        self._recent = self._trimmed((*self._recent, token_id))
        if self._matcher:
            self._matcher.consume(token_id)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.copy()
        return other

    def masks(self, guesses: Sequence[int], parent: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Each node of a tree that needs a mask, and its bits. Node 0 is the newest token.

        A guess that is ruled out is never reached, and neither is anything after an end token.
        """
        children = defaultdict(list)
        for node in range(1, len(guesses)):
            if 0 <= guesses[node] < self._vocab_size and guesses[node] not in self._end_ids:
                children[parent[node]].append(node)
        scout = _Scout(self._matcher)
        todo: list[tuple[int, tuple[int, ...]]] = [(0, ())]
        while todo:
            node, path = todo.pop()
            bits = self._mask(scout.after(path), self._recent + path)
            if bits is not None:
                yield node, bits
            for child in children[node]:
                token = guesses[child]
                if bits is None or bits[token // 32] >> token % 32 & 1:
                    todo.append((child, (*path, token)))

    def _mask(self, matcher: Matcher | None, recent: tuple[int, ...]) -> np.ndarray | None:
        starts = (recent[-length:] for length in self._lengths)
        banned = [token for start in starts for token in self._banned_after.get(start, ())]
        if not matcher and not banned:
            return None
        bits = np.full(-(-self._vocab_size // 32), -1, np.int32)
        if matcher:
            allowed = matcher.mask()
            bits &= np.frombuffer(allowed, np.int32, len(bits)) & self._drawable if allowed else 0
        bits = without(bits, banned) if banned else bits
        if self._puts_off_end and (going_on := without(bits, list(self._end_ids))).any():
            return going_on
        return bits

    def _trimmed(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(token_ids[-self._lengths[-1] :]) if self._lengths else ()


def without(bits: np.ndarray, token_ids: Sequence[int]) -> np.ndarray:
    ids, bits = np.array(token_ids, np.int64), bits.copy()
    np.bitwise_and.at(bits, ids // 32, (~(1 << ids % 32)).astype(np.int32))
    return bits


class _Scout:
    """Walks a tree with one copy of a matcher. A copy costs more the longer the output is, and an
    error, which a guess must not cause in the original, lasts."""

    def __init__(self, original: Matcher | None) -> None:
        self._original = original
        self._copy: Matcher | None = None
        self._path: tuple[int, ...] = ()

    def after(self, path: tuple[int, ...]) -> Matcher | None:
        """Paths must come depth first."""
        if not path or not self._original:
            return self._original
        shared = min(len(self._path), len(path) - 1)
        if self._copy is None or not self._copy.roll_back(len(self._path) - shared):
            self._copy, shared = self._original.copy(), 0
        self._copy.consume(*path[shared:])
        self._path = path
        return self._copy
