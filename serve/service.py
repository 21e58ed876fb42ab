"""What all protocols share: the keys, admission, and cleaning up after a request."""

import hmac
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import PromptTooLongError, RequestError
from jaxllm.sampling_params import SamplingParams, num_outputs
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve import limits
from serve.collector import Sweeper
from serve.engine.generation import Generation
from serve.engine.process import EngineProcess
from serve.engine.wire import Pooling
from serve.errors import ApiError
from serve.field_limits import FieldLimits
from serve.metrics import Metrics
from serve.settings import Settings

HUNG_UP = 499  # a status for the metrics alone
_check = Checks(RequestError)


@dataclass
class RequestContext:
    """Holds a request's state, from its first byte to the last of its answer."""

    route: str = "other"
    status: int = HUNG_UP  # until it is answered
    key_index: int = 0  # which of the API keys it came with
    is_trainers: bool = False
    held_bytes: int = 0
    arrived_at: float = field(default_factory=time.monotonic)
    cleanup: ExitStack = field(default_factory=ExitStack)


class Service:
    def __init__(self, settings: Settings, engine: EngineProcess) -> None:
        self.settings, self.engine, self.model = settings, engine, engine.info
        self.metrics = Metrics(engine, settings.adapters)
        self.field_limits = FieldLimits(self.model.max_model_len, self.model.vocab_size)
        self.started_at = int(time.time())
        self.is_draining = False
        self.num_open_requests = 0
        self._held_bytes = Counter[int]()  # by API key
        self._sweeper = Sweeper()
        self._capacity = self.model.num_slots + settings.max_queue

    @property
    def is_ready(self) -> bool:
        return self.engine.is_healthy and not self.is_draining

    def tokenizer(self, field: str) -> Tokenizer:
        if self.model.tokenizer is None:
            raise RequestError.about(field, "needs a tokenizer, and this model has none")
        return self.model.tokenizer

    def encode(
        self, field: str, text: str, add_special_tokens: bool = True, most: int | None = None
    ) -> list[int]:
        """Encodes a prompt, which must fit the context. With `most`, that is the limit."""
        tokenizer, context = self.tokenizer(field), self.model.max_model_len
        if tokenizer.is_surely_longer(text, most or context):
            if most:
                raise RequestError.about(field, f"has more than the limit of {most} tokens")
            raise PromptTooLongError.of(field, None, context)
        ids = tokenizer.encode(text, add_special_tokens)
        if most:
            limits.check_count(field, ids, most, "tokens")
        else:
            self.check_fits(field, len(ids))
        return ids

    def check_fits(self, field: str, num_tokens: int) -> None:
        if num_tokens >= self.model.max_model_len:
            raise PromptTooLongError.of(field, num_tokens, self.model.max_model_len)

    def authorize(self, authorization: str | None) -> int:
        """Returns the index of the client's key, or 0 if the server has none."""
        keys = self.settings.api_keys
        return _index_of_key(authorization, keys, "API key") if keys else 0

    def authorize_trainer(self, authorization: str | None) -> None:
        assert self.settings.trainer_key is not None
        _index_of_key(authorization, (self.settings.trainer_key,), "trainer's key")

    @contextmanager
    def request_context(self) -> Iterator[RequestContext]:
        """Spans a request. At any exit, its generation is aborted and its memory counts as free."""
        request_context = RequestContext()
        self.num_open_requests += 1
        try:
            with request_context.cleanup:
                yield request_context
        finally:
            self.num_open_requests -= 1
            self._held_bytes[request_context.key_index] -= request_context.held_bytes
            if request_context.status != 200:
                self._sweeper.note(request_context.held_bytes)
            self.metrics.requests.labels(request_context.route, request_context.status).inc()

    def hold(self, request_context: RequestContext, num_bytes: int) -> None:
        fits = self._fits(self._held_bytes, request_context, num_bytes, limits.MAX_HELD_BYTES)
        # A paused server stays full until the trainer gets through.
        if not fits and not request_context.is_trainers:
            raise ApiError(429, "the open requests fill the server's memory; try again later")
        self._held_bytes[request_context.key_index] += num_bytes
        request_context.held_bytes += num_bytes

    def check_room(self, request_context: RequestContext, count: int = 1) -> None:
        if failure := self.engine.failure:
            raise ApiError(503, failure.message)
        if self.is_draining:
            raise ApiError(503, "the server is shutting down")
        if self.settings.trainer_key and (refusal := self.engine.status.refusal):
            raise ApiError(503, refusal)
        if not self._fits(self.engine.open_outputs, request_context, count, self._capacity):
            raise ApiError(429, "the queue is full; try again later")

    async def generate(
        self,
        request_context: RequestContext,
        prompts: list[dict[str, Any]],
        params: list[SamplingParams],
        logit_bytes: int = limits.JSON_LOGIT_BYTES,
        request_id: str = "",
        pooling: Pooling | None = None,
    ) -> Generation:
        """Returns once the engine has accepted all prompts. Each has `prompt_token_ids`."""
        for each in {id(each): each for each in params}.values():
            limits.check_params(each)
        count = sum(map(num_outputs, params))
        if count > (most := min(self._capacity, limits.MAX_OUTPUTS)):
            raise RequestError.about(
                "n", f"for all prompts makes {count} outputs; the limit is {most}"
            )
        if sum(num_outputs(p) * len(p.logit_bias or ()) for p in params) > limits.MAX_BIASES:
            raise RequestError.about(
                "logit_bias", f"may have {limits.MAX_BIASES} entries for all outputs"
            )
        sizes = list(zip(map(self._most_tokens, prompts), params, strict=True))
        row_bytes = logit_bytes * self.model.vocab_size
        num_bytes = limits.bytes_to_hold(
            sizes, self.model.max_model_len, row_bytes, self.model.experts_per_token
        )
        num_bytes += limits.table_bytes(prompts, self.model.vocab_size, self.model.hidden_size)
        self.check_room(request_context, count)
        self.hold(request_context, num_bytes)
        salted = [_salted(each, request_context) for each in prompts]
        generation = self.engine.submit(
            salted, params, request_id, request_context.key_index, pooling
        )
        # In a cache that strangers share, a hit confirms a guess at one of their prompts.
        is_private = all(prompt.get("cache_salt") for prompt in prompts)
        generation.shows_cache_hits = is_private or self.settings.enable_prompt_tokens_details
        self.metrics.track(generation, {prompt.get("adapter") for prompt in prompts})
        request_context.cleanup.callback(self._end, request_context, generation)
        await generation.accepted()
        return generation

    def _fits(self, held: Counter[int], asker: RequestContext, more: int, limit: int) -> bool:
        """A key keeps its equal share of a limit, even if other keys have filled the whole."""
        share = limit / max(1, len(self.settings.api_keys))
        return held.total() + more <= limit or held[asker.key_index] + more <= share

    def _most_tokens(self, prompt: dict[str, Any]) -> int:
        context = self.model.max_model_len  # only the engine knows what an image takes
        return (
            context - 1 if prompt.get("images") else min(context, len(prompt["prompt_token_ids"]))
        )

    def _end(self, request_context: RequestContext, generation: Generation) -> None:
        self.engine.abort(generation)
        self.metrics.observe(generation, request_context.arrived_at, time.monotonic())


def _index_of_key(authorization: str | None, keys: tuple[str, ...], kind: str) -> int:
    scheme, _, given = (authorization or "").partition(" ")
    matches = [hmac.compare_digest(given.strip().encode(), key.encode()) for key in keys]
    if scheme.lower() != "bearer" or not any(matches):
        message = f"the {kind} is missing or wrong: send Authorization: Bearer KEY"
        raise ApiError(401, message, "invalid_api_key")
    return matches.index(True)


def _salted(prompt: dict[str, Any], request_context: RequestContext) -> dict[str, Any]:
    """Gives each API key its own prefix cache, which no salt of another key's can reach."""
    salt = prompt.get("cache_salt")
    own = "" if salt is None else ":" + _check.text("cache_salt", salt)
    return prompt | {"cache_salt": f"{request_context.key_index}{own}"}
