"""The engine's process: serves an `LLM` until the server closes its connection."""

import logging
import math
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

import jax

from jaxllm.cli.log import log_to_stderr
from jaxllm.engine.client import Call
from jaxllm.engine.output.request_state import Failure
from jaxllm.engine.thread import Sink, TaggedOutput
from jaxllm.errors import CheckpointError, ConfigError, EngineError, RequestError
from jaxllm.layers.sharding import SHAPES_ONLY
from jaxllm.llm import LLM
from jaxllm.quantization.linear import quantized_linears
from jaxllm.quantization.quantize import can_quantize
from jaxllm.sampling_params import GRAMMAR_FIELDS, SamplingParams
from jaxllm.weights.formats.safetensors_file import list_tensors
from serve import collector
from serve.engine import wire
from serve.settings import Settings

_log = logging.getLogger("jaxllm.serve")
_SLOW_KEYS = ("images", "adapter", "prompt_table")
_SLOW_FIELDS = (
    *("bad_words", "logit_bias", "suppress_tokens", "begin_suppress_tokens"),
    "allowed_token_ids",
    *GRAMMAR_FIELDS,
)


def main(descriptor: int, upload_descriptor: int | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor sends it to both processes
    log_to_stderr()
    connection = Connection(descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    lifetime = _Lifetime()
    lifetime.run(_receive, connection, inbox)
    settings = inbox.get()
    try:
        worker = _Worker(settings, lifetime.ending, Path(f"/dev/fd/{upload_descriptor}"))
    except (RequestError, ConfigError, CheckpointError, EngineError) as error:
        connection.send(error)
        lifetime.end()
    connection.send(worker.info)
    collector.settle()
    lifetime.run(worker.read, inbox)
    lifetime.run(worker.write, connection).join()


class _Lifetime:
    """Runs threads, and ends the process when any of them ends, even if the engine's hangs."""

    def __init__(self) -> None:
        self.ending = ExitStack()  # is run only in a cluster, whose workers must be dismissed
        self._is_ending = threading.Lock()

    def run(self, work: Callable[..., None], *arguments: Any) -> threading.Thread:
        def run() -> NoReturn:
            try:
                with suppress(EOFError, OSError):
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


def _receive(connection: Connection, inbox: SimpleQueue[Any]) -> None:
    """Has a thread of its own, so that the server's end is noticed while the model loads."""
    while True:
        inbox.put(connection.recv())


class _ServerCall(Call):
    """A call that the server knows by `id`."""

    def __init__(self, message: wire.Submit, llm: LLM, sink: Sink) -> None:
        super().__init__(llm, sink, streaming=True, key=message.key_index)
        self.id = message.call
        self.started: set[int] = set()  # the prompts whose first row has been sent


class _Worker:
    """Turns the server's messages into calls on the `LLM`, and their outputs into messages."""

    def __init__(self, settings: Settings, ending: ExitStack, upload: Path) -> None:
        self._upload, self._controls = upload, ThreadPoolExecutor(1)
        self._num_compilations = 0
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)
        self._llm, self.info = _start(settings, ending)
        self._builder = self._llm._engine.requests
        self._outbox: SimpleQueue[list[TaggedOutput] | wire.FromEngine] = SimpleQueue()
        self._calls: dict[int, _ServerCall] = {}
        # A request does not wait behind those that take far longer to build.
        self._plain, self._rich, self._guided = map(ThreadPoolExecutor, (1, 4, 4))

    def read(self, inbox: SimpleQueue[wire.ToEngine]) -> None:
        while True:
            match message := inbox.get():
                case wire.Submit(call_id):
                    call = self._calls[call_id] = _ServerCall(message, self._llm, self._outbox.put)
                    self._executor_for(message).submit(self._submit, call, message)
                case wire.Abort(call_id):
                    if open_call := self._calls.get(call_id):
                        open_call.abort()
                case wire.Control(method="abort" | "abort_all"):  # these may end another's wait
                    self._control(message)
                case wire.Control():
                    self._controls.submit(self._control, message)
                case wire.Probe():
                    self._outbox.put(self._status())

    def write(self, connection: Connection) -> None:
        while True:
            item = self._outbox.get()
            for message in self._to_messages(item) if isinstance(item, list) else [item]:
                connection.send(message)

    def _executor_for(self, message: wire.Submit) -> ThreadPoolExecutor:
        prompts, params = message.prompts, message.params
        distinct = {id(each): each for each in params}.values()
        if any(map(self._builder.grammars.must_compile, distinct)):
            return self._guided
        has_rows = any(prompt.get(key) is not None for prompt in prompts for key in _SLOW_KEYS)
        has_rules = any(getattr(each, name) for each in distinct for name in _SLOW_FIELDS)
        return self._rich if has_rows or has_rules else self._plain

    def _submit(self, call: _ServerCall, message: wire.Submit) -> None:
        try:
            if call.is_aborted:
                raise RequestError("the client has gone")
            prompts, request_id = message.prompts, message.request_id
            if message.pooling:
                task, params = message.pooling
                requests = self._builder.for_pooling(task, prompts, params, request_id)
            else:
                requests = self._builder.from_prompts(prompts, message.params, request_id)
            self._outbox.put(wire.Accepted(call.id))
            call.submit(enumerate(requests))
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            if not isinstance(error, RequestError):
                _log.exception("A request could not be started")
            self._calls.pop(call.id, None)
            reason = error if isinstance(error, RequestError) else str(error)
            self._outbox.put(wire.Failed(call.id, reason))

    def _control(self, message: wire.Control) -> None:
        call, method, arguments = message
        failure = None
        try:
            if method == "sleep" and arguments.get("level") == 2:
                _check_takes_floats(self._llm)
            if method == "update_weights":  # read now, so that the requests do not wait for it
                tensors = list_tensors(self._upload).items()
                arguments["weights"] = {name: tensor.read() for name, tensor in tensors}
            getattr(self._llm, method)(**arguments)
        except (CheckpointError, ConfigError) as error:
            failure = 400, str(error).replace(str(self._upload), "the body")
        except Exception as error:
            _log.exception("The trainer's %s has failed", method)
            failure = 500, str(error) or repr(error)
        arguments.clear()
        self._outbox.put(self._status())
        self._outbox.put(wire.Controlled(call, failure))

    def _to_messages(self, outputs: list[TaggedOutput]) -> list[wire.FromEngine]:
        """Returns one message for the whole step, followed by any failures."""
        step, failures = wire.Step([]), list[wire.FromEngine]()
        for call, output in outputs:
            prompt, result = call.read(output)
            if isinstance(result, Failure):
                call.abort()
                error = result.as_request_error() if result.is_requests_fault else result.reason
                failures += [
                    self._status(),
                    wire.Failed(call.id, error, 503 if result.is_refusal else 500),
                ]
            else:
                head = None if prompt in call.started else replace(result, outputs=[])
                call.started.add(prompt)
                completions = list(map(wire.flat, result.outputs))
                step.rows.append((call.id, prompt, result.finished, completions, head))
            if result.finished and not call.num_unfinished:
                self._calls.pop(call.id, None)
        return [step, *failures]

    def _status(self) -> wire.Status:
        llm, replicas = self._llm, self._llm._engine.replicas
        return wire.Status(
            stats=llm.stats(),
            num_compilations=self._num_compilations,
            busy_seconds=replicas.busy_seconds(),
            end_reason=replicas.end_reason,
            weight_version=llm.weight_version,
            is_paused=llm.is_paused(),
            is_sleeping=llm.is_sleeping(),
            refusal=None if llm.is_paused() else replicas.refusal,
        )

    def _count_compilation(self, event: str, duration_secs: float, **_: object) -> None:
        self._num_compilations += event == "/jax/core/compile/backend_compile_duration"


def _check_takes_floats(llm: LLM) -> None:
    """An upload has plain arrays, so weights that only a folder can give must not be freed."""
    loop = llm._engine.replicas.threads[0].loop
    for linear in quantized_linears(loop.runner.programs.weights.model) if loop else ():
        if not can_quantize(linear.scheme, linear.num_inputs):
            raise ConfigError(f"level must be 1: no upload can restore {linear.scheme.in_words}")


def _start(settings: Settings, ending: ExitStack) -> tuple[LLM, wire.ModelInfo]:
    llm = LLM(settings.model, **settings.engine)
    ending.callback(llm.close)
    engine = llm._engine
    requests, config, limits = engine.requests, engine.spec.config, engine.spec.limits
    defaults = replace(llm.get_default_sampling_params(), **settings.sampling)
    for adapter in None, *settings.adapters.values():  # refused now, and not in every request
        requests.prompts.read({"prompt_token_ids": [0], "adapter": adapter}, {})
    if config.has_lm_head:
        requests.from_prompts([0], defaults)
    if engine.spec.on_gpu if settings.warmup is None else settings.warmup:
        llm.warmup()
        with suppress(RequestError):  # the first grammar would have to index the vocabulary
            requests.from_prompts([0], SamplingParams(regex="."))
    tensors = config.build(SHAPES_ONLY).weight_map().shapes if settings.trainer_key else {}
    return llm, wire.ModelInfo(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_model_len=limits.max_model_len,
        num_slots=limits.max_num_seqs * len(engine.replicas.threads),
        page_size=limits.page_size,
        max_loras=limits.max_loras,
        reads_images=requests.prompts.images is not None,
        defaults=defaults,
        tokenizer=requests.tokenizer,
        end_token_ids=requests.end_token_ids,
        experts_per_token=math.prod(config.routed_shape) if config.moe else 0,
        num_weights=sum(map(math.prod, tensors.values())),
        text_is_message=bool(config.pooler and config.pooler.text_is_message),
    )
