"""The processes that share a model. Process 0 schedules, and the workers replay its launches.

A lost process leaves the rest inside collectives that never end. So the first to notice tells the
others, and in each of them the engine's calls raise. Whether a process then exits is up to its
program. A single process is a group with no channels.
"""

import logging
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple

from jaxllm.distributed.channel import SILENCE_SECONDS, Channel
from jaxllm.errors import CheckpointError, ConfigError, EngineError
from jaxllm.jax_settings import own_settings

_log = logging.getLogger(__name__)
_GRACE_SECONDS = 5  # for process 0 to close too, when a worker closes with an error


class _Call(NamedTuple):
    """Tells the workers to call a method of their runner."""

    method: str
    arguments: tuple[Any, ...]


class _Gathered(NamedTuple):
    """A process's part in `all_gather`."""

    value: Any  # from process 0, the list of everyone's


class _Fault(NamedTuple):
    """Takes the place of the gathered value of a process that has raised."""

    kind: type[Exception]
    message: str


class _End(NamedTuple):
    failure: str | None  # None: its sender has closed the engine


class ProcessGroup:
    """Broadcasts launches, gathers host values and spreads failures, all over TCP."""

    def __init__(self, rank: int = 0, channels: Sequence[Channel] = ()) -> None:
        self.rank = rank
        self.runner: object = None  # a worker's, on which it replays the calls of process 0
        self.on_failure: Callable[[str], None] = lambda reason: None
        self._own_error: BaseException | None = None
        self._channels = channels
        self._gathered = {channel: SimpleQueue[_Gathered | _End]() for channel in channels}
        self._calls: SimpleQueue[_Call | _Gathered | _End] = SimpleQueue()
        self._failure: str | None = None
        self._has_failed, self._has_ended = threading.Lock(), threading.Event()
        self._shared_error: Exception | None = None  # which every process is raising
        for channel in channels:
            threading.Thread(target=self._listen, args=[channel], daemon=True).start()
        if rank:
            threading.Thread(target=self._replay, name="jaxllm-replay", daemon=True).start()

    @property
    def is_alone(self) -> bool:
        return not self._channels

    def broadcast(self, method: str, *arguments: Any) -> None:
        """In process 0, makes every worker call this method of its `runner`."""
        if self._channels and not self.rank:
            self._send(_Call(method, arguments))

    def all_gather[T](self, value: T) -> list[T]:
        """Collective. Returns each process's value, once all earlier broadcasts have run."""
        values = self._exchange(value)
        for fault in values:
            if isinstance(fault, _Fault):
                self._shared_error = fault.kind(fault.message)
                raise self._shared_error
        return values

    def check_equal(self, value: object, otherwise: Exception) -> None:
        """Collective. Raises `otherwise` in every process unless all give the same value."""
        if any(other != value for other in self.all_gather(value)):
            raise otherwise

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Collective. If the block raises in any process, it raises in all."""
        try:
            yield
        except Exception as error:
            if error is not self._shared_error and not self._has_ended.is_set():
                is_ours = isinstance(error, CheckpointError | ConfigError)
                kind = type(error) if is_ours else EngineError
                self._exchange(_Fault(kind, f"process {self.rank}: {error}"))
            raise
        self.all_gather(None)

    def fail(self, reason: str) -> None:
        """Stops the engine in every process."""
        if not self._has_failed.acquire(blocking=False):
            return
        self._failure = reason
        self.on_failure(reason)
        self._end()
        if self._channels:
            _log.error("The engine has stopped in every process, since %s", reason)
            self._send(_End(reason))

    def note_error(self, error: BaseException | None) -> None:
        """Records the exception that a worker's program is raising as it closes the engine."""
        if self.rank and (error.code if isinstance(error, SystemExit) else error):
            self._own_error = error

    def close(self) -> None:
        """In process 0, dismisses the workers. They wait here for that, and replay meanwhile."""
        if not self.rank:
            self._end()
        if not self._failure:
            self._send(_End(None))
        is_exiting = not threading.main_thread().is_alive()
        error = self._own_error or (getattr(sys, "last_exc", None) if is_exiting else None)
        try:
            # Process 0 may have the same error, or may be waiting for this one in a collective.
            if not self._has_ended.wait(_GRACE_SECONDS if error else None):
                self.fail(f"process {self.rank} has raised {error!r:.200}")
        except BaseException:
            self.fail(f"process {self.rank} was interrupted")
            raise
        self.runner = None
        if self.rank and self._failure and not error:
            raise EngineError(self._failure)

    def _exchange(self, value: object) -> list[Any]:
        if self.rank:
            self._send(_Gathered(value))
            return self._value_from(self._channels[0])
        values = [value, *map(self._value_from, self._channels)]
        self._send(_Gathered(values))
        return values

    def _value_from(self, channel: Channel) -> Any:
        if isinstance(message := self._gathered[channel].get(), _Gathered):
            return message.value
        self._gathered[channel].put(message)  # it has ended, so every later gather gets this too
        if self._has_ended.is_set():
            raise EngineError(self._failure or "the engine is closed")
        return _Fault(EngineError, f"process {channel.peer} has closed its engine")

    def _send(self, message: _Call | _Gathered | _End) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for channel in self._channels:
            try:
                channel.send(pickled)
            except OSError as error:
                if not self._has_ended.is_set() and not self.rank:
                    self._fail_for_peer(channel, error)

    def _listen(self, channel: Channel) -> None:
        try:
            while True:
                message = channel.receive()
                if isinstance(message, _End) and message.failure:
                    return self.fail(message.failure)
                (self._calls if self.rank else self._gathered[channel]).put(message)
                if self.rank and isinstance(message, _End):
                    return None
        except Exception as error:
            if not self._has_ended.is_set():
                self._fail_for_peer(channel, error)
        finally:
            channel.close()

    def _fail_for_peer(self, channel: Channel, error: Exception) -> None:
        is_silent = isinstance(error, BlockingIOError | TimeoutError)
        how = f"has been silent for {SILENCE_SECONDS} s" if is_silent else "is lost"
        self.fail(f"process {channel.peer} {how}")

    @own_settings()
    def _replay(self) -> None:
        try:
            while not isinstance(message := self._calls.get(), _End):
                if isinstance(message, _Call):
                    getattr(self.runner, message.method)(*message.arguments)
                else:
                    self._gathered[self._channels[0]].put(message)
            self._end()
        except BaseException as error:
            self.fail(f"process {self.rank} has failed: {error!r}")

    def _end(self) -> None:
        self._has_ended.set()
        for queue in self._gathered.values():
            queue.put(_End(None))
