"""The program of a grammar process, which runs llguidance's matchers and may die of it.

llguidance can overflow its stack, take gigabytes or run for minutes, and nothing interrupts it. So
this program is a fork server: it builds the vocabulary once, and forks a child with limits for each
worker of the pool. `multiprocessing`'s own would import the user's `__main__` script again.
It imports nothing of jaxllm, whose NumPy would start threads.
"""

import multiprocessing
import os
import resource
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

# Each mask, token and copy may take FREE_SECONDS of CPU time. More comes out of a reserve.
FREE_SECONDS, RESERVE_SECONDS = 0.025, 1
MEMORY_BYTES = 2**29  # beside the vocabulary
STACK_BYTES = 2**20
KNOWN_MASKS = 512  # with more than this many, both ends start their list anew
_SLACK_SECONDS = 0.002  # how far a limit or a charge may be off, to save system calls
# llguidance allows a slice of the vocabulary at once if the grammar allows all that it matches, and
# tests other tokens byte by byte. Its default slices have the lengths 10 and 30. With more, a
# string that nears its `maxLength` leaves fewer tokens to test.
_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_CHARACTER}{{1,{length}}}" for length in (7, 10, 12, 15, 20, 30)),
    f"{_CHARACTER}+",
]

# Messages are plain tuples, since this file has another module name in the child.
# A grammar to compile: the number to keep it under, its source, and the CPU seconds allowed.
type Compilation = tuple[int, str, float]
# The arguments of `_Host.answer`.
type Query = tuple[int, int, int, Sequence[int], Sequence[int], Sequence[int], Sequence[int]]
# The masks by node, how many tokens were taken, whether the grammar is complete, the matcher's
# error, and the CPU seconds spent.
type Answer = tuple[dict[int, int], int, bool, str, float]
# A grammar has few distinct masks. So both ends keep a list of them, and an answer gives indices.
# A reply says how many of the list stay, which ones follow them, and the answers of a batch.
type Reply = tuple[int, list[bytes], list[Answer]]


class _CpuTimer:
    """Limits and measures the process's CPU time. That takes system calls, so it is put off until
    enough wall time has passed, which is free to read and never less."""

    def __init__(self) -> None:
        self._full_until = 0.0  # until this wall time, the reserve is as good as full
        self._mark = 0.0  # the CPU time at the last reading

    def allow(self, seconds: float) -> None:
        """Lets the process use this much more CPU time before it is killed. 0 sets no limit."""
        signal.setitimer(signal.ITIMER_PROF, seconds)
        self._full_until = time.monotonic() + _SLACK_SECONDS if seconds == RESERVE_SECONDS else 0

    def allow_one_call(self) -> None:
        if time.monotonic() > self._full_until:
            left, _ = signal.getitimer(signal.ITIMER_PROF)
            self.allow(min(left + FREE_SECONDS, RESERVE_SECONDS))

    def lap(self) -> float:
        """Returns the CPU time since the last lap."""
        before, self._mark = self._mark, time.thread_time()
        return self._mark - before

    def spent_since(self, start: float) -> float:
        """Returns a bound on the CPU time since a wall time that is later than the last lap."""
        seconds = time.monotonic() - start
        return seconds if seconds < _SLACK_SECONDS else min(seconds, self.lap())


