"""What `generate` and `chat` print and keep of an answer that has reasoning."""

import contextlib
import io
import json
import sys

import pytest

from jaxllm import LLM
from jaxllm.inputs.chat.formats import HARMONY
from tests.support import chat_templates
from tests.support.commands import run
from tests.support.scripted_model import write_scripted_model

SHOWN = "<think>\nSo\n</think>\n\nYes"
ANALYSIS = ["<|channel|>", "analysis", "<|message|>", "So", "<|end|>", "<|start|>", "assistant"]
CALL = '<|channel|>commentary to=functions.f<|message|>{"a": 1}'
# A template, its special tokens, an answer's tokens and what is printed. A token can occur only
# once in a script, so a repeated mark is text.
FORMATS = {
    "harmony": (
        chat_templates.HARMONY,
        HARMONY.marks,
        [*ANALYSIS, "<|channel|>final<|message|>", "Yes"],
        SHOWN,
    ),
    "gemma4": (
        "{# <channel|> #}" + chat_templates.NO_TOOLS,
        ["<|channel>", "<channel|>"],
        ["<|channel>", "thought\n", "So", "<channel|>", "Yes"],
        SHOWN,
    ),
    "tags in the text": (
        "{# </think> #}" + chat_templates.NO_TOOLS,
        [],
        ["<think>", "So", "</think>", "Yes"],
        "<think>So</think>Yes",
    ),
}


@contextlib.contextmanager
def scripted(name, folder, monkeypatch):
    """Gives the commands one engine, which answers by the last character of the last message."""
    template, special, script, _ = FORMATS[name]
    template += "{{ messages[-1].content }}"
    folder, _ = write_scripted_model(folder, {"A": script, "B": [CALL]}, template, special=special)
    with LLM(folder, max_num_batched_tokens=16, max_num_seqs=2) as llm:
        monkeypatch.setattr("jaxllm.LLM", lambda model: contextlib.nullcontext(llm))
        yield llm


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_is_printed_between_tags_and_kept_out_of_the_content(name, tmp_path, monkeypatch):
    *_, script, shown = FORMATS[name]
    with scripted(name, tmp_path, monkeypatch) as llm:
        assert run("generate", "x", "A").out == f"{shown}\n"
        assert run("generate", "x", "A", "A").out == f"{shown}\n\n{shown}\n"
        assert run("generate", "x", "A", "--no-skip-special-tokens").out.startswith("".join(script))

        seen, build = [], llm._engine.requests.from_chats

        def from_chats(conversations, *arguments, **options):
            seen.extend(conversations)
            return build(conversations, *arguments, **options)

        monkeypatch.setattr(llm._engine.requests, "from_chats", from_chats)
        monkeypatch.setattr(sys, "stdin", io.StringIO("A\nA\n"))
        assert run("chat", "x").out == f"{shown}\n" * 2
        assert seen[-1][1] == {"role": "assistant", "content": "Yes", "reasoning_content": "So"}


def test_harmony_with_a_call_without_the_template_and_cut_off(tmp_path, monkeypatch):
    with scripted("harmony", tmp_path, monkeypatch):
        (file := tmp_path / "in.jsonl").write_text('{"prompt": "B", "tools": [{"name": "f"}]}')
        for more in [], ["A"]:
            printed = run("generate", "x", *more, "--input-file", file).out.splitlines()[-1]
            assert json.loads(printed) == {"name": "f", "arguments": '{"a": 1}'}
        assert run("generate", "x", "A", "--raw").out.startswith("analysisSo")

        monkeypatch.setattr(sys, "stdin", io.StringIO("A\n"))
        captured = run("chat", "x", "--max-tokens=4")
        assert captured.out == "<think>\nSo\n</think>\n"
        assert "left out of the history" in captured.err
