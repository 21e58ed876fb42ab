"""Starts the engine's process, passes calls to it, and watches that its loop advances."""

import asyncio
import itertools
import multiprocessing
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster
from jaxllm.errors import EngineError
from jaxllm.outputs import CompletionOutput
from jaxllm.sampling_params import SamplingParams, num_outputs
from jaxllm.tokenizer.files import import_from_transformers
from serve.engine import wire
from serve.engine.generation import Generation
from serve.errors import ApiError
from serve.settings import Settings

_PROBE_SECONDS = 0.25
_MESSAGES_A_READ = 64
# The engine's process gets this one's `sys.path`. Our root comes first while `serve` is imported,
# since a user's own `serve.py` could hide it.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; import serve; del sys.path[0]; "
    "from serve.engine.worker import main; main(*map(int, sys.argv[1].split()))"
)


class EngineProcess:
    """The server's handle on the engine's process.

    A `Connection` blocks, and a frozen engine must not freeze the event loop. So one thread reads
    it and another writes it.
    """

    info: wire.ModelInfo
    status: wire.Status

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_in_cluster = Cluster.of(EngineOptions(**settings.engine)) is not None
        self._connection, theirs = multiprocessing.Pipe()
        # New weights reach the engine in this file. It has no name, so no crash leaves it behind.
        self.upload = tempfile.TemporaryFile(buffering=0) if settings.trainer_key else None  # noqa: SIM115
        with theirs:
            descriptors = [file.fileno() for file in (theirs, self.upload) if file]
            path = [str(Path(__file__).parents[2]), *sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, " ".join(map(str, descriptors)), *path],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the server, which drains
            )
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._calls: dict[int, Generation] = {}
        self._controls: dict[int, asyncio.Future[tuple[int, str] | None]] = {}
        self._call_ids = itertools.count()
        self._has_status = asyncio.Event()
        self._advanced_at = 0.0
        self.open_outputs = Counter[int]()  # by API key
        self.failure: ApiError | None = None  # once there is one, every call gets it

    async def start(self) -> None:
        """Returns when the model is ready, or raises what the engine refused to start with."""
        self._send(self._settings)
        import_from_transformers("PreTrainedTokenizerFast")  # for `info`, while the engine loads
        [message] = await self._receive()
        if not isinstance(message, wire.ModelInfo):
            raise message
        self.info = message
        self._send(wire.Probe())
        self._handle(*await self._receive())

    async def watch(self) -> None:
        """Carries results to their calls. If the engine stops, they fail, and this raises why."""
        tasks = [asyncio.create_task(work) for work in (self._listen(), self._probe())]
        try:
            await asyncio.gather(*tasks)
        except Exception as error:
            self.fail(ApiError(500, str(error)))
            raise
        finally:
            for task in tasks:
                task.cancel()

    @property
    def num_open_outputs(self) -> int:
        return self.open_outputs.total()

    @property
    def is_healthy(self) -> bool:
        return not self.failure and self._stalled_seconds < self._settings.stall_timeout / 2

    async def refresh(self) -> None:
        """Bring `status` up to date, unless the engine is slow to answer."""
        self._has_status.clear()
        self._send(wire.Probe())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_status.wait(), _PROBE_SECONDS)

    def submit(
        self,
        prompts: list[dict[str, Any]],
        params: list[SamplingParams],
        request_id: str,
        key_index: int,
        pooling: wire.Pooling | None = None,
    ) -> Generation:
        count = sum(map(num_outputs, params))
        generation = Generation(next(self._call_ids), len(prompts), count, key_index)
        self._send(wire.Submit(generation.call, prompts, params, request_id, key_index, pooling))
        self._calls[generation.call] = generation
        self.open_outputs[key_index] += count
        return generation

    def abort(self, generation: Generation) -> None:
        """Aborts a call. Its outputs count as open until the engine has ended them."""
        if generation.call in self._calls:
            self._send(wire.Abort(generation.call))

    async def control(self, method: str, **arguments: Any) -> None:
        """Calls a method of the `LLM`. The call goes on even if this is cancelled."""
        if self.failure:
            raise ApiError(503, self.failure.message)
        call = next(self._call_ids)
        done = self._controls[call] = asyncio.get_running_loop().create_future()
        self._send(wire.Control(call, method, arguments))
        if error := await asyncio.shield(done):
            raise ApiError(*error)

    def fail(self, error: ApiError) -> None:
        self.failure = self.failure or error
        while self._controls:
            self._controls.popitem()[1].set_result((error.status, error.message))
        for call in list(self._calls):
            self._end(call).fail(ApiError(error.status, error.message))

    async def close(self) -> None:
        # Unlike closing the connection, this also releases the threads that are blocked on it.
        ours = socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        with ours, suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        if self._is_in_cluster:
            await self._exit_status()  # it dismisses the other processes
        self._process.kill()  # it has nothing to save, and may be stuck
        await self._exit_status()
        if self.upload:
            self.upload.close()

    @property
    def _stalled_seconds(self) -> float:
        return time.monotonic() - self._advanced_at

    def _send(self, message: wire.ToEngine) -> None:
        """Pickles here, so that the caller sees any error. `_receive` reports a lost engine."""
        self._writer.submit(self._connection.send_bytes, pickle.dumps(message))

    def _read_available(self) -> list[Any]:
        """Waits for a message, and reads on while more are there. A server that has fallen behind
        thus gets several steps at once, and sends their tokens in one chunk."""
        messages = [self._connection.recv()]
        with suppress(EOFError, OSError):  # the next read raises it again
            while len(messages) < _MESSAGES_A_READ and self._connection.poll():
                messages.append(self._connection.recv())
        return messages

    async def _receive(self) -> list[Any]:
        try:
            return await asyncio.wrap_future(self._reader.submit(self._read_available))
        except (EOFError, OSError):
            status = await self._exit_status()
            how = f"signal {-status}" if status and status < 0 else f"exit status {status}"
            raise EngineError(f"the engine's process has ended with {how}") from None

    async def _exit_status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, wire.EXIT_SECONDS)
        return self._process.returncode

    async def _listen(self) -> None:
        while True:
            for message in await self._receive():
                self._handle(message)

    async def _probe(self) -> None:
        """Raises once the engine has stalled for three probes in a row. After a single one, this
        process may itself have been held up."""
        limit, late_rounds = self._settings.stall_timeout, 0
        while late_rounds < 3:
            self._send(wire.Probe())
            await asyncio.sleep(_PROBE_SECONDS)
            late_rounds = late_rounds + 1 if self._stalled_seconds > limit else 0
        raise EngineError(f"the engine has not advanced for {limit:g} s (--stall-timeout)")

    def _handle(self, message: wire.FromEngine) -> None:
        match message:
            case wire.Step(rows):
                for call, prompt, is_last, outputs, head in rows:
                    if generation := self._calls.get(call):
                        if head:
                            generation.heads[prompt] = head
                        generation.add(prompt, [CompletionOutput(*o) for o in outputs], is_last)
                        if generation.is_finished:
                            self._end(call)
            case wire.Accepted(call) if call in self._calls:
                self._calls[call].accept()
            case wire.Failed(call, error, status) if call in self._calls:
                self._end(call).fail(ApiError(status, error) if isinstance(error, str) else error)
            case wire.Controlled(call, problem) if call in self._controls:
                self._controls.pop(call).set_result(problem)
            case wire.Status():
                self.status = message
                self._advanced_at = time.monotonic() - message.busy_seconds
                self._has_status.set()
                if message.end_reason:
                    raise EngineError(message.end_reason)

    def _end(self, call: int) -> Generation:
        generation = self._calls.pop(call)
        self.open_outputs[generation.key_index] -= generation.num_outputs
        return generation
