"""The text that `generate` and `chat` print for an output."""

import json

from jaxllm.inputs.chat.answers import ChatRequest
from jaxllm.inputs.chat.formats import split_mark
from jaxllm.outputs import ChatOutput, CompletionOutput
from jaxllm.scheduler.request import Request


def hides_reasoning_marks(request: Request) -> bool:
    """Whether `text` runs the reasoning, any headers and the answer together, because special
    tokens separate them. That holds for gpt-oss, Gemma 4 and Mistral."""
    if not isinstance(request, ChatRequest) or not (reasoning := request.answer.format.reasoning):
        return False
    return any(split_mark(mark)[0] in request.answer.hidden_marks for mark in reasoning.marks)


class AnswerText:
    """Spells one output, whole or delta by delta: its `text`, or else its parsed fields.

    Parsed reasoning goes between the `<think>` tags that most models write themselves.
    """

    def __init__(self, is_parsed: bool) -> None:
        self._is_parsed = is_parsed
        self._part = ""  # the one that was written last

    def of(self, output: CompletionOutput) -> str:
        if not (self._is_parsed and isinstance(output, ChatOutput)):
            return output.text
        calls = "\n".join(json.dumps(c["function"], ensure_ascii=False) for c in output.tool_calls)
        parts = {"reasoning": output.reasoning_content, "content": output.content, "calls": calls}
        text = "".join(self._begin(part) + piece for part, piece in parts.items() if piece)
        return text + self._begin("") if output.finish_reason else text

    def _begin(self, part: str) -> str:
        """Returns what separates the last part from this one, or from the end if it is empty."""
        last, self._part = self._part, part
        if part == last:
            return ""
        closer = "\n</think>" if last == "reasoning" else ""
        opener = "<think>\n" if part == "reasoning" else ""
        return closer + ("\n\n" if last and part else "") + opener
