"""The blocking interface."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from jaxllm.engine.client import BlockingCall, Client, progress_bar
from jaxllm.engine.output.request_state import unwrap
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
        """Return one result for each prompt, in order."""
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
        """Return one result for each conversation, in order."""
        arguments = messages, sampling_params, tools, chat_template_kwargs, adapter
        requests = self._engine.requests.from_chats(*arguments, tool_choice, parallel_tool_calls)
        return self._collect(requests, use_tqdm)

    def stream(self, prompts: Prompts, sampling_params: Params = None) -> Generator[RequestOutput]:
        """Yield results that hold only what is new. Closing the iterator aborts the rest."""
        return self._stream(self._engine.requests.from_prompts(prompts, sampling_params))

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
        return self._stream(requests)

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

    def _indexed_results(
        self, prompts: Prompts, sampling_params: Params, streaming: bool = False
    ) -> Generator[tuple[int, RequestOutput]]:
        """Yields each result as soon as it arrives, after the index of its prompt."""
        return self._run(self._engine.requests.from_prompts(prompts, sampling_params), streaming)

    def _collect(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        by_index = {}
        results = self._run(requests, streaming=False)
        with closing(results), progress_bar(len(requests), use_tqdm) as bar:
            for index, result in results:
                by_index[index] = result
                bar.update()
        return [by_index[index] for index in range(len(requests))]

    def _stream(self, requests: list[Request]) -> Generator[RequestOutput]:
        with closing(self._run(requests, streaming=True)) as results:
            for _, result in results:
                yield result

    def _run(
        self, requests: list[Request], streaming: bool
    ) -> Generator[tuple[int, RequestOutput]]:
        with BlockingCall(self, streaming) as call:
            call.submit(enumerate(requests))
            while call.num_unfinished:
                for index, output in call.receive():
                    yield index, unwrap(output)
