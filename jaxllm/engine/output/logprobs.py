"""Converts the devices' log-probabilities and logits to the form that users get."""

import numpy as np

from jaxllm.outputs import Logprob
from jaxllm.scheduler.plan import LogitsResult, Logprobs
from jaxllm.scheduler.request import Request
from jaxllm.tokenizer.tokenizer import Tokenizer


def logprob_entry(
    token_id: int,
    scores: Logprobs[np.ndarray],
    at: tuple[int, ...],
    num_top: int,
    tokenizer: Tokenizer | None,
) -> dict[int, Logprob]:
    """Lists the chosen token, then the likeliest in order, leaving out those of probability 0.
    `at` is the token's index in `scores`."""
    text = tokenizer.spell(token_id) if tokenizer else None
    entry = {token_id: Logprob(scores.logprob.item(at), scores.rank.item(at), text)}
    if num_top:
        ids, top = scores.top_ids[at][:num_top].tolist(), scores.top_logprobs[at][:num_top].tolist()
        for rank, (i, logprob) in enumerate(zip(ids, top, strict=True), start=1):
            if logprob > -np.inf:
                entry[i] = Logprob(logprob, rank, tokenizer.spell(i) if tokenizer else None)
    return entry


class PromptScores:
    """Collects a prompt's log-probabilities and logits, one prefill chunk at a time."""

    def __init__(self, request: Request, vocab_size: int, tokenizer: Tokenizer | None) -> None:
        self._ids = request.prompt.token_ids[request.prompt.first_shown :]
        self._num_top = request.params.prompt_logprobs
        self._vocab_size, self._tokenizer = vocab_size, tokenizer
        self._count = 0
        self._logprobs: list[dict[int, Logprob] | None] = [None]
        self._wants_logits = request.params.return_context_logits
        self._logits: np.ndarray | None = None

    def add(self, logits_result: LogitsResult) -> None:
        start, self._count = self._count, self._count + len(logits_result.scores.logprob)
        if self._wants_logits:
            if self._logits is None:
                self._logits = np.empty((len(self._ids), self._vocab_size), np.float32)
            self._logits[start : self._count] = logits_result.logits
        if self._num_top is None:
            return
        for row, token_id in enumerate(self._ids[start + 1 : self._count + 1]):
            is_token = token_id < self._vocab_size  # and not a prompt embedding
            self._logprobs.append(
                logprob_entry(
                    token_id, logits_result.scores, (row,), self._num_top, self._tokenizer
                )
                if is_token
                else None
            )

    def result(self) -> tuple[list[dict[int, Logprob] | None] | None, np.ndarray | None]:
        """Returns the log-probabilities and logits; neither, if aborted before prefill ended."""
        if self._count < len(self._ids):
            return None, None
        return None if self._num_top is None else self._logprobs, self._logits
