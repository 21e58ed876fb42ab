"""Turns what users pass into validated requests. A device would clamp a bad index silently, so
everything is checked here."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

from jaxllm.frontend import chat
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError
from jaxllm.types.params import SamplingParams
from jaxllm.types.request import Request

type Prompt = str | Sequence[int] | Mapping[str, Any]
type Prompts = Prompt | Sequence[Prompt]
type Params = SamplingParams | Sequence[SamplingParams] | None

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_check = Checks(RequestError)


class RequestBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        max_model_len: int,
        end_token_ids: frozenset[int],
        defaults: SamplingParams,
    ) -> None:
        self.tokenizer = tokenizer
        self.defaults = defaults
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._end_token_ids = end_token_ids
        self._ids = itertools.count()

    def from_prompts(self, prompts: object, params: object) -> list[Request]:
        """`prompts` is one prompt or a list of them."""
        prompts = _as_list(prompts)
        is_many = isinstance(prompts, list) and not (prompts and isinstance(prompts[0], Number))
        listed = prompts if is_many and isinstance(prompts, list) else [prompts]
        return self._build_all(listed, params)

    def from_chats(
        self,
        messages: object,
        params: object,
        tools: Sequence[Any] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> list[Request]:
        rendered = [
            chat.render(self.tokenizer, conversation, tools, template_kwargs)
            for conversation in chat.split_conversations(messages)
        ]
        prompts = [{"prompt": text, "prompt_token_ids": ids} for text, ids in rendered]
        return self._build_all(prompts, params)

    def _build_all(self, prompts: Sequence[object], params: object) -> list[Request]:
        if not isinstance(params, list | tuple):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(
                f"sampling_params has {len(params)} entries for {len(prompts)} prompts"
            )
        requests = []
        for index, (prompt, settings) in enumerate(zip(prompts, params, strict=True)):
            try:
                requests.append(
                    self._build(prompt, self.defaults if settings is None else settings)
                )
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise RequestError(f"prompts[{index}]: {error}") from None
        return requests

    def _build(self, prompt: object, params: object) -> Request:
        if not isinstance(params, SamplingParams):
            _check.refuse("sampling_params", "a SamplingParams", params)
        if params.stop and self.tokenizer is None:
            raise RequestError("stop needs a tokenizer, and this model has none")
        self._check_ids("stop_token_ids", params.stop_token_ids)

        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for key in prompt:
            _check.choice("a prompt's key", key, _PROMPT_KEYS)
        text, salt = (
            None if prompt.get(key) is None else _check.text(key, prompt[key])
            for key in ("prompt", "cache_salt")
        )
        token_ids = self._token_ids(text, prompt.get("prompt_token_ids"))
        room = self._max_model_len - len(token_ids)
        if room < 1:
            raise RequestError(
                f"prompt has {len(token_ids)} tokens, which leaves no room for output within "
                f"max_model_len={self._max_model_len}"
            )
        return Request(
            request_id=str(next(self._ids)),
            prompt=text,
            prompt_token_ids=token_ids,
            params=params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            end_token_ids=frozenset() if params.ignore_eos else self._end_token_ids,
            cache_salt=salt,
        )

    def _token_ids(self, text: str | None, given: object) -> list[int]:
        if given is None and text is not None:
            if self.tokenizer is None:
                raise RequestError(
                    "prompt is text, but this model has no tokenizer: give token ids"
                )
            given = self.tokenizer.encode(text)
        given = _as_list(given)
        if not isinstance(given, list):
            _check.refuse("prompt", "a string, a list of token ids or a dict with either", given)
        if not given:
            raise RequestError("prompt is empty: it needs at least one token")
        return self._check_ids("prompt_token_ids", given)

    def _check_ids(self, name: str, ids: Sequence[Any] | None) -> list[int]:
        size = self._vocab_size
        return [
            i
            if type(i) is int and 0 <= i < size
            else _check.integer(f"{name}[{at}]", i, 0, size - 1)
            for at, i in enumerate(ids or ())
        ]


def _as_list(value: object) -> object:
    """Tuples, ranges and NumPy or JAX arrays become lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value
