"""Starts the engine's process, passes calls to it, and watches that its loop advances."""

import asyncio
import itertools
import pickle
import socket
import subprocess
import sys
import time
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
# It takes this process's path, with our root first until a user's own `serve.py` cannot interfere.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; import serve; del sys.path[0]; "
    "from serve.engine.worker import main; main(int(sys.argv[1]))"
)


class EngineProcess:
    info: wire.ModelInfo
    status: wire.Status

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_in_cluster = Cluster.of(EngineOptions(**settings.engine)) is not None
        self._socket, theirs = socket.socketpair()
        with theirs:
            path = [str(Path(__file__).parents[2]), *sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the server, which drains
            )
        self._writer: asyncio.StreamWriter | None = None
        self._calls: dict[int, Generation] = {}
        self._call_ids = itertools.count()
        self._has_status = asyncio.Event()
        self._advanced_at = 0.0
        self.num_open_outputs = 0
        self.failure: ApiError | None = None  # once there is one, every call gets it

    async def start(self) -> None:
        """Returns when the model is ready, or raises what the engine refused to start with."""
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=2**22)
        self._send(self._settings)
        import_from_transformers("PreTrainedTokenizerFast")  # for `info`, while the engine loads
        if not isinstance(message := await self._receive(), wire.ModelInfo):
            raise message
        self.info = message
        self._send(wire.Probe())
        self._take(await self._receive())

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
    def is_healthy(self) -> bool:
        return not self.failure and self._stalled_seconds < self._settings.stall_timeout / 2

    async def refresh(self) -> None:
        """Bring `status` up to date, unless the engine is slow to answer."""
        self._has_status.clear()
        self._send(wire.Probe())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_status.wait(), _PROBE_SECONDS)

    def submit(self, prompts: list[dict[str, Any]], params: list[SamplingParams]) -> Generation:
        generation = Generation(next(self._call_ids), len(prompts), sum(map(num_outputs, params)))
        self._send(wire.Submit(generation.call, prompts, params))
        self._calls[generation.call] = generation
        self.num_open_outputs += generation.num_outputs
        return generation

    def abort(self, generation: Generation) -> None:
        """Its outputs still end, with the reason "abort", and keep their places until then."""
        if generation.call in self._calls:
            self._send(wire.Abort(generation.call))

    def fail(self, error: ApiError) -> None:
        self.failure = self.failure or error
        for call in list(self._calls):
            self._end(call).fail(ApiError(error.status, error.message))

    async def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._is_in_cluster:
            await self._exit_status()  # it dismisses the other processes
        self._process.kill()  # it has nothing to save, and may be stuck
        if self._writer:
            self._writer.transport.abort()
        await self._exit_status()

    @property
    def _stalled_seconds(self) -> float:
        return time.monotonic() - self._advanced_at

    def _send(self, message: wire.ToEngine) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(wire.frame(message))

    async def _receive(self) -> Any:
        try:
            header = await self._reader.readexactly(wire.LENGTH.size)
            return pickle.loads(await self._reader.readexactly(*wire.LENGTH.unpack(header)))
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self._exit_status()
            how = f"signal {-status}" if status and status < 0 else f"exit status {status}"
            raise EngineError(f"the engine's process has ended with {how}") from None

    async def _exit_status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, wire.EXIT_SECONDS)
        return self._process.returncode

    async def _listen(self) -> None:
        while True:
            self._take(await self._receive())

    async def _probe(self) -> None:
        """Only rounds in a row count: this process may itself have been held up."""
        limit, late_rounds = self._settings.stall_timeout, 0
        while late_rounds < 3:
            self._send(wire.Probe())
            await asyncio.sleep(_PROBE_SECONDS)
            late_rounds = late_rounds + 1 if self._stalled_seconds > limit else 0
        raise EngineError(f"the engine has not advanced for {limit:g} s (--stall-timeout)")

    def _take(self, message: wire.FromEngine) -> None:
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
            case wire.Failed(call, error) if call in self._calls:
                self._end(call).fail(ApiError(500, error) if isinstance(error, str) else error)
            case wire.Status():
                self.status = message
                self._advanced_at = time.monotonic() - message.busy_seconds
                self._has_status.set()
                if message.end_reason:
                    raise EngineError(message.end_reason)

    def _end(self, call: int) -> Generation:
        generation = self._calls.pop(call)
        self.num_open_outputs -= generation.num_outputs
        return generation
