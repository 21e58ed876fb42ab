"""The open requests. Each step's result is committed to them here, and becomes their updates."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxllm.engine.job import Failure, Job, Update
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


class Ledger:
    def __init__(self, scheduler: Scheduler, spec: StepSpec) -> None:
        self.jobs: dict[str, Job] = {}
        self.updates: list[Update] = []
        self.totals = Totals()
        self.accepted = [0] * len(spec.tree)  # by node
        self._scheduler, self._seating = scheduler, scheduler.seating
        self._is_float16 = spec.dtype == "float16"

    def open(self, job: Job) -> None:
        self.jobs[job.request_id] = job
        if job.request.max_tokens == 0 and not job.request.scores_prompt:
            self.end(job, "length")
        else:
            for sequence in job.sequences:
                self._seating.add(sequence)

    def refuse(self, request_id: str, error: Exception) -> None:
        """For a request that is not open."""
        _log.error("Request %s has failed", request_id, exc_info=error)
        self.updates.append(Failure(request_id, repr(error), error))

    def end(self, job: Job, reason: FinishReason) -> None:
        job.finish_all(reason)
        self._report(job)

    def commit(self, step: Step, result: StepResult) -> None:
        # What was read of a prompt or a beam holds even if its sequence has been preempted since.
        path_logits = {}
        readings = zip(step.plan.readings, step.readers, result.readouts, strict=True)
        for reading, sequence, readout in readings:
            if not (job := self.jobs.get(sequence.request_id)):
                continue
            if reading.kind == "path":
                path_logits[sequence] = readout.logits
            else:
                commit = self._commit_beam if reading.kind == "beam" else self._commit_prompt
                self.guarded(job, commit, job, sequence, readout)

        to_report: dict[str, Job] = {}
        for row, ticket in enumerate(step.tickets):
            if ticket.is_valid:
                sequence = ticket.sequence
                job = self.jobs[sequence.request_id]
                logits = path_logits[sequence] if sequence.returns_logits else None
                try:  # a call of `guarded` would cost too much for every token
                    if self._commit_row(job, ticket, result, row, logits) or job.streaming:
                        to_report[sequence.request_id] = job
                except Exception as error:
                    self._abandon(job, error)
        self.totals.steps += 1
        for request_id, job in to_report.items():
            try:
                if request_id in self.jobs:
                    self._report(job)
            except Exception as error:
                self._abandon(job, error)

    def guarded[T, **P](
        self, job: Job, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Work for one request runs its tokenizer and grammar, and stores its logits. Whatever
        goes wrong there fails that request, and not the engine."""
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self._abandon(job, error)
            return None

    def _abandon(self, job: Job, error: Exception) -> None:
        self._close(job)
        self.refuse(job.request_id, error)

    def _commit_prompt(self, job: Job, sequence: Sequence, readout: Readout[np.ndarray]) -> None:
        if np.isnan(readout.scores.logprob).any():
            self._fail(job, sequence, BAD_LOGITS)
        elif job.prompt_scores:
            job.prompt_scores.add(readout)

    def _commit_row(
        self, job: Job, ticket: Ticket, result: StepResult, row: int, logits: np.ndarray | None
    ) -> bool:
        """Returns whether that output has ended."""
        sequence, token_ids, fault = ticket.sequence, result.token_ids[row], NO_TOKEN
        if sequence.is_fresh:
            self._count_prompt(job, sequence)
        count, finished = job.commit(sequence.index, token_ids, result.scores, row, logits)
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
        return finished

    def _commit_beam(self, job: Job, beam: Sequence, readout: Readout[np.ndarray]) -> None:
        assert job.search is not None and readout.best_ids is not None
        if beam.is_fresh:
            self._count_prompt(job, beam)
        guide = job.guide(beam.index)
        if readout.best_ids[0, 0] == BAD_LOGITS or (guide and guide.error):
            self._fail(job, beam, NO_CHOICE if guide and guide.error else BAD_LOGITS)
        elif job.search.report(beam.index, readout):
            job.sequences = self._seating.fork(job.sequences, job.search.advance())
            if job.finished and not job.search.ended:
                self._fail(job, None, NO_CHOICE)
            elif job.finished:
                self.totals.generated += sum(b.completion.num_tokens for b in job.search.ended)
                self._report(job)

    def _count_prompt(self, job: Job, sequence: Sequence) -> None:
        if sequence.index == 0:
            self.totals.prompt += len(job.request.prompt.shown_ids)
            self.totals.cached += job.num_cached_tokens

    def _report(self, job: Job) -> None:
        if (finished := job.finished) or job.streaming:
            self.updates.append(job.take())
        if finished:
            self._close(job)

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
        is_own = fault != BAD_LOGITS or bool(job.request.prompt.blocks)
        self.updates.append(Failure(job.request_id, reason, is_requests_fault=is_own))

    def _close(self, job: Job) -> None:
        for sequence in job.sequences:
            self._seating.release(sequence)
        self.jobs.pop(job.request_id, None)
