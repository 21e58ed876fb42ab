"""Data parallelism: an engine thread for each replica of the model, behind one interface."""

import threading
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from jaxllm.config import Mode
from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.router import Router
from jaxllm.engine.thread import EngineThread, Sink
from jaxllm.errors import EngineError
from jaxllm.outputs import EngineStats
from jaxllm.scheduler.request import Request

ASLEEP = "the engine is asleep; call wake_up() first"
NO_WEIGHTS = "sleep(level=2) has freed the weights; call update_weights() with all of them"


@dataclass
class AbortLog:
    """A link in the chain of aborts by public id. A call holds the newest from its start, and so
    finds those that came while its requests were being built."""

    public_ids: Container[str] | None = ()  # None means all
    later: "AbortLog | None" = None

    def later_ones_name(self, public_id: str) -> bool:
        link = self.later
        while link and link.public_ids is not None and public_id not in link.public_ids:
            link = link.later
        return link is not None


class Replicas:
    """Routes requests to the replicas' threads. If one replica stops, all do."""

    def __init__(
        self, loops: list[EngineLoop], router: Router, process_group: ProcessGroup
    ) -> None:
        self.threads = [EngineThread(loop, router.finish, process_group.fail) for loop in loops]
        self.is_asleep = self.lacks_weights = self.stays_paused = False
        self.newest_abort = AbortLog()
        self.callers: set[threading.Thread] = set()  # which wait for outputs
        self._router, self._process_group = router, process_group
        self._lock = threading.Lock()  # a call's requests all come before a pause, or all after
        process_group.on_failure = self._fail

    def submit(self, requests: list[Request], sink: Sink, tag: object, streaming: bool) -> None:
        if self._process_group.rank:
            raise EngineError(
                f"only process 0 takes requests, and this is {self._process_group.rank}"
            )
        with self._lock:
            if reason := self.end_reason:
                raise EngineError(reason)
            shares: defaultdict[int, list[Request]] = defaultdict(list)
            for request in requests:
                shares[self._router.choose(request)].append(request)
            for index, share in shares.items():
                self.threads[index].submit(share, sink, tag, streaming)

    def abort(self, request_ids: Iterable[str]) -> None:
        listed = list(request_ids)
        for thread in self.threads:
            thread.abort(listed)

    def abort_by_public_id(self, public_ids: Container[str] | None) -> None:
        """Aborts the requests that their callers know by these ids. None means all."""
        with self._lock:
            self.newest_abort.later = self.newest_abort = AbortLog(public_ids)
        for thread in self.threads:
            listed = thread.open_requests().items()
            thread.abort(i for i, public in listed if public_ids is None or public in public_ids)

    @property
    def refusal(self) -> str | None:
        """Why no step can run."""
        return ASLEEP if self.is_asleep else NO_WEIGHTS if self.lacks_weights else None

    @property
    def is_abandoned(self) -> bool:
        """Whether the program is ending, and no thread is left to let the engine step."""
        main = threading.main_thread()
        # The main thread counts as alive while it waits for thread pools at exit.
        has_ended = not main.is_alive() or getattr(threading, "_SHUTTING_DOWN", False)
        if not (has_ended and (self.stays_paused or self.refusal)):
            return False
        return all(t.daemon or t is main or t in self.callers for t in threading.enumerate())

    def warm_up(self, with_adapters: bool) -> None:
        for done in [thread.warm_up(with_adapters) for thread in self.threads]:
            done.result()

    @contextmanager
    def paused(self, mode: Mode = "wait") -> Iterator[list[EngineLoop]]:
        """Yields the loops with no step in flight. New requests wait meanwhile."""
        try:
            with self._lock:
                idle = [thread.pause(drains=mode == "wait") for thread in self.threads]
                earlier = [i for thread in self.threads for i in thread.open_requests()]
            yield [loop.result() for loop in idle]
            if mode == "abort":  # last, so that an error aborts nothing
                self.abort(earlier)  # the threads do it as they resume, before any step
        finally:
            for thread in self.threads:
                thread.resume(self.refusal, self.stays_paused)

    def reset_prefix_cache(self, loops: list[EngineLoop], recompute: bool) -> None:
        for loop in loops:
            loop.reset_prefix_cache(recompute)
        with self._lock:
            self._router.reset_prefix_cache()

    def stats(self) -> EngineStats:
        each = [thread.stats() for thread in self.threads]
        names = (field.name for field in fields(EngineStats))
        return EngineStats(**{name: _total([getattr(s, name) for s in each]) for name in names})

    def busy_seconds(self) -> float:
        return max(thread.busy_seconds() for thread in self.threads)

    @property
    def end_reason(self) -> str | None:
        return next(filter(None, (thread.end_reason for thread in self.threads)), None)

    def close(self) -> None:
        for thread in self.threads:
            thread.close()
        # The garbage collector may call this on an engine thread, which must not join the others.
        if not any(thread.is_current for thread in self.threads):
            for thread in self.threads:
                thread.join()
        self._process_group.close()

    def _fail(self, reason: str) -> None:
        for thread in self.threads:
            thread.fail(reason)


def _total(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: sum(each[key] for each in values) for key in values[0]}
    return sum(values)
