"""Parses requests to `/v1/completions`, and writes the choices of their responses."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.openai_request import Fields
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling_params import SamplingParams, prompt_limit
from jaxllm.tokenizer.detokenizer import Detokenizer
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve.http.bodies import parse_object
from serve.limits import MAX_OUTPUTS, MAX_TOKENIZED, check_count, check_prompt_tokens
from serve.openai import logprobs
from serve.openai.parsed_request import ParsedRequest, ResponseKind, SharedFields
from serve.service import Service

_KIND = ResponseKind("cmpl", "text_completion", "text_completion")
_DEFAULT_MAX_TOKENS = 16
_check = Checks(RequestError)

type _Echo = tuple[str, list[int]]  # a prompt's text, and where each token begins in it


def parse_request(service: Service, data: bytes) -> ParsedRequest:
    with Fields("", parse_object(data, service.field_limits)) as body:
        shared, given = (
            SharedFields(body, service, is_chat=False),
            _prompt_list(body.take("prompt")),
        )
        echoes, adds_special = body.flag("echo"), body.flag("add_special_tokens", True)
        body.drop_if("suffix", "")
    params = shared.sampling.apply_to(service.model.defaults, _DEFAULT_MAX_TOKENS)
    if echoes and params.logprobs is not None:
        params = replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))
    tokenizer = service.tokenizer("echo") if echoes else service.model.tokenizer
    prompts, num_tokens, context = [], 0, service.model.max_model_len
    kept = prompt_limit(params, context)
    most = max(MAX_TOKENIZED, context) if kept else None
    for each in given:
        ids = service.encode("prompt", each, adds_special, most) if type(each) is str else each
        num_tokens += len(ids)
        ids = ids[-kept:] if kept else ids
        service.check_fits("prompt", len(ids))
        check_prompt_tokens("prompt", num_tokens, context)
        prompts.append(shared.prompt_extras | {"prompt_token_ids": ids})

    def make_writer(prompt: int, head: RequestOutput) -> _ChoiceWriter:
        shown = prompts[prompt]["prompt_token_ids"] if kept else given[prompt]
        echo = _echo(shown, adds_special, tokenizer, params) if echoes and tokenizer else None
        return _ChoiceWriter(tokenizer, params, head, echo)

    names = shared.sampling.names | {"prompt_token_ids": "prompt"}
    return ParsedRequest(_KIND, shared.options, prompts, params, names, make_writer, echoes)


def _prompt_list(prompt: object) -> list[Any]:
    if isinstance(prompt, list) and prompt and all(isinstance(p, str | list) for p in prompt):
        check_count("prompt", prompt, MAX_OUTPUTS)
        return prompt
    if not isinstance(prompt, str | list):
        _check.refuse("prompt", "a string, a list of token ids, or a list of either", prompt)
    return [prompt]


def _echo(
    prompt: str | list[int], adds_special: bool, tokenizer: Tokenizer, params: SamplingParams
) -> _Echo:
    if isinstance(prompt, str):
        return prompt, [] if params.logprobs is None else tokenizer.offsets(prompt, adds_special)
    # A character that the prompt leaves unfinished comes with the output's first token.
    hidden, detokenizer = logprobs.hidden_tokens(tokenizer, params), Detokenizer(tokenizer, [])
    pieces = ["" if i in hidden else detokenizer.push(i) for i in prompt]
    return "".join(pieces), [0, *accumulate(map(len, pieces[:-1]))]


class _ChoiceWriter:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        params: SamplingParams,
        head: RequestOutput,
        echo: _Echo | None,
    ) -> None:
        self._tokenizer, self._num_top = tokenizer, params.logprobs
        self._head, self._echo = head, echo
        if params.logprobs is not None:
            self._offsets = logprobs.Offsets(tokenizer, params, len(echo[0]) if echo else 0)

    def __call__(self, output: CompletionOutput) -> dict[str, Any]:
        echo, self._echo = self._echo, None
        text, logprobs_field = (echo[0] if echo else "") + output.text, None
        if self._num_top is not None:
            ids, offsets = output.token_ids, self._offsets.of(output.token_ids)
            entries: list[logprobs.Entry | None] = [*(output.logprobs or ())]
            if echo and self._head.prompt_logprobs:
                ids, offsets = self._head.prompt_token_ids + ids, echo[1] + offsets
                entries = self._head.prompt_logprobs + entries
            logprobs_field = logprobs.for_completion(
                ids, entries, offsets, self._num_top, self._tokenizer
            )
        return {"text": text, "logprobs": logprobs_field, "finish_reason": output.finish_reason}
