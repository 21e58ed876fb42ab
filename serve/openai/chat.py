"""`/v1/chat/completions`."""

from dataclasses import replace
from typing import Any

from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError
from jaxllm.types.outputs import CompletionOutput, RequestOutput
from jaxllm.types.params import GRAMMAR_FIELDS, MAX_LOGPROBS, SamplingParams
from serve.errors import renamed
from serve.http.bodies import parse_object
from serve.limits import MAX_CHAT_VALUES
from serve.openai import logprobs
from serve.openai.answer_grammar import answer_grammar
from serve.openai.dialect import ARGS, CALL_ID, Dialect
from serve.openai.fields import Fields
from serve.openai.messages import read_prompt
from serve.openai.order import Common, Kind, Order
from serve.openai.parser import AnswerParser
from serve.openai.tools import ToolUse, read_tool_use
from serve.service import Service

_OPENING = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
_KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk", _OPENING)
_check = Checks(RequestError)


def read_order(service: Service, dialect: Dialect, data: bytes) -> Order:
    with Fields("", parse_object(data, MAX_CHAT_VALUES)) as body:
        num_top = _read_logprobs(body)
        common, use = Common(body, service), read_tool_use(body, dialect)
        if (most := body.take("max_completion_tokens")) is not None:
            common.given["max_tokens"], common.names["max_tokens"] = most, "max_completion_tokens"
        body.drop_if("modalities", ["text"])
        body.drop_if("echo", False)
        body.drop_if("add_special_tokens", False)
        body.drop_if("verbosity", "medium")
        shown, context = use and use.shown, service.model.max_model_len
        ids, images, thinking = read_prompt(body, service, dialect, shown, context)

    tokenizer = service.tokenizer("messages")
    common.given["logprobs"] = num_top
    names = common.names | {"prompt": "messages: the prompt"}
    with renamed(names):
        params = _keeping_marks(common.params(), tokenizer, dialect, use)
        formats = [name for name in GRAMMAR_FIELDS if getattr(params, name) is not None]
        sources = ["tools"] * bool(use) + [names.get(name, name) for name in formats]
        if grammar := answer_grammar(tokenizer, dialect, thinking, use, params):
            names["grammar"] = " or ".join(sources)
            params = replace(params, json_schema=None, regex=None, choice=None, grammar=grammar)

    def make_writer(prompt: int, head: RequestOutput) -> _Writer:
        parser = AnswerParser(dialect.reasoning, thinking, use, is_formatted=bool(formats))
        return _Writer(parser, tokenizer, num_top, common.delivery.streams)

    prompt = common.prompt_extras | {"prompt_token_ids": ids, "images": images or None}
    return Order(_KIND, common.delivery, [prompt], params, names, make_writer)


def _read_logprobs(body: Fields) -> int | None:
    num_top = _check.integer("top_logprobs", body.take("top_logprobs", 0), 0, MAX_LOGPROBS)
    if not (is_wanted := body.flag("logprobs")) and num_top:
        raise RequestError("top_logprobs needs logprobs to be true")
    return num_top if is_wanted else None


def _keeping_marks(
    params: SamplingParams, tokenizer: Tokenizer, dialect: Dialect, use: ToolUse | None
) -> SamplingParams:
    """The parser must see its marks, even those that are special tokens."""
    if use and not params.detokenize:
        raise RequestError("detokenize must be true with tools, since calls are read from the text")
    marks = [*(dialect.reasoning or ())]
    marks += [use.format.opener, use.format.closer, ARGS, CALL_ID] if use else []
    ids = [tokenizer.added_ids[mark] for mark in marks if mark in tokenizer.added_ids]
    if not ids:
        return params
    return replace(params, keep_special_tokens=[*(params.keep_special_tokens or ()), *ids])


class _Writer:
    def __init__(
        self, parser: AnswerParser, tokenizer: Tokenizer, num_top: int | None, streams: bool
    ) -> None:
        self._parser, self._tokenizer = parser, tokenizer
        self._num_top, self._streams = num_top, streams
        self._has_content = False

    def __call__(self, output: CompletionOutput) -> dict[str, Any]:
        parser, reason = self._parser, output.finish_reason
        parts = parser.feed(output.text, reason is not None)
        message: dict[str, Any] = {} if self._streams else {"role": "assistant"}
        if parts.content:
            message["content"] = parts.content
        elif reason and not self._has_content:  # so that joined chunks have the same
            message["content"] = None if parser.num_calls else ""
        self._has_content |= bool(parts.content)
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [
                {"index": at} | call if self._streams else call for at, call in parts.calls.items()
            ]
        has_called = reason == "stop" and parser.num_calls and not parser.is_in_call
        scores = None
        if self._num_top is not None:
            scores = logprobs.for_chat(output, self._num_top, self._tokenizer)
        return {
            "delta" if self._streams else "message": message,
            "logprobs": scores,
            "finish_reason": "tool_calls" if has_called else reason,
        }
