import json

import pytest

from jaxllm.inputs.chat.formats import TOOL_FORMATS, ChatFormat
from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.tools import Tool, ToolUse
from tests.support.answers import THINK, F, parse

CALL = ("f", '{"a": 1}')
OLMO, GEMMA = "<function_calls>", "<|tool_call>call:"
KEY = "<arg_key>a</arg_key>"
GLM = f"<tool_call>f{KEY}<arg_value>1</arg_value>"
OPEN, CLOSE = "<tool_call>\n<function=f>\n", "</function>\n</tool_call>"
PAIR = "<parameter=a>\n1\n</parameter>\n"
XML = OPEN + PAIR + CLOSE
UNMARKED = XML.removeprefix("<tool_call>\n")


def deepseek(text):
    """Writes each tag between the full-width bars that DeepSeek's tokens have."""
    return text.replace("_", "▁").replace("<", "<\uff5ctool▁").replace(">", "\uff5c>")


V3 = '<call_begin>function<sep>f\n```json\n{"a": 1}\n```<call_end>'
V31 = '<call_begin>f<sep>{"a": 1}<call_end>'
NESTED = json.dumps({"s": 'a "}" \\ </tool_call> <', "l": [[], {"b": None}]})
CASES = [
    (None, "\n<think>\nSo\n</think>\n\n  Yes ", ("So", "  Yes ", [])),
    (None, "<think>\n\n</think>\n\nYes", ("", "Yes", [])),
    (None, "<think>cut </thi", ("cut </thi", "", [])),
    (None, " <thin air <think>a</think>", None),
    (None, f"<tool_call>{F}</tool_call>", None),
    ("hermes", f"Sure.\n\n<tool_call>\n{F}\n</tool_call>\n", ("", "Sure.", [CALL])),
    (
        "hermes",
        f"<tool_call>{F}</tool_call>\n<tool_call>{F}</tool_call> Done",
        ("", "Done", [CALL] * 2),
    ),
    ("hermes", f"<think><tool_call>{F}</think>No", (f"<tool_call>{F}", "No", [])),
    ("hermes", f"<think>\nSo.\n<tool_call>\n{F}\n</tool_call>", ("So.", "", [CALL])),
    ("hermes", f"<think><tool_call>{F}</tool_call>\n</think>\n\n ", ("", "", [CALL])),
    ("hermes", f"<think>a<tool_call>{F}</tool_call>b<tool_call>{F}", ("ab", "", [CALL] * 2)),
    ("hermes", f"<think><tool_call>{F}</think><tool_call>{F}", (f"<tool_call>{F}", "", [CALL])),
    ("hermes", "<think>No <tool_call> here", ("No <tool_call> here", "", [])),
    ("mistral", '<think>So[TOOL_CALLS]f[ARGS]{"a": 1}', ("So", "", [CALL])),
    ("llama3", f"<think>So {{x}}.\n{F}", ("So {x}.", "", [CALL])),
    ("llama3", '<think>{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
    ("hermes", f'<tool_call>{{"name": "f", "arguments": {NESTED}}}', ("", "", [("f", NESTED)])),
    (
        "hermes",
        '<tool_call>{"arguments": {"a": 1}, "id": 5, "name": "f"}</tool_call>',
        ("", "", [CALL]),
    ),
    (
        "hermes",
        '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>',
        ("", "", [CALL]),
    ),
    ("hermes", '<tool_call>{"name": "other"}</tool_call>', ("", "", [("other", "{}")])),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
    (
        "hermes",
        '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>',
        ("", "", [("f", '{"a": 1')]),
    ),
    ("hermes", f"Use <tool_call> tags.<tool_call>{F}", ("", "Use <tool_call> tags.", [CALL])),
    ("hermes", "a \n<tool_call>\n{not json}\n</tool_call> b ", None),
    ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}', None),
    ("hermes", '<tool_call>{"name": "f', None),
    ("hermes", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>', None),
    ("hermes", f"Wait\n<tool_call>{F}</tool_call> then go", ("", "Wait then go", [CALL])),
    ("hermes", f"{F} <tool_ca", None),
    ("llama3", '{"name": "f", "parameters": {"a": 1}}', ("", "", [CALL])),
    ("llama3", f'<|python_tag|>{{"type": "function", {F[1:]}; {F}', ("", "", [CALL] * 2)),
    ("llama3", f'{F}\n{{"x": 1}}', ("", '{"x": 1}', [CALL])),
    ("llama3", '{"name": "Ada", "parameters": {}}', None),
    ("llama3", ' {"name": "f", "age": 3}', None),
    ("llama3", '{"name": "f"}', None),
    ("llama3", f"Like so: {F}", None),
    ("mistral", f"[TOOL_CALLS] [{F}, {F}]", ("", "", [CALL] * 2)),
    ("mistral", f'Well[TOOL_CALLS][{F[:-1]}, "id": "abc"}}]', ("", "Well", [CALL])),
    (
        "mistral",
        '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}',
        ("", "", [CALL, ("g", "{}")]),
    ),
    ("mistral", "[TOOL_CALLS] is a token", None),
    ("granite3", f"<|tool_call|>[{F}, {F}]", ("", "", [CALL] * 2)),
    ("granite3", f"So <tool_call>[\n  {F}\n]", ("", "So", [CALL])),
    ("granite3", f'<|tool_call|>[{F}, "g"]', ("", ', "g"]', [CALL])),
    ("granite3", "<|tool_call|>[]", None),
    ("phi4", f"<|tool_call|>[{F}]<|/tool_call|> Done", ("", "Done", [CALL])),
    ("phi4", f"<|tool_call|>{F}, {F}", ("", "", [CALL] * 2)),
    ("phi4", "<|tool_call|>[f(a=1)]<|/tool_call|>", None),
    ("functools", f"functools[{F}, {F}]", ("", "", [CALL] * 2)),
    ("functools", "import functools; functools[0]", None),
    ("olmo3", f"So\n{OLMO}f(a=1)\ng()</function_calls>", ("", "So", [CALL, ("g", "{}")])),
    ("olmo3", f"{OLMO}[f( a = 1, ), f(a=1)]</function_calls>", ("", "", [CALL] * 2)),
    (
        "olmo3",
        OLMO + """f(a=[True, null, -1.5e3], b={'c': "", "d": None})""",
        ("", "", [("f", '{"a": [true, null, -1.5e3], "b": {"c": "", "d": null}}')]),
    ),
    (
        "olmo3",
        OLMO + r"f(a='\'\d\x41\ud83e\udd94\n)', b=" + '"""a"b\n</function_calls>""")',
        ("", "", [("f", r"""{"a": "'\\dA🦔\n)", "b": "a\"b\n</function_calls>"}""")]),
    ),
    ("olmo3", f"{OLMO}f(a=1)\ng(2)</function_calls>", ("", "g(2)</function_calls>", [CALL])),
    *[
        ("olmo3", OLMO + call, None)
        for call in ["f(a=x)", "f(a=1 b=2)", "f(a=1+1)", "f(a=01)", "f(a='b", "f(a=1", "(a=1)"]
    ],
    ("olmo3", OLMO + r'f(a="\101\a")</function_calls>', ("", "", [("f", r'{"a": "A\u0007"}')])),
    ("olmo3", OLMO + r'f(a="\ud800")', None),
    ("olmo3", OLMO + r'f(a="\Uffffffff")', None),
    ("gemma4", f"So{GEMMA}f{{a:1}}<tool_call|>{GEMMA}f{{a:1}}<tool_call|>", ("", "So", [CALL] * 2)),
    (
        "gemma4",
        GEMMA + 'm:f{a b:[<|"|>}"\\<tool_call|><|"|>,{<|"|>c:<|"|>:true}], "d": "e"}<tool_call|>',
        ("", "", [("m:f", r'{"a b": ["}\"\\<tool_call|>", {"c:": true}], "d": "e"}')]),
    ),
    ("gemma4", f"<think>So{GEMMA}f{{a:1}}<tool_call|>", ("So", "", [CALL])),
    ("gemma4", f'{GEMMA}f{{a:<|"|>b}}<tool_call|>', None),
    ("gemma4", f"{GEMMA}f{{a:Oslo}}<tool_call|> then", None),
    ("gemma4", "<|tool_call>f{a:1}<tool_call|>", None),
    ("glm", f"So\n{GLM}</tool_call>\n<tool_call>g\n</tool_call>", ("", "So", [CALL, ("g", "{}")])),
    (
        "glm",
        f"<tool_call>f\n{KEY}\n<arg_value> </tool_call>\n</arg_value>\n</tool_call> Done",
        ("", "Done", [("f", '{"a": " </tool_call>\\n"}')]),
    ),
    ("glm", f"<think>So{GLM}", ("So", "", [CALL])),
    ("glm", "Write <tool_call> first", None),
    ("glm", f"{GLM}{KEY}</tool_call>", None),
    ("glm", f"{GLM}<arg_", None),
    ("glm", GLM[:-1], None),
    ("qwen3_xml", f"So\n\n{XML}\n{OPEN}{CLOSE}\n", ("", "So", [CALL, ("f", "{}")])),
    ("qwen3_xml", XML.replace("\n", "") + " Done", ("", "Done", [CALL])),
    ("qwen3_xml", XML.replace("=f", "=other"), ("", "", [("other", CALL[1])])),
    ("qwen3_xml", f"{OPEN}{PAIR}</function>\n{UNMARKED}", ("", "", [CALL] * 2)),
    ("qwen3_xml", f"{OPEN}{PAIR}</function> Done", ("", "Done", [CALL])),
    *[
        ("qwen3_xml", XML.replace(tag, "") + f"\n{XML}", ("", "", [CALL] * 2))
        for tag in ["<tool_call>", "</parameter>\n", "</function>", "</tool_call>"]
    ],
    ("qwen3_xml", OPEN + PAIR, ("", "", [CALL])),
    ("qwen3_xml", f"So\n\n{UNMARKED}", ("", "So", [CALL])),
    ("qwen3_xml", UNMARKED.replace("=f", "=other"), None),
    ("qwen3_xml", "Write <function=f></function> or <tool_call> first", None),
    ("qwen3_xml", f"<tool_call>{F}</tool_call>", None),
    ("qwen3_xml", XML.replace("=a>", "=a"), None),
    ("qwen3_xml", XML.replace("=f>", "=f"), None),
    ("qwen3_xml", XML.replace("<function", "<parameter"), None),
    ("qwen3_xml", f"{OPEN}{F}\n{CLOSE}", None),
    ("qwen3_xml", f"{OPEN}<parameter=a>\n1", None),
    ("qwen3_xml", OPEN, None),
    ("qwen3_xml", f"<think>\nSo\n\n{XML}\n{XML}", ("So", "", [CALL] * 2)),
    ("qwen3_xml", f"<think>So\n{UNMARKED}", ("So", "", [CALL])),
    ("qwen3_xml", f"<think>So\n{XML}\n</think>\n\n", ("So", "", [CALL])),
    ("qwen3_xml", f"<think>Not {XML}\n</think>\n\nNo", (f"Not {XML}", "No", [])),
    ("qwen3_xml", f"<think>{XML} is wrong</think>", (f"{XML} is wrong", "", [])),
    ("qwen3_xml", f"<think>Say {OPEN}so</think>{XML}", (f"Say {OPEN}so", "", [CALL])),
    ("deepseek_v3", deepseek(f"So<calls_begin>{V3}\n{V3}<calls_end>"), ("", "So", [CALL] * 2)),
    ("deepseek_v3", deepseek("<calls_begin>" + V3.replace("\n```<", "<")), ("", "", [CALL])),
    ("deepseek_v3", deepseek("<calls_begin><call_begin>function<sep>f\n```js"), None),
    ("deepseek_v31", deepseek(f"<calls_begin>{V31}{V31}<calls_end> So"), ("", "So", [CALL] * 2)),
    ("deepseek_v31", deepseek('<calls_begin><call_begin>f<sep>{"a'), ("", "", [("f", '{"a')])),
    ("deepseek_v31", deepseek("<calls_begin><call_begin>f<sep>none"), None),
]


@pytest.mark.parametrize(("tool_format", "text", "expected"), CASES)
def test_answers_in_pieces_of_any_size(tool_format, text, expected):
    for size in *range(1, 12), len(text):
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        assert parse(pieces, tool_format) == (expected or ("", text, []))
        assert parse([*pieces, ""], tool_format) == (expected or ("", text, []))


TAGGED, PHRASE = "<response></response>", "Here is my response:"


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("<channel|>", "<|channel>thought\nSo\n<channel|>Yes", ("So", "Yes", [])),
        ("<channel|>", "<|channel>other<channel|>Yes", None),
        (PHRASE, "Here is my thought process:\nSo\n\nHere is my response: Yes", ("So", "Yes", [])),
        (PHRASE, "Here is my view.", None),
        (TAGGED, "<think>So</think> <response>\nYes</response>", ("So", "Yes", [])),
        (TAGGED, "<think>So</think><response>Yes</resp", ("So", "Yes</resp", [])),
        (TAGGED, "<think>So</think><response>a</response> b", ("So", "a b", [])),
        (TAGGED, "<think>So</think> No <response>", ("So", " No <response>", [])),
        (TAGGED, f"<think>a</think><response>b<|tool_call|>[{F}]</response>", ("a", "b", [CALL])),
        (TAGGED, "<response>Yes</response>", None),
    ],
)
def test_other_marks_of_reasoning(template, text, expected):
    marks = ChatFormat.of(template).reasoning
    for pieces in [text], [*text, ""]:
        for tool_format in ["granite3"] if "tool_call" in text else ["granite3", None]:
            assert parse(pieces, tool_format, marks=marks) == (expected or ("", text, []))


