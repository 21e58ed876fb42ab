"""A grammar's state after some tokens, which a process of the pool works out.

A state is defined by its grammar and its tokens alone. The process that holds it only saves work:
any other can rebuild it by compiling the grammar and replaying the tokens.
"""

import hashlib
import itertools
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxllm.sampling.grammar.matcher_host import FREE_SECONDS, RESERVE_SECONDS, Answer

COMPILE_SECONDS = 2  # of CPU time
_QUICK_SECONDS = 0.001  # a grammar whose masks take longer on average counts as slow
_NUM_LANES, _OUTPUTS_A_TURN = 6, 16
_NO_TOKENS = array("i")


class GrammarJob:
    """The outputs of one call that have the same grammar. They share limits and fail together."""

    def __init__(
        self,
        source: str,
        submit: Callable[["Matcher"], None],
        compile_seconds: float = COMPILE_SECONDS,
    ) -> None:
        self.source, self.compile_seconds = source, compile_seconds
        self.digest = hashlib.sha256(source.encode(errors="surrogatepass")).digest()
        self.submit = submit
        self.failure = ""
        self.mask_seconds = 0.0  # a moving average
        self.answered = threading.Condition()
        self._reserve: float = RESERVE_SECONDS
        self._num_outputs = itertools.count()
        self.workers: dict[int, Any] = {}  # by lane; the pool fills it in

    def next_lane(self) -> int:
        """Assigns a new output to a lane, whose outputs share a process. A large call gets
        several, but never the whole pool, so other calls can run if its grammar is slow."""
        return next(self._num_outputs) // _OUTPUTS_A_TURN % _NUM_LANES

    def charge(self, seconds: float, num_masks: int, num_tokens: int) -> None:
        """Counts CPU time against the reserve, and fails the job once that is used up."""
        self.mask_seconds += (seconds / num_masks - self.mask_seconds) / 4
        left = self._reserve + FREE_SECONDS * (num_masks + num_tokens) - seconds
        self._reserve = left if left < RESERVE_SECONDS else RESERVE_SECONDS
        if left < 0:
            self.failure = "it takes too much time"


@dataclass(slots=True)
class RemoteHandle:
    """Says which process holds a matcher's state, and under what number. It passes to the matcher
    that uses that state up, and the process drops the state once no matcher has it."""

    unused: list[int]  # the process's list of numbers to drop, which also identifies it
    number: int

    def __del__(self) -> None:
        self.unused.append(self.number)


class Matcher:
    """A future for a grammar's state and masks. Its results can be read once it `is_ready`.

    The work may not start before the first `wait`, so that a step's matchers are sent together.
    """

    def __init__(
        self,
        job: GrammarJob,
        lane: int = 0,
        origin: "Matcher | None" = None,
        token_ids: Sequence[int] = (),
        draft_tokens: Sequence[int] = (0,),
        parent: Sequence[int] = (),
    ) -> None:
        self.handle: RemoteHandle | None = None
        self.worker: Any = None  # that has to resolve it; the pool sets it
        self.job, self.lane = job, lane
        self.origin, self.token_ids = origin, token_ids
        self.draft_tokens, self.parent = draft_tokens, parent  # the tree whose masks are wanted
        self.history = _NO_TOKENS  # all that it has taken; never changed in place
        self.num_copies = 1  # that must fit in a process at once
        self.is_shared = False  # whether several outputs or beams go on from it

        self.is_ready = False
        self.masks: dict[int, bytes] = {}  # by node; one that is missing allows nothing
        self.num_taken = len(token_ids)  # fewer if the grammar stopped before the last
        self.is_complete = False  # the grammar is fulfilled, and allows nothing more
        self.error = ""

    @property
    def is_slow(self) -> bool:
        return self.job.mask_seconds > _QUICK_SECONDS

    def for_new_output(self) -> "Matcher":
        """Returns a copy of the grammar's first state, which needs no process."""
        other = Matcher(self.job, self.job.next_lane())
        other.masks, other.is_ready = self.masks, True
        return other

    def after(
        self,
        token_ids: Sequence[int],
        draft_tokens: Sequence[int] = (0,),
        parent: Sequence[int] = (),
    ) -> "Matcher":
        """Asks for the state after more tokens, and for a tree's masks there. It does not wait."""
        later = Matcher(self.job, self.lane, self, token_ids, draft_tokens, parent)
        self.job.submit(later)
        return later

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether it is ready. If not, the work goes on in the background."""
        if not self.is_ready:
            start = time.monotonic()
            self.worker.attend(self, seconds)
            if self.is_ready:
                return True
            if seconds is not None:
                seconds -= time.monotonic() - start
            with self.job.answered:
                self.job.answered.wait_for(lambda: self.is_ready, seconds)
        return self.is_ready

    def resolve(self, answer: Answer | None, masks: Sequence[bytes] = ()) -> None:
        """Stores the pool's answer, which is `None` if the job has failed. It has indices into
        `masks`."""
        job, error = self.job, ""
        if answer:
            indices, self.num_taken, is_complete, error, seconds = answer
            job.charge(seconds, len(indices), self.num_taken)
            if not job.failure:
                for node, index in indices.items():
                    self.masks[node] = masks[index]
                self.is_complete = is_complete
        if error:
            error = error.partition("<backtrace>")[0].removesuffix("<non-verbose/>")
            error = " ".join(error.split())
        if origin := self.origin:
            self.history = origin.history + array("i", self.token_ids[: self.num_taken])
        self.error = job.failure or error
        self.origin, self.is_ready = None, True
