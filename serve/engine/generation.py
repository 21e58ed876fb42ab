"""One call's results, as they arrive from the engine."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxllm.outputs import CompletionOutput, RequestOutput


class Piece(NamedTuple):
    prompt: int
    output: CompletionOutput


class Generation:
    """Buffers a call's outputs. Unread ones are joined, so a slow reader gets longer pieces."""

    def __init__(self, call: int, num_prompts: int, num_outputs: int, key_index: int) -> None:
        self.call = call
        self.key_index = key_index
        self.num_outputs = num_outputs
        self.heads: dict[int, RequestOutput] = {}  # each prompt's result, but for its outputs
        self.shows_cache_hits = False
        self.is_accepted = False
        self.first_output_at: float | None = None
        self.num_tokens = 0
        self._num_unfinished = num_prompts
        self._error: Exception | None = None
        self._unread: dict[tuple[int, int], list[CompletionOutput]] = {}
        self._changed = asyncio.Event()
        self._is_streamed = False

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished

    @property
    def num_cached_tokens(self) -> int:
        return sum(head.num_cached_tokens for head in self.heads.values())

    def accept(self) -> None:
        self.is_accepted = True
        self._changed.set()

    def add(self, prompt: int, outputs: list[CompletionOutput], is_last: bool) -> None:
        self.first_output_at = self.first_output_at or time.monotonic()
        for output in outputs:
            self.num_tokens += len(output.token_ids)
            self._unread.setdefault((prompt, output.index), []).append(output)
        self._num_unfinished -= is_last
        if self._is_streamed or self.is_finished:
            self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    async def accepted(self) -> None:
        while not self.is_accepted:
            await self._change()

    async def stream(self) -> AsyncIterator[tuple[list[Piece], bool]]:
        """Yields the pieces that are new, and whether they are the last."""
        self._is_streamed, is_last = True, False
        while not is_last:
            while not self._unread and not self.is_finished:
                await self._change()
            is_last = self.is_finished
            yield self._take(), is_last

    async def result(self) -> list[Piece]:
        """Waits for the end, and returns every output whole, in order."""
        while not self.is_finished:
            await self._change()
        return self._take()

    async def _change(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()

    def _take(self) -> list[Piece]:
        unread, self._unread = self._unread, {}
        return [Piece(key[0], _joined(unread[key])) for key in sorted(unread)]


def _joined(parts: list[CompletionOutput]) -> CompletionOutput:
    if len(parts) == 1:
        return parts[0]
    whole = replace(parts[-1], text="".join(part.text for part in parts))
    whole.token_ids = [token_id for part in parts for token_id in part.token_ids]
    whole.weight_versions = [version for part in parts for version in part.weight_versions]
    if whole.logprobs is not None:
        whole.logprobs = [entry for part in parts for entry in part.logprobs or ()]
    if logits := [part.generation_logits for part in parts if part.generation_logits is not None]:
        whole.generation_logits = np.concatenate(logits)
    return whole