def test_a_prompt_can_begin_or_end_the_reasoning():
    assert parse(["So</think>\n\nYes"], None, "has begun") == ("So", "Yes", [])
    assert parse(["<think>So</think>Yes"], None, "has begun") == ("So", "Yes", [])
    assert parse(["<think>So</think>"], None, "is over") == ("", "<think>So</think>", [])


def test_reasoning_that_was_cut_off_makes_no_call():
    thought = f"Perhaps <tool_call>{F}</tool_call>, or rather"
    assert parse([thought], "hermes", "has begun", "length") == (thought, "", [])


def test_a_call_that_was_cut_off_between_arguments_stays_text():
    assert parse([GLM], "glm", finish_reason="length") == ("", GLM, [])


def test_xml_that_is_cut_off_anywhere_is_a_whole_call_or_text():
    for length in range(XML.index("</function>") + len("</function>")):
        assert parse([XML[:length]], "qwen3_xml", finish_reason="length") == ("", XML[:length], [])
    assert parse([XML[:-3]], "qwen3_xml", finish_reason="length") == ("", "</tool_ca", [CALL])


def test_a_call_with_no_opener_cannot_get_around_a_grammar():
    use = ToolUse([], (Tool("f", "{}", True),))
    parser = AnswerParser(AnswerFormat(None, "is over", use, TOOL_FORMATS["qwen3_xml"]))
    assert parser.feed(UNMARKED, "stop").content == UNMARKED


def test_nothing_is_held_back_without_need():
    use, style = ToolUse([], ()), TOOL_FORMATS["hermes"]
    parser = AnswerParser(AnswerFormat(THINK, "may begin", use, style))
    assert parser.feed("<think>a b", None).reasoning == "a b"
    assert parser.feed("</think>c < d <to", None).content == "c < d"
    parts = parser.feed('ol_call>{"name": "f", "arguments": {"a": "b', None)
    assert parts.calls[0]["function"] == {"name": "f", "arguments": '{"a": "b'}
