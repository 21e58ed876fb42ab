"""The engine loop. It takes validated requests and gives committed output, both plain data."""

from collections import Counter

from jaxllm.engine.job import Failure, Job, Update
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.runtime.runner import PendingResult, Runner
from jaxllm.scheduling.scheduler import Scheduler, Ticket
from jaxllm.types.outputs import EngineStats
from jaxllm.types.plan import BAD_LOGITS, StepResult
from jaxllm.types.request import Request


class EngineLoop:
    """Only `stats` may be called from another thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler, tokenizer: Tokenizer | None) -> None:
        self.runner = runner
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._jobs: dict[str, Job] = {}
        self._in_flight: tuple[list[Ticket], PendingResult] | None = None
        self._updates: list[Update] = []
        self._totals: Counter[str] = Counter()
        self._accepted = [0] * len(runner.spec.tree)  # by node

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._in_flight)

    def step(self) -> None:
        """Launch step N+1 around committing step N, so that the device never waits for the host."""
        plan, tickets = self._scheduler.schedule()
        second_half = self.runner.forward(plan) if plan.decodes or plan.chunks else None
        if self._in_flight:
            (earlier_tickets, pending), self._in_flight = self._in_flight, None
            self._commit(earlier_tickets, pending.read())
        if second_half:
            self._in_flight = tickets, self.runner.decide(second_half)

    def add(self, request: Request, streaming: bool) -> None:
        job = self._jobs[request.request_id] = Job(request, streaming, self._tokenizer)
        if request.max_tokens == 0:
            job.finish_all("length")
            self._report(job)
        else:
            for sequence in job.sequences:
                self._scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        if job := self._jobs.get(request_id):
            for sequence in job.sequences:
                self._scheduler.release(sequence)
            job.finish_all("abort")
            self._report(job)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> EngineStats:
        scheduler, totals = self._scheduler, self._totals
        accepted = dict(zip(self.runner.spec.tree.paths[1:], self._accepted[1:], strict=True))
        return EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            kv_pages_used=scheduler.pool.num_used,
            kv_pages_total=self.runner.spec.limits.num_pages,
            num_steps=totals["steps"],
            num_prompt_tokens=totals["prompt"],
            num_cached_tokens=totals["cached"],
            num_generated_tokens=totals["generated"],
            num_preemptions=scheduler.num_preemptions,
            num_compilations=len(self.runner.programs),
            num_drafted_tokens=totals["drafted"],
            num_accepted_tokens=sum(accepted.values()),
            accepted_by_path=accepted,
        )

    def _commit(self, tickets: list[Ticket], result: StepResult) -> None:
        touched: dict[str, Job] = {}
        for row, (ticket, token_ids) in enumerate(zip(tickets, result.token_ids, strict=False)):
            if not ticket.is_valid:
                continue
            sequence = ticket.sequence
            job = self._jobs[sequence.request.request_id]
            if has_failed := BAD_LOGITS in token_ids:  # the output may still end before that
                token_ids = token_ids[: token_ids.index(BAD_LOGITS)]
            if sequence.index == 0 and len(sequence.token_ids) == len(job.request.prompt_token_ids):
                self._totals["prompt"] += len(sequence.token_ids)
                self._totals["cached"] += job.num_cached_tokens
            count, finished = job.commit(sequence.index, token_ids, result.scores, row)
            self._scheduler.advance(ticket, token_ids[:count])
            if finished:
                self._scheduler.release(sequence)
            self._totals["generated"] += count
            if ticket.num_nodes > 1 and result.nodes:
                self._totals["drafted"] += ticket.num_nodes - 1
                for node in result.nodes[row][1:count]:
                    self._accepted[node] += 1
            touched[job.request.request_id] = job
            if has_failed and not finished:
                self._fail(touched.pop(job.request.request_id))
        self._totals["steps"] += 1
        for job in touched.values():
            self._report(job)

    def _report(self, job: Job) -> None:
        if job.streaming or job.finished:
            self._updates.append(job.take())
        if job.finished:
            del self._jobs[job.request.request_id]

    def _fail(self, job: Job) -> None:
        for sequence in job.sequences:
            self._scheduler.release(sequence)
        if job.streaming and (last := job.take()).outputs:
            self._updates.append(last)
        del self._jobs[job.request.request_id]
        reason = "the model's logits are not finite"
        if self.runner.spec.dtype == "float16":
            reason += "; float16 may have overflowed, so try dtype bfloat16"
        self._updates.append(Failure(job.request.request_id, reason))
