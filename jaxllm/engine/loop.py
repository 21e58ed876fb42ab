"""The engine loop. It takes validated requests and gives committed output."""

import time
from functools import partial
from typing import Any

from jaxllm.engine.output.processor import OutputProcessor
from jaxllm.engine.output.request_state import EngineOutput, RequestState
from jaxllm.outputs import EngineStats
from jaxllm.runner.runner import PendingResult, Runner
from jaxllm.sampling.grammar.matcher import Matcher
from jaxllm.scheduler.plan import Mask
from jaxllm.scheduler.request import Request
from jaxllm.scheduler.scheduler import Scheduler, Step
from jaxllm.speculative.tree import Tree
from jaxllm.tokenizer.tokenizer import Tokenizer

# How long a step may wait in all for grammars that have been quick so far, and more for each row.
_PATIENCE_SECONDS, _ROW_SECONDS = 0.025, 0.0001
_TICK_SECONDS = 0.001  # the same for slow ones


class EngineLoop:
    """Schedules, runs and commits steps. Only `stats` may be called from another thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler, tokenizer: Tokenizer | None) -> None:
        self.runner = runner
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._outputs = OutputProcessor(scheduler, runner.spec)
        self._in_flight: tuple[Step, PendingResult] | None = None
        self._waited = 0.0  # seconds, for grammars in this step

    @property
    def has_work(self) -> bool:
        host = self._scheduler.host
        return bool(self._outputs.req_states or self._in_flight or (host and host.is_restoring))

    def step(self) -> None:
        """Launches step N+1 around committing step N, so the device never waits for the host."""
        step = self._schedule()
        first_half = self.runner.forward(step.plan) if step.plan.num_rows else None
        if self._in_flight:
            (earlier, pending), self._in_flight = self._in_flight, None
            self._outputs.commit(earlier, pending.read(), step)
        elif not first_half and (late := self._outputs.late_matcher):
            late.wait(_TICK_SECONDS)  # there is nothing else to do
        self._await_grammars(step)
        self._outputs.report()
        if first_half:
            self._in_flight = step, self.runner.sample_and_draft(first_half, self._masks(step))

    def flush(self) -> None:
        """Commits the step in flight and launches no other, so that the device is left idle."""
        if self._in_flight:
            (step, pending), self._in_flight, self._waited = self._in_flight, None, 0.0
            self._outputs.commit(step, pending.read(), None)
            self._outputs.resume(partial(self._wait, len(step.masked)))
            self._outputs.report()

    def settle(self) -> None:
        """Waits for the step in flight. If its copy to the host ended while the interpreter
        exits, JAX would abort the process."""
        if self._in_flight:
            (_, pending), self._in_flight = self._in_flight, None
            pending.read()
        if self.runner.host_copies:
            self.runner.host_copies.clear()

    def add(self, request: Request, streaming: bool) -> None:
        try:
            req_state = RequestState(request, streaming, self.runner.spec.config, self._tokenizer)
        except BaseException as error:
            self._outputs.refuse(request.request_id, error)
        else:
            self._outputs.open(req_state)

    def abort(self, request_id: str) -> None:
        if req_state := self._outputs.req_states.get(request_id):
            self._outputs.end(req_state, "abort")

    def reset_prefix_cache(self, recompute: bool) -> None:
        """Call it after `flush`. Open requests keep their KV, unless they are to `recompute` it."""
        if recompute:
            self._scheduler.requeue_all()
        self._scheduler.reset_prefix_cache()
        if self.runner.host_copies:
            self.runner.host_copies.clear()

    def take_updates(self) -> list[EngineOutput]:
        updates, self._outputs.updates = self._outputs.updates, []
        return updates

    def stats(self) -> EngineStats:
        slots, host, totals = self._scheduler.slots, self._scheduler.host, self._outputs.totals
        tree, accepted = self.runner.spec.tree, self._outputs.accepted[1:]
        by_path = dict(zip(tree.paths[1:], accepted, strict=True)) if isinstance(tree, Tree) else {}
        return EngineStats(
            num_running=len(slots.running),
            num_waiting=len(slots.waiting),
            kv_pages_used=self._scheduler.pool.num_used,
            kv_pages_total=self.runner.spec.limits.num_pages,
            num_steps=totals.steps,
            num_prompt_tokens=totals.prompt,
            num_cached_tokens=totals.cached,
            num_generated_tokens=totals.generated,
            num_preemptions=slots.num_preemptions,
            num_compilations=len(self.runner.programs),
            num_drafted_tokens=totals.drafted,
            num_accepted_tokens=sum(accepted),
            accepted_by_path=by_path,
            kv_host_bytes=host.num_bytes if host else 0,
            num_restored_pages=host.num_restored_pages if host else 0,
        )

    def _schedule(self) -> Step:
        """Plans a step, and launches the copies to and from the host that must come before it."""
        host, copies = self._scheduler.host, self.runner.host_copies
        if host and copies:
            host.note_progress(copies.progress())
        step = self._scheduler.schedule()
        if host and copies and (moves := step.plan.host_moves):
            if any(vars(moves).values()):
                self.runner.move_pages(moves)
            elif host.is_restoring and not (step.plan.num_rows or self._in_flight):
                copies.wait()
        return step

    def _await_grammars(self, step: Step) -> None:
        """Gives the grammars a moment to answer, and withdraws the rows of those that are late."""
        self._waited = 0.0
        self._outputs.resume(partial(self._wait, len(step.masked)))
        for scheduled in step.masked:
            if scheduled.sequence.awaits_grammar and scheduled.is_valid:
                self._scheduler.withdraw(scheduled, step.plan)

    def _wait(self, num_rows: int, matcher: Matcher) -> bool:
        if matcher.is_ready:
            return True
        seconds = _TICK_SECONDS if matcher.is_slow else _PATIENCE_SECONDS + num_rows * _ROW_SECONDS
        start = time.monotonic()
        matcher.wait(seconds - self._waited)
        self._waited += time.monotonic() - start
        # The masks are not needed before the step's `forward` has ended.
        hidden: Any = self.runner.state.hidden
        while not matcher.is_ready and not hidden.is_ready():
            matcher.wait(_TICK_SECONDS)
        return matcher.is_ready

    def _masks(self, step: Step) -> list[Mask]:
        """Lists the step's masks. By now the host knows every token up to each tree's root, and
        the draft tokens after it."""
        logits_requests = zip(step.plan.logits_requests, step.logits_owners, strict=True)
        trees = [(each.sequence, each.num_nodes) for each in step.masked if each.is_valid]
        trees += [(beam, 1) for request, beam in logits_requests if request.kind == "beam"]
        return [
            (sequence.slot, node, bits)
            for sequence, size in trees
            for node, bits in self._outputs.masks(sequence, size)
        ]
