"""A bounded pool of grammar processes.

A thread that waits for a matcher talks to the processes itself, since switching threads costs more
than most masks do. Each process also has a thread of its own, which takes over whatever is slow.

An output stays with one process while that goes well. If another grammar holds the process up or
kills it, the output moves on and is rebuilt from its tokens.
"""

import itertools
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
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
_SOCKET_BYTES = 2**16  # sending a larger message may wait for the process to read it
_ATTEND_SECONDS = 0.01  # how long a waiting thread talks to a process itself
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
    """Resolves every matcher that is waited for, if only with an error. Any thread may call it."""

    def __init__(self, vocabulary: tuple[str, int, list[int]], valid_ids: bytes) -> None:
        """No mask that it gives will allow more than `valid_ids` does."""
        # Equal masks from different processes become one object, which is quick to look up.
        self.restrict = lru_cache(matcher_host.KNOWN_MASKS)(partial(both, valid_ids))
        self.is_closed = False
        self.workers = [_Worker(self) for _ in range(MAX_PROCESSES)]
        self._vocabulary = vocabulary
        self._fork_server: ForkServer | None = None
        self._placing, self._forking = threading.Lock(), threading.Lock()

    def submit(self, matcher: Matcher) -> None:
        self.give(matcher.job.workers.get(matcher.lane) or self.place(matcher), matcher)

    def give(self, worker: "_Worker", matcher: Matcher) -> None:
        matcher.worker = worker
        worker.inbox.append(matcher)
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
            worker.wake()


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


