"""gpt-oss's format: its messages are parsed, enforced and written back into a prompt."""

import json

import pytest

from jaxllm import LLM, RequestError, SamplingParams
from jaxllm.inputs.chat.answers import plan_answer
from jaxllm.inputs.chat.formats import HARMONY, ChatFormat
from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.chat.tools import read_tool_use
from tests.inputs.chat.test_call_grammars import Model, closed
from tests.inputs.chat.test_chat import HI, calls, result, says
from tests.support import chat_templates as templates
from tests.support.answers import parse
from tests.support.grammars import guided_request
from tests.support.scripted_model import write_scripted_model

NEXT = "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"<|channel|>{channel}<|message|>" for channel in ("analysis", "commentary", "final")
)
THOUGHT, TO_F = f"{ANALYSIS}So{NEXT}", "<|channel|>commentary to=functions.f"
BODY, CALL = '<|message|>{"a": 1}', ("f", '{"a": 1}')
CALL_HEADERS = [
    f"{TO_F} <|constrain|>json",
    f"{TO_F} json",
    TO_F,
    " to=functions.f<|channel|>commentary json",
    "<|channel|>analysis to=functions.f",
]
GARBLED_CALL_HEADERS = [
    " to=functions.f",
    "<|channel|>analysis to=functions.f code",
    "<|channel|>commentary? to=functions.f?",
    f"{TO_F}<|channel|>commentary",
    f"{TO_F}<|channel|>commentaryjson",
    f"{TO_F}commentary",
    "<|channel|>commentary to=assistant<|channel|>commentary to=f",
    "<|channel|>commentary <|constrain|>functions.f",
]
CASES = [
    (f"{THOUGHT}{FINAL} a < b\n", ("So", " a < b\n", [])),
    (f"{THOUGHT}{THOUGHT}{PREAMBLE}Wait{NEXT}{FINAL}Yes<|return|>", ("So\nSo", "Wait\nYes", [])),
    *[(THOUGHT + head + BODY, ("So", "", [CALL])) for head in CALL_HEADERS + GARBLED_CALL_HEADERS],
    (f" to=functions.f{BODY}<|call|><|start|>assistant{TO_F}{BODY}", ("", "", [CALL] * 2)),
    (f"{PREAMBLE}Wait{NEXT}{TO_F}{BODY} Done", ("", "Wait\nDone", [CALL])),
    (TO_F + '<|message|>{"a": "<|end|>"}', ("", "", [("f", '{"a": "<|end|>"}')])),
    (TO_F + '<|message|>{"a": <b>}<|call|>', ("", "", [("f", '{"a": <b>}')])),
    (f"{TO_F}<|message|>print(1)", ("", "", [("f", "print(1)")])),
    (f"{TO_F}<|message|>", ("", "", [("f", "{}")])),
    (f"{TO_F}2{BODY}", ("", "", [("f2", CALL[1])])),
    (TO_F + ' json{"a": 1}', ("", "", [CALL])),
    (TO_F, ("", "", [("f", "{}")])),
    ("<|channel|>analysis to=python code<|message|>1 + 1", ("python: 1 + 1", "", [])),
    (f"<|channel|>commentary to=browser.search{BODY}", ("", 'browser.search: {"a": 1}', [])),
    ("final answer: to=5", ("", "final answer: to=5", [])),
    (f"Hm{NEXT}{FINAL}Yes", ("", "Hm\nYes", [])),
    ("<|message|>Yes", ("", "Yes", [])),
    (f"analysis<|message|>So{FINAL}Y<|message|>es", ("So", "Yes", [])),
    (f"<|channel|>analysis{FINAL}Yes", ("", "Yes", [])),
    ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
    ("<|channel|>commentary?commentary 2?<|message|>Yes", ("", "Yes", [])),
    ("<|channel|>final **Yes**", ("", "**Yes**", [])),
    (f"<|channel|>We think{NEXT}{FINAL}Yes", ("We think", "Yes", [])),
    (f"<|channel|>analysis We think{FINAL}Yes", ("We think", "Yes", [])),
    (f"{ANALYSIS}So<|end|>Yes", ("So", "Yes", [])),
]


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_answers_in_pieces_of_any_size(text, expected):
    for size in 1, 2, 5, 11, len(text):
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        assert parse(pieces, "harmony") == parse([*pieces, ""], "harmony") == expected


