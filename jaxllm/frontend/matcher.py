"""llguidance's matcher behind limits. Passing one becomes the matcher's error."""

import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any, Self

from jaxllm.frontend import matcher_host
from jaxllm.frontend.matcher_host import CALL_SECONDS, Matchers, Reply

_FREE_SECONDS = 0.025  # of each call; what it takes beyond that comes out of a reserve


class Launcher:
    """The process that forks one for each grammar. It ends with this object."""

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


class RemoteMatchers:
    """`Matchers` in a process of their own, which ends with this object."""

    def __init__(self, connection: Connection, source: str) -> None:
        self._connection = connection
        connection.recv()  # until here, a failure is not the grammar's
        connection.send(source)

    def call(self, *call: Any) -> Reply:
        self._connection.send(call)
        return self._connection.recv()


class _Family:
    """What a matcher shares with its copies. They fail together."""

    def __init__(self, matchers: Matchers | RemoteMatchers) -> None:
        self.failure = ""
        self.unused: list[int] = []  # any thread may add to this
        self._matchers = matchers
        self._reserve: float = CALL_SECONDS
        self._lock = threading.Lock()  # one call's prompts can run on several replicas

    def call(self, number: int, method: str, args: tuple[Any, ...]) -> tuple[Any, bool, str]:
        with self._lock:
            return self._call(number, method, args)

    def _call(self, number: int, method: str, args: tuple[Any, ...]) -> tuple[Any, bool, str]:
        if not self.failure:
            unused = [self.unused.pop() for _ in range(len(self.unused))]
            try:
                result, is_stopped, error, seconds = self._matchers.call(
                    number, method, args, unused
                )
            except (EOFError, OSError):
                self.failure = "it takes too much time or memory, or is nested too deeply"
            else:
                self._reserve = min(self._reserve + _FREE_SECONDS, CALL_SECONDS) - seconds
                if self._reserve >= 0:
                    return result, is_stopped, error
                self.failure = "it takes too much time"
        return None, True, self.failure


class Matcher:
    """Any thread may copy it, and then use the copy. After an error, results mean nothing."""

    def __init__(self, family: _Family, number: int, is_stopped: bool, error: str) -> None:
        self._family, self._number = family, number
        self.is_stopped, self._error = is_stopped, error

    @classmethod
    def first_of(cls, matchers: Matchers | RemoteMatchers) -> Self:
        return cls(_Family(matchers), 0, False, "")

    def __del__(self) -> None:
        self._family.unused.append(self._number)

    @property
    def error(self) -> str:
        text = self._family.failure or self._error
        return " ".join(text.partition("<backtrace>")[0].removesuffix("<non-verbose/>").split())

    def copy(self) -> Self:
        return type(self)(self._family, self._call("deep_copy"), self.is_stopped, self._error)

    def mask(self) -> bytes | None:
        bits: bytes = self._call("compute_bitmask")
        return None if self._error else bits

    def consume(self, *token_ids: int) -> None:
        self._call("consume_tokens", list(token_ids))

    def roll_back(self, num_tokens: int) -> bool:
        """Fails after an error, and in a grammar whose rules have `stop` or `max_tokens`."""
        return not self._error and (not num_tokens or bool(self._call("rollback", num_tokens)))

    def _call(self, method: str, *args: Any) -> Any:
        result, self.is_stopped, self._error = self._family.call(self._number, method, args)
        return result
