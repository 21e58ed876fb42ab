"""The engine loop of a model that has several stages."""

from jaxllm.engine.loop import EngineLoop
from jaxllm.runner.runner import PendingResult
from jaxllm.scheduler.plan import StepResult
from jaxllm.scheduler.scheduler import Step


class PipelinedLoop(EngineLoop):
    """Keeps a batch in flight for each stage. A sequence decodes in only one of them, so its masks
    are known when that is planned, and the batch is launched whole."""

    def step(self) -> None:
        step = self._schedule()
        if step.plan.num_rows:
            half = self.runner.forward(step.plan)
            self._in_flight.append((step, self.runner.sample_and_draft(half, self._masks(step))))
        if not step.plan.num_rows or len(self._in_flight) == self.runner.spec.limits.num_stages:
            if not self._in_flight and (late := self._outputs.late_matcher):
                late.wait(self.TICK_SECONDS)  # there is nothing else to do
            self._finish_oldest()

    def _read(self, step: Step, pending: PendingResult) -> StepResult:
        result = pending.read()
        rows = step.scheduled_sequences
        roots = [len(row.sequence.token_ids) - 1 if row.is_valid else -1 for row in rows]
        self.runner.follow(step.plan, result, roots, age=len(self._in_flight))
        return result

    def _is_forward_running(self) -> bool:
        """No step is waiting for masks."""
        return False
