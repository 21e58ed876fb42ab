"""Continuous batching: spends each step's token budget on decodes, then on chunked prefill.

A step is planned while the one before is still on the device. So the scheduler knows only an
upper bound on a decoding sequence's length, and reserves pages for that. In a pipeline, a sequence
sits out while it has a row in flight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxllm.cache.manager import KVCacheManager
from jaxllm.cache.shared_prefixes import SharedPrefixFinder
from jaxllm.scheduler.plan import (
    MOST_MULTI_STEP_ROWS,
    MOST_PROPOSING_ROWS,
    NO_ADAPTER,
    Chunk,
    ExpertsRequest,
    HostLimits,
    Limits,
    LogitsRequest,
    SlotSetup,
    StepPlan,
)
from jaxllm.scheduler.predicted_forks import ForkPredictor
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.slots import SlotManager
from jaxllm.speculative.tree_size import TreeSizer

# A newcomer waits for the launches in flight. So after one has joined, this many run a single step.
_SINGLE_STEPS_AFTER_ARRIVAL = 32
_FEWEST_MULTI_STEP_TOKENS = 16  # a shorter output loses more by the steps after its end


@dataclass(slots=True)
class ScheduledSequence:
    """Maps a row of a step's result to its sequence."""

    sequence: Sequence
    admission: int
    num_nodes: int
    most_tokens: int  # that the row can give

    @property
    def is_valid(self) -> bool:
        """False if the sequence ended or was preempted while the step ran, or if the row was
        withdrawn."""
        return self.admission == self.sequence.admission


class Step(NamedTuple):
    plan: StepPlan
    scheduled_sequences: list[ScheduledSequence]
    logits_owners: list[Sequence]  # for each of the plan's `logits_requests`
    masked: list[ScheduledSequence]  # those whose rows need masks
    experts_owners: list[Sequence]  # for each of the plan's `experts_requests`


