"""The blocking interface."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from jaxllm.engine.client import Client, progress_bar
from jaxllm.engine.output.request_state import EngineOutput, unwrap
from jaxllm.inputs.chat.answers import AnswerReader
from jaxllm.inputs.chat.messages import Conversation
from jaxllm.inputs.requests import Adapter, Params, Prompts
from jaxllm.outputs import RequestOutput
from jaxllm.scheduler.request import Request
from jaxllm.weights.update import NewWeights


class LLM(Client):
    """A model and its engine. Calls from several threads are batched together."""

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One result for each prompt, in order."""
        return self._collect(self._engine.requests.from_prompts(prompts, sampling_params), use_tqdm)

    def chat(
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
        requests = self._engine.requests.from_chats(*arguments, tool_choice, parallel_tool_calls)
        return self._collect(requests, use_tqdm)

    def stream(self, prompts: Prompts, sampling_params: Params = None) -> Generator[RequestOutput]:
        """Results that hold only what is new. Closing the iterator aborts what is unfinished."""
        return self._run(self._engine.requests.from_prompts(prompts, sampling_params), True)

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
    ) -> Generator[RequestOutput]:
        """`stream` for conversations."""
        arguments = messages, sampling_params, tools, chat_template_kwargs, adapter
        requests = self._engine.requests.from_chats(*arguments, tool_choice, parallel_tool_calls)
        return self._run(requests, True)

    def warmup(self) -> None:
        """Compile every program now, so that no request ever waits for the compiler."""
        self._engine.warm_up()

    def update_weights(self, weights: NewWeights) -> None:
        """Copy in arrays by their Hugging Face names, a model from `load_model`, or a folder.

        Open requests first finish on the old weights, and later ones wait for the new. A bad
        update raises `CheckpointError` and changes nothing.
        """
        self._engine.control.update_weights(weights)

    def sleep(self) -> None:
        """Let the open requests finish, and free the KV pool. Requests fail until `wake_up`."""
        self._engine.control.sleep()

    def wake_up(self) -> None:
        self._engine.control.wake_up()

    def _collect(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        by_id = {}
        results = self._run(requests, streaming=False)
        with closing(results), progress_bar(len(requests), use_tqdm) as bar:
            for result in results:
                by_id[result.request_id] = result
                bar.update()
        return [by_id[request.request_id] for request in requests]

    def _run(self, requests: list[Request], streaming: bool) -> Generator[RequestOutput]:
        inbox: SimpleQueue[list[EngineOutput]] = SimpleQueue()
        answers = AnswerReader(requests)
        unfinished = {request.request_id for request in requests}
        try:
            self._engine.replicas.submit(requests, inbox.put, streaming)
            while unfinished:
                for update in _next_in(inbox):
                    if update.finished:
                        unfinished.remove(update.request_id)
                    yield answers.read(unwrap(update))
        finally:
            if unfinished:
                self._engine.replicas.abort(unfinished)


def _next_in(inbox: SimpleQueue[list[EngineOutput]]) -> list[EngineOutput]:
    """A Ctrl-C that comes just before a wait, or reaches another thread, does not end the wait."""
    while True:
        with suppress(Empty):
            return inbox.get(timeout=0.5)
