"""The engine's one client, which `LLM`, `AsyncLLM`, the commands and the server all go through."""

import atexit
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from queue import Empty, SimpleQueue
from typing import Any, Self

from tqdm import tqdm

from jaxllm.config import EngineOptions
from jaxllm.engine.output.request_state import EngineOutput, Failure
from jaxllm.engine.replicas import AbortLog
from jaxllm.engine.startup import start_engine
from jaxllm.engine.thread import Sink, TaggedOutput
from jaxllm.errors import ConfigError, EngineError
from jaxllm.inputs.chat.answers import AnswerReader
from jaxllm.models.model import Model
from jaxllm.outputs import EngineStats
from jaxllm.sampling_params import SamplingParams
from jaxllm.scheduler.request import Caller, Request
from jaxllm.vllm_arguments import engine_arguments

_POLL_SECONDS = 0.5
_call_numbers = itertools.count(1)


class Client:
    """Owns an engine, and has the methods that are the same with and without asyncio."""

    def __init__(self, model: str | os.PathLike[str] | Model, **options: Any) -> None:
        """`model` is a hub id, a folder or a `Model`. docs/python.md lists the `options`, such as
        `dtype`, `quantization`, `drafter`, `tensor_parallel_size` and `max_model_len`."""
        known = [field.name for field in fields(EngineOptions)]
        options, problems = engine_arguments(options)
        if unknown := [repr(name) for name in options if name not in known]:
            problems.append(
                f"an argument must be one of {', '.join(known)}, not {' or '.join(unknown)}"
            )
        if problems:
            raise ConfigError("; ".join(problems))
        self._engine = start_engine(model, EngineOptions(**options))
        # This also runs at exit, so the thread is out of JAX before the interpreter ends.
        self._close = weakref.finalize(self, self._engine.close)
        if not self._engine.process_group.is_alone:
            atexit.register(self._close)  # or JAX may part from the other processes first

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort the open requests and free the devices' memory. Where several processes share
        the model, the others wait here for process 0."""
        self._engine.process_group.note_error(sys.exception())
        self._close()

    def abort(self, request_id: str | Iterable[str]) -> None:
        """End the requests with this id or these ids. They keep their tokens so far, and get the
        finish reason "abort". An unknown id is ignored."""
        is_one = isinstance(request_id, str) or not isinstance(request_id, Iterable)
        self._engine.replicas.abort_by_public_id(
            set(map(str, [request_id] if is_one else request_id))
        )

    def abort_all(self) -> None:
        """End every unfinished request, as `abort` does."""
        self._engine.replicas.abort_by_public_id(None)

    @property
    def weight_version(self) -> int:
        """How many times the weights have been updated."""
        return self._engine.control.weight_version

    def is_paused(self) -> bool:
        return self._engine.replicas.stays_paused

    def is_sleeping(self) -> bool:
        return self._engine.replicas.is_asleep

    def stats(self) -> EngineStats:
        return self._engine.replicas.stats()

    def get_tokenizer(self) -> Any:
        """A copy of the model's `transformers` tokenizer."""
        if self._engine.requests.tokenizer is None:
            raise ConfigError("this model has no tokenizer; the tokenizer argument names one")
        return self._engine.requests.tokenizer.public_copy

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request without `sampling_params` gets: the checkpoint's generation config."""
        return self._engine.requests.defaults.clone()


class Call:
    """Submits one caller's requests, tracks them until they finish, and aborts them.

    The engine's thread gives `sink` each output together with its call. Calls whose sinks are equal
    get a step's outputs in one list, so a step wakes their reader once. `submit`, `read` and
    `abort` may each run on a different thread. Leaving a `with` block aborts.
    """

    def __init__(self, client: Client, sink: Sink, streaming: bool, key: int = 0) -> None:
        self.is_aborted = False
        self._caller = Caller(key, next(_call_numbers))
        self._replicas, self._sink, self._streaming = client._engine.replicas, sink, streaming
        self._abort_log: AbortLog | None = self._replicas.newest_abort  # until it has submitted
        self._unfinished: dict[str, tuple[int, AnswerReader, str]] = {}  # by request id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @property
    def num_unfinished(self) -> int:
        return len(self._unfinished)

    def submit(self, indexed_requests: Iterable[tuple[int, Request]]) -> None:
        """Adds requests to the engine, each with the index that `read` reports for it."""
        requests = []
        for index, request in indexed_requests:
            self._unfinished[request.request_id] = index, AnswerReader([request]), request.public_id
            # Not a copy: `LogitsBudget` counts a request's logits for as long as it is referred to.
            object.__setattr__(request, "caller", self._caller)
            requests.append(request)
        self._replicas.submit(requests, self._sink, self, self._streaming)
        # An abort may have reached the engine before the requests.
        log, self._abort_log = self._abort_log, None
        if self.is_aborted:
            self.abort()
        elif log and log.later:
            self._replicas.abort(r.request_id for r in requests if log.later_ones_name(r.public_id))

    def read(self, output: EngineOutput) -> tuple[int, EngineOutput]:
        """Returns the index of the output's request, and the output as its caller gets it: under
        its own id, and with a chat's answer parsed."""
        index, answers, public_id = self._unfinished[output.request_id]
        if output.finished:
            del self._unfinished[output.request_id]
        if isinstance(output, Failure):
            return index, replace(output, request_id=public_id)
        output = answers.read(output)
        output.request_id = public_id
        return index, output

    def abort(self) -> None:
        """Ends the unfinished requests. Each still gets its final output."""
        self.is_aborted = True
        if request_ids := list(self._unfinished):
            self._replicas.abort(request_ids)


class BlockingCall(Call):
    """A call whose outputs a thread waits for."""

    def __init__(self, client: Client, streaming: bool) -> None:
        self._inbox: SimpleQueue[list[TaggedOutput]] = SimpleQueue()
        super().__init__(client, self._inbox.put, streaming)

    def receive(self) -> Iterator[tuple[int, EngineOutput]]:
        """Waits for an output, and then reads all that have arrived."""
        self._replicas.callers.add(caller := threading.current_thread())
        try:
            arrived = self._next_outputs()
        finally:
            self._replicas.callers.discard(caller)
        for _ in range(self._inbox.qsize()):
            arrived += self._inbox.get()
        return (self.read(output) for _, output in arrived)

    def _next_outputs(self) -> list[TaggedOutput]:
        # A Ctrl-C that comes just before a wait, or reaches another thread, does not end the wait.
        while True:
            with suppress(Empty):
                return list(self._inbox.get(timeout=_POLL_SECONDS))
            if self._replicas.is_abandoned:  # Python waits for this thread to end
                raise EngineError("the program has ended while the engine was paused or asleep")


def progress_bar(num_requests: int, enabled: bool) -> "tqdm[Any]":
    hide = None if enabled else True  # None: unless standard error is a terminal
    return tqdm(total=num_requests, unit="request", leave=False, disable=hide)
