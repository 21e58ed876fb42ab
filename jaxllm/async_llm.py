"""The asyncio interface."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from jaxllm.config import Mode
from jaxllm.engine.client import Call, Client, progress_bar
from jaxllm.engine.output.request_state import EngineOutput, unwrap
from jaxllm.engine.thread import TaggedOutput
from jaxllm.inputs.chat.messages import Conversation
from jaxllm.inputs.requests import Adapter, Params, Prompts, RequestIds, with_own_ids
from jaxllm.outputs import RequestOutput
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
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Return one result for each prompt, in order."""
        build = partial(self._engine.requests.from_prompts, prompts, sampling_params)
        return await self._collect(build, request_id, use_tqdm)

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: Adapter | Sequence[Adapter] = None,
        request_id: RequestIds = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Return one result for each conversation, in order."""
        arguments = messages, sampling_params, tools, chat_template_kwargs, adapter
        build = partial(
            self._engine.requests.from_chats, *arguments, tool_choice, parallel_tool_calls
        )
        return await self._collect(build, request_id, use_tqdm)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, *, request_id: RequestIds = None
    ) -> AsyncGenerator[RequestOutput]:
        """Yield results that hold only what is new. Closing the iterator aborts the rest."""
        build = partial(self._engine.requests.from_prompts, prompts, sampling_params)
        return self._stream(build, request_id)

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: Adapter | Sequence[Adapter] = None,
        request_id: RequestIds = None,
    ) -> AsyncGenerator[RequestOutput]:
        """`stream` for conversations."""
        arguments = messages, sampling_params, tools, chat_template_kwargs, adapter
        build = partial(
            self._engine.requests.from_chats, *arguments, tool_choice, parallel_tool_calls
        )
        return self._stream(build, request_id)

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

    async def _collect(
        self, build: _Build, request_id: RequestIds, use_tqdm: bool
    ) -> list[RequestOutput]:
        # Tokenizing would hold up the event loop.
        requests = with_own_ids(await asyncio.to_thread(build), request_id)
        by_index = {}
        with _AsyncCall(self, False) as call, progress_bar(len(requests), use_tqdm) as bar:
            call.submit(enumerate(requests))
            while call.num_unfinished:
                index, result = await call.receive()
                by_index[index] = result
                bar.update()
        return [by_index[index] for index in range(len(requests))]

    async def _stream(self, build: _Build, request_id: RequestIds) -> AsyncGenerator[RequestOutput]:
        with _AsyncCall(self, streaming=True) as call:
            call.submit(enumerate(with_own_ids(await asyncio.to_thread(build), request_id)))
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
