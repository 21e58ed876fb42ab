"""A bounded pool of grammar processes, each with a thread that feeds it.

An output stays with one process while that goes well. If another grammar holds the process up or
kills it, the output moves on and is rebuilt from its tokens.
"""

import itertools
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from queue import SimpleQueue
from typing import NoReturn

from cachetools import LRUCache

from jaxllm.errors import CLOSED
from jaxllm.sampling.grammar import matcher_host
from jaxllm.sampling.grammar.matcher import COMPILE_SECONDS, GrammarJob, Matcher, RemoteHandle
from jaxllm.sampling.grammar.matcher_host import Compilation, Query
from jaxllm.sampling.grammar.token_mask import both

MAX_PROCESSES = 8
NO_PROCESS = "it needs a process, and none could start"
_GRAMMARS_A_PROCESS = 64  # that it keeps compiled
_BATCH_SIZE = 32
_HOLD_UP_SECONDS = 0.05  # after one job has had a process for this long, the others leave
_HANG_SECONDS = 60  # for a process that uses no CPU time, and so escapes its own limits


class ForkServer:
    """Starts the process that forks those of the pool. That process ends with this object."""

    def __init__(self, vocabulary: tuple[str, int, list[int]]) -> None:
        """Takes the arguments of `LLTokenizer`."""
        self._control, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", matcher_host.__file__]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        weakref.finalize(self, _end, self.process, self._control)
        self._control.send(vocabulary)

    def fork(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            send_handle(self._control, theirs.fileno(), self.process.pid)
        return ours


def _end(process: subprocess.Popen[bytes], control: Connection) -> None:
    control.close()
    process.kill()
    process.wait()


class MatcherPool:
    """Resolves every matcher, if only with an error. Any thread may submit one."""

    def __init__(self, vocabulary: tuple[str, int, list[int]], valid_ids: bytes) -> None:
        """No mask that it gives will allow more than `valid_ids` does."""
        self.valid_ids = valid_ids
        self.is_closed = False
        self.workers = [_Worker(self) for _ in range(MAX_PROCESSES)]
        self._vocabulary = vocabulary
        self._fork_server: ForkServer | None = None
        self._placing, self._forking = threading.Lock(), threading.Lock()

    def submit(self, matcher: Matcher) -> None:
        self.give(matcher.job.workers.get(matcher.lane) or self.place(matcher), matcher)

    def give(self, worker: "_Worker", matcher: Matcher) -> None:
        worker.inbox.put(matcher)
        if self.is_closed:  # the worker may have gone
            _fail([matcher], CLOSED)

    def place(self, matcher: Matcher) -> "_Worker":
        """Moves the matcher's lane to the least busy worker, unless all are held up."""
        job = matcher.job
        with self._placing:
            best = min(self.workers, key=_Worker.load)
            current = job.workers.get(matcher.lane)
            if current and (best.is_held_up or not current.is_held_up):
                best = current
            elif current:
                current.jobs.discard(job)
            job.workers[matcher.lane] = best
            best.jobs.add(job)
            if not best.thread.ident:
                best.thread.start()
        return best

    def fork(self) -> Connection:
        with self._forking:
            fork_server = self._fork_server
            if not self.is_closed and (
                fork_server is None or fork_server.process.poll() is not None
            ):
                fork_server = self._fork_server = ForkServer(self._vocabulary)
            if self.is_closed or fork_server is None:
                fork_server = self._fork_server = None  # it may have started during `close`
                raise EOFError
            return fork_server.fork()

    def close(self) -> None:
        """Takes no lock, since a signal handler may call it on the thread that holds one."""
        self.is_closed, self._fork_server = True, None
        for worker in self.workers:
            worker.inbox.put(None)


def _fail(matchers: list[Matcher], reason: str) -> None:
    for matcher in matchers:
        matcher.job.failure = matcher.job.failure or reason
        matcher.resolve(None)
        with matcher.job.answered:
            matcher.job.answered.notify_all()


@dataclass
class _Batch:
    """Matchers of one job, which a process answers in one message."""

    job: GrammarJob
    matchers: list[Matcher]
    numbers: range = range(0)  # that the process keeps their states under


class _Process:
    """The engine's end of one child, and the record of what that child holds."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pid: int = connection.recv()
        self.is_fresh = True  # it holds nothing yet
        self.unused: list[int] = []  # any thread may add to this
        self.masks: list[bytes] = []  # that its answers refer to
        self._compiled: LRUCache[bytes, int] = LRUCache(_GRAMMARS_A_PROCESS)  # numbers by digest
        self._next_number = 0
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, batches: deque[_Batch]) -> None:
        unused = [self.unused.pop() for _ in range(len(self.unused))]
        self.connection.send((unused, [self._encode(batch) for batch in batches]))

    def has_answer(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def kill(self) -> NoReturn:
        if not self.has_answer(0):  # so it has not ended, and the id is still its own
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        raise EOFError

    def _encode(self, batch: _Batch) -> tuple[Compilation | None, list[Query]]:
        job, compilation, first = batch.job, None, self._next_number
        self._next_number += 1 + len(batch.matchers)
        batch.numbers = range(first + 1, self._next_number)
        queries: list[Query] = []
        for number, matcher in zip(batch.numbers, batch.matchers, strict=True):
            origin = matcher.origin
            asked = matcher.token_ids, matcher.draft_tokens, matcher.parent
            if origin and (held := origin.handle) and held.unused is self.unused:
                queries.append((number, held.number, int(origin.is_shared), (), *asked))
                origin.handle = held if origin.is_shared else None
                continue
            if job.digest not in self._compiled:
                if len(self._compiled) == self._compiled.maxsize:
                    self.unused.append(self._compiled.popitem()[1])
                self._compiled[job.digest] = first
                compilation = first, job.source, job.compile_seconds
            start, history = self._compiled[job.digest], origin.history if origin else ()
            queries.append((number, start, matcher.num_copies, history, *asked))
        return compilation, queries


class _Worker:
    """Feeds one process of the pool. The thread and the process start when first needed."""

    def __init__(self, pool: MatcherPool) -> None:
        self.inbox: SimpleQueue[Matcher | None] = SimpleQueue()
        self.jobs: weakref.WeakSet[GrammarJob] = weakref.WeakSet()
        self.is_held_up = False
        self.process: _Process | None = None
        self.thread = threading.Thread(target=self._run, name="jaxllm-grammar", daemon=True)
        self._pool = pool

    def load(self) -> tuple[bool, float]:
        return self.is_held_up, sum(max(job.mask_seconds, 1e-3) for job in self.jobs)

    def _run(self) -> None:
        while not self._pool.is_closed:
            self._answer(_batched([self.inbox.get(), *self._waiting()]))
            self.is_held_up = False
        _fail([matcher for matcher in self._waiting() if matcher], CLOSED)
        if self.process:
            self.process.connection.close()

    def _waiting(self) -> list[Matcher | None]:
        return [self.inbox.get() for _ in range(self.inbox.qsize())]

    def _answer(self, batches: deque[_Batch]) -> None:
        """Resolves the batches, or passes them on to other workers."""
        while batches := deque(filter(_is_open, batches)):
            try:
                process = self.process = self.process or _Process(self._pool.fork())
            except Exception as error:
                reason = CLOSED if self._pool.is_closed else f"{NO_PROCESS}: {error!r}"
                _fail([matcher for batch in batches for matcher in batch.matchers], reason)
                return
            try:
                process.send(batches)
                self._receive(process, batches)
            except Exception:  # as a rule, the process has died
                process.connection.close()
                self.process, suspect = None, batches.popleft()
                # What others left in the process may have used up its memory, so a grammar is
                # blamed only if it dies alone. A trial with less time gets no second chance.
                if process.is_fresh or suspect.job.compile_seconds < COMPILE_SECONDS:
                    reason = "it takes too much time or memory, or is nested too deeply"
                    _fail(suspect.matchers, reason)
                else:
                    batches.appendleft(suspect)

    def _receive(self, process: _Process, batches: deque[_Batch]) -> None:
        """Removes each batch once it is answered."""
        job, since = None, 0.0
        while batches:
            batch, asked = batches[0], time.monotonic()
            if batch.job.failure:  # the rest of its work could take minutes
                process.kill()
            if batch.job is not job:
                job, since = batch.job, asked
            elif asked > since + _HOLD_UP_SECONDS:
                self._migrate_others(batches)
            while not process.has_answer(_HOLD_UP_SECONDS):
                self._migrate_others(batches)
                if self._pool.is_closed or time.monotonic() > asked + _HANG_SECONDS:
                    process.kill()
            (num_known, new_masks, answers), process.is_fresh = process.connection.recv(), False
            process.masks[num_known:] = [both(self._pool.valid_ids, mask) for mask in new_masks]
            if not batch.matchers:  # they have left
                process.unused += batch.numbers
            for matcher, number, answer in zip(
                batch.matchers, batch.numbers, answers, strict=False
            ):
                matcher.handle = RemoteHandle(process.unused, number)
                matcher.resolve(answer, process.masks)
            batches.popleft()
            with job.answered:
                job.answered.notify_all()

    def _migrate_others(self, batches: deque[_Batch]) -> None:
        """Passes on the work of all jobs but the one that holds this process up."""
        self.is_held_up, holder, pool = True, batches[0].job, self._pool
        if all(worker.is_held_up for worker in pool.workers):
            return
        for matcher in self._waiting():
            if matcher and matcher.job is not holder:
                pool.give(pool.place(matcher), matcher)
            else:
                self.inbox.put(matcher)
        for batch in itertools.islice(batches, 1, None):
            if batch.job is not holder:
                leaving, batch.matchers = batch.matchers, []
                for matcher in leaving:
                    pool.give(pool.place(matcher), matcher)


def _batched(matchers: list[Matcher | None]) -> deque[_Batch]:
    by_job = defaultdict(list)
    for matcher in filter(None, matchers):
        by_job[matcher.job].append(matcher)
    return deque(
        _Batch(job, list(some))
        for job, members in by_job.items()
        for some in itertools.batched(members, _BATCH_SIZE)
    )


def _is_open(batch: _Batch) -> bool:
    """Resolves the batch at once if its job has failed."""
    if batch.job.failure:
        _fail(batch.matchers, batch.job.failure)
    return bool(batch.matchers) and not batch.job.failure
