"""Runs in the engine's process, until the server closes its socket."""

import logging
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any, NoReturn

import jax

from jaxllm.cli.log import log_to_stderr
from jaxllm.config import EngineOptions
from jaxllm.engine.output.request_state import EngineOutput, Failure
from jaxllm.engine.startup import Engine, start_engine
from jaxllm.errors import CheckpointError, ConfigError, EngineError, RequestError
from jaxllm.sampling_params import GRAMMAR_FIELDS, SamplingParams
from jaxllm.scheduler.request import Request
from serve import collector
from serve.engine import wire
from serve.settings import Settings

_log = logging.getLogger("jaxllm.serve")
_SLOW_KEYS = ("images", "adapter", "prompt_table")
_SLOW_FIELDS = (
    *("bad_words", "logit_bias", "suppress_tokens", "begin_suppress_tokens"),
    *GRAMMAR_FIELDS,
)


def main(descriptor: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor sends it to both processes
    log_to_stderr()
    connection = socket.socket(fileno=descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    lifetime = _Lifetime()
    lifetime.run(_receive, connection, inbox)
    settings = inbox.get()
    try:
        worker = _Worker(settings, lifetime.ending)
    except (RequestError, ConfigError, CheckpointError, EngineError) as error:
        connection.sendall(wire.frame(error))
        lifetime.end()
    connection.sendall(wire.frame(worker.info))
    collector.settle()
    lifetime.run(worker.read, inbox)
    lifetime.run(worker.write, connection).join()


class _Lifetime:
    """The process ends with any of these threads, even while the engine's is stuck."""

    def __init__(self) -> None:
        self.ending = ExitStack()  # run only where other processes expect a farewell
        self._is_ending = threading.Lock()

    def run(self, work: Callable[..., None], *arguments: Any) -> threading.Thread:
        def run() -> NoReturn:
            try:
                with suppress(ConnectionError):
                    work(*arguments)
            except BaseException:
                _log.exception("The engine's process has a fault")
                os._exit(1)
            self.end()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def end(self) -> NoReturn:
        self._is_ending.acquire()
        if jax.distributed.is_initialized():
            signal.alarm(wire.EXIT_SECONDS)
            with suppress(Exception):
                self.ending.close()
                jax.distributed.shutdown()
        os._exit(0)


def _receive(connection: socket.socket, inbox: SimpleQueue[Any]) -> None:
    stream = connection.makefile("rb")
    while header := stream.read(wire.LENGTH.size):
        inbox.put(pickle.loads(stream.read(*wire.LENGTH.unpack(header))))


@dataclass
class _Call:
    is_aborted: bool = False
    unfinished: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Origin:
    call: int
    prompt: int
    is_new: bool = True


class _Worker:
    def __init__(self, settings: Settings, ending: ExitStack) -> None:
        self._num_compilations = 0
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)
        self._engine, self.info = _start(settings, ending)
        self._outbox: SimpleQueue[list[EngineOutput] | wire.FromEngine] = SimpleQueue()
        self._lock = threading.Lock()
        self._calls: dict[int, _Call] = {}
        self._origins: dict[str, _Origin] = {}  # by request id
        # A request does not wait behind those that take far longer to build.
        self._plain, self._rich, self._guided = map(ThreadPoolExecutor, (1, 4, 4))

    def read(self, inbox: SimpleQueue[wire.ToEngine]) -> None:
        while True:
            match message := inbox.get():
                case wire.Submit(call):
                    self._calls[call] = _Call()
                    self._lane(message).submit(self._submit, message)
                case wire.Abort(call):
                    self._abort(call)
                case wire.Probe():
                    self._outbox.put(self._status())

    def write(self, connection: socket.socket) -> None:
        while True:
            item = self._outbox.get()
            for message in self._translate(item) if isinstance(item, list) else [item]:
                connection.sendall(wire.frame(message))

    def _lane(self, message: wire.Submit) -> ThreadPoolExecutor:
        _, prompts, params = message
        distinct = {id(each): each for each in params}.values()
        if any(map(self._engine.requests.grammars.must_compile, distinct)):
            return self._guided
        has_rows = any(prompt.get(key) is not None for prompt in prompts for key in _SLOW_KEYS)
        has_rules = any(getattr(each, name) for each in distinct for name in _SLOW_FIELDS)
        return self._rich if has_rows or has_rules else self._plain

    def _submit(self, message: wire.Submit) -> None:
        call = message.call
        try:
            if self._calls[call].is_aborted:
                raise RequestError("the client has gone")
            self._enter(call, self._engine.requests.from_prompts(message.prompts, message.params))
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            if not isinstance(error, RequestError):
                _log.exception("A request could not be started")
            self._calls.pop(call, None)
            self._outbox.put(
                wire.Failed(call, error if isinstance(error, RequestError) else str(error))
            )

    def _enter(self, call: int, requests: list[Request]) -> None:
        with self._lock:
            entry = self._calls[call]
            for prompt, request in enumerate(requests):
                self._origins[request.request_id] = _Origin(call, prompt)
                entry.unfinished.add(request.request_id)
            self._outbox.put(wire.Accepted(call))
            self._engine.replicas.submit(requests, self._outbox.put, streaming=True)
            if entry.is_aborted:
                self._engine.replicas.abort(entry.unfinished)

    def _abort(self, call: int) -> None:
        with self._lock:
            if entry := self._calls.get(call):
                entry.is_aborted = True
                self._engine.replicas.abort(entry.unfinished)

    def _translate(self, updates: list[EngineOutput]) -> list[wire.FromEngine]:
        step, failures = wire.Step([]), list[wire.FromEngine]()
        for update in updates:
            origin = self._origins[update.request_id]
            if isinstance(update, Failure):
                self._abort(origin.call)
                error = RequestError(update.reason) if update.is_requests_fault else update.reason
                failures += [self._status(), wire.Failed(origin.call, error)]
            else:
                head = replace(update, outputs=[]) if origin.is_new else None
                outputs, origin.is_new = list(map(wire.flat, update.outputs)), False
                step.rows.append((origin.call, origin.prompt, update.finished, outputs, head))
            if update.finished:
                self._forget(update.request_id)
        return [step, *failures]

    def _forget(self, request_id: str) -> None:
        with self._lock:
            call = self._origins.pop(request_id).call
            self._calls[call].unfinished.remove(request_id)
            if not self._calls[call].unfinished:
                del self._calls[call]

    def _status(self) -> wire.Status:
        replicas = self._engine.replicas
        busy = replicas.busy_seconds()
        return wire.Status(replicas.stats(), self._num_compilations, busy, replicas.end_reason)

    def _count_compilation(self, event: str, duration_secs: float, **_: object) -> None:
        self._num_compilations += event == "/jax/core/compile/backend_compile_duration"


def _start(settings: Settings, ending: ExitStack) -> tuple[Engine, wire.ModelInfo]:
    engine = start_engine(settings.model, EngineOptions(**settings.engine))
    ending.callback(engine.close)
    requests, config, limits = engine.requests, engine.spec.config, engine.spec.limits
    defaults = replace(requests.defaults, **settings.sampling)
    for adapter in None, *settings.adapters.values():  # refused now, and not in every request
        requests.from_prompts({"prompt_token_ids": [0], "adapter": adapter}, defaults)
    if engine.spec.on_gpu if settings.warmup is None else settings.warmup:
        engine.warm_up()
        with suppress(RequestError):  # the first grammar would have to index the vocabulary
            requests.from_prompts([0], SamplingParams(regex="."))
    num_slots = limits.max_num_seqs * len(engine.replicas.threads)
    sizes = config.vocab_size, config.hidden_size, limits.max_model_len, num_slots
    reads_images = requests.prompts.images is not None
    end_ids = requests.from_prompts([0], SamplingParams())[0].end_token_ids
    return engine, wire.ModelInfo(*sizes, reads_images, defaults, requests.tokenizer, end_ids)
