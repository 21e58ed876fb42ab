"""A request while the engine works on it."""

from dataclasses import dataclass

import numpy as np

from jaxllm.frontend.completion import Completion
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.scheduling.sequence import Sequence
from jaxllm.types.errors import EngineError
from jaxllm.types.outputs import FinishReason, RequestOutput
from jaxllm.types.plan import Scores
from jaxllm.types.request import Request


@dataclass(frozen=True)
class Failure:
    request_id: str
    reason: str
    cause: BaseException | None = None
    finished: bool = True


type Update = RequestOutput | Failure


def unwrap(update: Update) -> RequestOutput:
    if isinstance(update, Failure):
        raise EngineError(f"request {update.request_id} failed: {update.reason}") from update.cause
    return update


class Job:
    """Pairs each of the request's sequences with its completion."""

    def __init__(self, request: Request, streaming: bool, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.streaming = streaming
        self._prompt_token_ids = list(request.prompt_token_ids)  # the caller may change this one
        indices = range(request.params.n)
        self.sequences = [Sequence(request, index) for index in indices]
        self._completions = [Completion(request, index, tokenizer) for index in indices]
        self._open = set(indices)
        self._with_news: set[int] = set()

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def num_cached_tokens(self) -> int:
        return self.sequences[0].num_cached_tokens or 0

    def commit(
        self, index: int, token_ids: list[int], scores: Scores[np.ndarray] | None, row: int
    ) -> tuple[int, bool]:
        """Returns how many of the tokens that output took, and whether it has ended."""
        completion = self._completions[index]
        count = completion.commit(token_ids, scores, row)
        if count:
            self._with_news.add(index)
        if completion.finished:
            self._open.remove(index)
        return count, completion.finished

    def finish_all(self, reason: FinishReason) -> None:
        for index in self._open:
            self._completions[index].finish(reason)
        self._with_news |= self._open
        self._open.clear()

    def take(self) -> RequestOutput:
        """What is new since the last call."""
        request = self.request
        outputs = [self._completions[index].take() for index in sorted(self._with_news)]
        self._with_news.clear()
        return RequestOutput(
            request.request_id,
            request.prompt,
            self._prompt_token_ids,
            outputs,
            self.num_cached_tokens,
            self.finished,
        )