@pytest.mark.parametrize(
    "rest", ["", " to", "<|channel|>", "<|channel|>comment", TO_F[:-5], TO_F, f"{TO_F} js"]
)
def test_a_header_that_was_cut_off_adds_nothing(rest):
    assert parse([THOUGHT + rest], "harmony", finish_reason="length") == ("So", "", [])


def new_parser(tools=None, reasoning=None, is_formatted=False):
    marks = ChatFormat.of(templates.HARMONY, reasoning=reasoning).reasoning
    use = read_tool_use(tools)
    return AnswerParser(AnswerFormat(marks, "may begin", use, HARMONY, is_formatted))


def test_the_request_decides_what_a_message_is():
    def read(text, **request):
        parts = new_parser(**request).feed(text, "stop")
        return parts.content, [call["function"]["name"] for call in parts.calls.values()]

    assert read(TO_F + BODY) == ('functions.f: {"a": 1}', [])
    assert read(" to=python<|message|>1", tools=[{"name": "python"}]) == ("", ["python"])
    assert read(f"{THOUGHT}{FINAL}Yes", reasoning=False) == ("So\nYes", [])
    assert read(f'{FINAL}"<|end|>"', is_formatted=True) == ('"<|end|>"', [])


def test_nothing_is_held_back_without_need():
    assert new_parser().feed("No header", None).content == "No header"
    parser = new_parser([{"name": "f"}])
    assert parser.feed(f"{ANALYSIS}a b", None).reasoning == "a b"
    assert parser.feed(f"{NEXT}{PREAMBLE}c < d <|", None).content == "c < d"
    parts = parser.feed(f"{NEXT[2:]}{TO_F}{BODY[:-1]}", None)
    assert parts.calls[0]["function"] == {"name": "f", "arguments": '{"a": 1'}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("harmony"), list(HARMONY.marks))
    yield model
    model.compiler.close()


@pytest.mark.parametrize(
    ("use", "settings", "expected"),
    [
        ({}, {}, "call preamble yes no"),
        ({"choice": "required"}, {}, "call"),
        ({}, {"regex": "Yes"}, "call yes"),
        ({"choice": "none"}, {"grammar": 'start: "Yes"'}, "yes"),
    ],
)
def test_a_grammar_binds_what_follows_the_reasoning(model, use, settings, expected):
    tools = [{"name": "f", "parameters": closed(a={"const": 1}), "strict": True}]
    template = ChatTemplate(model.tokenizer, source=templates.HARMONY)
    use = read_tool_use(tools, **use)
    plan = plan_answer(template, "may begin", use, SamplingParams(**settings))
    request = guided_request(model.compiler, grammar=plan.params.grammar)
    texts = {
        "call": [header + BODY for header in CALL_HEADERS],
        "preamble": [f"{PREAMBLE}Wait{NEXT}{TO_F}{BODY}"],
        "yes": [f"{FINAL}Yes"],
        "no": [f"{FINAL}No"],
        "never": ["Yes", f"{ANALYSIS}So", f"{TO_F}2{BODY}", TO_F + BODY.replace("1", "2")],
    }
    for name, group in texts.items():
        for text in *group, THOUGHT + group[0]:
            assert model.accepts(request, text) == (name in expected.split()), text


@pytest.fixture(scope="module")
def render(model):
    template = ChatTemplate(model.tokenizer, source=templates.HARMONY)
    return lambda messages, tools=None, **variables: template.render(
        messages, read_tool_use(tools), variables
    )


