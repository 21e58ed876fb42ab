"""One grammar for a whole answer: any reasoning, then tool calls or the format that was asked for.

Calls are spelled as the model was trained to spell them, so they are parsed like free ones.
"""

import json

from jaxllm.inputs.chat.formats import ARGS, ToolFormat
from jaxllm.inputs.chat.parser import AnswerFormat
from jaxllm.inputs.chat.tools import Tool, ToolUse
from jaxllm.sampling.grammar.compiler import expression, json_expression
from jaxllm.sampling_params import SamplingParams
from jaxllm.tokenizer.tokenizer import Tokenizer

_ANY = "/(?s:.*)/"
_MISTRAL_ID = '/, "id": "[A-Za-z0-9]{9}"/'


def answer_grammar(
    tokenizer: Tokenizer, answer: AnswerFormat, params: SamplingParams
) -> str | None:
    """Returns the grammar in Lark, or `None` if `params` already enforce all that is needed."""
    marks, thinking, use, style, _ = answer
    content = f"%lark {{\n{params.grammar}\n}}" if params.grammar else expression(params)
    binds_calls = use and (content or use.is_enforced)
    if not binds_calls and (not content or thinking == "is over"):
        return None
    grammar, options, calls = _Grammar(tokenizer, style), [], ""
    if content and not (use and use.is_required):
        options.append(grammar.rule("content", content))
    if use:
        opening, calls = grammar.mark(style.opener), grammar.calls(use)
        if style.is_bare:  # an ordinary spelling of the opener would only be in the way
            opening = f"{opening}?" if style.opener in tokenizer.added_ids else ""
        options.append(f"{opening} {calls}")
        if not content and not use.is_required:
            options.append(grammar.prose(calls))
    whole = grammar.rule("answer", " | ".join(options))
    if marks and thinking != "is over":
        reasoned = grammar.rule("reasoned", grammar.reasoning(marks[1], whole, calls))
        either = f"{grammar.mark(marks[0])} {reasoned} | {whole}"
        whole = reasoned if thinking == "has begun" else either
    grammar.rule("start", whole)
    return "\n".join(grammar.lines)


class _Grammar:
    def __init__(self, tokenizer: Tokenizer, style: ToolFormat) -> None:
        self._added, self._style = tokenizer.added_ids, style
        self.lines: list[str] = []

    def rule(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        return name.removesuffix("[lazy]")

    def mark(self, spelling: str) -> str:
        return f"<[{self._added[spelling]}]>" if spelling in self._added else json.dumps(spelling)

    def text_through(self, name: str, spelling: str, *banned: str) -> str:
        """Returns a rule for any text up to and including the first `spelling`."""
        text = self._text_without(name, spelling, *banned)
        if spelling in self._added:
            return f"{text} {self.mark(spelling)}"
        return self.rule(f"{name}[lazy]", f"{text} {json.dumps(spelling)}")

    def reasoning(self, end: str, answer: str, calls: str) -> str:
        """Returns a rule for reasoning and what follows. The parser may take a call from the
        reasoning, so one that begins there is either enforced or not allowed."""
        start = self._style.call_start
        thought = self.text_through("thought", end, *([start] if calls else []))
        body = f'{thought} ("\\n\\n" | "\\n")? {answer}'
        if calls and start in self._added and end in self._added:
            body += f" | THOUGHT {self.mark(start)} {calls}"
        return body

    def calls(self, use: ToolUse) -> str:
        """Returns a rule for the tool calls that follow the first opener."""
        each = (self._call(at, tool) for at, tool in enumerate(use.allowed))
        call, opener = self.rule("call", " | ".join(each)), self.mark(self._style.opener)
        if self._style.is_bare:  # Llama's templates cannot show several calls in one turn
            return call
        if self._style.closer:
            call = f'"\\n" {call} "\\n" {self.mark(self._style.closer)}'
            # A line break must not commit the model to one more call.
            first, later, last = call, f'"\\n" {opener} {call}', "" if use.is_single else '"\\n"?'
        elif self._style.is_named:
            first, later, last = call, f"{opener} {call}", ""
        else:
            first, later, last = f'(" [" | "[") {call}', f'", " {call}', '"]"'
        return self.rule("calls", f"{first} {'' if use.is_single else f'({later})*'} {last}")

    def prose(self, calls: str) -> str:
        """Returns a rule for text that the parser will not take for a call, then perhaps calls."""
        opener = self._style.opener
        if self._style.is_bare:
            return self.rule("PROSE", r"/\s*[^\s{](?s:.*)/")
        return (
            f"{self._text_without('prose', opener)} | {self.text_through('lead', opener)} {calls}"
        )

    def _call(self, at: int, tool: Tool) -> str:
        schema = json_expression(f"tools: the parameters of {tool.name}", tool.schema)
        arguments = self.rule(f"arguments_{at}", schema)
        if self._style.is_named:
            return f'"{tool.name}" {self.mark(ARGS)} {arguments}'
        head = f'{{"name": "{tool.name}", "{self._style.arguments_key}": '
        own_id = f"{_MISTRAL_ID}?" if self._style.name == "mistral" else ""
        return f'{json.dumps(head)} {arguments} {own_id} "}}"'

    def _text_without(self, name: str, *spellings: str) -> str:
        banned = " | ".join(map(json.dumps, spellings))
        return self.rule(name.upper(), f"{_ANY} & ~({_ANY} ({banned}) {_ANY})")
