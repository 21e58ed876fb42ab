"""The engine loop. It takes validated requests and gives committed output."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxllm.engine.output.processor import OutputProcessor
from jaxllm.engine.output.request_state import EngineOutput, RequestState
from jaxllm.outputs import EngineStats
from jaxllm.runner.runner import PendingResult, Runner
from jaxllm.sampling.grammar.matcher import Matcher
from jaxllm.scheduler.plan import Mask, StepResult
from jaxllm.scheduler.request import Request
from jaxllm.scheduler.scheduler import Scheduler, Step
from jaxllm.speculative.tree import Tree
from jaxllm.tokenizer.tokenizer import Tokenizer

# How long a step may wait in all for grammars that have been quick so far, and more for each row.
_PATIENCE_SECONDS, _ROW_SECONDS = 0.025, 0.0001


class EngineLoop:
    """Schedules, runs and commits steps. Only `stats` may be called from another thread."""

    TICK_SECONDS = 0.001  # how long a step may wait for grammars that are slow

    def __init__(self, runner: Runner, scheduler: Scheduler, tokenizer: Tokenizer | None) -> None:
        self.runner = runner
        # Is called when `take_updates` may have news, so that they need not wait for a launch.
        self.on_updates: Callable[[], None] = lambda: None
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._outputs = OutputProcessor(scheduler, runner.spec)
        self._in_flight: deque[tuple[Step, PendingResult]] = deque()  # oldest first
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
            earlier, pending = self._in_flight.popleft()
            self._outputs.commit(earlier, pending.read(), step)
        elif not first_half and (late := self._outputs.late_matcher):
            late.wait(self.TICK_SECONDS)  # there is nothing else to do
        if first_half and step.plan.forks:
            self._scheduler.confirm_forks(step, first_half.forks.read())
        self._await_grammars(step)
        self._outputs.report()
        self.on_updates()
        if first_half:
            pending = self.runner.sample_and_draft(first_half, self._masks(step))
            self._in_flight.append((step, pending))

    def flush(self) -> None:
        """Commits the steps in flight and launches no other, so that the device is left idle."""
        while self._in_flight:
            self._finish_oldest()

    def settle(self) -> None:
        """Waits for the step in flight. If its copy to the host ended while the interpreter
        exits, JAX would abort the process."""
        while self._in_flight:
            self._in_flight.popleft()[1].read()
        self.runner.clear_host_copies()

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
        self.runner.clear_host_copies()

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
            num_compilations=sum(len(each.programs) for each in self.runner.executors),
            num_drafted_tokens=totals.drafted,
            num_accepted_tokens=sum(accepted),
            accepted_by_path=by_path,
            kv_host_bytes=host.num_bytes if host else 0,
            num_restored_pages=host.num_restored_pages if host else 0,
        )

    def _schedule(self) -> Step:
        """Plans a step, and launches the copies to and from the host that must come before it."""
        if host := self._scheduler.host:
            host.note_progress(self.runner.host_progress())
        step = self._scheduler.schedule()
        if step.plan.page_edits and not step.plan.num_rows:
            self.runner.edit_pages(step.plan)
        if host and (moves := step.plan.host_moves):
            if any(vars(moves).values()):
                self.runner.move_pages(moves)
            elif host.is_restoring and not (step.plan.num_rows or self._in_flight):
                self.runner.wait_for_host_copies()
        return step

    def _finish_oldest(self) -> None:
        """Commits the oldest step in flight, if any, and whatever a grammar has held up."""
        num_masked, self._waited = 0, 0.0
        if self._in_flight:
            step, pending = self._in_flight.popleft()
            self._outputs.commit(step, self._read(step, pending), None)
            num_masked = len(step.masked)
        self._outputs.resume(partial(self._wait, num_masked))
        self._outputs.report()

    def _read(self, step: Step, pending: PendingResult) -> StepResult:
        return pending.read()

    def _await_grammars(self, step: Step) -> None:
        """Gives the grammars a moment to answer, and withdraws the rows of those that are late."""
        self._waited = 0.0
        self._outputs.resume(partial(self._wait, len(step.masked)))
        for scheduled in step.masked:
            if scheduled.sequence.awaits_grammar and scheduled.is_valid:
                self._scheduler.withdraw(scheduled, step.plan)

    def _wait(self, num_rows: int, matcher: Matcher) -> bool:
        seconds = (
            self.TICK_SECONDS if matcher.is_slow else _PATIENCE_SECONDS + num_rows * _ROW_SECONDS
        )
        start = time.monotonic()
        matcher.wait(seconds - self._waited)
        self._waited += time.monotonic() - start
        while not matcher.is_ready and self._is_forward_running():
            matcher.wait(self.TICK_SECONDS)
        return matcher.is_ready

    def _is_forward_running(self) -> bool:
        """Until it has ended, the step needs no masks."""
        hidden: Any = self.runner.state.hidden
        return not hidden.is_ready()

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
