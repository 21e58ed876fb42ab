"""Commits each step's result to the open requests, and turns it into their outputs."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxllm.engine.output.pooling import finish_pooling
from jaxllm.engine.output.request_state import EngineOutput, Failure, RequestState
from jaxllm.inputs.logits_budget import TooManyLogitsError, process_budget
from jaxllm.outputs import FinishReason
from jaxllm.runner.state import StepSpec
from jaxllm.sampling.grammar.matcher import Matcher
from jaxllm.scheduler.plan import BAD_LOGITS, NO_CHOICE, NO_TOKEN, LogitsResult, StepResult
from jaxllm.scheduler.scheduler import ScheduledSequence, Scheduler, Step
from jaxllm.scheduler.sequence import Sequence

_log = logging.getLogger(__name__)
_LONE_ROOT = [[0], [-1]]  # a tree's tokens and parents


@dataclass
class Totals:
    steps: int = 0
    prompt: int = 0  # this and the rest are tokens
    cached: int = 0
    generated: int = 0
    drafted: int = 0


# Part of a commit that is suspended until a grammar's process has answered: its request, a
# generator that yields whatever else it has to wait for, and the matcher that it waits for now.
type _Task = tuple[RequestState, Iterator[Matcher], Matcher]


class OutputProcessor:
    """Tracks the open requests. An error in one request's work, such as detokenising or storing
    logits, fails that request and not the engine. That includes a panic in a Rust library, which is
    a `BaseException` but no `Exception`."""

    def __init__(self, scheduler: Scheduler, spec: StepSpec) -> None:
        self.req_states: dict[str, RequestState] = {}
        self.updates: list[EngineOutput] = []
        self.totals = Totals()
        self.accepted = [0] * len(spec.tree)  # by node
        self._scheduler, self._slots = scheduler, scheduler.slots
        self._is_float16 = spec.dtype == "float16"
        # The masks of this many nodes are prepared for a sequence that is in no later step yet.
        self._unplanned_size = len(spec.tree) if spec.stage else 1
        self._pooler = spec.config.pooler
        self._logits_budget = process_budget()
        self._tasks: list[_Task] = []  # of the newest commit
        self._late_tasks: list[_Task] = []
        self._to_report: dict[str, RequestState] = {}

    def open(self, req_state: RequestState) -> None:
        self.req_states[req_state.request_id], request = req_state, req_state.request
        if request.max_tokens == 0 and not (
            request.scores_prompt or request.params.return_routed_experts or request.pooling
        ):
            self.end(req_state, "length")
        else:
            for sequence in req_state.sequences:
                self._slots.add(sequence)

    def refuse(self, request_id: str, error: BaseException) -> None:
        """Reports the failure of a request that is not open."""
        _log.error("Request %s has failed", request_id, exc_info=error)
        self.updates.append(Failure(request_id, repr(error), error))

    def end(self, req_state: RequestState, reason: FinishReason) -> None:
        self.guarded(req_state, req_state.finish_all, reason)
        self._to_report[req_state.request_id] = req_state
        self.report()

    def commit(self, step: Step, result: StepResult, following: Step | None) -> None:
        """Commits a step's result, except for the rows and beams that must first ask their grammar.
        `resume` goes on with those, and `report` then makes the updates."""
        # Experts, and a prompt's or a beam's logits, are valid even after a preemption.
        for (_, positions), sequence, experts in zip(
            step.plan.experts_requests, step.experts_owners, result.routed_experts, strict=True
        ):
            if req_state := self.req_states.get(sequence.request_id):
                self.guarded(
                    req_state, self._commit_experts, req_state, sequence, positions, experts
                )
        path_logits = {}
        logits_requests = zip(
            step.plan.logits_requests, step.logits_owners, result.logits_results, strict=True
        )
        for logits_request, sequence, logits_result in logits_requests:
            if not (req_state := self.req_states.get(sequence.request_id)):
                continue
            if isinstance(logits_result, np.ndarray):
                self.guarded(req_state, self._commit_pooled, req_state, sequence, logits_result[0])
            elif logits_request.kind == "path":
                path_logits[sequence] = logits_result.logits
            elif logits_request.kind == "beam":
                task = self._commit_beam(req_state, sequence, logits_result, result.weight_version)
                self._run(req_state, task)
            else:
                self.guarded(req_state, self._commit_prompt, req_state, sequence, logits_result)

        next_sizes = (
            {each.sequence: each.num_nodes for each in following.masked} if following else {}
        )
        for row, scheduled in enumerate(step.scheduled_sequences):
            if scheduled.is_valid:
                sequence = scheduled.sequence
                req_state = self.req_states[sequence.request_id]
                logits = path_logits[sequence] if sequence.returns_logits else None
                if sequence.has_grammar:
                    size = next_sizes.get(sequence, self._unplanned_size)
                    task = self._commit_grammar_row(req_state, scheduled, result, row, logits, size)
                    self._run(req_state, task)
                    continue
                try:  # a call of `guarded` would cost too much for every token
                    self._commit_row(req_state, scheduled, result, row, logits)
                except BaseException as error:
                    self._abandon(req_state, error)
        self.totals.steps += step.plan.num_steps

    def resume(self, wait: Callable[[Matcher], bool]) -> None:
        """Goes on with the commits whose grammars have answered. `wait` is called once for each
        new matcher that is not ready, and says whether it is now. None is waited for again."""
        late, self._late_tasks = self._late_tasks, []
        for req_state, rest, matcher in late:
            if matcher.is_ready:
                self._run(req_state, rest)
            elif req_state.request_id in self.req_states:
                self._late_tasks.append((req_state, rest, matcher))
        while self._tasks:
            tasks, self._tasks = self._tasks, []
            for req_state, rest, matcher in tasks:
                if matcher.is_ready or wait(matcher):
                    self._run(req_state, rest)
                else:
                    self._late_tasks.append((req_state, rest, matcher))

    def masks(self, sequence: Sequence, num_nodes: int) -> list[tuple[int, bytes]]:
        """Returns the nodes of a sequence's next tree that have a mask, each with its bits."""
        if not (req_state := self.req_states.get(sequence.request_id)):
            return []
        try:
            tree = _LONE_ROOT
            if num_nodes > 1:
                tree = req_state.next_trees[sequence.index][:, :num_nodes].tolist()
            grammar_state = req_state.grammar_state(sequence.index)
            return grammar_state.masks(*tree) if grammar_state else []
        except BaseException as error:
            self._abandon(req_state, error)
            return []

    @property
    def late_matcher(self) -> Matcher | None:
        """The matcher that has been awaited longest."""
        return self._late_tasks[0][-1] if self._late_tasks else None

    def report(self) -> None:
        req_states, self._to_report = self._to_report, {}
        for request_id, req_state in req_states.items():
            try:
                if request_id in self.req_states:
                    self.updates.append(req_state.take())
                    if req_state.finished:
                        self._close(req_state)
            except BaseException as error:
                self._abandon(req_state, error)

    def guarded[T, **P](
        self, req_state: RequestState, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        try:
            return work(*args, **kwargs)
        except BaseException as error:
            self._abandon(req_state, error)
            return None

    def _run(self, req_state: RequestState, rest: Iterator[Matcher]) -> None:
        try:  # a call of `guarded` would cost too much for every token
            if req_state.request_id in self.req_states and (matcher := next(rest, None)):
                self._tasks.append((req_state, rest, matcher))
        except BaseException as error:
            self._abandon(req_state, error)

    def _abandon(self, req_state: RequestState, error: BaseException) -> None:
        self._close(req_state)
        self._logits_budget.release(req_state.request)
        if isinstance(error, TooManyLogitsError):
            cause = error.with_traceback(None)  # its frames hold the logits
            self.updates.append(Failure(req_state.request_id, str(error), cause, True))
        else:
            self.refuse(req_state.request_id, error)

    def _commit_experts(
        self, req_state: RequestState, sequence: Sequence, positions: range, experts: np.ndarray
    ) -> None:
        self._logits_budget.charge(req_state.request, experts, "return_routed_experts")
        if collected := req_state.completion(sequence.index).experts:
            collected.add(positions.start, experts)

    def _commit_prompt(
        self, req_state: RequestState, sequence: Sequence, logits_result: LogitsResult
    ) -> None:
        if np.isnan(logits_result.scores.logprob).any():
            self._fail(req_state, sequence, BAD_LOGITS)
        elif req_state.prompt_scores:
            self._logits_budget.charge(req_state.request, logits_result.logits)
            req_state.prompt_scores.add(logits_result)

    def _commit_pooled(self, req_state: RequestState, sequence: Sequence, raw: np.ndarray) -> None:
        assert req_state.request.pooling is not None
        if np.isfinite(raw).all():
            req_state.pooled = finish_pooling(raw, req_state.request.pooling, self._pooler)
        else:
            self._fail(req_state, sequence, BAD_LOGITS)

    def _commit_grammar_row(
        self,
        req_state: RequestState,
        scheduled: ScheduledSequence,
        result: StepResult,
        row: int,
        logits: np.ndarray | None,
        next_size: int,
    ) -> Iterator[Matcher]:
        """Commits a row once its grammar has seen the tokens, since they may complete it. The same
        call computes the masks of the next step's tree."""
        sequence, tree = scheduled.sequence, _LONE_ROOT
        if next_size > 1 and result.next_trees is not None:
            tree = result.next_trees[row][:, :next_size].tolist()
        grammar_state = req_state.grammar_state(sequence.index)
        if grammar_state and (matcher := grammar_state.look_ahead(result.token_ids[row], *tree)):
            sequence.awaits_grammar = True
            yield matcher
            sequence.awaits_grammar = False
        self._commit_row(req_state, scheduled, result, row, logits)

    def _commit_row(
        self,
        req_state: RequestState,
        scheduled: ScheduledSequence,
        result: StepResult,
        row: int,
        logits: np.ndarray | None,
    ) -> None:
        sequence, token_ids, fault = scheduled.sequence, result.token_ids[row], NO_TOKEN
        if sequence.is_fresh:
            self._count_prompt(req_state, sequence)
        count, finished = req_state.commit(sequence.index, result, row, logits)
        if logits is not None:
            self._logits_budget.charge(req_state.request, logits[:count])
        if count < len(token_ids):
            token_ids, fault = token_ids[:count], min(token_ids)
        self._scheduler.advance(scheduled, token_ids)
        self.totals.generated += count
        if scheduled.num_nodes > 1 and result.nodes:
            self.totals.drafted += scheduled.num_nodes - 1
            for node in result.nodes[row][1:count]:
                self.accepted[node] += 1
        if finished:
            self._slots.release(sequence)
        elif fault < NO_TOKEN:
            self._fail(req_state, sequence, fault)
        elif result.next_trees is not None and sequence.has_masks:
            req_state.next_trees[sequence.index] = result.next_trees[row]
        if req_state.streaming or (finished and req_state.finished):
            self._to_report[sequence.request_id] = req_state

    def _commit_beam(
        self,
        req_state: RequestState,
        beam: Sequence,
        logits_result: LogitsResult,
        weight_version: int,
    ) -> Iterator[Matcher]:
        assert req_state.search is not None and logits_result.best_ids is not None
        if beam.is_fresh:
            self._count_prompt(req_state, beam)
        if beam.returns_logits:
            self._logits_budget.charge(req_state.request, logits_result.logits)
        grammar_state = req_state.grammar_state(beam.index)
        if logits_result.best_ids[0, 0] == BAD_LOGITS or (grammar_state and grammar_state.error):
            self._fail(
                req_state, beam, NO_CHOICE if grammar_state and grammar_state.error else BAD_LOGITS
            )
        elif req_state.search.report(beam.index, logits_result, weight_version):
            for each in req_state.sequences:
                each.awaits_grammar = True
            choices = yield from req_state.search.advance()
            req_state.sequences = self._slots.fork(req_state.sequences, choices)
            if req_state.finished and not req_state.search.ended:
                self._fail(req_state, None, NO_CHOICE)
            elif req_state.finished:
                self.totals.generated += sum(
                    b.completion.num_tokens for b in req_state.search.ended
                )
                self._to_report[req_state.request_id] = req_state

    def _count_prompt(self, req_state: RequestState, sequence: Sequence) -> None:
        if sequence.index == 0:
            self.totals.prompt += len(req_state.request.prompt.shown_ids)
            self.totals.cached += req_state.num_cached_tokens

    def _fail(self, req_state: RequestState, sequence: Sequence | None, fault: int) -> None:
        if fault == BAD_LOGITS:
            reason = "the model's logits are not finite"
            if self._is_float16:
                reason += "; float16 may have overflowed, so try dtype bfloat16"
        elif (
            sequence
            and (grammar_state := req_state.grammar_state(sequence.index))
            and grammar_state.error
        ):
            reason = f"its grammar cannot go on: {grammar_state.error:.500}"
        else:
            reason = "its bad_words, logit_bias and grammar leave no token to choose"
        if req_state.streaming and req_state.has_news:
            self.updates.append(req_state.take())
        self._close(req_state)
        self._logits_budget.release(req_state.request)
        is_own = fault != BAD_LOGITS or bool(req_state.request.prompt.blocks)
        self.updates.append(Failure(req_state.request_id, reason, is_requests_fault=is_own))

    def _close(self, req_state: RequestState) -> None:
        for sequence in req_state.sequences:
            self._slots.release(sequence)
        self.req_states.pop(req_state.request_id, None)
