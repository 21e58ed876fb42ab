"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back text that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ended it, if one did.

        The stop that is complete first wins, then the longest, so the result does not depend on
        where the text was cut into pieces.
        """
        if not self._stops:
            return piece, None
        text = self._held + piece
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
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


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
