"""Allocates the recurrent layers' states, and chooses where to keep snapshots of them.

A running sequence has one state. KV can be reused up to any page, but a state cannot be wound back,
so a prefix hit ends at a snapshot. Those take whatever states no sequence needs.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxllm.cache.page_pool import PageKey, PagePool
from jaxllm.scheduler.plan import NULL_PAGE, Limits, StateColumn, StepPlan
from jaxllm.scheduler.sequence import Sequence

# A chat's next turn may part from a prompt this far before its end, where the answer was opened.
_OPENING_TOKENS = 16
_SHARE_FOR_GUESSES = 1 / 8  # of the pool
# Why a snapshot is wanted, in the order in which they get states.
_FORK, _ANSWER, _GUESS = range(3)


class _Wish(NamedTuple):
    reason: int
    sequence: Sequence
    page: int


class StateManager:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_states, _SHARE_FOR_GUESSES)
        self._hits = [0] * (limits.num_states + 1)  # on each state, since it became a snapshot
        self._limits, self._prefix_caching = limits, prefix_caching
        self._step = 1
        self._sources: list[int] = []  # which this step reads, so none of its rows may write them
        self._wishes: list[_Wish] = []
        self._coming: dict[PageKey, _Wish] = {}  # the wishes of this step's chunks
        self._stored: list[tuple[int, PageKey, bool]] = []  # by them, and whether as a guess

    def begin_step(self) -> None:
        """Rows of one step run side by side, so only later steps can use a step's snapshots."""
        for state, key, is_guess in self._stored:
            self.pool.cache_page(state, key)
            self.pool.release([state], is_guess)
        self.pool.release(self._sources)
        self._step, self._sources, self._stored = self._step + 1, [], []

    def is_waiting(self, sequence: Sequence) -> bool:
        return sequence.waits_in_step == self._step

    def find(self, sequence: Sequence, num_pages: int, with_host: bool) -> int:
        """Returns the longest prefix, of at most this many pages, that ends at a snapshot. If this
        step is to store a later one, the sequence `is_waiting`."""
        for count in range(num_pages, 0, -1):
            if self.pool.find([key := self._key(sequence, count - 1)], with_host):
                return count
            if key in self._coming:
                sequence.waits_in_step = self._step
                break
        return 0

    def snapshot_keys(self, sequence: Sequence, num_pages: int) -> list[PageKey]:
        return [self._key(sequence, num_pages - 1)] if num_pages else []

    def snapshot(self, sequence: Sequence, num_pages: int) -> list[int]:
        """Lists the state after this many pages, if any. One on the host is the null page."""
        return self.pool.find(self.snapshot_keys(sequence, num_pages), with_host=True)

    def has_room_for(self, sequence: Sequence, num_skipped: int) -> bool:
        return self.pool.num_free > self.pool.count_idle(self.snapshot(sequence, num_skipped))

    def start(self, sequence: Sequence, num_skipped: int) -> None:
        self.pool.share(source := self.snapshot(sequence, num_skipped))
        self._sources += source
        [sequence.state], [sequence.source_state] = self.pool.allocate(1), source or [NULL_PAGE]
        sequence.num_planned_snapshots = num_skipped
        self._hits[sequence.source_state] += 1
        # A long answer must not push out its own prompt's snapshots. The one that it starts from
        # is outdated by those, unless others start there too.
        is_shared, matched = bool(source) and self._hits[source[0]] > 1, sequence.forks[1]
        counts = {
            num_skipped * is_shared,
            matched * (matched > num_skipped),
            *self._prompt_ends(sequence),
        }
        kept = sorted(counts - {0}) if self._prefix_caching else ()
        sequence.protected = [self._key(sequence, count - 1) for count in kept]
        self.pool.protected.update(sequence.protected)

    def inherit(self, child: Sequence, parent: Sequence) -> None:
        self.pool.share([parent.state])
        child.state = child.source_state = parent.state
        self.pool.protected.update(child.protected)

    def must_copy(self, beam: Sequence) -> bool:
        return self.pool.is_shared(beam.state)

    def copy(self, beam: Sequence) -> None:
        """Gives a beam a state of its own. Its row reads the shared one, and writes that."""
        self._sources.append(beam.state)
        [beam.state] = self.pool.allocate(1)

    def free(self, sequence: Sequence) -> None:
        self.pool.release([sequence.state, *sequence.snapshots.values()])
        if sequence.last_snapshot:  # the one that was to replace it may not have been stored
            self.pool.reorder(sequence.last_snapshot, is_wanted=True)
        sequence.snapshots.clear()
        for key in sequence.protected:
            self.pool.reorder(key, is_wanted=True)
            self.pool.protected[key] -= 1
            if not self.pool.protected[key]:
                del self.pool.protected[key]

    def plan_chunk(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        self._edit(plan, sequence, StateColumn.OWN, sequence.state)
        self._edit(plan, sequence, StateColumn.SOURCE, sequence.source_state)
        self._edit(plan, sequence, StateColumn.DEFERS, sequence.has_grammar)
        sequence.source_state = sequence.state
        for page in self._new_pages(sequence, end):
            wish = _Wish(self._reason(sequence, page + 1), sequence, page)
            if wish.reason < 0 or self._coming.setdefault(self._key(sequence, page), wish) != wish:
                self._edit(plan, sequence, StateColumn.SNAPSHOTS + page, NULL_PAGE)
            else:
                self._wishes.append(wish)

    def plan_decode(self, sequence: Sequence, num_nodes: int, plan: StepPlan) -> None:
        """Call it once the row's tokens count as in flight."""
        if num_nodes > 1 or sequence.has_grammar:
            plan.deferred.add(sequence.slot)
        end = len(sequence.token_ids) - 1 + sequence.max_tokens_in_flight
        self._wishes += (_Wish(_ANSWER, sequence, page) for page in self._new_pages(sequence, end))

    def end_step(self, num_running: int, plan: StepPlan) -> None:
        """Gives states to the step's snapshots, last, so that none keeps a sequence waiting."""
        room = self.pool.num_free - (self._limits.max_num_seqs - num_running)
        guesses = _SHARE_FOR_GUESSES * self._limits.num_states
        for reason, sequence, page in sorted(self._wishes, key=lambda w: (w.reason, -w.page)):
            state, guesses = NULL_PAGE, guesses - (reason == _GUESS)
            is_wanted = self._prefix_caching and room > 0 and guesses >= 0
            if is_wanted and (reason == _FORK or self.pool.has_unprotected):
                if reason == _ANSWER and sequence.last_snapshot:  # a full pool reuses that one
                    self.pool.reorder(sequence.last_snapshot, is_wanted=False)
                [state], room = self.pool.allocate(1), room - 1
                self._hits[state] = 0
                if reason == _ANSWER:
                    sequence.snapshots[page] = state
                else:
                    self._stored.append((state, self._key(sequence, page), reason == _GUESS))
            self._edit(plan, sequence, StateColumn.SNAPSHOTS + page, state)
        self._wishes, self._coming = [], {}

    def cache_snapshots(self, sequence: Sequence, num_pages: int) -> None:
        """Caches what decodes have stored within these pages."""
        for page in sorted(page for page in sequence.snapshots if page < num_pages):
            state, key = sequence.snapshots.pop(page), self._key(sequence, page)
            self.pool.cache_page(state, key)
            self.pool.release([state])
            sequence.last_snapshot = key

    def _prompt_ends(self, sequence: Sequence) -> set[int]:
        """Returns, in pages, where other outputs and next turns part from a prompt."""
        size, length = self._limits.page_size, sequence.prompt_length
        return {max(0, length - back) // size for back in (0, 1, _OPENING_TOKENS)}

    def _reason(self, sequence: Sequence, count: int) -> int:
        """Says why a chunk should store the state after this many pages, or returns -1.

        Nothing shows where a first request's prompt stops being shared. So it also gets snapshots
        1, 2, 4, 8 and more pages before its end, and a second one recomputes at most as much again
        as it has of its own.
        """
        if not self._prefix_caching:
            return -1
        size, length = self._limits.page_size, sequence.prompt_length
        if count in (
            sequence.forks[1],
            (len(sequence.token_ids) - 1) // size,
            *self._prompt_ends(sequence),
        ):
            return _FORK
        behind = length // size - count
        is_opening = 0 < behind * size <= _OPENING_TOKENS
        return _GUESS if is_opening or (behind > 0 and behind.bit_count() == 1) else -1

    def _new_pages(self, sequence: Sequence, end: int) -> Iterator[int]:
        """Yields the pages that end within this many tokens, each once."""
        last = min(end, self._limits.max_model_len + 1) // self._limits.page_size
        yield from range(sequence.num_planned_snapshots, last)
        sequence.num_planned_snapshots = max(sequence.num_planned_snapshots, last)

    def _key(self, sequence: Sequence, page: int) -> PageKey:
        return 0, sequence.page_hash(page, self._limits.page_size)

    def _edit(self, plan: StepPlan, sequence: Sequence, column: int, value: int) -> None:
        plan.page_edits.append((len(self._limits.windows), sequence.slot, int(column), int(value)))
