"""Runs one request, for HTTP and gRPC alike."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from itertools import groupby

from jaxllm.errors import RequestError, renamed
from serve.engine.generation import Generation, Piece
from serve.errors import ApiError
from serve.service import RequestContext, Service
from serve.triton.inputs import BatchItem, input_names, read_batch
from serve.triton.outputs import OutputGroup, output_tensors
from serve.triton.request import InferRequest, Tensors

# Each active request, with what a `stop` input must match to cancel it: API key, sender and id.
type ActiveRequests = dict["RequestHandler", tuple[int, object, str]]
type Encode[T] = Callable[[Tensors], T]


class RequestHandler:
    def __init__(
        self,
        service: Service,
        request_context: RequestContext,
        active: ActiveRequests,
        sender: object,
        request_id: str,
    ) -> None:
        self._service, self._context = service, request_context
        identity = request_context.key_index, sender, request_id
        self._same_id = [other for other, own in active.items() if request_id and own == identity]
        self._generation: Generation | None = None
        self._is_stopped = False
        self._items: list[BatchItem] = []
        self._responded: set[int] = set()
        active[self] = identity
        request_context.cleanup.callback(active.pop, self)

    async def start(self, inference: InferRequest, can_stream: bool) -> None:
        service, self._inference = self._service, inference
        same_id, self._same_id = self._same_id, []  # only earlier requests can be cancelled
        if inference.is_cancellation:
            if not inference.id:
                raise RequestError("stop needs the id of the request to end")
            for other in same_id:
                other._stop()
            return
        service.check_room(self._context)
        self._items = items = await asyncio.to_thread(read_batch, service, inference)
        if items[0].streams and not can_stream:
            name = "stream" if inference.model.takes_text else "streaming"
            raise RequestError(f"{name} needs generate_stream, or a gRPC stream")
        prompts, params = [item.prompt for item in items], [item.params for item in items]
        with renamed(input_names(inference)):
            self._generation = await service.generate(
                self._context, prompts, params, inference.value_bytes
            )
        if self._is_stopped:
            self._stop()

    async def response[T](self, encode: Encode[T]) -> T:
        """Returns one response for the whole batch, with each item's outputs on the beam axis."""
        if self._generation is None:
            return encode({})
        batch = self._grouped(await self._generation.result(), splits_samples=False)
        return await asyncio.to_thread(lambda: encode(self._tensors(batch)))

    async def responses(self) -> AsyncGenerator[tuple[list[Tensors], bool]]:
        """Yields the responses that are ready, and whether they are the last.

        A response holds one sampled output, or all beams of one batch item.
        """
        if self._generation is None:
            yield [{}], True
        elif self._items[0].streams:
            async for pieces, is_last in self._generation.stream():
                yield self._separate_responses(pieces), is_last
        else:
            pieces = await self._generation.result()
            yield await asyncio.to_thread(self._separate_responses, pieces), True

    def _stop(self) -> None:
        self._is_stopped = True
        if self._generation:
            self._service.engine.abort(self._generation)

    def _separate_responses(self, pieces: list[Piece]) -> list[Tensors]:
        return [self._tensors([each]) for each in self._grouped(pieces, splits_samples=True)]

    def _tensors(self, batch: list[OutputGroup]) -> Tensors:
        return output_tensors(self._inference, batch, self._service.model)

    def _grouped(self, pieces: list[Piece], splits_samples: bool) -> list[OutputGroup]:
        assert self._generation is not None
        if not self._is_stopped and any(each.output.finish_reason == "abort" for each in pieces):
            # The protocol has no finish reason, so the output would pass for a whole one.
            raise ApiError(503, "the request was aborted by the server's trainer")
        groups = []
        for at, own in groupby(pieces, lambda piece: piece.prompt):
            item, head = self._items[at], self._generation.heads[at]
            outputs = [output for _, output in own if output.index < item.num_sequences]
            is_split = splits_samples and item.params.beam_width == 1
            for together in [[output] for output in outputs] if is_split else [outputs]:
                groups.append(OutputGroup(at, item, head, together, at not in self._responded))
                self._responded.add(at)
        return groups
