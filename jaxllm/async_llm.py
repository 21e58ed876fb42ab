"""The asyncio interface."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from jaxllm.engine.client import Client, progress_bar
from jaxllm.engine.output.request_state import EngineOutput, unwrap
from jaxllm.inputs.chat.answers import AnswerReader
from jaxllm.inputs.chat.messages import Conversation
from jaxllm.inputs.requests import Adapter, Params, Prompts
from jaxllm.outputs import RequestOutput
from jaxllm.scheduler.request import Request
from jaxllm.weights.update import NewWeights

type _Build = Callable[[], list[Request]]


class AsyncLLM(Client):
    """`LLM` for asyncio. Cancelling a call aborts its requests."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._inboxes = _Inboxes()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._engine.process_group.note_error(error)
        await asyncio.to_thread(self.close)

    async def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One result for each prompt, in order."""
        build = partial(self._engine.requests.from_prompts, prompts, sampling_params)
        return await self._collect(build, use_tqdm)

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
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result for each conversation, in order."""
        arguments = messages, sampling_params, tools, chat_template_kwargs, adapter
        build = partial(
            self._engine.requests.from_chats, *arguments, tool_choice, parallel_tool_calls
        )
        return await self._collect(build, use_tqdm)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None
    ) -> AsyncGenerator[RequestOutput]:
        """Results that hold only what is new. Closing the iterator aborts what is unfinished."""
        return self._run(
            partial(self._engine.requests.from_prompts, prompts, sampling_params), True
        )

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
    ) -> AsyncGenerator[RequestOutput]:
        """`stream` for conversations."""
        arguments = messages, sampling_params, tools, chat_template_kwargs, adapter
        build = partial(
            self._engine.requests.from_chats, *arguments, tool_choice, parallel_tool_calls
        )
        return self._run(build, True)

    async def warmup(self) -> None:
        """Compile every program now, so that no request ever waits for the compiler."""
        await asyncio.to_thread(self._engine.warm_up)

    async def update_weights(self, weights: NewWeights) -> None:
        """As `LLM.update_weights`. A cancellation waits until the weights have been read."""
        loop = asyncio.get_running_loop()
        update = loop.run_in_executor(None, self._engine.control.update_weights, weights)
        try:
            await asyncio.shield(update)
        except asyncio.CancelledError:
            await asyncio.gather(update, return_exceptions=True)
            raise

    async def sleep(self) -> None:
        await asyncio.to_thread(self._engine.control.sleep)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._engine.control.wake_up)

    async def _collect(self, build: _Build, use_tqdm: bool) -> list[RequestOutput]:
        requests = await asyncio.to_thread(build)
        by_id = {}
        with progress_bar(len(requests), use_tqdm) as bar:
            async for result in self._run(requests, streaming=False):
                by_id[result.request_id] = result
                bar.update()
        return [by_id[request.request_id] for request in requests]

    async def _run(
        self, work: _Build | list[Request], streaming: bool
    ) -> AsyncGenerator[RequestOutput]:
        # Tokenizing a long prompt would hold up the event loop.
        requests = await asyncio.to_thread(work) if callable(work) else work
        inbox: asyncio.Queue[EngineOutput] = asyncio.Queue()
        answers = AnswerReader(requests)
        unfinished = {request.request_id for request in requests}
        self._inboxes.queues.update(dict.fromkeys(unfinished, inbox))
        try:
            sink = _LoopSink(asyncio.get_running_loop(), self._inboxes)
            self._engine.replicas.submit(requests, sink, streaming)
            while unfinished:
                update = await inbox.get()
                if update.finished:
                    unfinished.remove(update.request_id)
                yield answers.read(unwrap(update))
        finally:
            for request in requests:
                del self._inboxes.queues[request.request_id]
            if unfinished:
                self._engine.replicas.abort(unfinished)


class _Inboxes:
    """Each open request's queue."""

    def __init__(self) -> None:
        self.queues: dict[str, asyncio.Queue[EngineOutput]] = {}

    def route(self, updates: list[EngineOutput]) -> None:
        for update in updates:
            if queue := self.queues.get(update.request_id):
                queue.put_nowait(update)


@dataclass(frozen=True)
class _LoopSink:
    """Equal for all calls on one event loop, so a step wakes the loop once, not once a request."""

    loop: asyncio.AbstractEventLoop
    inboxes: _Inboxes

    def __call__(self, updates: list[EngineOutput]) -> None:
        with suppress(RuntimeError):  # the loop is closed, so nobody is listening
            self.loop.call_soon_threadsafe(self.inboxes.route, updates)
