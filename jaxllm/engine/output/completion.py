"""Commits tokens to one output. When and why it ends is decided here and nowhere else."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxllm.engine.output.logprobs import logprob_entry
from jaxllm.engine.output.routed_experts import RoutedExperts
from jaxllm.engine.output.text import TextWriter
from jaxllm.outputs import CompletionOutput, FinishReason, Logprob
from jaxllm.sampling.grammar.state import GrammarState
from jaxllm.scheduler.plan import Logprobs
from jaxllm.scheduler.request import Request
from jaxllm.tokenizer.tokenizer import Tokenizer


class Completion:
    def __init__(
        self,
        request: Request,
        index: int,
        vocab_size: int,
        tokenizer: Tokenizer | None,
        routed_shape: tuple[int, ...] = (),
    ) -> None:
        params = self._params = request.params
        self.grammar_state = GrammarState(request, vocab_size) if request.has_masks else None
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | list[int] | None = None
        self._index = index
        self._num_steps = 0
        self._cumulative_logprob = 0.0
        self._end_ids = request.end_token_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        if self._stop_ids:
            self._end_ids |= self._stop_ids
        self._min_tokens = params.min_tokens if request.penalty_rule.min_tokens_delays_stop else -1
        self._max_tokens = request.max_tokens
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer if params.detokenize else None
        needs_writer = self._tokenizer or params.stop
        self._writer = TextWriter(request, self._tokenizer) if needs_writer else None

        # What `take` has not given out yet.
        self._token_ids: list[int] = []
        self._weight_versions: list[int] = []
        self._logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        self._logits: list[np.ndarray] | None = [] if params.return_generation_logits else None
        self.experts = (
            RoutedExperts(request.prompt, routed_shape) if params.return_routed_experts else None
        )

    @property
    def has_news(self) -> bool:
        """Whether `take` has something to return. It stays true once the output has ended."""
        return bool(self._token_ids or self.finish_reason)

    def commit(
        self,
        token_ids: Sequence[int],
        scores: Logprobs[np.ndarray] | None,
        row: int,
        logits: np.ndarray | None = None,
        weight_version: int = 0,
        is_step_each: bool = False,
    ) -> int:
        """Appends tokens in order, until one ends the output or is a negative marker. Returns how
        many it took. They come from one step, or else from a step each."""
        if not self._max_tokens:  # it ran only to have its prompt scored
            self.finish("length")
            return 0
        count = 0
        for token_id in token_ids:
            if token_id < 0 or self.finish_reason:
                break
            self._token_ids.append(token_id)
            self._weight_versions.append(weight_version)
            if self._logprobs is not None and scores is not None:
                num_top = self._params.logprobs or 0
                entry = logprob_entry(token_id, scores, (row, count), num_top, self._tokenizer)
                self._logprobs.append(entry)
                self._cumulative_logprob += entry[token_id].logprob
            count += 1
            self.num_tokens += 1
            self._write_and_check_stop(token_id)
        self._num_steps += count if is_step_each else 1
        if self._logits is not None and logits is not None:
            self._logits.append(logits[:count].copy())
        return count

    def finish(self, reason: FinishReason, stop_reason: int | None = None) -> None:
        if self.finish_reason:
            return
        if self._writer and (stop := self._writer.close(self.num_tokens > self._min_tokens)):
            self.finish_reason, self._stop_reason = "stop", stop
        else:
            self.finish_reason, self._stop_reason = reason, stop_reason

    def take(self) -> CompletionOutput:
        """Returns what is new since the last call."""
        reason, token_ids, self._token_ids = self.finish_reason, self._token_ids, []
        text = self._writer.take(reason is not None) if self._writer else ""
        # This runs for every token, and keywords would take twice as long.
        news = CompletionOutput(self._index, text, token_ids, reason, self._stop_reason)
        news.num_steps = self._num_steps
        news.weight_versions, self._weight_versions = self._weight_versions, []
        if self._logprobs is not None:
            news.logprobs, self._logprobs = self._logprobs, []
            news.cumulative_logprob = self._cumulative_logprob
        if self._logits is not None:
            end = sum(map(len, self._logits))
            news.generation_logits = np.empty((end, self._vocab_size), np.float32)
            while self._logits:  # each piece is freed once it is copied
                piece = self._logits.pop()
                news.generation_logits[end - len(piece) : end] = piece
                end -= len(piece)
        if self.experts and reason:
            news.routed_experts = self.experts.result(self.num_tokens)
        return news

    def fork(self) -> Self:
        other = copy.copy(self)
        other.grammar_state = self.grammar_state and self.grammar_state.fork()
        other._writer = self._writer and self._writer.fork()
        other.experts = self.experts and self.experts.fork()
        other._token_ids, other._weight_versions = self._token_ids[:], self._weight_versions[:]
        other._logprobs, other._logits = copy.copy(self._logprobs), copy.copy(self._logits)
        return other

    def _write_and_check_stop(self, token_id: int) -> None:
        """Detokenises the newest token, and ends the output if a stop condition holds."""
        is_end, writer = token_id in self._end_ids, self._writer
        is_stop_id = is_end and token_id in self._stop_ids
        is_shown = self._params.include_stop_str_in_output if is_stop_id else not is_end
        if writer and (
            stop := writer.write(token_id, self.num_tokens > self._min_tokens, is_shown)
        ):
            self.finish_reason, self._stop_reason = "stop", stop
        elif is_end:
            self.finish("stop", token_id if is_stop_id else None)
        elif self.grammar_state:
            self.grammar_state.push(token_id)
            if self.grammar_state.is_complete:
                self.finish("stop")
        if self.num_tokens == self._max_tokens:
            self.finish("length")
