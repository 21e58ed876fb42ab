"""Runs the engine loop on a thread of its own, and carries messages to and from it."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, NamedTuple

from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.output.request_state import EngineOutput, Failure
from jaxllm.errors import CLOSED, EngineError
from jaxllm.jax_settings import own_settings
from jaxllm.outputs import EngineStats
from jaxllm.scheduler.request import Request

_log = logging.getLogger(__name__)
_JOIN_SECONDS = 1

# An output, after the tag that its request was submitted with.
type TaggedOutput = tuple[Any, EngineOutput]
# Takes outputs on the engine's thread, at most once a step. It must neither block nor raise.
type Sink = Callable[[list[TaggedOutput]], None]


class _Submit(NamedTuple):
    requests: list[Request]
    streaming: bool


class _Abort(NamedTuple):
    request_ids: list[str]


class _WarmUp(NamedTuple):
    done: Future[None]
    with_adapters: bool


class _Pause(NamedTuple):
    """Lends the loop to another thread until `_Resume`. Updates and sleeps use it too."""

    idle: Future[EngineLoop]
    drains: bool  # whether the open requests finish first


class _Resume(NamedTuple):
    refusal: str | None  # why requests are refused from then on, as in a sleep
    stays_paused: bool  # the user's `pause()`: no step runs, and new requests are held


class _Close:
    pass


type _Message = _Submit | _Abort | _WarmUp | _Pause | _Resume | _Close


class EngineThread:
    """Runs one replica's loop. Every submitted request gets exactly one final output, even if the
    loop dies or hangs."""

    def __init__(
        self, loop: EngineLoop, on_finish: Callable[[str], None], on_crash: Callable[[str], None]
    ) -> None:
        """`on_finish` gets the id of each finished request, and `on_crash` why the loop died."""
        self.loop: EngineLoop | None = loop  # dropped at the end, which frees the devices' memory
        self.end_reason: str | None = None
        self._on_finish, self._on_crash = on_finish, on_crash
        self._last_stats = loop.stats()
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._lock = threading.Lock()  # guards `end_reason`, `_sinks` and `_futures`
        self._sinks: dict[str, tuple[Sink, Any, str]] = {}  # by request id, with tag and public id
        self._futures: set[Future[Any]] = set()
        self._pause: _Pause | None = None
        self._held: dict[str, tuple[Request, bool]] = {}  # submitted during the pause
        self._refusal: str | None = None
        self._stays_paused = False
        self._deferred: list[_Abort] = []  # that came while another thread owned the loop
        self._busy_since: float | None = None  # the start of this step or message
        self._thread = threading.Thread(target=self._run, name="jaxllm-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request], sink: Sink, tag: object, streaming: bool) -> None:
        with self._lock:
            self._send(_Submit(requests, streaming))
            self._sinks |= {r.request_id: (sink, tag, r.public_id) for r in requests}

    def abort(self, request_ids: Iterable[str]) -> None:
        self._inbox.put(_Abort(list(request_ids)))

    def open_requests(self) -> dict[str, str]:
        """Maps the id of each unfinished request to the one that its caller knows."""
        with self._lock:
            return {request_id: public_id for request_id, (_, _, public_id) in self._sinks.items()}

    def warm_up(self, with_adapters: bool) -> Future[None]:
        return self._send_with_future(_WarmUp(Future(), with_adapters))

    def pause(self, drains: bool) -> Future[EngineLoop]:
        """The future gives the loop between two steps, or with `drains` once its requests have
        finished. If it may not step, it does not wait. The caller owns the loop until `resume`."""
        return self._send_with_future(_Pause(Future(), drains))

    def resume(self, refusal: str | None, stays_paused: bool) -> None:
        """Takes the loop back. With either argument it runs no step until the next pause, and new
        requests wait if it `stays_paused`, or else fail with the `refusal`."""
        self._inbox.put(_Resume(refusal, stays_paused))

    def stats(self) -> EngineStats:
        if not (loop := self.loop):
            return self._last_stats
        stats = loop.stats()
        return replace(stats, num_waiting=stats.num_waiting + len(self._held))

    def busy_seconds(self) -> float:
        """Returns how long the current step has taken so far, or 0 if the loop is idle."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def fail(self, reason: str, cause: BaseException | None = None) -> None:
        """Fails all open requests and futures. Any thread may call it, as the engine's may hang."""
        with self._lock:
            self.end_reason = reason = self.end_reason or reason
            while self._futures:
                self._futures.pop().set_exception(EngineError(reason))
            failures = [Failure(request_id, reason, cause) for request_id in self._sinks]
        self._deliver(failures)
        self._inbox.put(_Close())

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        self._inbox.put(_Close())

    def join(self) -> None:
        while self._thread.is_alive():
            has_failed = self.end_reason is not None
            self._thread.join(_JOIN_SECONDS)
            if has_failed:
                break

    def _send(self, message: _Message) -> None:
        if self.end_reason:
            raise EngineError(self.end_reason)
        self._inbox.put(message)

    def _send_with_future(self, message: _WarmUp | _Pause) -> Future[Any]:
        with self._lock:
            self._send(message)
            self._futures.add(message[0])
        return message[0]

    def _resolve[T](self, future: Future[T], value: T) -> None:
        with self._lock:
            if future in self._futures:
                self._futures.remove(future)
                future.set_result(value)

    @own_settings()
    def _run(self) -> None:
        assert self.loop is not None
        self.loop.on_updates = self._deliver_updates
        reason, cause = CLOSED, None
        try:
            while self._read_inbox(self.loop):
                self._busy_since = time.monotonic()
                self.loop.step()
                self._deliver_updates()
            if not self.end_reason:  # after a failure, the step may never end
                self.loop.settle()
        except BaseException as error:
            _log.exception("The engine has stopped")
            reason, cause = f"the engine has stopped: {error!r}", error
        self._last_stats, self.loop, self._pause = self.loop.stats(), None, None
        self.fail(reason, cause)
        if cause:
            self._on_crash(reason)

    def _read_inbox(self, loop: EngineLoop) -> bool:
        """Handles messages until there is a step to run. Returns False when it is time to close."""
        while not (self._may_step(loop) and self._inbox.empty()):
            if self._pause and not self._pause.idle.done() and not self._may_step(loop):
                loop.flush()
                self._deliver_updates()
                self._resolve(self._pause.idle, loop)
            self._busy_since = None
            message = self._inbox.get()
            self._busy_since = time.monotonic()
            self._handle(message, loop)
            self._deliver_updates()
            if isinstance(message, _Close):
                return False
        return True

    def _may_step(self, loop: EngineLoop) -> bool:
        is_stopped = self._pause and (self._pause.idle.done() or not self._pause.drains)
        return loop.has_work and not (is_stopped or self._stays_paused or self._refusal)

    def _handle(self, message: _Message, loop: EngineLoop) -> None:
        match message:
            case _Submit(requests, streaming):
                self._held |= {request.request_id: (request, streaming) for request in requests}
            case _Abort() if self._pause and self._pause.idle.done():
                self._deferred.append(message)
            case _Abort(request_ids):
                self._abort(request_ids, loop)
            case _WarmUp(done, with_adapters):
                loop.flush()  # or a pipeline's batches would lose their logs
                loop.runner.warm_up(with_adapters)
                self._resolve(done, None)
            case _Pause():
                self._pause = message
            case _Resume(refusal, stays_paused):
                if self._stays_paused and not stays_paused:  # these were accepted, so they stay
                    self._add_held(loop)
                self._pause, self._refusal, self._stays_paused = None, refusal, stays_paused
                deferred, self._deferred = self._deferred, []
                self._abort([i for each in deferred for i in each.request_ids], loop)
            case _Close():
                self._abort(self.open_requests(), loop)
        if self._held and not (self._pause or self._stays_paused):
            if refusal := self._refusal:
                held, self._held = self._held, {}
                self._deliver([Failure(i, refusal, is_refusal=True) for i in held])
            else:
                self._add_held(loop)

    def _add_held(self, loop: EngineLoop) -> None:
        held, self._held = self._held, {}
        for request, streaming in held.values():
            loop.add(request, streaming)

    def _abort(self, request_ids: Iterable[str], loop: EngineLoop) -> None:
        for request_id in request_ids:
            if request_id in self._held:
                loop.add(*self._held.pop(request_id))
            loop.abort(request_id)

    def _deliver_updates(self) -> None:
        if self.loop and (updates := self.loop.take_updates()):
            self._deliver(updates)

    def _deliver(self, outputs: Iterable[EngineOutput]) -> None:
        batches: defaultdict[Sink, list[TaggedOutput]] = defaultdict(list)
        with self._lock:
            for output in outputs:
                if output.request_id in self._sinks:  # unless `fail` has answered it
                    sink, tag, _ = self._sinks[output.request_id]
                    batches[sink].append((tag, output))
                    if output.finished:
                        del self._sinks[output.request_id]
                        self._on_finish(output.request_id)
            for sink, batch in batches.items():
                sink(batch)
