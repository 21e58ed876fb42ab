"""Finds stop strings in text that arrives in pieces, and stop sequences in its tokens."""

from collections.abc import Sequence
from functools import lru_cache


class StopMatcher:
    """Holds back text that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ended it, if one did.

        The stop that is complete first wins, then the longest, so the result does not depend on
        where the text was cut into pieces.
        """
        if not self._stops:
            return piece, None
        text = self._held + piece
        starts = ((s, text.find(s, max(0, len(self._held) + 1 - len(s)))) for s in self._stops)
        found = [(at + len(s), at, s) for s, at in starts if at >= 0 and may_stop]
        if found:
            end, start, stop = min(found)
            self._held = ""
            return text[: end if self._include_stop else start], stop
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class TokenStops:
    """Knows where in the text each of the latest tokens began."""

    def __init__(self, stops: Sequence[tuple[int, ...]]) -> None:
        self._stops, self._starts = _with_starts(tuple(stops))
        self._longest = max(map(len, stops))
        self._ids: tuple[int, ...] = ()
        self._offsets: tuple[int, ...] = ()

    def push(self, token_id: int, offset: int) -> tuple[list[int], int] | None:
        """The longest stop that this token completes, and where its text begins."""
        self._ids = (*self._ids, token_id)[-self._longest :]
        self._offsets = (*self._offsets, offset)[-self._longest :]
        for at, start in enumerate(self._offsets):
            if self._ids[at:] in self._stops:
                return list(self._ids[at:]), start
        return None

    @property
    def held_from(self) -> int | None:
        """Where text begins that could turn out to be a stop's."""
        for at, start in enumerate(self._offsets):
            if self._ids[at:] in self._starts:
                return start
        return None


@lru_cache(maxsize=1)  # for the `n` outputs of a request
def _with_starts(stops: tuple[tuple[int, ...], ...]) -> tuple[frozenset[tuple[int, ...]], ...]:
    return frozenset(stops), frozenset(stop[:n] for stop in stops for n in range(1, len(stop)))


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
