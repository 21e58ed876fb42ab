"""What is done to an engine between requests: warming up, new weights, sleeping and waking."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxllm.config import EngineOptions
from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.replicas import ASLEEP, Replicas
from jaxllm.errors import CLOSED, CheckpointError, EngineError
from jaxllm.jax_settings import own_settings
from jaxllm.models.idefics3 import VisionTower
from jaxllm.weights.update import NewWeights, WeightUpdate

_POLL_SECONDS = 1


class EngineControl:
    """One task at a time. But for `warm_up`, every process of a team calls each."""

    def __init__(
        self,
        replicas: Replicas,
        process_group: ProcessGroup,
        tower: VisionTower | None,
        options: EngineOptions,
    ) -> None:
        self._replicas, self._process_group, self._tower, self._options = (
            replicas,
            process_group,
            tower,
            options,
        )
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        self._check_running()  # after a failure, a task that is stuck may hold the lock
        with self._lock:
            if self._replicas.is_asleep:
                raise EngineError(ASLEEP)
            if not self._process_group.rank:  # the others replay it
                self._replicas.warm_up(with_adapters=self._options.max_loras != 0)

    def update_weights(self, weights: NewWeights) -> None:
        self._run("update_weights", lambda: self._update_weights(weights))

    def sleep(self) -> None:
        self._run("sleep", self._sleep)

    def wake_up(self) -> None:
        self._run("wake_up", self._wake_up)

    def close(self) -> None:
        self._tower = None

    def _check_running(self) -> None:
        if reason := self._replicas.end_reason:
            raise EngineError(reason)

    def _run(self, name: str, task: Callable[[], None]) -> None:
        """Off the main thread, where Ctrl-C cannot leave it half done."""
        errors: list[BaseException] = []

        @own_settings()
        def run() -> None:
            try:
                with self._lock:
                    self._check_running()
                    self._process_group.agree(
                        name, EngineError(f"only some processes called {name}()")
                    )
                    task()
            except BaseException as error:
                errors.append(error)

        # A task whose peer is lost can stay in a collective for ever. Then neither the caller nor
        # the end of the program waits for it.
        thread = threading.Thread(
            target=run, name=f"jaxllm-{name}", daemon=not self._process_group.is_alone
        )
        if threading.main_thread().is_alive():
            thread.start()
            while thread.is_alive():
                reason = None if self._process_group.is_alone else self._replicas.end_reason
                thread.join(_POLL_SECONDS)
                if reason and thread.is_alive():
                    raise EngineError(reason)
        else:  # no thread can start any more
            run()
        if errors:
            raise errors.pop()  # left in the list, it would keep the caller's arrays in a cycle

    @contextmanager
    def _drained(self) -> Iterator[list[EngineLoop]]:
        with self._replicas.paused() as loops:
            self._process_group.gather(None)
            yield loops

    @contextmanager
    def _or_stop(self, what: str, harmless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except harmless:
            raise
        except BaseException as error:
            self._process_group.fail(reason := f"the engine has stopped while {what}: {error!r}")
            raise EngineError(reason) from error

    def _update_weights(self, weights: NewWeights) -> None:
        process_group, window = self._process_group, self._options.max_attention_window
        with process_group.together():
            if not (loop := self._replicas.threads[0].loop):
                raise EngineError(CLOSED)
            update = WeightUpdate(weights, loop.runner.programs.weights.model, self._tower, window)
        process_group.agree(
            update.names, CheckpointError("the processes' updates name different tensors")
        )
        with self._drained() as loops:
            all_programs = [loop.runner.programs for loop in loops]
            # After any other error, the other processes may be waiting in a collective.
            harmless = Exception if process_group.is_alone else CheckpointError
            with process_group.together(), self._or_stop("reading new weights", harmless):
                for programs in all_programs:
                    update.dry_run(programs.weights.model)
            with self._or_stop("copying new weights"):
                for programs in all_programs:
                    update.apply(programs.weights.model)
                    programs.refresh_leaves()
                self._replicas.reset_prefix_cache(loops)
            process_group.gather(None)

    def _sleep(self) -> None:
        if not self._replicas.is_asleep:
            with self._drained() as loops:
                self._replicas.is_asleep = True
                self._replicas.reset_prefix_cache(loops)
                for loop in loops:
                    loop.runner.free_pool()

    def _wake_up(self) -> None:
        if self._replicas.is_asleep:
            with self._drained() as loops:
                try:
                    with self._process_group.together():
                        for loop in loops:
                            loop.runner.restore_pool()
                except Exception:
                    for loop in loops:
                        loop.runner.free_pool()
                    raise
                self._replicas.is_asleep = False