class _Process:
    """The engine's end of one child, and the record of what that child holds."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pid: int = connection.recv()
        self.is_fresh = True  # it holds nothing yet
        self.unused: list[int] = []  # any thread may add to this
        self.masks: list[bytes] = []  # that its answers refer to
        self._compiled: LRUCache[bytes, int] = LRUCache(_GRAMMARS_A_PROCESS)  # numbers by digest
        self._numbers = itertools.count()
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, batches: deque[_Batch]) -> None:
        """Never waits, since a large message gets a thread of its own."""
        unused = [self.unused.pop() for _ in range(len(self.unused))]
        message = pickle.dumps((unused, [self._encode(batch) for batch in batches]))
        if len(message) <= _SOCKET_BYTES:
            self.connection.send_bytes(message)
        else:  # the original may be closed meanwhile
            copy = Connection(os.dup(self.connection.fileno()))
            threading.Thread(target=_send_and_close, args=(copy, message), daemon=True).start()

    def has_answer(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def kill(self) -> NoReturn:
        if not self.has_answer(0):  # so it has not ended, and the id is still its own
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        raise EOFError

    def _encode(self, batch: _Batch) -> tuple[Compilation | None, list[Query]]:
        job, compilation, unused = batch.job, None, self.unused
        queries: list[Query] = []
        for matcher in batch.matchers:
            origin = matcher.origin
            history: Sequence[int] = ()
            if origin and (held := origin.handle) and held.unused is unused:
                start, num_copies = held.number, int(origin.is_shared)
                if not num_copies:
                    matcher.handle, origin.handle = held, None
            else:
                if job.digest not in self._compiled:
                    if len(self._compiled) == self._compiled.maxsize:
                        unused.append(self._compiled.popitem()[1])
                    first = self._compiled[job.digest] = next(self._numbers)
                    compilation = first, job.source, job.compile_seconds
                start, num_copies = self._compiled[job.digest], matcher.num_copies
                history = origin.history if origin else ()
            if num_copies:
                matcher.handle = RemoteHandle(unused, number := next(self._numbers))
            else:
                number = start
            asked = matcher.token_ids, matcher.draft_tokens, matcher.parent
            queries.append((number, start, num_copies, history, *asked))
        return compilation, queries


def _send_and_close(connection: Connection, message: bytes) -> None:
    with connection, suppress(OSError):  # whoever waits for the answer sees that the process died
        connection.send_bytes(message)


class _Worker:
    """Feeds one process of the pool. The thread and the process start when first needed."""

    def __init__(self, pool: MatcherPool) -> None:
        self.inbox: deque[Matcher] = deque()  # not sent yet; any thread may append to it
        self.jobs: weakref.WeakSet[GrammarJob] = weakref.WeakSet()
        self.is_held_up = False
        self.process: _Process | None = None
        self.thread = threading.Thread(target=self._run, name="jaxllm-grammar", daemon=True)
        self._pool = pool
        self._sent: deque[_Batch] = deque()  # not answered yet
        self._talking = threading.Lock()  # guards the process, `_sent`, and taking from the inbox
        self._wakes: SimpleQueue[None] = SimpleQueue()  # unlike an event, safe in a signal handler

    def load(self) -> tuple[bool, float]:
        return self.is_held_up, sum(max(job.mask_seconds, 1e-3) for job in self.jobs)

    def wake(self) -> None:
        """Has the worker's thread resolve all that is in the inbox or sent."""
        self._wakes.put(None)

    def attend(self, matcher: Matcher, seconds: float | None) -> None:
        """Starts the work of all processes, and briefly reads this one's answers. If the matcher's
        is not among them, the worker's thread takes over."""
        # A new grammar is waited for on the user's thread, where an interrupt could cut a message.
        if matcher.origin:
            seconds = _ATTEND_SECONDS if seconds is None else min(seconds, _ATTEND_SECONDS)
            deadline = time.monotonic() + seconds
            for worker in self._pool.workers:
                if worker.inbox and not worker._sent and not worker._try_to_talk():
                    worker.wake()
            while not matcher.is_ready and self._try_to_talk(deadline):
                pass
        if not matcher.is_ready:
            self.wake()

    def _try_to_talk(self, deadline: float = 0) -> bool:
        """Reads an answer that is due and comes by the deadline, or else sends the inbox. Returns
        False if it did neither, and so leaves the work to the worker's thread."""
        if not self._talking.acquire(blocking=False):
            return False
        try:
            if not (process := self.process) or self._pool.is_closed:
                return False
            if not self._sent:
                return self._send(process)
            if has_answer := process.has_answer(max(0, deadline - time.monotonic())):
                self._receive(process)
            return has_answer
        except Exception:
            self._drop_process()
            self.wake()
            return False
        finally:
            self._talking.release()

    def _run(self) -> None:
        while not self._pool.is_closed:
            for _ in range(max(1, self._wakes.qsize())):
                self._wakes.get()
            with self._talking:
                while self._sent or self.inbox:
                    self._answer()
                    self.is_held_up = False
        with self._talking:
            self._take_back()
            _fail(self._waiting(), CLOSED)
            if self.process:
                self.process.connection.close()

    def _waiting(self) -> list[Matcher]:
        return [self.inbox.popleft() for _ in range(len(self.inbox))]

    def _answer(self) -> None:
        """Resolves what was sent, or else the inbox, or passes it on to other workers."""
        try:
            process = self.process = self.process or _Process(self._pool.fork())
        except Exception as error:
            _fail(self._waiting(), CLOSED if self._pool.is_closed else f"{NO_PROCESS}: {error!r}")
            return
        try:
            if self._sent or self._send(process):
                self._supervise(process)
        except Exception:
            self._drop_process()

    def _send(self, process: _Process) -> bool:
        """Returns whether there was any work."""
        self._sent.extend(filter(_is_open, _batched(self._waiting())))
        if self._sent:
            process.send(self._sent)
        return bool(self._sent)

    def _receive(self, process: _Process) -> None:
        """Resolves the oldest batch, whose answer has come."""
        (num_known, new_masks, answers), process.is_fresh = process.connection.recv(), False
        process.masks[num_known:] = map(self._pool.restrict, new_masks)
        batch = self._sent[0]
        for matcher, answer in zip(batch.matchers, answers, strict=False):  # they may have left
            matcher.resolve(answer, process.masks)
        self._sent.popleft()
        with batch.job.answered:
            batch.job.answered.notify_all()

    def _supervise(self, process: _Process) -> None:
        """Receives all that was sent, however long it takes."""
        job, since = None, 0.0
        while self._sent:
            batch, asked = self._sent[0], time.monotonic()
            if batch.job.failure:  # the rest of its work could take minutes
                process.kill()
            if batch.job is not job:
                job, since = batch.job, asked
            elif asked > since + _HOLD_UP_SECONDS:
                self._migrate_others()
            while not process.has_answer(_HOLD_UP_SECONDS):
                self._migrate_others()
                if self._pool.is_closed or time.monotonic() > asked + _HANG_SECONDS:
                    process.kill()
            self._receive(process)

    def _drop_process(self) -> None:
        """Gives up the process after an error, which as a rule means that it has died."""
        assert self.process is not None
        self.process.connection.close()
        is_alone, self.process = self.process.is_fresh, None
        # What others left in the process may have used up its memory, so a grammar is blamed only
        # if it dies alone. A trial with less time gets no second chance.
        if self._sent and (is_alone or self._sent[0].job.compile_seconds < COMPILE_SECONDS):
            reason = "it takes too much time or memory, or is nested too deeply"
            _fail(self._sent.popleft().matchers, reason)
        self._take_back()

    def _take_back(self) -> None:
        """Returns what was sent to the front of the inbox, in its order."""
        while self._sent:
            self.inbox.extendleft(reversed(self._sent.pop().matchers))

    def _migrate_others(self) -> None:
        """Passes on the work of all jobs but the one that holds this process up."""
        self.is_held_up, holder, pool = True, self._sent[0].job, self._pool
        if all(worker.is_held_up for worker in pool.workers):
            return
        leaving: list[Matcher] = []
        for matcher in self._waiting():
            (self.inbox if matcher.job is holder else leaving).append(matcher)
        for batch in self._sent:
            if batch.job is not holder:
                leaving += batch.matchers
                batch.matchers = []
        for matcher in leaving:
            pool.give(worker := pool.place(matcher), matcher)
            worker.wake()


def _batched(matchers: list[Matcher]) -> list[_Batch]:
    by_job = defaultdict(list)
    for matcher in matchers:
        by_job[matcher.job].append(matcher)
    return [
        _Batch(job, list(some))
        for job, members in by_job.items()
        for some in itertools.batched(members, _BATCH_SIZE)
    ]


def _is_open(batch: _Batch) -> bool:
    """Resolves the batch at once if its job has failed."""
    if batch.job.failure:
        _fail(batch.matchers, batch.job.failure)
        return False
    return True