class _Host:
    """Keeps matchers under the numbers that the engine's process gives them."""

    def __init__(self, vocabulary: Any) -> None:
        self.matchers: dict[int, Any] = {}
        self.timer = _CpuTimer()
        self._vocabulary = vocabulary
        self._masks: dict[bytes, int] = {}  # each one's index

    def compile(self, number: int, source: str, seconds: float) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self.timer.allow(seconds)
        limits = LLParserLimits(verbose_errors=False)
        self.matchers[number] = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)

    def reply(self, queries: list[Query]) -> Reply:
        self.timer.allow(RESERVE_SECONDS)
        self.timer.lap()
        if len(self._masks) > KNOWN_MASKS:
            self._masks.clear()
        num_known = len(self._masks)
        answers = [self.answer(*query) for query in queries]
        return num_known, list(islice(self._masks, num_known, None)), answers

    def answer(
        self,
        number: int,
        origin: int,
        num_copies: int,
        replayed: Sequence[int],
        token_ids: Sequence[int],
        draft_tokens: Sequence[int],
        parent: Sequence[int],
    ) -> Answer:
        """Advances matcher `origin` by the tokens, and keeps the result under `number`.

        With no copies, the two numbers are the same. More than one copy only tests that they fit in
        memory. `replayed` tokens rebuild a matcher that another process held, and are not charged.
        """
        if num_copies:
            self.timer.allow_one_call()
            copies = [self.matchers[origin].deep_copy() for _ in range(num_copies)]
            self.matchers[number] = copies[0]
        matcher = self.matchers[number]
        if replayed:
            self._consume(matcher, replayed)
            self.timer.lap()
        start = time.monotonic()
        count = self._consume(matcher, token_ids)
        is_complete = matcher.is_stopped() and not matcher.is_error()
        known = self._masks
        masks = {
            node: known.setdefault(bits, len(known))
            for node, bits in self._tree_masks(matcher, draft_tokens, parent).items()
        }
        return masks, count, is_complete, matcher.get_error(), self.timer.spent_since(start)

    def _consume(self, matcher: Any, token_ids: Sequence[int]) -> int:
        """Returns how many tokens the matcher took before it stopped."""
        for count, token_id in enumerate(token_ids, 1):
            self.timer.allow_one_call()
            matcher.consume_token(token_id)
            if matcher.is_stopped():
                return count
        return len(token_ids)

    def _mask(self, matcher: Any) -> bytes:
        """Returns the bit mask of the allowed tokens, which is empty after an error."""
        self.timer.allow_one_call()
        bits: bytes = matcher.compute_bitmask()
        return b"" if matcher.is_error() else bits

    def _tree_masks(
        self, matcher: Any, draft_tokens: Sequence[int], parent: Sequence[int]
    ) -> dict[int, bytes]:
        """Returns the mask of each node that the grammar reaches. A negative token is skipped.

        One copy of the matcher walks the tree, depth first. A copy costs more the longer the output
        is, and an error, which a draft token must not cause in the original, lasts.
        """
        masks = {0: self._mask(matcher)}
        if len(draft_tokens) == 1:
            return masks
        children = defaultdict(list)
        for node in range(1, len(draft_tokens)):
            children[parent[node]].append(node)
        todo: list[tuple[int, tuple[int, ...]]] = [(node, ()) for node in children[0]]
        walker, depth = None, 0
        while todo:
            node, path = todo.pop()
            token, above = draft_tokens[node], masks[parent[node]]
            if token < 0 or not above or not above[token // 8] >> token % 8 & 1:
                continue
            # Rolling back fails in a grammar whose rules have `stop` or `max_tokens`.
            back = depth - len(path)
            if walker is None or walker.is_error() or (back and not walker.rollback(back)):
                walker = matcher.deep_copy()
                self._consume(walker, path)
            self._consume(walker, [token])
            masks[node], depth = self._mask(walker), len(path) + 1
            todo += [(child, (*path, token)) for child in children[node]]
        return masks


def _serve(connection: Connection, control: Connection, vocabulary: Any) -> None:
    """Answers queries in a child, until the engine's process closes the connection."""
    control.close()
    os.close(2)  # Rust's panic messages are not for the engine's log
    limits = {"CORE": 0, "STACK": STACK_BYTES}
    with suppress(OSError):  # only Linux has this, and only there would the limit hold
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limits["AS"] = pages * resource.getpagesize() + MEMORY_BYTES
    for name, most in limits.items():
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
    connection.send(os.getpid())
    host = _Host(vocabulary)
    while True:
        host.timer.allow(0)
        unused, batches = connection.recv()
        for number in unused:
            del host.matchers[number]
        for compilation, queries in batches:
            if compilation:
                host.compile(*compilation)
            connection.send(host.reply(queries))


def _main() -> None:
    """Standard input is a connection. It brings the vocabulary, then a connection a child."""
    from llguidance import LLTokenizer

    control = Connection(0)
    tokenizer_json, size, end_ids = control.recv()
    vocabulary = LLTokenizer(tokenizer_json, size, end_ids, slices=_SLICES)
    signal.signal(signal.SIGCHLD, lambda *_: multiprocessing.active_children())  # reaps zombies
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # kills, even in native code
    forking = multiprocessing.get_context("fork")
    with suppress(EOFError):
        while True:
            with Connection(recv_handle(control)) as connection:
                forking.Process(target=_serve, args=(connection, control, vocabulary)).start()


if __name__ == "__main__":
    _main()
