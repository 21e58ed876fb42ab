"""The waiting and running queues: admission to slots, preemption, and the forks of beams."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from jaxllm.cache.manager import Allocation, KVCacheManager
from jaxllm.lora.slots import LoraSlots
from jaxllm.scheduler.fair_queue import FairQueue, foreseen_length
from jaxllm.scheduler.plan import Limits, StepPlan
from jaxllm.scheduler.sequence import BeamChoice, Sequence

# One more sequence adds little speed to a batch of this size, so it is not worth a preemption.
_FULL_BATCH = 256


@dataclass
class _Drain:
    """Makes room in the LoRA bank: an adapter takes no new requests, so its slot comes free.

    Those that were queued already may still pass, or adapters would take turns one request at a
    time. Unless they are of the waiter's own call, that is at most one batch of them.
    """

    waiter: Sequence  # which needs the LoRA slot
    last_to_pass: int  # an arrival
    num_passes: int  # that are left
    digest: bytes | None

    def lets_pass(self, sequence: Sequence) -> bool:
        if sequence.is_beam and not sequence.is_fresh:  # its search may hold the LoRA slot
            return True
        is_own = sequence.request.caller == self.waiter.request.caller
        return sequence.arrival <= self.last_to_pass and (is_own or self.num_passes > 0)


class SlotManager:
    def __init__(self, limits: Limits, cache: KVCacheManager) -> None:
        self.waiting = FairQueue(limits)
        self.running: dict[Sequence, None] = {}  # oldest first
        self.num_preemptions = 0
        self._limits = limits
        self._cache = cache
        self._adapters = LoraSlots(limits.max_loras)
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._promised_slots: dict[Sequence, int] = {}  # to the beams that a prompt will become
        self._admissions = itertools.count(1)
        self._num_arrivals = 0
        self._drain: _Drain | None = None
        self._last_drains = Counter[int]()  # by key, the number of its latest
        self._growth: int | None = None  # pages that running sequences will add; cached for a step

    def add(self, sequence: Sequence) -> None:
        self._num_arrivals += 1
        sequence.arrival = self._num_arrivals
        self.waiting.add(sequence)

    def begin_step(self) -> None:
        """Preempts those who hold more than their share, if the next in line has no room."""
        self._growth = None
        while self.waiting and (victim := self._victim()) and not next(self.admissible(), None):
            self.preempt(victim)
            self.waiting.end_turn(victim)
            self._growth = None

    def admissible(self) -> Iterator[tuple[Sequence, Allocation]]:
        """Yields, in order, each waiting sequence that could start if it were the next one."""
        slots = len(self._free_slots) - sum(self._promised_slots.values())
        for sequence in self._in_admission_order() if slots > 0 else ():
            slots -= sequence.request.beam_width if sequence.is_fresh else 1
            if slots < 0:
                return
            if self._cache.must_wait(sequence):  # no later sequence gets its slot
                continue
            allocation = self._cache.plan_allocation(sequence, self._spare(sequence))
            if self._cache.must_wait(sequence):  # that search may have found a hit to wait for
                continue
            if not allocation:
                return
            yield sequence, allocation

    def admit(self, sequence: Sequence, allocation: Allocation, plan: StepPlan) -> None:
        sequence.next_chunk_start = allocation.num_skipped * self._limits.page_size
        self.waiting.discard(sequence, len(sequence.token_ids) - sequence.next_chunk_start)
        if (drain := self._drain) and drain.waiter is sequence:
            self._drain = None
        elif drain and self._is_in_way(sequence, drain):
            drain.num_passes -= 1
        self._assign_slot(sequence, next(self._admissions))
        sequence.adapter = self._adapters.take(sequence.request.prompt.lora, plan)
        sequence.max_tokens_in_flight, sequence.is_withdrawn = 0, False
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.next_chunk_start
        if sequence.is_beam and sequence.is_fresh:
            self._promised_slots[sequence] = sequence.request.beam_width - 1
        if self._growth is not None:
            self._growth += self._pages_to_come(sequence)
        self._cache.start(sequence, allocation)

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's KV pages, slot and LoRA slot. Finishing, aborting, failing and
        preemption all come through here.

        A step in flight may still write to its pages. That is harmless: the writes lie beyond what
        the prefix cache holds, and the device runs that step before any that reuses the pages.
        """
        if not sequence.is_running:
            self.waiting.discard(sequence)
            if self._drain and self._drain.waiter is sequence:
                self._drain = None
        else:
            del self.running[sequence]
            self.waiting.note_end(sequence)
            self._cache.free(sequence)
            if self._cache.states:
                self._cache.states.free(sequence)
            self._adapters.release(sequence.adapter)
            self._free_slots.append(sequence.slot)
            self._promised_slots.pop(sequence, None)
            sequence.admission = 0

    def preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self.requeue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Frees a sequence's KV, which is computed again when it is next admitted."""
        self.release(sequence)
        if not sequence.is_parked:  # a parked beam's work is done; its children are recomputed
            self.waiting.add(sequence, has_run=True)

    def fork(self, beams: list[Sequence], choices: list[BeamChoice]) -> list[Sequence]:
        """Replaces a search's beams with a child for each choice, which shares its parent's pages.

        A child that gets no slot, or whose parent was preempted, is recomputed from its tokens.
        """
        children = [beams[c.parent].continued(c.token, c.score, i) for i, c in enumerate(choices)]
        room = len(self._free_slots) + sum(beam.is_running for beam in beams)
        heirs = [(child, beams[child.parent]) for child in children]
        heirs = [(child, parent) for child, parent in heirs if parent.is_running][:room]
        for child, parent in heirs:
            self._cache.inherit(child, parent)
            self._adapters.share(child.adapter)
            child.admission = parent.admission  # so that it keeps its age
        for beam in reversed(beams):  # so that child i gets beam i's slot, as in a `PredictedFork`
            self.release(beam)
        for child in children:
            if child.is_running:
                self._assign_slot(child, child.admission)
            else:
                self.waiting.add(child, has_run=True)
        self.running = dict.fromkeys(sorted(self.running, key=attrgetter("admission")))
        return children

    def _spare(self, newcomer: Sequence) -> int:
        """Counts the pages that must stay free, for the running sequences to grow into."""
        # A beam that waits holds up the rest of its search, which has pages already.
        if len(self.running) < _FULL_BATCH or (newcomer.is_beam and not newcomer.is_fresh):
            return len(self.running) * self._cache.num_tables
        if self._growth is None:
            self._growth = sum(map(self._pages_to_come, self.running))
        return self._growth + self._pages_to_come(newcomer)

    def _pages_to_come(self, sequence: Sequence) -> int:
        width = sequence.request.beam_width if sequence.is_beam and sequence.is_fresh else 1
        return width * self._cache.pages_to_grow(len(sequence.token_ids), foreseen_length(sequence))

    def _assign_slot(self, sequence: Sequence, admission: int) -> None:
        self.running[sequence] = None
        sequence.admission, sequence.slot = admission, self._free_slots.pop()
        self.waiting.note_start(sequence)

    def _victim(self) -> Sequence | None:
        ready = (each for each in self._in_admission_order() if not self._cache.must_wait(each))
        newcomer = next(ready, None)
        return self.waiting.victim_for(newcomer) if newcomer else None

    def _in_admission_order(self) -> Iterator[Sequence]:
        """Yields waiting sequences in the queue's order. One that waits for its grammar or for a
        LoRA slot does not block the others."""
        adapters, drain = self._adapters, self._drain
        if drain and adapters.has_room_for(drain.waiter.request.prompt.lora):
            yield drain.waiter  # first, since others are held back for it
        elif drain and not adapters.is_loaded(drain.digest):
            drain.digest = adapters.least_held()
        for sequence in self.waiting:
            if sequence.awaits_grammar or (drain and sequence is drain.waiter):
                continue
            if adapters.has_room_for(sequence.request.prompt.lora):
                if not (drain and self._is_in_way(sequence, drain)) or drain.lets_pass(sequence):
                    yield sequence
            elif drain is None:
                drain = self._drain = self._next_drain()

    def _next_drain(self) -> _Drain:
        """The keys that need a LoRA slot take turns, each with the first of its own to need one."""
        adapters, firsts = self._adapters, dict[int, Sequence]()
        for sequence in self.waiting:
            if not (sequence.awaits_grammar or adapters.has_room_for(sequence.request.prompt.lora)):
                firsts.setdefault(sequence.request.caller.key, sequence)
        key = min(firsts, key=self._last_drains.__getitem__)
        self._last_drains[key] = max(self._last_drains.values(), default=0) + 1
        passes = self._num_arrivals, self._limits.max_num_seqs
        return _Drain(firsts[key], *passes, adapters.least_held())

    def _is_in_way(self, sequence: Sequence, drain: _Drain) -> bool:
        """Whether it would keep the LoRA slot that is being drained, or take it once it is free."""
        if not (lora := sequence.request.prompt.lora):
            return False
        return lora.digest == drain.digest or not self._adapters.is_loaded(lora.digest)
