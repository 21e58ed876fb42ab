"""Builds an output's text from its tokens, and holds back whatever could still become a stop."""

import copy
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Self

from jaxllm.sampling_params import stop_strings
from jaxllm.scheduler.request import Request
from jaxllm.tokenizer.detokenizer import Detokenizer
from jaxllm.tokenizer.tokenizer import Tokenizer

_PROMPT_CONTEXT = 12  # tokens of the prompt that can affect how the first new one reads
_as_set = lru_cache(maxsize=1)(frozenset[int])  # for the `n` outputs of a request


class TextWriter:
    """Detokenises one output. With no tokenizer it writes nothing, but still finds token stops."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        params = request.params
        self._keeps_stop = params.include_stop_str_in_output
        self._stop_strings = strings = stop_strings(params)
        self._stops = StopMatcher(strings, self._keeps_stop) if strings else None
        sequences = [tuple(stop) for stop in params.stop or () if not isinstance(stop, str)]
        self._token_stops = TokenStops(sequences) if sequences else None
        self._skipped: Mapping[int, str] = {}  # tokens that are left out of the text, unless kept
        self._kept = _as_set(params.keep_special_tokens or ())
        self._detokenizer = None
        if tokenizer:
            if params.skip_special_tokens:
                self._skipped = tokenizer.special_spellings
            size, skipped, kept = tokenizer.num_ids, self._skipped, self._kept
            latest = reversed(request.prompt.shown_ids)
            shown = (i for i in latest if i < size and (i not in skipped or i in kept))
            context = list(islice(shown, _PROMPT_CONTEXT))[::-1]
            self._detokenizer = Detokenizer(tokenizer, context)
        self._pieces: list[str] = []  # what `take` has not given out yet
        self._num_taken = self._num_decoded = 0  # characters

    def write(self, token_id: int, may_stop: bool, is_shown: bool) -> str | list[int] | None:
        """Appends a token's text. Returns the stop that it completes; the text then ends there."""
        match = self._token_stops and self._token_stops.push(token_id, self._num_decoded)
        is_hidden = token_id in self._skipped and token_id not in self._kept
        if is_shown and self._detokenizer and not is_hidden:
            stop = self._show(self._detokenizer.push(token_id), may_stop)
            if stop is not None:
                return stop
        elif is_shown and is_hidden and may_stop and self._skipped[token_id] in self._stop_strings:
            self.close(may_stop=False)
            return self._skipped[token_id]
        if not (match and may_stop):
            return None
        self.close(may_stop=False)
        if not self._keeps_stop:
            self._pieces = ["".join(self._pieces)[: match[1] - self._num_taken]]
        return match[0]

    def close(self, may_stop: bool) -> str | None:
        """Releases held-back text. An unfinished character can still complete a stop string."""
        stop = self._show(self._detokenizer.flush(), may_stop) if self._detokenizer else None
        if self._stops:
            self._pieces.append(self._stops.flush())
        return stop

    def take(self, is_final: bool) -> str:
        new, self._pieces, stops = "".join(self._pieces), [], self._token_stops
        if stops and not (is_final or self._keeps_stop) and stops.held_from is not None:
            end = stops.held_from - self._num_taken
            new, self._pieces = new[:end], [new[end:]]
        self._num_taken += len(new)
        return new

    def fork(self) -> Self:
        other = copy.copy(self)
        other._stops, other._token_stops = copy.copy(self._stops), copy.copy(self._token_stops)
        other._detokenizer, other._pieces = copy.copy(self._detokenizer), ["".join(self._pieces)]
        return other

    def _show(self, text: str, may_stop: bool) -> str | None:
        self._num_decoded += len(text)
        stop = None
        if self._stops:
            text, stop = self._stops.push(text, may_stop)
        self._pieces.append(text)
        return stop


class StopMatcher:
    """Holds back text that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to show, and the stop string that ended it, if one did.

        The stop that is complete first wins, then the longest, so the result does not depend on
        where the text was cut into pieces.
        """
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
    """Keeps the latest tokens that could begin a stop, and where each began in the text."""

    def __init__(self, stops: Sequence[tuple[int, ...]]) -> None:
        self._stops = sorted(stops)
        self._ids: tuple[int, ...] = ()
        self._offsets: tuple[int, ...] = ()

    def push(self, token_id: int, offset: int) -> tuple[list[int], int] | None:
        """Returns the longest stop that this token completes, and where its text begins."""
        ids, offsets = (*self._ids, token_id), (*self._offsets, offset)
        start = next(at for at in range(len(ids) + 1) if self._is_start(ids[at:]))
        self._ids, self._offsets = ids[start:], offsets[start:]
        found = (s for s in self._stops if s[-1] == token_id and s == ids[-len(s) :])
        stop = max(found, key=len, default=None)
        return None if stop is None else (list(stop), offsets[-len(stop)])

    @property
    def held_from(self) -> int | None:
        """The offset from which text is held back, since it could turn out to be a stop."""
        return self._offsets[0] if self._offsets else None

    def _is_start(self, ids: tuple[int, ...]) -> bool:
        """Whether `ids` begins a longer stop. Such a stop would be the next in sorted order."""
        at = bisect_right(self._stops, ids)
        return at < len(self._stops) and self._stops[at][: len(ids)] == ids


def _start_of_partial(text: str, stop: str) -> int:
    """Returns the start of the longest suffix of `text` that is a prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