def test_reasoning_and_calls_return_to_the_prompt(render):
    def after_question(*messages):
        return render([HI, *messages]).text.partition("Hi<|end|><|start|>assistant")[2]

    def exchange(name, value, text):
        arguments = json.dumps({"a": value})
        call = f" to=functions.{name}<|message|>{arguments}<|call|>"
        return f"{call}<|start|>{name}<|message|>{text}<|end|>"

    five, done = result("x", "5"), exchange("f", "x", "5")
    for text, written in (None, ""), ("\n", ""), ("Wait", f"{PREAMBLE}Wait{NEXT}"):
        message = calls("x", text=text) | {"reasoning_content": "So"}
        assert after_question(message, five) == THOUGHT + written + done
    assert after_question(calls("x", text="So"), five) == THOUGHT + done
    answered = after_question(message, five, says("assistant", "Five", reasoning="Hm"))
    assert answered == f"<|message|>Wait{NEXT}{done}<|start|>assistant<|message|>Five<|end|>"

    both = calls("x", "y")
    both["tool_calls"][1]["function"]["name"] = "g"
    in_order = f"{done}<|start|>assistant{exchange('g', 'y', '6')}"
    assert after_question(both, result("y", "6"), five) == in_order


def test_instructions_and_tools_reach_the_prompt(render):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"enum": [1], "default": 1}}}}]
    messages = [says("system", "a"), HI, says("developer", "b")]
    assert render(messages, tools, reasoning_effort="low").text == (
        "<|start|>system<|message|>lowf:=1<|end|><|start|>system<|message|>a\n\nb<|end|>"
        "<|start|>user<|message|>Hi<|end|>"
    )


def test_a_message_cannot_spell_a_header(render, model):
    def marks(text):
        call = calls(text, text=text) | {"reasoning_content": text}
        messages = [says("system", text), says("user", text), call, result(text, text)]
        ids = render(messages, [{"name": "f", "description": text}]).token_ids
        return [i for i in ids if i in model.tokenizer.special_spellings]

    assert marks("".join(HARMONY.marks)) == marks("a")


@pytest.mark.parametrize(
    ("message", "variables", "error"),
    [
        (says("assistant", "a"), {"continue_final_message": True}, "continue_final_message: not"),
        (HI, {"reasoning_effort": "none"}, "reasoning_effort must be one of low, medium, high"),
        (says("assistant", "a", reasoning_content=[]), {}, r"\[1\].reasoning_content must be"),
    ],
)
def test_what_the_format_lacks_is_refused(render, message, variables, error):
    with pytest.raises(RequestError, match=error):
        render([HI, message], **variables)


def test_a_model_that_does_not_list_call_as_an_end_token(tmp_path):
    # A token can occur only once in the scripts, so a repeated mark is text.
    script = ["<|channel|>", "analysis", "<|message|>", "So", "<|end|>", "<|start|>", "assistant"]
    script += [f"{TO_F} ", "<|constrain|>", f"json{BODY}", "<|call|>", f"{FINAL}Invented"]
    source = f"{templates.HARMONY}A"
    folder, _ = write_scripted_model(tmp_path, {"A": script}, source, special=HARMONY.marks)
    with LLM(folder, max_num_batched_tokens=16, max_num_seqs=1) as llm:
        [whole] = llm.chat([HI], tools=[{"name": "f"}])[0].outputs
        [call] = whole.tool_calls
        assert (whole.reasoning_content, whole.content, whole.finish_reason) == ("So", "", "stop")
        assert tuple(call["function"].values()) == CALL
        pieces = [delta.outputs[0] for delta in llm.stream_chat([HI])]
        assert "".join(piece.reasoning_content for piece in pieces) == "So"
        assert "".join(piece.content for piece in pieces) == 'functions.f: {"a": 1}'
        [bound] = llm.chat([HI], SamplingParams(regex="Yes", max_tokens=99))[0].outputs
        assert (bound.reasoning_content, bound.content) == ("So", "Yes")
