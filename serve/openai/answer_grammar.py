"""One grammar for a whole answer: any reasoning, then tool calls or the format that was asked for.

Calls are spelled as the model was trained to spell them, so they are parsed like free ones.
"""

import json

from jaxllm.frontend.grammar import expression, json_expression
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.params import SamplingParams
from serve.openai.dialect import ARGS, Dialect, Thinking
from serve.openai.tools import Tool, ToolUse

_ANY = "/(?s:.*)/"
_MISTRAL_ID = '/, "id": "[A-Za-z0-9]{9}"/'


def answer_grammar(
    tokenizer: Tokenizer,
    dialect: Dialect,
    thinking: Thinking,
    use: ToolUse | None,
    params: SamplingParams,
) -> str | None:
    """`None` if `params` already say all that there is to enforce."""
    content = f"%lark {{\n{params.grammar}\n}}" if params.grammar else expression(params)
    binds_calls = use and (content or use.is_required or any(t.is_strict for t in use.allowed))
    if not binds_calls and (not content or thinking == "is over"):
        return None
    grammar, options = _Grammar(tokenizer), []
    if content and not (use and use.is_required):
        options.append(grammar.rule("content", content))
    if use:
        opening = grammar.mark(use.format.opener)
        calls = grammar.calls(use, ARGS in dialect.template)
        if use.format.is_bare:  # an ordinary spelling of the opener would only be in the way
            opening = f"{opening}?" if use.format.opener in tokenizer.added_ids else ""
        options.append(f"{opening} {calls}")
        if not content and not use.is_required:
            options.append(grammar.prose(use, calls))
    answer = grammar.rule("answer", " | ".join(options))
    if dialect.reasoning and thinking != "is over":
        begin, end = dialect.reasoning
        thought = f'{grammar.text_through("thought", end)} ("\\n\\n" | "\\n")?'
        thought = thought if thinking == "has begun" else f"({grammar.mark(begin)} {thought})?"
        answer = f"{thought} {answer}"
    grammar.rule("start", answer)
    return "\n".join(grammar.lines)


class _Grammar:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = tokenizer.added_ids
        self.lines: list[str] = []

    def rule(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        return name.removesuffix("[lazy]")

    def mark(self, spelling: str) -> str:
        return f"<[{self._added[spelling]}]>" if spelling in self._added else json.dumps(spelling)

    def text_through(self, name: str, spelling: str) -> str:
        """Any text, up to the first such mark and with it."""
        if spelling in self._added:
            return f"{self._text_without(name, spelling)} {self.mark(spelling)}"
        return self.rule(f"{name}[lazy]", f"{_ANY} {json.dumps(spelling)}")

    def calls(self, use: ToolUse, has_args_mark: bool) -> str:
        """What follows the first opener."""
        is_named = use.format.name == "mistral" and has_args_mark
        each = (self._call(at, tool, use, is_named) for at, tool in enumerate(use.allowed))
        call, opener = self.rule("call", " | ".join(each)), self.mark(use.format.opener)
        if use.format.is_bare:  # Llama's templates cannot show several calls in one turn
            return call
        if use.format.closer:
            call = f'"\\n" {call} "\\n" {self.mark(use.format.closer)}'
            # A line break must not commit the model to one more call.
            first, later, last = call, f'"\\n" {opener} {call}', "" if use.is_single else '"\\n"?'
        elif is_named:
            first, later, last = call, f"{opener} {call}", ""
        else:
            first, later, last = f'(" [" | "[") {call}', f'", " {call}', '"]"'
        return self.rule("calls", f"{first} {'' if use.is_single else f'({later})*'} {last}")

    def prose(self, use: ToolUse, calls: str) -> str:
        """Text that the parser will not take for a call, and then perhaps calls."""
        opener = use.format.opener
        if use.format.is_bare:
            return self.rule("PROSE", r"/\s*[^\s{](?s:.*)/")
        return (
            f"{self._text_without('prose', opener)} | {self.text_through('lead', opener)} {calls}"
        )

    def _call(self, at: int, tool: Tool, use: ToolUse, is_named: bool) -> str:
        schema = json_expression(f"tools: the parameters of {tool.name}", tool.schema)
        arguments = self.rule(f"arguments_{at}", schema)
        if is_named:
            return f'"{tool.name}" {self.mark(ARGS)} {arguments}'
        head = f'{{"name": "{tool.name}", "{use.format.arguments_key}": '
        own_id = f"{_MISTRAL_ID}?" if use.format.name == "mistral" else ""
        return f'{json.dumps(head)} {arguments} {own_id} "}}"'

    def _text_without(self, name: str, spelling: str) -> str:
        return self.rule(name.upper(), f"{_ANY} & ~({_ANY} {json.dumps(spelling)} {_ANY})")
