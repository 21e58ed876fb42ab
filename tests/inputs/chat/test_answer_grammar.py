"""An enforced call may follow reasoning or end it, but never goes unchecked within it."""

import pytest

from jaxllm import SamplingParams
from jaxllm.inputs.chat.answers import plan_answer
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.chat.tools import read_tool_use
from jaxllm.sampling.grammar.compiler import GrammarCompiler
from jaxllm.sampling.grammar.state import GrammarState
from jaxllm.scheduler.request import Prompt, Request
from jaxllm.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level, write_tokenizer

END = 297
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
STRICT = [{"type": "function", "function": {"name": "f", "strict": True}}]
GOOD = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
BAD = GOOD.replace("{}", '{"a": 1}')


@pytest.mark.parametrize("are_tokens", [True, False])
def test_calls_within_reasoning(are_tokens, tmp_path):
    backend = byte_level()
    backend.add_tokens(MARKS if are_tokens else [])
    source = "{# <tool_call> </think> #}{{ tools }}"
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, lambda: backend, source))
    use = read_tool_use(STRICT)
    params = plan_answer(ChatTemplate(tokenizer), "has begun", use, SamplingParams()).params
    compiler = GrammarCompiler(tokenizer, 320, frozenset({END}))
    grammar = compiler.compile(params)
    request = Request("", Prompt(None, [0], [0]), params, 99, 0, frozenset({END}), grammar=grammar)

    def allows(text):
        guide = GrammarState(request, 320)
        for token in tokenizer.encode(text, add_special_tokens=False):
            [(_, bits)] = guide.masks([0], [-1])
            if not bits[token // 8] >> token % 8 & 1:
                return False
            guide.push(token)
        return True

    assert allows(f"So.</think>\n\n{GOOD}") and allows("So.</think>\n\nNo.")
    assert allows(f"So.\n{GOOD}") == are_tokens
    assert not allows(f"So.\n{BAD}") and not allows(f"So.</think>{BAD}")
    compiler.close()
