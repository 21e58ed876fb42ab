"""One grammar for a whole answer: any reasoning, then tool calls or the format that was asked for.

Calls are spelled as the model was trained to spell them, so they are parsed like free ones.
"""

import json

from jaxllm.inputs.chat.arguments_grammar import arguments_rule
from jaxllm.inputs.chat.formats import HARMONY, ToolFormat
from jaxllm.inputs.chat.harmony import turn_rule
from jaxllm.inputs.chat.lark import Rules
from jaxllm.inputs.chat.parser import AnswerFormat
from jaxllm.inputs.chat.spelling import PUNCTUATION
from jaxllm.inputs.chat.tools import Tool, ToolUse
from jaxllm.sampling.grammar.compiler import expression, json_expression
from jaxllm.sampling_params import SamplingParams
from jaxllm.tokenizer.tokenizer import Tokenizer

_MISTRAL_ID = '/, "id": "[A-Za-z0-9]{9}"/'


def answer_grammar(
    tokenizer: Tokenizer, answer: AnswerFormat, params: SamplingParams
) -> str | None:
    """Returns the grammar in Lark, or `None` if `params` already enforce all that is needed."""
    marks, thinking, use, style, _ = answer
    content = f"%lark {{\n{params.grammar}\n}}" if params.grammar else expression(params)
    binds_calls = use and (content or use.is_enforced)
    rules, options, calls = Rules(tokenizer.added_ids), [], ""
    if style == HARMONY and (binds_calls or content):  # even its content needs a header
        return rules.source(turn_rule(rules, use, content, may_reason=bool(marks)))
    if not binds_calls and (not content or thinking == "is over"):
        return None
    if content and not (use and use.is_required):
        options.append(rules.add(content))
    if use:
        opening = f"({' | '.join(map(rules.mark, style.openers))})"
        if style.is_bare:  # an ordinary spelling of the opener would only be in the way
            opening = f"{opening}?" if rules.is_token(style.opener) else ""
        calls = _calls(rules, style, use)
        options.append(f"{opening} {calls}")
        if not content and not use.is_required:
            options.append(_prose(rules, style, calls))
    whole = rules.add(" | ".join(options))
    if marks and thinking != "is over":
        reasoned = _reasoning(rules, style, marks.end, whole, calls)
        either = f"{_lead(style)} {rules.mark(marks.begin)} {reasoned} | {whole}"
        whole = reasoned if thinking == "has begun" else either
    return rules.source(whole)


def _lead(style: ToolFormat) -> str:
    return f"{json.dumps(style.lead)}?" if style.lead else ""


def _reasoning(rules: Rules, style: ToolFormat, end: str, answer: str, calls: str) -> str:
    """Returns a rule for reasoning and what follows. The parser may take a call from the
    reasoning, so one that begins there is either enforced or not allowed."""
    starts = style.call_starts if calls else ()
    body = f'{rules.text_through(end, *starts)} ("\\n\\n" | "\\n")? {answer}'
    for start in filter(rules.is_token, starts if rules.is_token(end) else ()):
        body += f" | {rules.text_through(start, end, *starts)} {calls}"
    return rules.add(body)


def _prose(rules: Rules, style: ToolFormat, calls: str) -> str:
    """Returns a rule for text that the parser will not take for a call, then perhaps calls."""
    if style.is_bare:
        return rules.terminal(r"/\s*[^\s{](?s:.*)/")
    leads = " | ".join(rules.text_through(opener, *style.openers) for opener in style.openers)
    return f"{rules.text_without(*style.openers)} | ({leads}) {calls}"


def _calls(rules: Rules, style: ToolFormat, use: ToolUse) -> str:
    """Returns a rule for the tool calls that follow the first opener."""
    call = rules.add(" | ".join(_call(rules, style, tool) for tool in use.allowed))
    if style.is_bare:  # Llama's templates cannot show several calls in one turn
        return call
    closer, pad = rules.mark(style.closer), json.dumps(style.padding) if style.padding else ""
    if style.separator is not None:
        first, later, last = call, f"{rules.literal(style.separator, ())} {call}", closer
        if style.is_list:
            first, last = f'(" [" | "[") {call}', f'"]" {closer}'
    else:
        first = f"{pad} {call} {pad} {closer}"
        later = f"{pad} {_lead(style)} {rules.mark(style.opener)} {first}"
        # A line break must not commit the model to one more call.
        last = f"{pad}?" if pad and not use.is_single else ""
    return rules.add(f"{first} {'' if use.is_single else f'({later})*'} {last}")


def _call(rules: Rules, style: ToolFormat, tool: Tool) -> str:
    if marks := PUNCTUATION.get(style.syntax):
        head = rules.literal(marks.before_name + tool.name, style.other_marks)
        return f"{head} {arguments_rule(rules, tool, style)}"
    arguments = rules.add(json_expression(f"tools: the parameters of {tool.name}", tool.schema))
    if style.syntax == "named":
        before, between, after = style.frame
        head = rules.literal(before + tool.name + between, style.other_marks)
        return f"{head} {arguments} {rules.literal(after, style.other_marks)}"
    head = f'{{"name": "{tool.name}", "{style.arguments_key}": '
    own_id = f"{_MISTRAL_ID}?" if style.name == "mistral" else ""
    return f'{json.dumps(head)} {arguments} {own_id} "}}"'
