"""Keeps the logits that requests ask for within half of the host's memory."""

import threading
import weakref
from dataclasses import dataclass
from functools import cache

import numpy as np

from jaxllm.errors import RequestError
from jaxllm.runner.host_memory import host_memory_bytes
from jaxllm.sampling_params import num_outputs
from jaxllm.scheduler.request import Request

_FIELDS = "return_context_logits and return_generation_logits"
_ADVICE = "send fewer prompts at once, set a lower max_tokens, or ask for log-probabilities"


class TooManyLogitsError(RequestError):
    """The logits of the open requests have outgrown the budget."""


def check_logits_fit(requests: list[Request], vocab_size: int) -> None:
    """Refuses a call that asks for too many by itself. An output with no `max_tokens` rarely
    fills the context, so only `LogitsBudget` counts it."""
    rows = 0
    for request in requests:
        params = request.params
        rows += params.return_context_logits * len(request.prompt.shown_ids)
        if params.return_generation_logits and params.max_tokens:
            rows += num_outputs(params) * request.max_tokens
    if (needed := rows * vocab_size * 4) and needed > (memory := host_memory_bytes()) // 2:
        raise RequestError.about(
            _FIELDS,
            f"would take {needed / 2**30:.1f} GiB, over half of the host's "
            f"{memory / 2**30:.1f} GiB; {_ADVICE}",
        )


@dataclass
class _Account:
    memory: int  # the host's, when the request's first logits came
    num_bytes: int = 0


class LogitsBudget:
    """Counts logits, and routed experts, as they arrive.

    A request's count lasts until the request fails or nothing refers to it any more. So it
    outlasts the request's end while a call is still collecting the results of its other prompts.
    """

    def __init__(self) -> None:
        self.num_bytes = 0
        self._accounts: dict[int, _Account] = {}  # by the request's `id`
        self._lock = threading.RLock()  # the garbage collector may call `_close` under it

    def charge(self, request: Request, logits: np.ndarray | None, fields: str = _FIELDS) -> None:
        """Raises `TooManyLogitsError` if these pass the limit."""
        if logits is None:
            return
        with self._lock:
            if not (account := self._accounts.get(id(request))):
                account = self._accounts[id(request)] = _Account(host_memory_bytes())
                weakref.finalize(request, self._close, id(request))
            account.num_bytes += logits.nbytes
            self.num_bytes += logits.nbytes
            if self.num_bytes > account.memory // 2:
                raise TooManyLogitsError.about(
                    fields,
                    "of the open requests take over half of the host's "
                    f"{account.memory / 2**30:.1f} GiB; {_ADVICE}",
                )

    def release(self, request: Request) -> None:
        self._close(id(request))

    def _close(self, key: int) -> None:
        with self._lock:
            if account := self._accounts.pop(key, None):
                self.num_bytes -= account.num_bytes


@cache
def process_budget() -> LogitsBudget:
    """All engines and replicas of a process share its memory, and so one budget."""
    return LogitsBudget()
