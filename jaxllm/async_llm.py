"""The asyncio interface."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, Unpack

from jaxllm.config import Mode
from jaxllm.engine.client import Call, Client, progress_bar
from jaxllm.engine.output.request_state import EngineOutput, unwrap
from jaxllm.engine.thread import TaggedOutput
from jaxllm.inputs.arguments import (
    Adapter,
    ChatOptions,
    Params,
    PoolingOptions,
    PoolingPrompts,
    PoolingSettings,
    Prompts,
    RequestIds,
)
from jaxllm.inputs.chat.messages import Conversation
from jaxllm.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
)
from jaxllm.scheduler.request import Request
from jaxllm.weights.update import NewWeights

type _Build = Callable[[], list[Request]]


class AsyncLLM(Client):
    """`LLM` for asyncio. Cancelling a call aborts its requests."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._engine.process_group.note_error(error)
        await asyncio.to_thread(self.close)

    async def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        request_id: RequestIds = None,
        lora_request: Adapter | Sequence[Adapter] = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Return one result for each prompt, in order."""
        build = partial(
            self._engine.requests.from_prompts, prompts, sampling_params, request_id, lora_request
        )
        return await self._collect(build, use_tqdm)

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Return one result for each conversation, in order."""
        build = partial(self._engine.requests.from_chats, messages, sampling_params, **options)
        return await self._collect(build, use_tqdm)

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        request_id: RequestIds = None,
        lora_request: Adapter | Sequence[Adapter] = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Yield results that hold only what is new. Closing the iterator aborts the rest."""
        build = partial(
            self._engine.requests.from_prompts, prompts, sampling_params, request_id, lora_request
        )
        return self._stream(build)

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput]:
        """`stream` for conversations."""
        build = partial(self._engine.requests.from_chats, messages, sampling_params, **options)
        return self._stream(build)

    async def embed(
        self,
        prompts: PoolingPrompts,
        pooling_params: PoolingSettings = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Return the embedding of each prompt or conversation, in order."""
        pool = self._engine.requests.for_pooling
        build = partial(pool, "embed", prompts, pooling_params, **options)
        results = await self._collect(build, use_tqdm)
        return [PoolingRequestOutput.of(EmbeddingOutput, result) for result in results]

    async def classify(
        self,
        prompts: PoolingPrompts,
        pooling_params: PoolingSettings = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Return a classifier's or reward model's scores for each prompt or conversation."""
        pool = self._engine.requests.for_pooling
        build = partial(pool, "classify", prompts, pooling_params, **options)
        results = await self._collect(build, use_tqdm)
        return [PoolingRequestOutput.of(ClassificationOutput, result) for result in results]

    async def warmup(self) -> None:
        """Compile every program now, so that no request ever waits for the compiler."""
        await asyncio.to_thread(self._engine.warm_up)

    async def update_weights(self, weights: NewWeights, mode: Mode = "wait") -> None:
        """As `LLM.update_weights`. A cancellation waits until the weights have been read."""
        loop = asyncio.get_running_loop()
        update = loop.run_in_executor(None, self._engine.control.update_weights, weights, mode)
        try:
            await asyncio.shield(update)
        except asyncio.CancelledError:
            await asyncio.gather(update, return_exceptions=True)
            raise

    async def pause(self, mode: Mode = "keep", clear_cache: bool = False) -> None:
        await asyncio.to_thread(self._engine.control.pause, mode, clear_cache)

    async def resume(self) -> None:
        await asyncio.to_thread(self._engine.control.resume)

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        await asyncio.to_thread(self._engine.control.reset_prefix_cache, reset_running_requests)
        return True

    async def sleep(self, level: int = 1, mode: Mode = "wait") -> None:
        await asyncio.to_thread(self._engine.control.sleep, level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self._engine.control.wake_up, tags)

    async def _collect(self, build: _Build, use_tqdm: bool) -> list[RequestOutput]:
        call, by_index = _AsyncCall(self, streaming=False), {}
        requests = await asyncio.to_thread(build)  # tokenizing would hold up the event loop
        with call, progress_bar(len(requests), use_tqdm) as bar:
            call.submit(enumerate(requests))
            while call.num_unfinished:
                index, result = await call.receive()
                by_index[index] = result
                bar.update()
        return [by_index[index] for index in range(len(requests))]

    async def _stream(self, build: _Build) -> AsyncGenerator[RequestOutput]:
        with _AsyncCall(self, streaming=True) as call:
            call.submit(enumerate(await asyncio.to_thread(build)))
            while call.num_unfinished:
                _, result = await call.receive()
                yield result


class _AsyncCall(Call):
    """A call whose outputs a task awaits."""

    def __init__(self, client: Client, streaming: bool) -> None:
        super().__init__(client, _LoopSink(asyncio.get_running_loop()), streaming)
        self.inbox: asyncio.Queue[EngineOutput] = asyncio.Queue()

    async def receive(self) -> tuple[int, RequestOutput]:
        index, output = self.read(await self.inbox.get())
        return index, unwrap(output)


@dataclass(frozen=True)
class _LoopSink:
    """Moves outputs into their calls' inboxes. All sinks of one event loop are equal, so a step
    wakes the loop once, not once a call."""

    loop: asyncio.AbstractEventLoop

    def __call__(self, outputs: list[TaggedOutput]) -> None:
        def distribute() -> None:
            for call, output in outputs:
                call.inbox.put_nowait(output)

        with suppress(RuntimeError):  # the loop is closed, so nobody is listening
            self.loop.call_soon_threadsafe(distribute)
