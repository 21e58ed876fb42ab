"""The open requests. Each step's result is committed to them here, and becomes their updates."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxllm.engine.job import Failure, Job, Update
from jaxllm.frontend.logits_budget import TooManyLogitsError, process_budget
from jaxllm.frontend.matcher import Matcher
from jaxllm.runtime.state import StepSpec
from jaxllm.scheduling.scheduler import Scheduler, Step, Ticket
from jaxllm.scheduling.sequence import Sequence
from jaxllm.types.outputs import FinishReason
from jaxllm.types.plan import BAD_LOGITS, NO_CHOICE, NO_TOKEN, Readout, StepResult

_log = logging.getLogger(__name__)


@dataclass
class Totals:
    steps: int = 0
    prompt: int = 0  # this and the rest are tokens
    cached: int = 0
    generated: int = 0
    drafted: int = 0


class _Task(NamedTuple):
    """Part of a commit that is suspended until a grammar's process has answered."""

    job: Job
    rest: Iterator[Matcher]  # yields whatever else it has to wait for
    matcher: Matcher


class Ledger:
    """Work for one request runs its tokenizer and stores its logits. Whatever goes wrong there
    fails that request, and not the engine. That includes a panic in a Rust library, which is a
    `BaseException` but no `Exception`."""

    def __init__(self, scheduler: Scheduler, spec: StepSpec) -> None:
        self.jobs: dict[str, Job] = {}
        self.updates: list[Update] = []
        self.totals = Totals()
        self.accepted = [0] * len(spec.tree)  # by node
        self.parents = spec.tree.parent
        self._scheduler, self._seating = scheduler, scheduler.seating
        self._is_float16 = spec.dtype == "float16"
        self._logits_budget = process_budget()
        self._tasks: list[_Task] = []  # of the newest commit
        self._late_tasks: list[_Task] = []
        self._to_report: dict[str, Job] = {}

    def open(self, job: Job) -> None:
        self.jobs[job.request_id] = job
        if job.request.max_tokens == 0 and not job.request.scores_prompt:
            self.end(job, "length")
        else:
            for sequence in job.sequences:
                self._seating.add(sequence)

    def refuse(self, request_id: str, error: BaseException) -> None:
        """For a request that is not open."""
        _log.error("Request %s has failed", request_id, exc_info=error)
        self.updates.append(Failure(request_id, repr(error), error))

    def end(self, job: Job, reason: FinishReason) -> None:
        self.guarded(job, job.finish_all, reason)
        self._to_report[job.request_id] = job
        self.report()

    def commit(self, step: Step, result: StepResult, following: Step) -> None:
        """Commits a step's result, but for the rows and beams that must first ask their grammar.
        `resume` goes on with those, and `report` then makes the updates."""
        # What was read of a prompt or a beam holds even if its sequence has been preempted since.
        path_logits = {}
        readings = zip(step.plan.readings, step.readers, result.readouts, strict=True)
        for reading, sequence, readout in readings:
            if not (job := self.jobs.get(sequence.request_id)):
                continue
            if reading.kind == "path":
                path_logits[sequence] = readout.logits
            elif reading.kind == "beam":
                self._run(job, self._commit_beam(job, sequence, readout))
            else:
                self.guarded(job, self._commit_prompt, job, sequence, readout)

        next_sizes = {ticket.sequence: ticket.num_nodes for ticket in following.guided}
        for row, ticket in enumerate(step.tickets):
            if ticket.is_valid:
                sequence = ticket.sequence
                job = self.jobs[sequence.request_id]
                logits = path_logits[sequence] if sequence.returns_logits else None
                if sequence.has_grammar:
                    size = next_sizes.get(sequence, 1)
                    task = self._commit_guided_row(job, ticket, result, row, logits, size)
                    self._run(job, task)
                    continue
                try:  # a call of `guarded` would cost too much for every token
                    self._commit_row(job, ticket, result, row, logits)
                except BaseException as error:
                    self._abandon(job, error)
        self.totals.steps += 1

    def resume(self, wait: Callable[[Matcher], bool]) -> None:
        """Goes on with the commits whose grammars have answered. `wait` is asked once for each
        new matcher whether it is ready. One that was not is never waited for again."""
        late, self._late_tasks = self._late_tasks, []
        for task in late:
            if task.matcher.is_ready:
                self._run(task.job, task.rest)
            elif task.job.request_id in self.jobs:
                self._late_tasks.append(task)
        while self._tasks:
            tasks, self._tasks = self._tasks, []
            for task in tasks:
                if wait(task.matcher):
                    self._run(task.job, task.rest)
                else:
                    self._late_tasks.append(task)

    @property
    def late_matcher(self) -> Matcher | None:
        """The one that has been awaited longest."""
        return self._late_tasks[0].matcher if self._late_tasks else None

    def report(self) -> None:
        jobs, self._to_report = self._to_report, {}
        for request_id, job in jobs.items():
            try:
                if request_id in self.jobs:
                    self.updates.append(job.take())
                    if job.finished:
                        self._close(job)
            except BaseException as error:
                self._abandon(job, error)

    def guarded[T, **P](
        self, job: Job, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        try:
            return work(*args, **kwargs)
        except BaseException as error:
            self._abandon(job, error)
            return None

    def _run(self, job: Job, rest: Iterator[Matcher]) -> None:
        if job.request_id in self.jobs and (matcher := self.guarded(job, next, rest, None)):
            self._tasks.append(_Task(job, rest, matcher))

    def _abandon(self, job: Job, error: BaseException) -> None:
        self._close(job)
        self._logits_budget.release(job.request)
        if isinstance(error, TooManyLogitsError):
            self.updates.append(Failure(job.request_id, str(error), is_requests_fault=True))
        else:
            self.refuse(job.request_id, error)

    def _commit_prompt(self, job: Job, sequence: Sequence, readout: Readout[np.ndarray]) -> None:
        if np.isnan(readout.scores.logprob).any():
            self._fail(job, sequence, BAD_LOGITS)
        elif job.prompt_scores:
            self._logits_budget.charge(job.request, readout.logits)
            job.prompt_scores.add(readout)

    def _commit_guided_row(
        self,
        job: Job,
        ticket: Ticket,
        result: StepResult,
        row: int,
        logits: np.ndarray | None,
        next_size: int,
    ) -> Iterator[Matcher]:
        """Whether the tokens end the output is up to its grammar. So the grammar sees them first,
        and works out the masks of the next step's tree in the same call."""
        sequence, guesses = ticket.sequence, [0]
        if next_size > 1 and result.guesses is not None:
            guesses = result.guesses[row][:next_size].tolist()
        guide = job.guide(sequence.index)
        if guide and (matcher := guide.look_ahead(result.token_ids[row], guesses, self.parents)):
            sequence.awaits_grammar = True
            yield matcher
            sequence.awaits_grammar = False
        self._commit_row(job, ticket, result, row, logits)

    def _commit_row(
        self, job: Job, ticket: Ticket, result: StepResult, row: int, logits: np.ndarray | None
    ) -> None:
        sequence, token_ids, fault = ticket.sequence, result.token_ids[row], NO_TOKEN
        if sequence.is_fresh:
            self._count_prompt(job, sequence)
        count, finished = job.commit(sequence.index, token_ids, result.scores, row, logits)
        if logits is not None:
            self._logits_budget.charge(job.request, logits[:count])
        if count < len(token_ids):
            token_ids, fault = token_ids[:count], min(token_ids)
        self._scheduler.advance(ticket, token_ids)
        self.totals.generated += count
        if ticket.num_nodes > 1 and result.nodes:
            self.totals.drafted += ticket.num_nodes - 1
            for node in result.nodes[row][1:count]:
                self.accepted[node] += 1
        if finished:
            self._seating.release(sequence)
        elif fault < NO_TOKEN:
            self._fail(job, sequence, fault)
        elif result.guesses is not None and sequence.has_masks:
            job.guesses[sequence.index] = result.guesses[row]
        if job.streaming or (finished and job.finished):
            self._to_report[sequence.request_id] = job

    def _commit_beam(
        self, job: Job, beam: Sequence, readout: Readout[np.ndarray]
    ) -> Iterator[Matcher]:
        assert job.search is not None and readout.best_ids is not None
        if beam.is_fresh:
            self._count_prompt(job, beam)
        if beam.returns_logits:
            self._logits_budget.charge(job.request, readout.logits)
        guide = job.guide(beam.index)
        if readout.best_ids[0, 0] == BAD_LOGITS or (guide and guide.error):
            self._fail(job, beam, NO_CHOICE if guide and guide.error else BAD_LOGITS)
        elif job.search.report(beam.index, readout):
            for each in job.sequences:
                each.awaits_grammar = True
            choices = yield from job.search.advance()
            job.sequences = self._seating.fork(job.sequences, choices)
            if job.finished and not job.search.ended:
                self._fail(job, None, NO_CHOICE)
            elif job.finished:
                self.totals.generated += sum(b.completion.num_tokens for b in job.search.ended)
                self._to_report[job.request_id] = job

    def _count_prompt(self, job: Job, sequence: Sequence) -> None:
        if sequence.index == 0:
            self.totals.prompt += len(job.request.prompt.shown_ids)
            self.totals.cached += job.num_cached_tokens

    def _fail(self, job: Job, sequence: Sequence | None, fault: int) -> None:
        if fault == BAD_LOGITS:
            reason = "the model's logits are not finite"
            if self._is_float16:
                reason += "; float16 may have overflowed, so try dtype bfloat16"
        elif sequence and (guide := job.guide(sequence.index)) and guide.error:
            reason = f"its grammar cannot go on: {guide.error:.500}"
        else:
            reason = "its bad_words, logit_bias and grammar leave no token to choose"
        if job.streaming and job.has_news:
            self.updates.append(job.take())
        self._close(job)
        self._logits_budget.release(job.request)
        is_own = fault != BAD_LOGITS or bool(job.request.prompt.blocks)
        self.updates.append(Failure(job.request_id, reason, is_requests_fault=is_own))

    def _close(self, job: Job) -> None:
        for sequence in job.sequences:
            self._seating.release(sequence)
        self.jobs.pop(job.request_id, None)
