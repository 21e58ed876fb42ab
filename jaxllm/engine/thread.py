"""Runs the engine loop on a thread of its own, and carries messages to and from it."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from jaxllm.engine.job import Failure, Update
from jaxllm.engine.loop import EngineLoop
from jaxllm.runtime.devices import own_settings
from jaxllm.types.errors import EngineError
from jaxllm.types.outputs import EngineStats
from jaxllm.types.request import Request

_log = logging.getLogger(__name__)

# Called on the engine's thread, at most once a step. It must neither block nor raise.
type Sink = Callable[[list[Update]], None]


class _Submit(NamedTuple):
    requests: list[Request]
    sink: Sink
    streaming: bool


class _Abort(NamedTuple):
    request_ids: list[str]


class _WarmUp(NamedTuple):
    done: Future[None]
    with_adapters: bool


class _Close:
    pass


class EngineThread:
    """Every submitted request gets exactly one final update, even if the loop dies."""

    def __init__(self, loop: EngineLoop) -> None:
        self.loop: EngineLoop | None = loop  # dropped at the end, which frees the devices' memory
        self._last_stats = loop.stats()
        self._inbox: SimpleQueue[_Submit | _Abort | _WarmUp | _Close] = SimpleQueue()
        self._sinks: dict[str, Sink] = {}
        self._lock = threading.Lock()  # orders new work against the end of the thread
        self.end_reason: str | None = None
        self._busy_since: float | None = None  # the start of this step or message
        self._thread = threading.Thread(target=self._run, name="jaxllm-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request], sink: Sink, streaming: bool) -> None:
        self._send(_Submit(requests, sink, streaming))

    def abort(self, request_ids: Iterable[str]) -> None:
        self._inbox.put(_Abort(list(request_ids)))

    def warm_up(self, with_adapters: bool) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._send(_WarmUp(done, with_adapters))
        return done

    def stats(self) -> EngineStats:
        loop = self.loop
        return loop.stats() if loop else self._last_stats

    def busy_seconds(self) -> float:
        """How long the current step has taken so far. 0 while there is nothing to do."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def close(self) -> None:
        self._inbox.put(_Close())
        if threading.current_thread() is not self._thread:  # the garbage collector may call this
            self._thread.join()

    def _send(self, message: _Submit | _WarmUp) -> None:
        with self._lock:
            if self.end_reason:
                raise EngineError(self.end_reason)
            self._inbox.put(message)

    @own_settings()
    def _run(self) -> None:
        assert self.loop is not None
        reason, cause = "the engine is closed", None
        try:
            while self._read_inbox(self.loop):
                self._busy_since = time.monotonic()
                self.loop.step()
                self._deliver(self.loop.take_updates())
        except BaseException as error:
            _log.exception("The engine has stopped")
            reason, cause = f"the engine has stopped: {error!r}", error
        with self._lock:
            self.end_reason = reason
        self._last_stats, self.loop = self.loop.stats(), None
        self._fail_the_rest(reason, cause)

    def _read_inbox(self, loop: EngineLoop) -> bool:
        """Waits while there is nothing to run. Returns False when it is time to close."""
        while not (loop.has_work and self._inbox.empty()):
            self._busy_since = None
            message = self._inbox.get()
            self._busy_since = time.monotonic()
            match message:
                case _Submit(requests, sink, streaming):
                    self._sinks |= {request.request_id: sink for request in requests}
                    for request in requests:
                        loop.add(request, streaming)
                case _Abort(request_ids):
                    for request_id in request_ids:
                        loop.abort(request_id)
                case _WarmUp(done, with_adapters):
                    try:
                        loop.runner.warm_up(with_adapters)
                    except BaseException as error:
                        done.set_exception(error)
                        raise
                    done.set_result(None)
                case _Close():
                    for request_id in self._sinks:
                        loop.abort(request_id)
            self._deliver(loop.take_updates())
            if isinstance(message, _Close):
                return False
        return True

    def _deliver(self, updates: list[Update]) -> None:
        batches: defaultdict[Sink, list[Update]] = defaultdict(list)
        for update in updates:
            batches[self._sinks[update.request_id]].append(update)
            if update.finished:
                del self._sinks[update.request_id]
        for sink, batch in batches.items():
            sink(batch)

    def _fail_the_rest(self, reason: str, cause: BaseException | None) -> None:
        with suppress(Empty):
            while True:
                match self._inbox.get_nowait():
                    case _Submit(requests, sink, _):
                        self._sinks |= {request.request_id: sink for request in requests}
                    case _WarmUp(done):
                        done.set_exception(EngineError(reason))
        self._deliver([Failure(request_id, reason, cause) for request_id in self._sinks])
