"""A bounded pool of grammar processes, each with a thread that feeds it.

An output stays with one process while that goes well. If another grammar holds the process up or
kills it, the output moves on and is rebuilt from its tokens.
"""

import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from jaxllm.errors import CLOSED
from jaxllm.sampling.grammar import matcher_host
from jaxllm.sampling.grammar.matcher import COMPILE_SECONDS, Family, Matcher, Residence
from jaxllm.sampling.grammar.matcher_host import Compilation, Query

MAX_PROCESSES = 8
NO_PROCESS = "it needs a process, and none could start"
_GRAMMARS_A_PROCESS = 64  # that it keeps compiled
_GROUP_SIZE = 16
_HOLD_UP_SECONDS = 0.05  # after one family has had a process for this long, the others leave
_HANG_SECONDS = 60  # for a process that uses no CPU time, and so escapes its own limits


class Launcher:
    """The process that forks those of the pool. It ends with this object."""

    def __init__(self, vocabulary: tuple[str, int, list[int]]) -> None:
        """Takes the arguments of `LLTokenizer`."""
        self._control, theirs = _socket_pair()
        with theirs:
            command = [sys.executable, "-P", matcher_host.__file__]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        weakref.finalize(self, _end, self.process, self._control)
        with Connection(self._control.dup().detach()) as connection:
            connection.send(vocabulary)

    def fork(self) -> Connection:
        ours, theirs = _socket_pair()
        with ours, theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return Connection(ours.detach())


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever the application's default time-out is
    return ends


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


class MatcherPool:
    """Any thread may submit. Every matcher is resolved in the end, if only with an error."""

    def __init__(self, vocabulary: tuple[str, int, list[int]]) -> None:
        self.is_closed = False
        self.workers = [_Worker(self) for _ in range(MAX_PROCESSES)]
        self._vocabulary = vocabulary
        self._launcher: Launcher | None = None
        self._placing, self._launching = threading.Lock(), threading.Lock()

    def submit(self, matcher: Matcher) -> None:
        self.give(matcher.family.workers.get(matcher.lane) or self.place(matcher), matcher)

    def give(self, worker: "_Worker", matcher: Matcher) -> None:
        worker.inbox.put(matcher)
        if self.is_closed:  # the worker may have gone
            _fail([matcher], CLOSED)

    def place(self, matcher: Matcher) -> "_Worker":
        """Moves the matcher's lane to the least busy worker, unless all are held up."""
        family = matcher.family
        with self._placing:
            best = min(self.workers, key=_Worker.load)
            current = family.workers.get(matcher.lane)
            if current and (best.is_held_up or not current.is_held_up):
                best = current
            elif current:
                current.families.discard(family)
            family.workers[matcher.lane] = best
            best.families.add(family)
            if not best.thread.ident:
                best.thread.start()
        return best

    def fork(self) -> Connection:
        with self._launching:
            launcher = self._launcher
            if not self.is_closed and (launcher is None or launcher.process.poll() is not None):
                launcher = self._launcher = Launcher(self._vocabulary)
            if self.is_closed or launcher is None:
                launcher = self._launcher = None  # it may have started during `close`
                raise EOFError
            return launcher.fork()

    def close(self) -> None:
        """Takes no lock, since a signal handler may call it on the thread that holds one."""
        self.is_closed, self._launcher = True, None
        for worker in self.workers:
            worker.inbox.put(None)


def _fail(matchers: list[Matcher], reason: str) -> None:
    for matcher in matchers:
        matcher.family.failure = matcher.family.failure or reason
        matcher.resolve(None)
        with matcher.family.answered:
            matcher.family.answered.notify_all()


@dataclass
class _Group:
    """Matchers of one family, which a process answers in one message."""

    family: Family
    matchers: list[Matcher]
    numbers: range = range(0)  # that the process keeps their states under


