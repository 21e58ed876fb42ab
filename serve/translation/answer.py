"""Reads a chat's answer as a series of blocks: reasoning, text and tool calls, as written."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

from starlette.responses import Response

from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.parts import Place
from jaxllm.outputs import CompletionOutput
from jaxllm.tokenizer.detokenizer import Detokenizer
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve.engine.generation import Generation, Piece
from serve.errors import ApiError
from serve.http.bodies import EventStream, json_response, typed_event
from serve.limits import MANY_TOKENS
from serve.openai import chat
from serve.openai.parsed_request import ParsedRequest
from serve.service import RequestContext, Service
from serve.translation.request import ChatBuilder, Json


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""  # of the tool
    text: str = ""  # or the call's arguments. It is whole once the block has closed
    is_cut: bool = False  # the output ended in the middle of it


class Change(NamedTuple):
    what: Literal["opened", "grew", "closed"]
    block: Block
    delta: str = ""


class Usage(NamedTuple):
    prompt: int
    cached: int | None  # of the prompt's tokens, if this request may know
    output: int
    reasoning: int  # of the output's tokens


class Answer:
    """One block is open at a time, and the blocks do not depend on how the output was chunked."""

    def __init__(
        self,
        request: ParsedRequest,
        answer_format: AnswerFormat,
        generation: Generation,
        tokenizer: Tokenizer,
    ) -> None:
        self.request, self._generation, self._tokenizer = request, generation, tokenizer
        self._parser, self._marks = AnswerParser(answer_format), answer_format.reasoning
        self._blocks: list[Block] = []
        self._place: Place | None = None  # of the open block
        self._token_ids: list[int] = []
        self._num_reasoning_tokens = 0
        self.last = CompletionOutput(0)  # the newest piece, which in the end has the reasons

    @classmethod
    async def start(
        cls,
        service: Service,
        request_context: RequestContext,
        builder: ChatBuilder,
        **overrides: object,
    ) -> "Answer":
        """Sends the built request down the chat route, and returns once the engine has it."""
        with builder.own_names():
            request, answer_format = await asyncio.to_thread(
                lambda: chat.read_request(service, builder.template, builder.build() | overrides)
            )
            generation = await request.submit(service, request_context)
        return cls(request, answer_format, generation, builder.template.tokenizer)

    @property
    def has_called(self) -> bool:
        """Whether the model has stopped to wait for the results of its tool calls."""
        is_whole = self.last.finish_reason == "stop" and not self._parser.is_in_call
        return is_whole and self._parser.num_calls > 0

    @property
    def usage(self) -> Usage:
        """It is known once `changes` has yielded anything or ended."""
        generation = self._generation
        return Usage(
            prompt=len(generation.heads[0].prompt_token_ids),
            cached=generation.num_cached_tokens if generation.shows_cache_hits else None,
            output=len(self._token_ids),
            reasoning=self._num_reasoning_tokens,
        )

    async def changes(self) -> AsyncIterator[Change]:
        async for pieces in self._pieces():
            for _, output in pieces:
                if output.index > 0:  # a beam search returns all its beams
                    continue
                is_long = len(output.token_ids) > MANY_TOKENS
                found = (
                    await asyncio.to_thread(self._read, output) if is_long else self._read(output)
                )
                for change in found:
                    yield change
        if any(block.kind == "reasoning" for block in self._blocks):
            self._num_reasoning_tokens = await asyncio.to_thread(self._count_reasoning_tokens)

    async def _pieces(self) -> AsyncIterator[list[Piece]]:
        if not self.request.options.stream:
            yield await self._generation.result()
            return
        async for pieces, _ in self._generation.stream():
            yield pieces

    def _read(self, output: CompletionOutput) -> list[Change]:
        self.last, changes = output, []
        self._token_ids += output.token_ids
        parts = self._parser.feed(output.text, output.finish_reason)
        for place, run in groupby(parts.in_order, lambda each: each[0]):
            if place != self._place:
                if isinstance(place, int):
                    call = parts.calls[place]
                    block = Block("call", call["id"], call["function"]["name"])
                else:
                    block = Block("reasoning" if place == "reasoning" else "text")
                changes += self._open(block)
                self._place = place
            if delta := "".join(text for _, text in run):
                self._blocks[-1].text += delta
                changes.append(Change("grew", self._blocks[-1], delta))
        if output.finish_reason == "stop" and all(b.kind == "reasoning" for b in self._blocks):
            changes += self._open(Block("text"))  # a finished answer has text or a call
        if output.finish_reason and self._blocks:
            self._blocks[-1].is_cut = output.finish_reason != "stop" or self._parser.is_in_call
            changes.append(Change("closed", self._blocks[-1]))
        return changes

    def _open(self, block: Block) -> list[Change]:
        closed = [Change("closed", last) for last in self._blocks[-1:]]
        self._blocks.append(block)
        return [*closed, Change("opened", block)]

    def _count_reasoning_tokens(self) -> int:
        """Counts the output's tokens up to and including the mark that ends the reasoning."""
        assert self._marks is not None
        detokenizer, end, tail = Detokenizer(self._tokenizer, []), self._marks.end, ""
        for count, token_id in enumerate(self._token_ids, 1):
            if end in (tail := tail[-len(end) :] + detokenizer.push(token_id)):
                return count
        return len(self._token_ids)


class Writer(Protocol):
    """Writes an answer in one protocol."""

    body: Json  # the whole answer, once `events` has ended

    def events(self) -> AsyncIterator[Json]: ...

    def error_event(self, error: ApiError) -> Json: ...


async def respond(answer: Answer, writer: Writer, request_context: RequestContext) -> Response:
    """Sends the writer's events, or for an unstreamed request only what they add up to."""

    async def encoded() -> AsyncGenerator[bytes]:
        async for each in writer.events():
            yield typed_event(each)

    if answer.request.options.stream:
        return EventStream(encoded(), request_context, writer.error_event, typed_event)
    async for _ in writer.events():
        pass
    return json_response(writer.body)
