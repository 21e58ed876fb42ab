"""`/v1/chat/completions`."""

from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.answers import UNKNOWN_CALLS, can_read_calls, plan_answer
from jaxllm.inputs.chat.parser import AnswerParser
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling_params import GRAMMAR_FIELDS, MAX_LOGPROBS
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve.errors import renamed
from serve.http.bodies import parse_object
from serve.openai import logprobs
from serve.openai.fields import Fields
from serve.openai.messages import read_prompt, read_tools, required_template
from serve.openai.parsed_request import Common, Kind, ParsedRequest
from serve.service import Service

_OPENING = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
_KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk", _OPENING)
_check = Checks(RequestError)


def read_order(service: Service, template: ChatTemplate | None, data: bytes) -> ParsedRequest:
    template = required_template(template)
    with Fields("", parse_object(data, service.field_limits)) as body:
        num_top = _read_logprobs(body)
        common, use = Common(body, service), read_tools(body)
        if use and not can_read_calls(template, use):
            raise RequestError.about("tools:", UNKNOWN_CALLS)
        if (most := body.take("max_completion_tokens")) is not None:
            common.given["max_tokens"], common.names["max_tokens"] = most, "max_completion_tokens"
        body.drop_if("modalities", ["text"])
        body.drop_if("echo", False)
        body.drop_if("add_special_tokens", False)
        body.drop_if("verbosity", "medium")
        _, ids, images, thinking = read_prompt(body, template, use, service.model.max_model_len)

    common.given["logprobs"] = num_top
    names = common.names | {"prompt": "messages: the prompt"}
    with renamed(names):
        asked = common.params()
        if use and not asked.detokenize:
            raise RequestError.about(
                "detokenize", "must be true with tools: calls are read from the text"
            )
        params, answer, _ = plan_answer(template, thinking, use, asked)
    if params.grammar != asked.grammar:
        formats = [name for name in GRAMMAR_FIELDS if getattr(asked, name) is not None]
        names["grammar"] = " or ".join(["tools"] * bool(use) + [names.get(n, n) for n in formats])

    def make_writer(prompt: int, head: RequestOutput) -> _Writer:
        return _Writer(AnswerParser(answer), template.tokenizer, num_top, common.delivery.streams)

    prompt = common.prompt_extras | {"prompt_token_ids": ids, "images": images or None}
    return ParsedRequest(_KIND, common.delivery, [prompt], params, names, make_writer)


def _read_logprobs(body: Fields) -> int | None:
    num_top = _check.integer("top_logprobs", body.take("top_logprobs", 0), 0, MAX_LOGPROBS)
    if not (is_wanted := body.flag("logprobs")) and num_top:
        raise RequestError.about("top_logprobs", "needs logprobs to be true")
    return num_top if is_wanted else None


class _Writer:
    def __init__(
        self, parser: AnswerParser, tokenizer: Tokenizer, num_top: int | None, streams: bool
    ) -> None:
        self._parser, self._tokenizer = parser, tokenizer
        self._num_top, self._streams = num_top, streams
        self._has_content = False

    def __call__(self, output: CompletionOutput) -> dict[str, Any]:
        parser, reason = self._parser, output.finish_reason
        parts = parser.feed(output.text, reason)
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
