"""The processes that share a model. Process 0 schedules, and the others replay its launches.

A lost process leaves the rest inside collectives that never end. So the first to notice tells the
others, and in each of them the engine's calls raise. Whether a process then exits is up to its
program. A process on its own is the team with no links.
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
_GRACE_SECONDS = 5  # for process 0 to close too, when a later one closes with an error


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]


class _Vote(NamedTuple):
    value: Any  # from process 0, the list of everyone's


class _Fault(NamedTuple):
    """Stands for the vote of a process that cannot go on."""

    kind: type[Exception]
    message: str


class _End(NamedTuple):
    failure: str | None  # None: its sender has closed the engine


class ProcessGroup:
    def __init__(self, rank: int = 0, channels: Sequence[Channel] = ()) -> None:
        self.rank = rank
        self.replayer: object = None  # whose methods process 0 calls
        self.on_failure: Callable[[str], None] = lambda reason: None
        self._own_error: BaseException | None = None
        self._channels = channels
        self._votes = {channel: SimpleQueue[_Vote | _End]() for channel in channels}
        self._calls: SimpleQueue[_Call | _Vote | _End] = SimpleQueue()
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
        """From process 0, have the others call this on their `replayer`."""
        if self._channels and not self.rank:
            self._send(_Call(method, arguments))

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, once all that was relayed before has been replayed."""
        values = self._exchange(value)
        for fault in values:
            if isinstance(fault, _Fault):
                self._shared_error = fault.kind(fault.message)
                raise self._shared_error
        return values

    def agree(self, value: object, otherwise: Exception) -> None:
        if any(other != value for other in self.gather(value)):
            raise otherwise

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this block raises in any process, it does in all."""
        try:
            yield
        except Exception as error:
            if error is not self._shared_error and not self._has_ended.is_set():
                is_ours = isinstance(error, CheckpointError | ConfigError)
                kind = type(error) if is_ours else EngineError
                self._exchange(_Fault(kind, f"process {self.rank}: {error}"))
            raise
        self.gather(None)

    def fail(self, reason: str) -> None:
        """Stop the engine in every process."""
        if not self._has_failed.acquire(blocking=False):
            return
        self._failure = reason
        self.on_failure(reason)
        self._end()
        if self._channels:
            _log.error("The engine has stopped in every process, since %s", reason)
            self._send(_End(reason))

    def note_error(self, error: BaseException | None) -> None:
        """What this process's program is raising as it closes the engine."""
        if self.rank and (error.code if isinstance(error, SystemExit) else error):
            self._own_error = error

    def close(self) -> None:
        """Process 0 dismisses the others. They wait here for that, and replay meanwhile."""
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
        self.replayer = None
        if self.rank and self._failure and not error:
            raise EngineError(self._failure)

    def _exchange(self, value: object) -> list[Any]:
        if self.rank:
            self._send(_Vote(value))
            return self._vote_of(self._channels[0])
        values = [value, *map(self._vote_of, self._channels)]
        self._send(_Vote(values))
        return values

    def _vote_of(self, channel: Channel) -> Any:
        if isinstance(vote := self._votes[channel].get(), _Vote):
            return vote.value
        self._votes[channel].put(vote)  # it answers every later vote too
        if self._has_ended.is_set():
            raise EngineError(self._failure or "the engine is closed")
        return _Fault(EngineError, f"process {channel.peer} has closed its engine")

    def _send(self, message: _Call | _Vote | _End) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for channel in self._channels:
            try:
                channel.send(pickled)
            except OSError as error:
                if not self._has_ended.is_set() and not self.rank:
                    self._lose(channel, error)

    def _listen(self, channel: Channel) -> None:
        try:
            while True:
                message = channel.receive()
                if isinstance(message, _End) and message.failure:
                    return self.fail(message.failure)
                (self._calls if self.rank else self._votes[channel]).put(message)
                if self.rank and isinstance(message, _End):
                    return None
        except Exception as error:
            if not self._has_ended.is_set():
                self._lose(channel, error)
        finally:
            channel.close()

    def _lose(self, channel: Channel, error: Exception) -> None:
        is_silent = isinstance(error, TimeoutError)
        how = f"has been silent for {SILENCE_SECONDS} s" if is_silent else "is lost"
        self.fail(f"process {channel.peer} {how}")

    @own_settings()
    def _replay(self) -> None:
        try:
            while not isinstance(message := self._calls.get(), _End):
                if isinstance(message, _Call):
                    getattr(self.replayer, message.method)(*message.arguments)
                else:
                    self._votes[self._channels[0]].put(message)
            self._end()
        except BaseException as error:
            self.fail(f"process {self.rank} has failed: {error!r}")

    def _end(self) -> None:
        self._has_ended.set()
        for votes in self._votes.values():
            votes.put(_End(None))