class _Process:
    """The engine's end of one child, and the record of what that child holds."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pid: int = connection.recv()
        self.is_fresh = True  # it holds nothing yet
        self.unused: list[int] = []  # any thread may add to this
        self._compiled: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._next_number = 0
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, groups: deque[_Group]) -> None:
        unused = [self.unused.pop() for _ in range(len(self.unused))]
        self.connection.send((unused, [self._encode(group) for group in groups]))

    def has_answer(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def kill(self) -> NoReturn:
        if not self.has_answer(0):  # so it has not ended, and the id is still its own
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        raise EOFError

    def _encode(self, group: _Group) -> tuple[Compilation | None, list[Query]]:
        family, compilation, first = group.family, None, self._next_number
        self._next_number += 1 + len(group.matchers)
        group.numbers = range(first + 1, self._next_number)
        queries: list[Query] = []
        for number, matcher in zip(group.numbers, group.matchers, strict=True):
            origin, asked = (
                matcher.origin,
                (matcher.token_ids, matcher.draft_tokens, matcher.parent),
            )
            if origin and (held := origin.residence) and held.unused is self.unused:
                queries.append((number, held.number, int(origin.is_shared), (), *asked))
                origin.residence = held if origin.is_shared else None
                continue
            if family.digest not in self._compiled:
                self._compiled[family.digest] = first
                compilation = first, family.source, family.compile_seconds
            self._compiled.move_to_end(family.digest)
            start, history = self._compiled[family.digest], origin.history if origin else ()
            queries.append((number, start, matcher.num_copies, history, *asked))
        if len(self._compiled) > _GRAMMARS_A_PROCESS:
            self.unused.append(self._compiled.popitem(last=False)[1])
        return compilation, queries


class _Worker:
    """One place in the pool. Its thread and its process start when they are first needed."""

    def __init__(self, pool: MatcherPool) -> None:
        self.inbox: SimpleQueue[Matcher | None] = SimpleQueue()
        self.families: weakref.WeakSet[Family] = weakref.WeakSet()
        self.is_held_up = False
        self.process: _Process | None = None
        self.thread = threading.Thread(target=self._run, name="jaxllm-grammar", daemon=True)
        self._pool = pool

    def load(self) -> tuple[bool, float]:
        return self.is_held_up, sum(max(family.mask_seconds, 1e-3) for family in self.families)

    def _run(self) -> None:
        while not self._pool.is_closed:
            self._answer(_grouped([self.inbox.get(), *self._waiting()]))
            self.is_held_up = False
        _fail([matcher for matcher in self._waiting() if matcher], CLOSED)
        if self.process:
            self.process.connection.close()

    def _waiting(self) -> list[Matcher | None]:
        return [self.inbox.get() for _ in range(self.inbox.qsize())]

    def _answer(self, groups: deque[_Group]) -> None:
        """Resolves the groups, or passes them on to other workers."""
        while groups := deque(filter(_is_open, groups)):
            try:
                process = self.process = self.process or _Process(self._pool.fork())
            except Exception as error:
                reason = CLOSED if self._pool.is_closed else f"{NO_PROCESS}: {error!r}"
                _fail([matcher for group in groups for matcher in group.matchers], reason)
                return
            try:
                process.send(groups)
                self._receive(process, groups)
            except Exception:  # as a rule, the process has died
                process.connection.close()
                self.process, suspect = None, groups.popleft()
                # What others left in the process may have used up its memory, so a grammar is
                # blamed only if it dies alone. A trial with less time gets no second chance.
                if process.is_fresh or suspect.family.compile_seconds < COMPILE_SECONDS:
                    reason = "it takes too much time or memory, or is nested too deeply"
                    _fail(suspect.matchers, reason)
                else:
                    groups.appendleft(suspect)

    def _receive(self, process: _Process, groups: deque[_Group]) -> None:
        """Removes each group once it is answered."""
        family, since = None, 0.0
        while groups:
            group, asked = groups[0], time.monotonic()
            if group.family.failure:  # the rest of its work could take minutes
                process.kill()
            if group.family is not family:
                family, since = group.family, asked
            elif asked > since + _HOLD_UP_SECONDS:
                self._send_others_away(groups)
            while not process.has_answer(_HOLD_UP_SECONDS):
                self._send_others_away(groups)
                if self._pool.is_closed or time.monotonic() > asked + _HANG_SECONDS:
                    process.kill()
            answers, process.is_fresh = process.connection.recv(), False
            if not group.matchers:  # they have left
                process.unused += group.numbers
            for matcher, number, answer in zip(
                group.matchers, group.numbers, answers, strict=False
            ):
                matcher.residence = Residence(process.unused, number)
                matcher.resolve(answer)
            groups.popleft()
            with family.answered:
                family.answered.notify_all()

    def _send_others_away(self, groups: deque[_Group]) -> None:
        """Passes on the work of all families but the one that holds this process up."""
        self.is_held_up, holder, pool = True, groups[0].family, self._pool
        if all(worker.is_held_up for worker in pool.workers):
            return
        for matcher in self._waiting():
            if matcher and matcher.family is not holder:
                pool.give(pool.place(matcher), matcher)
            else:
                self.inbox.put(matcher)
        for group in itertools.islice(groups, 1, None):
            if group.family is not holder:
                leaving, group.matchers = group.matchers, []
                for matcher in leaving:
                    pool.give(pool.place(matcher), matcher)


def _grouped(matchers: list[Matcher | None]) -> deque[_Group]:
    by_family = defaultdict(list)
    for matcher in filter(None, matchers):
        by_family[matcher.family].append(matcher)
    return deque(
        _Group(family, list(some))
        for family, members in by_family.items()
        for some in itertools.batched(members, _GROUP_SIZE)
    )


def _is_open(group: _Group) -> bool:
    """Resolves the group at once if its family has failed."""
    if group.family.failure:
        _fail(group.matchers, group.family.failure)
    return bool(group.matchers) and not group.family.failure
