"""Controls an engine between requests: warm-up, weight updates, sleep and wake-up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxllm.config import EngineOptions
from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.replicas import ASLEEP, Replicas
from jaxllm.errors import CLOSED, CheckpointError, EngineError
from jaxllm.jax_settings import own_settings
from jaxllm.models.config import Tower
from jaxllm.weights.update import NewWeights, WeightUpdate

_POLL_SECONDS = 1


class EngineControl:
    """Runs one task at a time. All tasks except `warm_up` are collective."""

    def __init__(
        self,
        replicas: Replicas,
        process_group: ProcessGroup,
        tower: Tower | None,
        options: EngineOptions,
    ) -> None:
        self._replicas, self._process_group = replicas, process_group
        self._tower, self._options = tower, options
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        self._check_running()  # after a failure, a task that is stuck may hold the lock
        with self._lock:
            if self._replicas.is_asleep:
                raise EngineError(ASLEEP)
            if not self._process_group.rank:  # the workers replay it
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
        """Runs a collective task on another thread, where Ctrl-C cannot leave it half done."""
        errors: list[BaseException] = []

        @own_settings()
        def run() -> None:
            try:
                with self._lock:
                    self._check_running()
                    self._process_group.check_equal(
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
        """Yields the loops once their requests have finished, and the workers have caught up."""
        with self._replicas.paused() as loops:
            self._process_group.all_gather(None)
            yield loops

    @contextmanager
    def _fatal(self, what: str, harmless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Stops the engine if the block raises anything but a `harmless` error."""
        try:
            yield
        except harmless:
            raise
        except BaseException as error:
            self._process_group.fail(reason := f"the engine has stopped while {what}: {error!r}")
            raise EngineError(reason) from error

    def _update_weights(self, weights: NewWeights) -> None:
        process_group, window = self._process_group, self._options.max_attention_window
        with process_group.sharing_errors():
            if not (loop := self._replicas.threads[0].loop):
                raise EngineError(CLOSED)
            update = WeightUpdate(
                weights,
                loop.runner.programs.weights.model,
                self._tower,
                window,
                loop.runner.spec.has_fp8_kv,
            )
        process_group.check_equal(
            update.names, CheckpointError("the processes' updates name different tensors")
        )
        with self._drained() as loops:
            all_programs = [loop.runner.programs for loop in loops]
            # After any other error, the other processes may be waiting in a collective.
            harmless = Exception if process_group.is_alone else CheckpointError
            with process_group.sharing_errors(), self._fatal("reading new weights", harmless):
                for programs in all_programs:
                    update.dry_run(programs.weights.model)
            with self._fatal("copying new weights"):
                for programs in all_programs:
                    update.apply(programs.weights.model)
                    programs.refresh_leaves()
                self._replicas.reset_prefix_cache(loops)
            process_group.all_gather(None)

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
                    with self._process_group.sharing_errors():
                        for loop in loops:
                            loop.runner.restore_pool()
                except Exception:
                    for loop in loops:
                        loop.runner.free_pool()
                    raise
                self._replicas.is_asleep = False
