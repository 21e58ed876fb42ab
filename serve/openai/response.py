"""Builds an OpenAI response from a generation's outputs: one body, or a stream of chunks."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from serve.engine.generation import Generation, Piece
from serve.http.bodies import dumps, event
from serve.limits import MANY_TOKENS
from serve.openai import logprobs
from serve.openai.parsed_request import ChoiceWriter, ParsedRequest


class ResponseBuilder:
    def __init__(self, parsed: ParsedRequest, generation: Generation) -> None:
        self._request, self._options, self._generation = parsed, parsed.options, generation
        self._writers: dict[int, ChoiceWriter] = {}
        self._num_tokens = 0
        self._envelope = {
            "id": f"{parsed.kind.id_prefix}-{parsed.options.request_id or uuid.uuid4().hex}",
            "object": parsed.kind.chunk_object if parsed.options.stream else parsed.kind.object,
            "created": int(time.time()),
            "model": parsed.options.model,
        }

    async def body(self) -> bytes:
        def write(pieces: list[Piece]) -> bytes:
            choices = [self._choice(piece) for piece in self._best_n(pieces)]
            return dumps(self._envelope | {"choices": choices, "usage": self._usage()})

        return await asyncio.to_thread(write, await self._generation.result())

    async def events(self) -> AsyncGenerator[bytes]:
        generation, params = self._generation, self._request.params
        has_arrays = params.return_context_logits or params.return_generation_logits
        has_arrays = has_arrays or params.return_routed_experts
        async for pieces, is_last in generation.stream():
            # Any output's first chunk may have to carry its whole prompt.
            has_prompt = len(self._writers) < generation.num_outputs and self._request.shows_prompt
            if has_arrays or has_prompt or generation.num_tokens - self._num_tokens > MANY_TOKENS:
                yield await asyncio.to_thread(self._chunks, pieces, is_last)
            else:
                yield self._chunks(pieces, is_last)

    def _chunks(self, pieces: list[Piece], is_last: bool) -> bytes:
        options, events = self._options, []
        for piece in self._best_n(pieces):
            index = self._index(piece)
            if (first := self._request.kind.first_chunk) and index not in self._writers:
                events.append(self._chunk({"index": index, **first}))
            events.append(self._chunk(self._choice(piece)))
        if is_last and options.include_usage:
            events.append(event(self._envelope | {"choices": [], "usage": self._usage()}))
        return b"".join([*events, b"data: [DONE]\n\n" if is_last else b""])

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        chunk, options = self._envelope | {"choices": [choice]}, self._options
        if options.continuous_usage_stats or options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return event(chunk)

    def _index(self, piece: Piece) -> int:
        return piece.prompt * self._request.params.n + piece.output.index

    def _best_n(self, pieces: list[Piece]) -> list[Piece]:
        """Keeps the `n` best outputs, since a beam search returns all its beams."""
        return [piece for piece in pieces if piece.output.index < self._request.params.n]

    def _choice(self, piece: Piece) -> dict[str, Any]:
        (prompt, output), index = piece, self._index(piece)
        choice: dict[str, Any] = {"index": index}
        if index not in self._writers:
            head = self._generation.heads[prompt]
            self._writers[index] = self._request.make_writer(prompt, head)
            if self._options.return_token_ids:
                choice["prompt_token_ids"] = head.prompt_token_ids
            if output.index == 0 and self._options.return_prompt_logprobs:
                choice["prompt_logprobs"] = logprobs.by_token_id(head.prompt_logprobs or ())
            if output.index == 0 and head.context_logits is not None:
                choice["context_logits"] = head.context_logits.tolist()
        choice |= self._writers[index](output)
        self._num_tokens += len(output.token_ids)
        if self._options.return_token_ids:
            choice["token_ids"] = output.token_ids
            choice["weight_versions"] = output.weight_versions
        if output.stop_reason is not None:
            choice["stop_reason"] = output.stop_reason
        if output.beam_score is not None:
            choice["beam_score"] = output.beam_score
        if output.generation_logits is not None:
            choice["generation_logits"] = output.generation_logits.tolist()
        if output.routed_experts is not None:
            choice["routed_experts"] = output.routed_experts.tolist()
        return choice

    def _usage(self) -> dict[str, Any]:
        generation = self._generation
        num_prompt_tokens = sum(len(head.prompt_token_ids) for head in generation.heads.values())
        usage: dict[str, Any] = {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": num_prompt_tokens + self._num_tokens,
        }
        if generation.shows_cache_hits:
            usage["prompt_tokens_details"] = {"cached_tokens": generation.num_cached_tokens}
        return usage