class Scheduler:
    def __init__(
        self, limits: Limits, sizer: TreeSizer, prefix_caching: bool, host: HostLimits | None = None
    ) -> None:
        self._cache = KVCacheManager(limits, prefix_caching, host)
        self.pool, self.states, self.host = self._cache.pool, self._cache.states, self._cache.host
        self.slots = SlotManager(limits, self._cache)
        self._shared_prefixes = SharedPrefixFinder(limits, self.pool)
        self._forks = ForkPredictor(limits, self._cache)
        self._limits = limits
        self._sizer = sizer
        self._num_idle_steps = 0  # in a row
        self._num_single_steps = 0  # that are still to come

    def schedule(self) -> Step:
        """Plans the next step. The caller must run it, since the prefix cache already lists the
        pages that it will fill."""
        if self.states:
            self.states.begin_step()
        if self.host:
            self.host.begin_step()
        self.slots.begin_step()
        slots, batch = self.slots, self._next_batch()
        tree_size = self._choose_tree_size(len(batch))
        step, sizes = Step(StepPlan(drafts=tree_size > 1), [], [], [], []), {}
        if tree_size > 1:
            drafted = [sequence for sequence in batch if sequence.has_drafts]
            sizes = dict(zip(drafted, self._sizer.share(tree_size, drafted), strict=True))
        preemptions_before = slots.num_preemptions
        withdrawn = []
        for sequence in batch:
            if sequence.is_running and sequence.next_chunk_start is None:
                if self._limits.short_context and self._outgrows_short_context(sequence):
                    self._recompute_as_long(sequence)
                elif sequence.is_withdrawn:
                    withdrawn.append(sequence)
                elif not sequence.is_beam:
                    self._plan_decode(sequence, sizes.get(sequence, 1), step)
                elif not sequence.is_parked:
                    self._plan_beam(sequence, step)
        for sequence in withdrawn:  # their rows come after those of the decodes
            if sequence.is_running and not sequence.awaits_grammar:
                self._plan_withdrawn(sequence, step)

        budget = self._limits.max_num_batched_tokens - len(step.plan.chunks)
        budget -= sum(step.plan.decodes.values())
        if budget and (prefilling := self._sequence_in_prefill()):
            budget -= self._plan_prefill(prefilling, budget, step)
        while budget and slots.waiting and slots.num_preemptions == preemptions_before:
            if self._sequence_in_prefill() or not (next_up := next(slots.admissible(), None)):
                break
            sequence, allocation = next_up
            if allocation.needs_restore:
                self._cache.restore(sequence, allocation)
                continue
            slots.admit(sequence, allocation, step.plan)
            self._set_up(sequence, step.plan)
            budget -= self._plan_prefill(sequence, budget, step)
        if self._limits.predicts_forks:
            self._forks.plan(step.plan, budget, step.logits_owners)
        if step.plan.drafts and self._limits.lookahead:
            self._reserve_lookahead(step)
        if self._limits.steps_a_launch > 1:
            self._plan_more_steps(step)
        if self.states:
            self.states.end_step(len(slots.running), step.plan)
        step.plan.shared_prefixes = self._shared_prefixes.find(step.plan, slots.running)
        self._unblock_beams(step.plan)
        step.plan.host_moves = self.host.end_step() if self.host else None
        return step

    def confirm_forks(self, step: Step, predictions: list[list[list[int]]]) -> None:
        """Asks for the logits of the rows whose forks were predicted rightly. Call it between the
        step's halves, once the step before is committed."""
        for beam in self._forks.confirm(step.plan, predictions, self.slots.running):
            _request_logits("beam", beam, 0, [0], step)

    def reset_prefix_cache(self) -> None:
        self._cache.reset_prefix_cache()

    def requeue_all(self) -> None:
        """Frees the KV of every running sequence. They are recomputed in their order of age."""
        for sequence in list(reversed(self.slots.running)):
            self.slots.requeue(sequence)

    def advance(self, scheduled: ScheduledSequence, token_ids: list[int]) -> None:
        """Appends the tokens committed from a row, and caches the pages that they fill."""
        sequence = scheduled.sequence
        sequence.max_tokens_in_flight -= scheduled.most_tokens
        if scheduled.num_nodes > 1 or sequence.has_drafts:
            self._sizer.record(sequence, scheduled.num_nodes, max(0, len(token_ids) - 1))
        sequence.token_ids += token_ids
        with_kv = len(sequence.token_ids) - 1  # the newest has none yet
        if sequence.returns_experts:
            sequence.num_routed = max(sequence.num_routed, with_kv)
        if with_kv // self._limits.page_size > sequence.num_hashed_pages and scheduled.is_valid:
            self._cache.cache_full_pages(sequence, with_kv)
        if sequence.snapshots and self.states and scheduled.is_valid:
            self.states.cache_snapshots(sequence, with_kv // self._limits.page_size)

    def withdraw(self, scheduled: ScheduledSequence, plan: StepPlan) -> None:
        """Discards a row in flight whose grammar masks are late. Its sequence keeps its pages.

        The row writes only beyond the KV of the tokens that came before it, and to no state.
        """
        plan.deferred.discard(scheduled.sequence.slot)
        scheduled.admission = -1
        scheduled.sequence.max_tokens_in_flight -= scheduled.most_tokens
        scheduled.sequence.is_withdrawn = True

    def _next_batch(self) -> list[Sequence]:
        """Returns the running sequences that may be in this step. The stages of a pipeline are
        busiest if its batches are of one size."""
        running, num_stages = self.slots.running, self._limits.num_stages
        if num_stages == 1:
            return list(running)
        ready = [s for s in running if not (s.max_tokens_in_flight or s.is_parked)]
        decoding = [s for s in ready if not s.is_beam and s.next_chunk_start is None]
        num_decoding = len(decoding) + sum(s.max_tokens_in_flight > 0 for s in running)
        later = set(decoding[-(-num_decoding // num_stages) :])
        return [sequence for sequence in ready if sequence not in later]

    def _choose_tree_size(self, num_rows: int) -> int:
        if self._sizer.max_size == 1:
            return 1
        running = self.slots.running
        if self._cache.room < len(running):
            # Free the pages reserved for draft tokens. The step in flight may use them, but ends
            # before any step that reuses them starts. A pipeline needs them until the commit.
            for sequence in running:
                if not (in_flight := sequence.max_tokens_in_flight) or self._limits.num_stages == 1:
                    self._cache.free(sequence, len(sequence.token_ids) + in_flight)
        return self._sizer.choose(num_rows, self._ready_prefill_tokens())

    def _sequence_in_prefill(self) -> Sequence | None:
        youngest = next(reversed(self.slots.running), None)  # only the youngest can be
        return youngest if youngest and youngest.next_chunk_start is not None else None

    def _ready_prefill_tokens(self) -> int:
        """Estimates how many tokens could be prefilled now. Counting ends at the token budget."""
        begun = self._sequence_in_prefill()
        count = len(begun.token_ids) - (begun.next_chunk_start or 0) if begun else 0
        for sequence, allocation in self.slots.admissible():
            if count >= self._limits.max_num_batched_tokens:
                break
            count += len(sequence.token_ids) - allocation.num_skipped * self._limits.page_size
        return count

    def _outgrows_short_context(self, sequence: Sequence) -> bool:
        most = len(sequence.token_ids) + sequence.max_tokens_in_flight
        return most > sequence.longest_context(self._limits) < self._limits.max_model_len

    def _recompute_as_long(self, sequence: Sequence) -> None:
        """Waits until the sequence's length is known, since drafts in flight may be rejected."""
        if not sequence.max_tokens_in_flight and not sequence.awaits_grammar:
            self.slots.requeue(sequence)

    def _plan_decode(self, sequence: Sequence, tree_size: int, step: Step) -> None:
        length, limits = len(sequence.token_ids), self._limits
        in_flight = sequence.max_tokens_in_flight
        fewest = in_flight if self._sizer.max_size == 1 else 1  # drafts may be rejected
        if in_flight and length + fewest >= sequence.max_length:
            return  # the launch in flight is sure to finish it
        self._cache.free_outside_windows(sequence, length - 1, step.plan)
        latest_root = length - 1 + in_flight
        num_nodes = 1
        if tree_size > 1:
            # Draft tokens never preempt: they leave a free page for every other sequence.
            pages = sequence.num_pages + max(0, self._cache.room - len(self.slots.running) + 1)
            end = min(sequence.longest_context(limits), pages * limits.page_size)
            num_nodes = max(1, min(tree_size, end - latest_root))
        end = latest_root + num_nodes
        if end <= sequence.num_pages * limits.page_size or self._grow(sequence, end, step):
            step.plan.decodes[sequence.slot] = num_nodes
            self._add_result_row(sequence, num_nodes, 0, step)
            if self.states:
                self.states.plan_decode(sequence, num_nodes, step.plan)
            if sequence.returns_experts:  # those of tokens that turn out not to exist are dropped
                _request_experts(sequence, latest_root + self._sizer.most_tokens[num_nodes], step)

    def _reserve_lookahead(self, step: Step) -> None:
        """Gives the drafter pages after each row's last possible token, from those that are spare.
        A row that gets none has no tree in the next step."""
        cache, limits = self._cache, self._limits
        for row, scheduled in enumerate(step.scheduled_sequences):
            sequence = scheduled.sequence
            end = len(sequence.token_ids) - 1 + sequence.max_tokens_in_flight + limits.lookahead
            missing = max(0, cache.pages_for(end) - sequence.num_pages)
            has_room = missing <= max(0, cache.room - len(self.slots.running) + 1)
            fits = row < MOST_PROPOSING_ROWS and end <= limits.max_model_len
            sequence.has_drafts = has_room and fits
            if sequence.has_drafts:
                step.plan.proposing.add(sequence.slot)
                if missing:
                    cache.extend(sequence, missing, step.plan)

    def _plan_more_steps(self, step: Step) -> None:
        """Has the launch repeat a step that only decodes, if nothing needs the host in between."""
        plan, rows, cache = step.plan, step.scheduled_sequences, self._cache
        if plan.chunks and plan.decodes:
            self._num_single_steps = _SINGLE_STEPS_AFTER_ARRIVAL
        elif self._num_single_steps:
            self._num_single_steps -= 1
        if (
            self._num_single_steps
            or self.slots.waiting
            or not 0 < len(plan.decodes) == len(self.slots.running) <= MOST_MULTI_STEP_ROWS
            or (step.masked or plan.logits_requests or plan.experts_requests)
            or all(row.sequence.request.max_tokens < _FEWEST_MULTI_STEP_TOKENS for row in rows)
        ):
            return
        more, missing = self._limits.steps_a_launch - 1, []
        for sequence in (row.sequence for row in rows):
            end = len(sequence.token_ids) - 1 + sequence.max_tokens_in_flight + more
            if end > sequence.longest_context(self._limits) or sequence.adapter != NO_ADAPTER:
                return
            missing.append(max(0, cache.pages_for(end) - sequence.num_pages))
        if sum(missing) > cache.room:
            return
        for row, count in zip(rows, missing, strict=True):
            row.most_tokens += more
            row.sequence.max_tokens_in_flight += more
            if count:
                cache.extend(row.sequence, count, plan)
        plan.num_steps += more

    def _grow(self, sequence: Sequence, end: int, step: Step) -> bool:
        """Allocates pages for `end` tokens. Returns False if it preempted `sequence` instead."""
        missing = self._cache.pages_for(min(end, self._limits.max_model_len)) - sequence.num_pages
        if missing > 0 and self._make_room(sequence, lambda: missing):
            self._cache.extend(sequence, missing, step.plan)
        return sequence.is_running

    def _plan_beam(self, beam: Sequence, step: Step) -> None:
        """Plans the newest token of a beam that no `PredictedFork` has run. A beam is a new
        sequence in every step, so the host sends that token, and its whole page tables."""
        cache, length = self._cache, len(beam.token_ids)
        cache.free_outside_windows(beam, length - 1, step.plan)
        missing = cache.pages_for(length) - beam.num_pages
        states = self.states
        if states and states.must_copy(beam) and not states.pool.num_free:
            return  # the states that this step reads come free in the next
        if self._make_room(beam, lambda: missing + cache.must_copy(beam)):
            if states and states.must_copy(beam):
                states.copy(beam)
            if cache.must_copy(beam):
                cache.copy_last(beam, step.plan)
            self._set_up(beam, step.plan)
            if missing:
                cache.extend(beam, missing, step.plan)
            self._plan_chunk(beam, length - 1, length, step)

    def _plan_withdrawn(self, sequence: Sequence, step: Step) -> None:
        """Resumes a withdrawn sequence: the host sends its newest token and settings again, in
        place of what the withdrawn row left in the slot. That row reserved this token's page."""
        length, sequence.is_withdrawn = len(sequence.token_ids), False
        self._cache.free_outside_windows(sequence, length - 1, step.plan)
        step.plan.setups.append(_slot_setup(sequence))
        self._plan_chunk(sequence, length - 1, length, step)

    def _plan_prefill(self, sequence: Sequence, budget: int, step: Step) -> int:
        """Plans one prefill chunk, and returns its length. With a sliding window, a prompt gets its
        pages chunk by chunk."""
        start = sequence.next_chunk_start or 0
        end = min(start + budget, len(sequence.token_ids))
        self._cache.free_outside_windows(sequence, start, step.plan)
        spare = self._cache.room - len(self.slots.running) + 1
        if (count := min(spare, self._cache.pages_for(end) - sequence.num_pages)) > 0:
            self._cache.extend(sequence, count, step.plan)
        end = min(end, sequence.num_pages * self._limits.page_size)
        if end > start:
            self._plan_chunk(sequence, start, end, step)
        return end - start

    def _plan_chunk(self, sequence: Sequence, start: int, end: int, step: Step) -> None:
        ids, unscored = sequence.token_ids, sequence.unscored
        is_last = end == len(ids)
        samples, prompt = is_last and not sequence.is_beam, sequence.request.prompt
        chunk = Chunk(
            sequence.slot, start, ids[start:end], samples, prompt.blocks, prompt.rope_offsets
        )
        step.plan.chunks.append(chunk)
        if self.states:
            self.states.plan_chunk(sequence, end, step.plan)
        sequence.next_chunk_start = None if is_last else end
        if scored := range(unscored.start, min(end, unscored.stop)):
            targets = [*ids[scored.start + 1 : scored.stop + 1], 0][: len(scored)]
            kind: Literal["prompt", "pooled"] = "pooled" if sequence.request.pooling else "prompt"
            _request_logits(kind, sequence, scored.start - start, targets, step)
            sequence.unscored = unscored[len(scored) :]
        if sequence.returns_experts and end > sequence.num_routed:
            _request_experts(sequence, end, step)
            sequence.num_routed = end
        if samples:
            self._add_result_row(sequence, 1, end - start - 1, step)
        elif is_last:
            _request_logits("beam", sequence, end - start - 1, [0], step)
            sequence.is_parked = True
        # Each layer writes all new KV before any row reads, so other rows of this very step may
        # share these pages. That is how the `n` outputs of a request share their prompt.
        self._cache.cache_full_pages(sequence, end)

    def _make_room(self, sequence: Sequence, missing: Callable[[], int]) -> bool:
        """Preempts the youngest sequences until each table can get `missing()` pages. Returns False
        if that preempted `sequence` itself."""
        while sequence.is_running and self._cache.room < missing():
            self.slots.preempt(next(reversed(self.slots.running)))
        return sequence.is_running

    def _unblock_beams(self, plan: StepPlan) -> None:
        """Preempts a parked beam if it holds what the rest of its search is waiting for."""
        slots, first = self.slots, next(iter(self.slots.waiting), None)
        self._num_idle_steps = 0 if plan.num_rows else self._num_idle_steps + 1
        is_stuck = self._num_idle_steps > self._limits.num_stages  # so nothing is in flight either
        if is_stuck or (first and first.is_beam and not next(slots.admissible(), None)):
            for beam in reversed(slots.running):
                is_in_the_way = is_stuck or (first and beam.request is first.request)
                if beam.is_parked and not beam.awaits_grammar and is_in_the_way:
                    slots.preempt(beam)
                    return

    def _set_up(self, sequence: Sequence, plan: StepPlan) -> None:
        self._cache.send_page_tables(sequence, plan)
        plan.setups.append(_slot_setup(sequence))

    def _add_result_row(self, sequence: Sequence, num_nodes: int, root: int, step: Step) -> None:
        """Records a row that samples. `root` is where the tree starts within the row."""
        most_tokens = self._sizer.most_tokens[num_nodes]
        sequence.max_tokens_in_flight += most_tokens
        sequence.has_drafts = step.plan.drafts
        step.scheduled_sequences.append(
            ScheduledSequence(sequence, sequence.admission, num_nodes, most_tokens)
        )
        if sequence.has_masks:
            step.masked.append(step.scheduled_sequences[-1])
        if sequence.returns_logits:
            _request_logits("path", sequence, root, [0] * most_tokens, step)


def _slot_setup(sequence: Sequence) -> SlotSetup:
    known = sequence.request, sequence.token_ids, sequence.noise_key(), sequence.adapter
    return SlotSetup(sequence.slot, *known)


def _request_experts(sequence: Sequence, end: int, step: Step) -> None:
    positions = range(sequence.num_routed, end)
    step.plan.experts_requests.append(ExpertsRequest(sequence.slot, positions))
    step.experts_owners.append(sequence)


def _request_logits(
    kind: Literal["prompt", "path", "beam", "pooled"],
    sequence: Sequence,
    offset: int,
    targets: list[int],
    step: Step,
) -> None:
    params = sequence.request.params
    wanted = {
        "prompt": (params.prompt_logprobs, params.return_context_logits),
        "path": (None, True),
        "pooled": (None, False),
        # The host ranks the few continuations that it takes.
        "beam": (params.logprobs, params.return_generation_logits or params.logprobs is not None),
    }
    step.plan.logits_requests.append(
        LogitsRequest(kind, sequence.slot, offset, targets, *wanted[kind])
    )
    step.logits_owners.append(sequence)
