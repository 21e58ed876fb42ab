"""Holds a grammar's matchers, in the engine's process or in one that may die.

llguidance can overflow its stack, take gigabytes or run for minutes, and nothing interrupts it. As
a program, this file builds the vocabulary once and forks a child with limits for each grammar. It
imports nothing of jaxllm, whose NumPy would bring threads.
"""

import itertools
import os
import resource
import signal
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

COMPILE_SECONDS, CALL_SECONDS = 2, 1  # of CPU time
MEMORY_BYTES = 2**29  # beside the vocabulary
STACK_BYTES = 2**20  # well below a thread's, so what fits here fits in the engine's process

type Reply = tuple[Any, bool, str, float]  # result, whether it has stopped, its error, CPU seconds


class Matchers:
    """By number. The first is 0."""

    def __init__(self, vocabulary: Any, source: str) -> None:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        self._all = {0: LLMatcher(vocabulary, source, log_level=0, limits=limits)}
        self._numbers = itertools.count(1)

    def call(self, number: int, method: str, args: tuple[Any, ...], unused: list[int]) -> Reply:
        """A copy is kept here, and its number is the result."""
        for each in unused:
            del self._all[each]
        matcher, start = self._all[number], time.thread_time()
        result = getattr(matcher, method)(*args)
        if method == "deep_copy":
            copy, result = result, next(self._numbers)
            self._all[result] = copy
        return result, matcher.is_stopped(), matcher.get_error(), time.thread_time() - start


def _serve(connection: Connection, vocabulary: Any) -> None:
    os.close(2)  # Rust's last words are not for the engine's log
    limits = {"CORE": 0, "STACK": STACK_BYTES}
    with suppress(OSError):  # only Linux has this, and only there would the limit hold
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limits["AS"] = pages * resource.getpagesize() + MEMORY_BYTES
    for name, most in limits.items():
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
    connection.send("ready")
    source = connection.recv()
    signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
    matchers = Matchers(vocabulary, source)
    while True:
        call = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, CALL_SECONDS)
        connection.send(matchers.call(*call))


def _main() -> None:
    """Standard input is a socket. It brings the vocabulary, then a socket for each grammar."""
    from llguidance import LLTokenizer

    vocabulary = LLTokenizer(*Connection(os.dup(0)).recv())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # kills, even in native code
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if not os.fork():
                try:
                    control.close()
                    _serve(connection, vocabulary)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _main()
