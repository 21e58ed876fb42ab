"""Orders the waiting sequences, so that no caller starves another.

- API keys come first: the one whose running sequences hold the least goes next.
- Within a key, a lower `priority` goes first.
- Calls of one priority take turns, in their order of arrival. One that is *crowding* waits.

A sequence's *load* is its share of the slots or of the KV pool, whichever is larger.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from jaxllm.scheduler.plan import Limits
from jaxllm.scheduler.sequence import Sequence

# A turn starts this many sequences, or a step's worth of prefill. Smaller turns would scatter the
# outputs of one prompt, which are cheaper together.
_TURN = 16
_MOST_FORESEEN_TOKENS = 1024  # of a sequence's growth, since `max_tokens` is often just a bound
_LOOKAHEAD = 1024  # sequences of each call that are searched for one that can start
_BEFORE_ALL = -(2**64)  # a priority


class _Call(NamedTuple):
    """Names the sequences of one call that have one priority."""

    key: int
    priority: int
    number: int

    @classmethod
    def of(cls, sequence: Sequence) -> "_Call":
        request = sequence.request
        return cls(request.caller.key, request.params.priority, request.caller.call)

    @classmethod
    def of_waiting(cls, sequence: Sequence) -> "_Call":
        """A beam that waits holds up the rest of its search, so it goes first in its key."""
        call = cls.of(sequence)
        return cls(call.key, _BEFORE_ALL, 0) if sequence.is_beam and not sequence.is_fresh else call


@dataclass
class _Line:
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    spent: float = 0.0  # of its turn


def foreseen_length(sequence: Sequence) -> int:
    return min(sequence.max_length, len(sequence.token_ids) + _MOST_FORESEEN_TOKENS)


class FairQueue:
    """Holds the waiting sequences, and iterates over them in the order in which they may start."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lines: dict[tuple[int, int], OrderedDict[_Call, _Line]] = {}  # by key and priority
        self._priorities: dict[int, list[int]] = {}  # by key, those that have lines, in order
        self._running: dict[_Call, dict[Sequence, int]] = {}  # their loads, oldest first
        self._key_loads = Counter[int]()
        self._last_started = Counter[int]()  # by key, the number of that admission
        self._num_waiting = self._num_running = 0

    def __len__(self) -> int:
        return self._num_waiting

    def __iter__(self) -> Iterator[Sequence]:
        for key in sorted(self._priorities, key=self._rank):
            for priority in self._priorities[key]:
                crowding = []
                for call, line in self._lines[key, priority].items():
                    if self._is_crowding(call):
                        crowding.append(line)
                    else:
                        yield from islice(line.waiting, _LOOKAHEAD)
                for line in crowding:
                    yield from islice(line.waiting, _LOOKAHEAD)

    def add(self, sequence: Sequence, has_run: bool = False) -> None:
        """One that `has_run` goes first in its call. So does that call, unless it waits already."""
        call, self._num_waiting = _Call.of_waiting(sequence), self._num_waiting + 1
        if not (lines := self._lines.setdefault(call[:2], OrderedDict())):
            insort(self._priorities.setdefault(call.key, []), call.priority)
        if call not in lines:
            lines[call] = _Line()
            lines.move_to_end(call, last=not has_run)
        lines[call].waiting[sequence] = None
        lines[call].waiting.move_to_end(sequence, last=not has_run)

    def discard(self, sequence: Sequence, num_to_prefill: int | None = None) -> None:
        """Removes a sequence if it waits. With `num_to_prefill`, that counts in its call's turn."""
        call = _Call.of_waiting(sequence)
        lines = self._lines.get(call[:2])
        if not (lines and (line := lines.get(call)) and sequence in line.waiting):
            return
        del line.waiting[sequence]
        self._num_waiting -= 1
        if num_to_prefill is not None:
            line.spent += max(1 / _TURN, num_to_prefill / self._limits.max_num_batched_tokens)
        if not line.waiting:
            del lines[call]
        elif line.spent >= 1:
            self.end_turn(sequence)
        if not lines:
            priorities = self._priorities[call.key]
            del self._lines[call[:2]], priorities[bisect_left(priorities, call.priority)]
            if not priorities:
                del self._priorities[call.key]

    def end_turn(self, sequence: Sequence) -> None:
        """Sends a sequence's call, if it waits, behind the others of its key and priority."""
        call = _Call.of_waiting(sequence)
        if call in (lines := self._lines.get(call[:2], OrderedDict())):
            lines[call].spent = 0.0
            lines.move_to_end(call)

    def note_start(self, sequence: Sequence) -> None:
        call, load = _Call.of(sequence), self._load(sequence)
        self._running.setdefault(call, {})[sequence] = load
        self._key_loads[call.key] += load
        self._last_started[call.key] = sequence.admission
        self._num_running += 1

    def note_end(self, sequence: Sequence) -> None:
        call = _Call.of(sequence)
        self._key_loads[call.key] -= self._running[call].pop(sequence)
        self._num_running -= 1
        if not self._running[call]:
            del self._running[call]

    def victim_for(self, newcomer: Sequence) -> Sequence | None:
        """Returns a running sequence that should give way, of another key or of a crowding call.

        Its side must keep at least the load that the newcomer's will have. So no two sequences can
        go on preempting each other.
        """
        own, running = _Call.of(newcomer), self._running
        needed = self._load(newcomer) * (newcomer.request.beam_width if newcomer.is_fresh else 1)
        key, load = max(self._key_loads.items(), key=lambda item: item[1], default=(own.key, 0))
        if (excess := load - self._key_loads[own.key] - needed) > 0:
            calls = (call for call in running if call.key == key)
            call = max(calls, key=lambda call: (call.priority, len(running[call])))
            if victim := self._youngest(call, excess):
                return victim
        for call, loads in running.items():
            is_rival = len(loads) > 1 and call.key == own.key and call.priority >= own.priority
            if is_rival and call != own and self._is_crowding(call):
                excess = sum(loads.values()) - sum(running.get(own, {}).values()) - needed
                if victim := self._youngest(call, excess):
                    return victim
        return None

    def _youngest(self, call: _Call, most_load: int) -> Sequence | None:
        """Of beams, only a parked one can give way. Any other would come back first."""
        sequence, load = next(reversed(self._running[call].items()))
        can_wait = not sequence.is_beam or (sequence.is_parked and not sequence.awaits_grammar)
        return sequence if can_wait and load <= most_load else None

    def _is_crowding(self, call: _Call) -> bool:
        """Whether a call runs more sequences than a turn starts, or than all the others do."""
        return len(self._running.get(call, ())) > max(1, min(_TURN, self._num_running // 2))

    def _rank(self, key: int) -> tuple[int, ...]:
        return self._key_loads[key], self._last_started[key], key

    def _load(self, sequence: Sequence) -> int:
        """Counts in units such that all slots, and all pages, are `num_pages * max_num_seqs`."""
        limits = self._limits
        pages = limits.pages_to_hold(foreseen_length(sequence))
        return max(limits.num_pages, pages * limits.max_num_seqs)
