"""Runs one request, for HTTP and gRPC alike."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from itertools import groupby

from jaxllm.errors import RequestError
from serve.engine.generation import Generation, Piece
from serve.errors import renamed
from serve.service import RequestContext, Service
from serve.triton.inference import Inference, Tensors
from serve.triton.results import Sequences, response
from serve.triton.rows import Row, input_names, read_rows

# The open exchanges, each with what a `stop` input must match: its key, its sender and its id.
type Peers = dict["Exchange", tuple[int, object, str]]
type Encode[T] = Callable[[Tensors], T]


class Exchange:
    def __init__(
        self,
        service: Service,
        request_context: RequestContext,
        peers: Peers,
        sender: object,
        request_id: str,
    ) -> None:
        self._service, self._visit = service, request_context
        identity = request_context.key_index, sender, request_id
        self._namesakes = [peer for peer in peers if request_id and peers[peer] == identity]
        self._generation: Generation | None = None
        self._is_stopped = False
        self._rows: list[Row] = []
        self._answered: set[int] = set()
        peers[self] = identity
        request_context.cleanup.callback(peers.pop, self)

    async def start(self, inference: Inference, can_stream: bool) -> None:
        service, self._inference = self._service, inference
        namesakes, self._namesakes = self._namesakes, []  # those that came before this request
        if inference.is_cancellation:
            if not inference.id:
                raise RequestError("stop needs the id of the request to end")
            for peer in namesakes:
                peer._stop()
            return
        service.check_room()
        self._rows = rows = await asyncio.to_thread(read_rows, service, inference)
        if rows[0].streams and not can_stream:
            name = "stream" if inference.model.takes_text else "streaming"
            raise RequestError(f"{name} needs generate_stream, or a gRPC stream")
        prompts, params = [row.prompt for row in rows], [row.params for row in rows]
        with renamed(input_names(inference)):
            self._generation = await service.generate(
                self._visit, prompts, params, inference.value_bytes
            )
        if self._is_stopped:
            self._stop()

    async def whole[T](self, encode: Encode[T]) -> T:
        """One response: rows on the batch axis, and their sequences on the beam axis."""
        if self._generation is None:
            return encode({})
        batch = self._grouped(await self._generation.result(), splits_samples=False)
        return await asyncio.to_thread(lambda: encode(self._response(batch)))

    async def responses(self) -> AsyncGenerator[tuple[list[Tensors], bool]]:
        """Each has one sequence, or one row's beams. With them comes whether they are the last."""
        if self._generation is None:
            yield [{}], True
        elif self._rows[0].streams:
            async for pieces, is_last in self._generation.news():
                yield self._separate(pieces), is_last
        else:
            yield await asyncio.to_thread(self._separate, await self._generation.result()), True

    def _stop(self) -> None:
        self._is_stopped = True
        if self._generation:
            self._service.engine.abort(self._generation)

    def _separate(self, pieces: list[Piece]) -> list[Tensors]:
        return [self._response([each]) for each in self._grouped(pieces, splits_samples=True)]

    def _response(self, batch: list[Sequences]) -> Tensors:
        return response(self._inference, batch, self._service.model)

    def _grouped(self, pieces: list[Piece], splits_samples: bool) -> list[Sequences]:
        assert self._generation is not None
        groups = []
        for at, own in groupby(pieces, lambda piece: piece.prompt):
            row, head = self._rows[at], self._generation.heads[at]
            outputs = [output for _, output in own if output.index < row.num_sequences]
            is_split = splits_samples and row.params.beam_width == 1
            for together in [[output] for output in outputs] if is_split else [outputs]:
                groups.append(Sequences(at, row, head, together, at not in self._answered))
                self._answered.add(at)
        return groups
