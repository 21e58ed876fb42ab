"""Commits tokens to one output. Stops, length and text are decided here and nowhere else."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from jaxllm.frontend.detokenizer import Detokenizer
from jaxllm.frontend.stops import StopMatcher
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.outputs import CompletionOutput, FinishReason, Logprob
from jaxllm.types.plan import NO_TOKEN, Scores
from jaxllm.types.request import Request

_PROMPT_CONTEXT = 12  # tokens of the prompt that can affect how the first new one reads


class Completion:
    def __init__(self, request: Request, index: int, tokenizer: Tokenizer | None) -> None:
        params = self._params = request.params
        self._end_ids = request.end_token_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._tokens_left = request.max_tokens
        self._tokenizer = tokenizer if params.detokenize else None
        self._stops = StopMatcher(params.stop or (), params.include_stop_str_in_output)
        self._hidden_ids: frozenset[int] = frozenset()
        self._detokenizer = None
        if self._tokenizer:
            if params.skip_special_tokens:
                self._hidden_ids = self._tokenizer.special_ids
            known = (i for i in reversed(request.prompt_token_ids) if i < self._tokenizer.num_ids)
            shown = (i for i in known if i not in self._hidden_ids)
            context = list(islice(shown, _PROMPT_CONTEXT))[::-1]
            self._detokenizer = Detokenizer(self._tokenizer.decode, context)

        self._output = CompletionOutput(index)  # what `take` has not given out yet
        self._pieces: list[str] = []
        if params.logprobs is not None:
            self._output.logprobs, self._output.cumulative_logprob = [], 0.0

    @property
    def finished(self) -> bool:
        return self._output.finish_reason is not None

    def commit(self, token_ids: Sequence[int], scores: Scores[np.ndarray] | None, row: int) -> int:
        """Take one step's tokens in order until one ends the output. Returns how many it took."""
        output, count = self._output, 0
        output.num_steps += 1
        for token_id in token_ids:
            if token_id == NO_TOKEN or output.finish_reason:
                break
            output.token_ids.append(token_id)
            if output.logprobs is not None and scores is not None:
                logprobs = self._logprobs(token_id, Scores._make(a[row, count] for a in scores))
                output.logprobs.append(logprobs)
                total = output.cumulative_logprob or 0.0
                output.cumulative_logprob = total + logprobs[token_id].logprob
            count += 1
            self._tokens_left -= 1

            if token_id in self._stop_ids:
                if self._params.include_stop_str_in_output:
                    self._write(token_id)
                self.finish("stop", token_id)
            elif token_id in self._end_ids:
                self.finish("stop")
            else:
                self._write(token_id)
                if not self._tokens_left:
                    self.finish("length")
        return count

    def finish(self, reason: FinishReason, stop_reason: int | None = None) -> None:
        """End the output unless a stop string has, and release the text that was held back."""
        if not self.finished and self._detokenizer:
            self._show(self._detokenizer.flush())
        if not self.finished:
            self._pieces.append(self._stops.flush())
            self._output.finish_reason, self._output.stop_reason = reason, stop_reason

    def take(self) -> CompletionOutput:
        """What is new since the last call."""
        news = self._output
        self._output = replace(news, token_ids=[], logprobs=None if news.logprobs is None else [])
        news.text = "".join(self._pieces)
        self._pieces.clear()
        return news

    def _write(self, token_id: int) -> None:
        if self._detokenizer and token_id not in self._hidden_ids:
            self._show(self._detokenizer.push(token_id))

    def _show(self, text: str) -> None:
        safe, stop = self._stops.push(text)
        self._pieces.append(safe)
        if stop is not None:
            self._output.finish_reason, self._output.stop_reason = "stop", stop

    def _logprobs(self, token_id: int, scores: Scores[np.ndarray]) -> dict[int, Logprob]:
        """The chosen token first, then the likeliest ones in order."""
        top = slice(self._params.logprobs)
        pairs = zip(scores.top_ids[top].tolist(), scores.top_logprobs[top].tolist(), strict=True)
        found = {token_id: (float(scores.logprob), int(scores.rank))}
        found |= {i: (logprob, rank) for rank, (i, logprob) in enumerate(pairs, start=1)}
        tokenizer = self._tokenizer
        return {
            i: Logprob(logprob, rank, tokenizer.spell(i) if tokenizer else None)
            for i, (logprob, rank) in found.items()
        }
