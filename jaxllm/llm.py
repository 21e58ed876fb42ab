"""The blocking interface."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Unpack

from jaxllm.config import Mode
from jaxllm.engine.client import BlockingCall, Client, progress_bar
from jaxllm.engine.output.request_state import unwrap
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


class LLM(Client):
    """A model and its engine. Calls from several threads are batched together."""

    def generate(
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
        return self._collect(build, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Return one result for each conversation, in order."""
        build = partial(self._engine.requests.from_chats, messages, sampling_params, **options)
        return self._collect(build, use_tqdm)

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        request_id: RequestIds = None,
        lora_request: Adapter | Sequence[Adapter] = None,
    ) -> Generator[RequestOutput]:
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
    ) -> Generator[RequestOutput]:
        """`stream` for conversations."""
        build = partial(self._engine.requests.from_chats, messages, sampling_params, **options)
        return self._stream(build)

    def embed(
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
        results = self._collect(build, use_tqdm)
        return [PoolingRequestOutput.of(EmbeddingOutput, result) for result in results]

    def classify(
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
        results = self._collect(build, use_tqdm)
        return [PoolingRequestOutput.of(ClassificationOutput, result) for result in results]

    def warmup(self) -> None:
        """Compile every program now, so that no request ever waits for the compiler."""
        self._engine.warm_up()

    def update_weights(self, weights: NewWeights, mode: Mode = "wait") -> None:
        """Copy in arrays by their Hugging Face names, a model from `load_model`, or a folder.

        Open requests first finish ("wait"), go on with the new weights ("keep"), or end with their
        tokens so far ("abort"). Later ones wait for the new weights. A bad update raises
        `CheckpointError` and changes no weight.
        """
        self._engine.control.update_weights(weights, mode)

    def pause(self, mode: Mode = "keep", clear_cache: bool = False) -> None:
        """Run no step until `resume`. New requests wait. `clear_cache` drops all KV."""
        self._engine.control.pause(mode, clear_cache)

    def resume(self) -> None:
        self._engine.control.resume()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Empty the prefix cache, and if asked have the running requests recompute their KV."""
        self._engine.control.reset_prefix_cache(reset_running_requests)
        return True

    def sleep(self, level: int = 1, mode: Mode = "wait") -> None:
        """Free the KV pool, and at level 2 the weights. New requests fail until `wake_up`."""
        self._engine.control.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Allocate what `sleep` has freed: the "kv_cache", room for the "weights", or both."""
        self._engine.control.wake_up(tags)

    def _indexed_results(
        self, prompts: Prompts, sampling_params: Params, streaming: bool = False
    ) -> Generator[tuple[int, RequestOutput]]:
        """Yields each result as soon as it arrives, after the index of its prompt."""
        call = BlockingCall(self, streaming)
        return self._run(call, self._engine.requests.from_prompts(prompts, sampling_params))

    def _collect(self, build: _Build, use_tqdm: bool) -> list[RequestOutput]:
        call, by_index = BlockingCall(self, streaming=False), {}
        results = self._run(call, requests := build())
        with closing(results), progress_bar(len(requests), use_tqdm) as bar:
            for index, result in results:
                by_index[index] = result
                bar.update()
        return [by_index[index] for index in range(len(requests))]

    def _stream(self, build: _Build) -> Generator[RequestOutput]:
        """Raises at once for a bad request, and submits when the first result is asked for."""
        return self._deltas(self._run(BlockingCall(self, streaming=True), build()))

    def _deltas(self, results: Generator[tuple[int, RequestOutput]]) -> Generator[RequestOutput]:
        with closing(results):
            for _, result in results:
                yield result

    def _run(
        self, call: BlockingCall, requests: list[Request]
    ) -> Generator[tuple[int, RequestOutput]]:
        with call:
            call.submit(enumerate(requests))
            while call.num_unfinished:
                for index, output in call.receive():
                    yield index, unwrap(output)
