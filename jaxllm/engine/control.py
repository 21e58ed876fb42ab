"""Controls an engine between steps: warm-up, weight updates, pausing and sleeping."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from jaxllm.checks import Checks
from jaxllm.config import MODES, EngineOptions, Mode
from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.replicas import Replicas
from jaxllm.errors import CLOSED, CheckpointError, ConfigError, EngineError
from jaxllm.jax_settings import own_settings
from jaxllm.models.config import Tower
from jaxllm.models.model import Model
from jaxllm.runner.executor import Executor
from jaxllm.weights.tensors import some
from jaxllm.weights.update import NewWeights, WeightUpdate

_POLL_SECONDS = 1
_TAGS = "weights", "kv_cache"
_check = Checks(ConfigError)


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
        self.weight_version = 0

    def warm_up(self) -> None:
        self._check_running()  # after a failure, a task that is stuck may hold the lock
        with self._lock:
            if refusal := self._replicas.refusal:
                raise EngineError(refusal)
            if not self._process_group.rank:  # the workers replay it
                self._replicas.warm_up(with_adapters=self._options.max_loras != 0)

    def update_weights(self, weights: NewWeights, mode: object) -> None:
        checked = _mode(mode)
        self._run("update_weights()", lambda: self._update_weights(weights, checked))

    def pause(self, mode: object, clear_cache: object) -> None:
        checked, clears = _mode(mode), _check.flag("clear_cache", clear_cache)
        self._run("pause()", lambda: self._pause(checked, clears))

    def resume(self) -> None:
        self._run("resume()", self._resume)

    def reset_prefix_cache(self, reset_running_requests: object) -> None:
        recompute = _check.flag("reset_running_requests", reset_running_requests)
        self._run("reset_prefix_cache()", lambda: self._reset_prefix_cache(recompute))

    def sleep(self, level: object, mode: object) -> None:
        number, checked = _check.integer("level", level, 1, 2), _mode(mode)
        self._run(f"sleep(level={number})", lambda: self._sleep(number == 2, checked))

    def wake_up(self, tags: object) -> None:
        if not isinstance(listed := _TAGS if tags is None else tags, list | tuple):
            _check.refuse("tags", "a list", tags)
        wanted = sorted({_check.choice("each of tags", tag, _TAGS) for tag in listed})
        self._run(f"wake_up(tags={wanted})", lambda: self._wake_up(wanted))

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
                        name, EngineError(f"only some processes called {name}")
                    )
                    task()
            except BaseException as error:
                errors.append(error)

        # A task whose peer is lost can stay in a collective for ever. Then neither the caller nor
        # the end of the program waits for it.
        thread = threading.Thread(
            target=run, name="jaxllm-control", daemon=not self._process_group.is_alone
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
    def _idle(self, mode: Mode) -> Iterator[list[EngineLoop]]:
        """Yields the loops once no step is in flight, and the workers have caught up."""
        with self._replicas.paused(mode) as loops:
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

    def _update_weights(self, weights: NewWeights, mode: Mode) -> None:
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
            if self._replicas.lacks_weights:
                _check_is_whole(update, loop.runner.programs.weights.model)
        process_group.check_equal(
            update.names, CheckpointError("the processes' updates name different tensors")
        )
        with self._idle(mode) as loops:
            if self._replicas.lacks_weights:
                self._restore_weights(loops)
            all_programs = [each.programs for each in _executors(loops)]
            # After any other error, the other processes may be waiting in a collective.
            harmless = Exception if process_group.is_alone else CheckpointError
            with process_group.sharing_errors(), self._fatal("reading new weights", harmless):
                for programs in all_programs:
                    update.dry_run(programs.weights.model)
            with self._fatal("copying new weights"):
                for programs in all_programs:
                    update.apply(programs.weights.model)
                    programs.refresh_leaves()
                self.weight_version += 1
                for each in loops:
                    each.runner.weight_version = self.weight_version
                # An FP8 cache's scales follow the weights, so old KV could be read wrongly.
                self._replicas.reset_prefix_cache(loops, recompute=loop.runner.spec.has_fp8_kv)
                self._replicas.lacks_weights = False
            process_group.all_gather(None)

    def _pause(self, mode: Mode, clear_cache: bool) -> None:
        with self._idle(mode) as loops:
            self._replicas.stays_paused = True
            if clear_cache:
                self._replicas.reset_prefix_cache(loops, recompute=True)

    def _resume(self) -> None:
        if self._replicas.stays_paused:
            with self._idle("keep"):
                self._replicas.stays_paused = False

    def _reset_prefix_cache(self, recompute: bool) -> None:
        with self._idle("keep") as loops:
            self._replicas.reset_prefix_cache(loops, recompute)

    def _sleep(self, frees_weights: bool, mode: Mode) -> None:
        with self._idle(mode) as loops:
            self._replicas.is_asleep = True
            self._replicas.lacks_weights |= frees_weights
            self._replicas.reset_prefix_cache(loops, recompute=True)
            for each in _executors(loops):
                each.free_pool()
                if frees_weights:
                    each.free_weights()

    def _wake_up(self, tags: list[str]) -> None:
        if self._replicas.refusal:
            with self._idle("keep") as loops:
                wakes = self._replicas.is_asleep and "kv_cache" in tags
                try:
                    # Any other error may have come while the weights were being moved.
                    with self._process_group.sharing_errors(), self._fatal("waking", EngineError):
                        for each in _executors(loops) if wakes else ():  # first, as the largest
                            each.restore_pool()
                    if self._replicas.lacks_weights and "weights" in tags:
                        self._restore_weights(loops)
                except Exception:
                    for each in _executors(loops) if wakes else ():
                        each.free_pool()
                    raise
                self._replicas.is_asleep &= not wakes

    def _restore_weights(self, loops: list[EngineLoop]) -> None:
        try:
            with self._process_group.sharing_errors():
                for each in _executors(loops):
                    each.restore_weights()
        except Exception:  # so that all processes hold the same, and can try again
            for each in _executors(loops):
                each.free_weights()
            raise


def _executors(loops: list[EngineLoop]) -> list[Executor]:
    return [each for loop in loops for each in loop.runner.executors]


def _mode(given: object) -> Mode:
    return cast(Mode, _check.choice("mode", given, MODES))


def _check_is_whole(update: WeightUpdate, model: Model) -> None:
    names, missing = set(update.names), list[str]()
    for mapped in model.weight_map():
        if not (mapped.separate and names.issuperset(part.name for part in mapped.separate())):
            missing += (part.name for part in mapped.parts if part.name not in names)
    if missing:
        raise CheckpointError(
            f"sleep(level=2) has freed all weights, and the update lacks {some(missing)}"
        )
