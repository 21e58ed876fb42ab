"""Parses requests to `/v1/chat/completions`, and writes the choices of their responses."""

from typing import Any

from jaxllm.errors import RequestError, renamed
from jaxllm.inputs.chat.answers import UNKNOWN_CALLS, can_read_calls, plan_answer
from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.openai_request import Fields
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling_params import GRAMMAR_FIELDS
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve.http.bodies import parse_object
from serve.limits import MAX_TOKENIZED
from serve.openai import logprobs
from serve.openai.messages import read_prompt, read_tools, required_template
from serve.openai.parsed_request import ParsedRequest, ResponseKind, SharedFields
from serve.service import Service

_FIRST_CHUNK = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
_KIND = ResponseKind("chatcmpl", "chat.completion", "chat.completion.chunk", _FIRST_CHUNK)


def parse_request(service: Service, template: ChatTemplate | None, data: bytes) -> ParsedRequest:
    template = required_template(template)
    return read_request(service, template, parse_object(data, service.field_limits))[0]


def read_request(
    service: Service, template: ChatTemplate, fields: dict[str, Any]
) -> tuple[ParsedRequest, AnswerFormat]:
    """Reads a chat request whose fields are within their limits. Other protocols enter here."""
    with Fields("", fields) as body:
        shared, use = SharedFields(body, service, is_chat=True), read_tools(body)
        shared.sampling.take_max_completion_tokens(body)
        if use and not can_read_calls(template, use):
            raise RequestError.about("tools:", UNKNOWN_CALLS)
        body.drop_if("modalities", ["text"])
        body.drop_if("echo", False)
        body.drop_if("add_special_tokens", False)
        body.drop_if("verbosity", "medium")
        context, default_cut = (
            service.model.max_model_len,
            service.model.defaults.truncate_prompt_tokens,
        )
        is_cut = shared.sampling.values.get("truncate_prompt_tokens", default_cut)
        most = max(MAX_TOKENIZED, context) if is_cut else context
        _, ids, images, thinking = read_prompt(body, template, use, most)

    num_top = shared.sampling.values.setdefault("logprobs", None)  # --logprobs does not apply
    names = shared.sampling.names | {"prompt": "messages: the prompt"}
    asked = shared.sampling.apply_to(service.model.defaults)
    with renamed(names):
        if use and not asked.detokenize:
            raise RequestError.about(
                "detokenize", "must be true with tools: calls are read from the text"
            )
        params, answer, _ = plan_answer(template, thinking, use, asked)
    if params.grammar != asked.grammar:  # an error in it must name the fields that it came from
        formats = [name for name in GRAMMAR_FIELDS if getattr(asked, name) is not None]
        names["grammar"] = " or ".join(["tools"] * bool(use) + [names.get(n, n) for n in formats])
    stream = shared.options.stream

    def make_writer(prompt: int, head: RequestOutput) -> _ChoiceWriter:
        return _ChoiceWriter(AnswerParser(answer), template.tokenizer, num_top, stream)

    prompt = shared.prompt_extras | {"prompt_token_ids": ids, "images": images or None}
    return ParsedRequest(_KIND, shared.options, [prompt], params, names, make_writer), answer


class _ChoiceWriter:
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
        elif reason and not self._has_content:  # so joined chunks equal the unstreamed answer
            message["content"] = None if parser.num_calls else ""
        self._has_content |= bool(parts.content)
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [
                {"index": at} | call if self._streams else call for at, call in parts.calls.items()
            ]
        has_called = reason == "stop" and parser.num_calls and not parser.is_in_call
        logprobs_field = None
        if self._num_top is not None:
            logprobs_field = logprobs.for_chat(output, self._num_top, self._tokenizer)
        return {
            "delta" if self._streams else "message": message,
            "logprobs": logprobs_field,
            "finish_reason": "tool_calls" if has_called else reason,
        }
