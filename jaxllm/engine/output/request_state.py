"""The state of an open request, and the outputs that the engine gives for it."""

from dataclasses import dataclass

import numpy as np

from jaxllm.engine.output.beam_search import BeamSearch
from jaxllm.engine.output.completion import Completion
from jaxllm.engine.output.logprobs import PromptScores
from jaxllm.errors import EngineError, RequestError
from jaxllm.models.config import ModelConfig
from jaxllm.outputs import FinishReason, Pooled, RequestOutput
from jaxllm.sampling.grammar.state import GrammarState
from jaxllm.scheduler.plan import StepResult
from jaxllm.scheduler.request import Request
from jaxllm.scheduler.sequence import Sequence
from jaxllm.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Failure:
    request_id: str
    reason: str
    cause: BaseException | None = None
    is_requests_fault: bool = False  # its own logits processors or embeddings made it fail
    is_refusal: bool = False  # the engine was asleep, so it may be sent again later
    finished: bool = True

    def as_request_error(self) -> RequestError:
        return self.cause if isinstance(self.cause, RequestError) else RequestError(self.reason)


type EngineOutput = RequestOutput | Failure


def unwrap(update: EngineOutput) -> RequestOutput:
    if isinstance(update, Failure):
        raise EngineError(f"request {update.request_id} failed: {update.reason}") from update.cause
    return update


class RequestState:
    """Pairs each of the request's sequences with its completion, or with its beam."""

    def __init__(
        self, request: Request, streaming: bool, config: ModelConfig, tokenizer: Tokenizer | None
    ) -> None:
        self.request = request
        self.request_id, self._prompt_text = request.request_id, request.prompt.text
        self.streaming = streaming
        self._prompt_token_ids: list[int] | None = None  # a copy, since the caller may change it
        indices = range(request.params.n if request.beam_width == 1 else 1)
        self.sequences = [Sequence(request, index) for index in indices]
        self._first, self._first_shown = self.sequences[0], request.prompt.first_shown
        self._completions = [
            Completion(request, i, config.vocab_size, tokenizer, config.routed_shape)
            for i in indices
        ]
        self._num_open = len(indices)
        self._unreported = self._completions  # whose end `take` has not given out
        self.search = BeamSearch(request, self._completions[0]) if request.beam_width > 1 else None
        self.prompt_scores = None
        if request.scores_prompt:
            speller = tokenizer if request.params.detokenize else None
            self.prompt_scores = PromptScores(request, config.vocab_size, speller)
        self.next_trees: dict[int, np.ndarray] = {}  # by output, if it has masks
        self.pooled: Pooled | None = None

    @property
    def finished(self) -> bool:
        return not (self.search.live if self.search else self._num_open)

    @property
    def num_cached_tokens(self) -> int:
        count = self._first.num_cached_tokens
        return max(0, count - self._first_shown) if count else 0

    def completion(self, index: int) -> Completion:
        return self.search.live[index].completion if self.search else self._completions[index]

    def grammar_state(self, index: int) -> GrammarState | None:
        return self.completion(index).grammar_state

    def commit(
        self, index: int, result: StepResult, row: int, logits: np.ndarray | None
    ) -> tuple[int, bool]:
        """Returns how many of the row's tokens that output took, and whether it has ended."""
        completion, token_ids = self._completions[index], result.token_ids[row]
        version, is_step_each = result.weight_version, result.nodes is None  # with no tree
        count = completion.commit(token_ids, result.scores, row, logits, version, is_step_each)
        if finished := completion.finish_reason is not None:
            self._num_open -= 1
        return count, finished

    def finish_all(self, reason: FinishReason) -> None:
        if self.search:
            self.search.finish(reason)
            return
        for completion in self._unreported:
            completion.finish(reason)
        self._num_open = 0

    @property
    def has_news(self) -> bool:
        return any(completion.has_news for completion in self._unreported)

    def take(self) -> RequestOutput:
        """Returns what is new since the last call. Beams appear only when their search ends."""
        if self.search:
            outputs = self.search.outputs()
        else:
            outputs = [completion.take() for completion in self._unreported if completion.has_news]
            if len(self._unreported) > self._num_open:
                self._unreported = [each for each in self._unreported if not each.finish_reason]
        if self._prompt_token_ids is None:
            self._prompt_token_ids = list(self.request.prompt.shown_ids)
        news = RequestOutput(
            self.request_id,
            self._prompt_text,
            self._prompt_token_ids,
            outputs,
            self.num_cached_tokens,
            self.finished,
        )
        news.pooled = self.pooled
        if self.prompt_scores:
            news.prompt_logprobs, news.context_logits = self.prompt_scores.result()
            self.prompt_scores = None
        return news
