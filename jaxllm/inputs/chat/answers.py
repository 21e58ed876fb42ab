"""What a chat's answer may be: the settings that enforce that, and the parser that reads it."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from jaxllm.errors import RequestError
from jaxllm.inputs.chat.answer_grammar import answer_grammar
from jaxllm.inputs.chat.formats import CALL, HARMONY, PLAIN_JSON, TOOL_FORMATS, Thinking, split_mark
from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.chat.tools import ToolUse
from jaxllm.outputs import ChatOutput, CompletionOutput, RequestOutput
from jaxllm.sampling_params import GRAMMAR_FIELDS, SamplingParams
from jaxllm.scheduler.request import Request

UNKNOWN_CALLS = (
    f"this model's chat template asks for calls in none of {', '.join(TOOL_FORMATS)}; "
    'tool_choice "required" or a named tool still works'
)


class AnswerPlan(NamedTuple):
    params: SamplingParams  # for the engine
    format: AnswerFormat
    hidden_marks: tuple[str, ...]  # special tokens that are in the text only for the parser


def has_grammar(params: SamplingParams) -> bool:
    return any(getattr(params, name) is not None for name in GRAMMAR_FIELDS)


def can_read_calls(template: ChatTemplate, use: ToolUse) -> bool:
    """False if the model is free to write its calls in a format that the parser does not know."""
    return use.is_required or bool(template.format.tools) or not template.shows_tools


def plan_answer(
    template: ChatTemplate, thinking: Thinking, use: ToolUse | None, params: SamplingParams
) -> AnswerPlan:
    if use and not can_read_calls(template, use):
        if use.is_enforced:
            raise RequestError.about("tools:", UNKNOWN_CALLS)
        use = None
    tokenizer, style = template.tokenizer, template.format.tools or PLAIN_JSON
    answer = AnswerFormat(template.format.reasoning, thinking, use, style, has_grammar(params))
    changes: dict[str, Any] = {}
    if grammar := answer_grammar(tokenizer, answer, params):
        changes = dict.fromkeys(GRAMMAR_FIELDS) | {"grammar": grammar}
    # Early copies of gpt-oss do not list this among their end tokens, and would invent a result.
    call_id = tokenizer.added_ids.get(CALL) if style == HARMONY else None
    if call_id is not None and not params.ignore_eos:
        changes["stop_token_ids"] = [*(params.stop_token_ids or ()), call_id]

    marks = [*(answer.reasoning.marks if answer.reasoning else ())]
    marks += style.marks if use or style == HARMONY else ()
    kept, special = params.keep_special_tokens or (), tokenizer.special_spellings
    tags = [split_mark(mark)[0] for mark in marks if params.skip_special_tokens]
    ids = map(tokenizer.added_ids.get, tags)
    if hidden := {i: special[i] for i in ids if i in special and i not in kept}:
        changes["keep_special_tokens"] = [*kept, *hidden]
    return AnswerPlan(
        replace(params, **changes) if changes else params, answer, (*hidden.values(),)
    )


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    answer: AnswerPlan


class AnswerReader:
    """Turns the outputs of one call's chat requests into `ChatOutput`s, streamed or whole."""

    def __init__(self, requests: list[Request]) -> None:
        self._plans = {r.request_id: r.answer for r in requests if isinstance(r, ChatRequest)}
        self._open: dict[tuple[str, int], tuple[AnswerParser, list[dict[str, Any]]]] = {}

    def read(self, result: RequestOutput) -> RequestOutput:
        if plan := self._plans.get(result.request_id):
            result.outputs = [self._read(result.request_id, plan, o) for o in result.outputs]
        return result

    def _read(self, request_id: str, plan: AnswerPlan, output: CompletionOutput) -> ChatOutput:
        if (key := (request_id, output.index)) not in self._open:
            self._open[key] = AnswerParser(plan.format), []
        parser, calls = self._open.pop(key) if output.finish_reason else self._open[key]
        parts = parser.feed(output.text, output.finish_reason)
        for index, piece in parts.calls.items():
            if index == len(calls):
                calls.append(piece)
            else:
                calls[index]["function"]["arguments"] += piece["function"]["arguments"]
        chat = ChatOutput(*(getattr(output, field.name) for field in fields(output)))
        chat.content, chat.reasoning_content = parts.content, parts.reasoning
        chat.tool_calls = calls if output.finish_reason else []
        for mark in plan.hidden_marks:
            chat.text = chat.text.replace(mark, "")
        return chat
