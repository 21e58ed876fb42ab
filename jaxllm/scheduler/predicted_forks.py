"""Runs a beam search's next step before the host has chosen its beams.

The device predicts the choice: the continuations with the best scores. It forks the beams in their
own slots, and each child writes only to new pages. The host knows about stops too, so its choice
stands. If that differs, the rows are dropped, and the search has lost one step.
"""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from jaxllm.cache.manager import KVCacheManager
from jaxllm.scheduler.plan import NO_TOKEN, Chunk, Limits, PredictedFork, StepPlan
from jaxllm.scheduler.sequence import Sequence


class ForkPredictor:
    def __init__(self, limits: Limits, cache: KVCacheManager) -> None:
        self._limits, self._cache = limits, cache
        self._in_flight: list[Sequence] = []  # the last step's `logits_owners`

    def plan(self, plan: StepPlan, budget: int, logits_owners: list[Sequence]) -> None:
        """Plans a fork of each search whose beams all ran in the step before. It takes only
        the pages and the `budget` of tokens that all other rows have left, so nobody waits for it.

        The caller goes on to add the confirmed beams to `logits_owners`, where the next call looks.
        """
        cache, in_flight, self._in_flight = self._cache, self._in_flight, logits_owners
        for beams in _searches(in_flight):
            first, width = beams[0], len(beams)
            if width > min(budget, cache.room) or not self._can_predict(beams):
                continue
            budget -= width
            position, prompt = len(first.token_ids), first.request.prompt
            for beam in beams:
                cache.free_outside_windows(beam, position, plan)
                plan.chunks.append(
                    Chunk(beam.slot, position, [NO_TOKEN], False, (), prompt.rope_offsets)
                )
            slots, scores = [b.slot for b in beams], [b.score - first.score for b in beams]
            pages = [cache.pool.allocate(cache.num_tables) for _ in beams]
            plan.forks.append(PredictedFork(first.request, slots, scores, position, pages))

    def confirm(
        self, plan: StepPlan, predictions: list[list[list[int]]], running: Iterable[Sequence]
    ) -> list[Sequence]:
        """Returns the new beams that the plan's rows have run, and gives them those rows' pages.

        `predictions` has a parent's index and a token for each slot of each fork.
        """
        confirmed, by_slot = list[Sequence](), {each.slot: each for each in running}
        for fork, predicted in zip(plan.forks, predictions, strict=True):
            children = [by_slot[slot] for slot in fork.slots if slot in by_slot]
            chosen = [[child.parent, *child.token_ids[fork.position :]] for child in children]
            if chosen != predicted or any(child.request is not fork.request for child in children):
                for pages in fork.pages:
                    self._cache.pool.release(pages)
                continue
            for child, pages in zip(children, fork.pages, strict=True):
                self._cache.replace_last_pages(child, pages)
                self._cache.cache_full_pages(child, len(child.token_ids))
                child.is_parked = True
            confirmed += children
        return confirmed

    def _can_predict(self, beams: list[Sequence]) -> bool:
        """Whether these are a whole search, whose children will run without the host's help."""
        beam = beams[0]
        if len(beams) != beam.request.beam_width or beam.has_grammar or beam.returns_experts:
            return False
        return len(beam.token_ids) < min(beam.max_length - 1, beam.longest_context(self._limits))


def _searches(sequences: Iterable[Sequence]) -> Iterable[list[Sequence]]:
    """Groups the beams that are parked in a slot, each search in its order."""
    by_request = defaultdict(list)
    for beam in sorted(set(sequences), key=attrgetter("arrival", "index")):
        if beam.is_parked and beam.is_running:
            by_request[beam.arrival].append(beam)
    return by_request.values()
