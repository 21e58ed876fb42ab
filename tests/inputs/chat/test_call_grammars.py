"""What each format's grammar allows is read back as calls that fit their schemas."""

import json
from contextlib import closing

import jsonschema
import pytest

from jaxllm import RequestError, SamplingParams
from jaxllm.inputs.chat.answers import plan_answer
from jaxllm.inputs.chat.formats import TOOL_FORMATS
from jaxllm.inputs.chat.parser import AnswerFormat, AnswerParser
from jaxllm.inputs.chat.spelling import spell_calls
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.chat.tools import read_tool_use
from jaxllm.sampling.grammar.compiler import GrammarCompiler
from jaxllm.sampling.grammar.state import GrammarState
from jaxllm.tokenizer.tokenizer import Tokenizer
from tests.support.grammars import END, VOCAB, allowed, guided_request, random_texts
from tests.support.tokenizers import byte_level, write_tokenizer

MARKS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_call|>"]
MARKS += ["<|/tool_call|>", "<function_calls>", "</function_calls>"]
MARKS += [*TOOL_FORMATS["glm"].marks, *TOOL_FORMATS["deepseek_v3"].marks, "<think>", "</think>"]
KEYWORD_FORMATS = "olmo3", "gemma4", "glm", "qwen3_xml"


class Model:
    def __init__(self, folder, marks):
        backend = byte_level()
        backend.add_special_tokens(marks)
        self.tokenizer = Tokenizer.load(write_tokenizer(folder, lambda: backend))
        self.compiler = GrammarCompiler(self.tokenizer, VOCAB, frozenset({END}))

    def request(self, tool_format, schema, strict=True, source="", **use):
        template = ChatTemplate(self.tokenizer, source=source, tool_format=tool_format)
        tools = [{"name": "f", "parameters": schema, "strict": strict}]
        plan = plan_answer(template, "may begin", read_tool_use(tools, **use), SamplingParams())
        return guided_request(self.compiler, grammar=plan.params.grammar)

    def accepts(self, request, text):
        guide = GrammarState(request, VOCAB)
        token_ids = self.tokenizer.encode(text, add_special_tokens=False)
        guide.look_ahead(token_ids)
        for token_id in token_ids:
            if guide.is_complete or guide.error:
                return False
            guide.push(token_id)
        return not guide.error and END in allowed(guide)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The marks are tokens of the first, and ordinary text for the second."""
    both = [Model(tmp_path_factory.mktemp("model"), marks) for marks in (MARKS, [])]
    yield both
    for model in both:
        model.compiler.close()


def spelled(tool_format, *arguments):
    return spell_calls(
        [{"name": "f", "arguments": a} for a in arguments], TOOL_FORMATS[tool_format]
    )


def read_back(tool_format, schema, text):
    """The arguments of the one call that `text` is."""
    use = read_tool_use([{"name": "f", "parameters": schema}])
    parser = AnswerParser(AnswerFormat(None, "is over", use, TOOL_FORMATS[tool_format]))
    parts = parser.feed(text, "stop")
    [call] = parts.calls.values()
    assert parts.content == ""
    return json.loads(call["function"]["arguments"])


def closed(**properties):
    return {"properties": properties, "required": [*properties], "additionalProperties": False}


@pytest.mark.parametrize("tool_format", sorted(TOOL_FORMATS.keys() - {"llama3", "harmony"}))
def test_choices_of_tools(models, tool_format):
    schema, good = closed(a={"enum": ["x"]}), {"a": "x"}
    one, two, bad = (spelled(tool_format, *a) for a in ([good], [good] * 2, [{"a": "y"}]))
    for model in models:
        for use, expected in [
            ({}, [True, True, False, True, True, False]),
            ({"choice": "required"}, [True, True, False, False, False, False]),
            ({"choice": "required", "parallel": False}, [True, False, False, False, False, False]),
        ]:
            request = model.request(tool_format, schema, **use)
            texts = one, two, bad, "No.", f"So {one}", f"So {bad}"
            assert [model.accepts(request, text) for text in texts] == expected


@pytest.mark.parametrize(
    ("tool_format", "begin", "end"),
    [
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("glm", "\n<think>", "</think>"),
        ("qwen3_xml", "<think>\n", "</think>"),
        ("granite3", "Here is my thought process:", "Here is my response:"),
    ],
)
def test_an_enforced_call_may_follow_reasoning(models, tool_format, begin, end):
    good, bad = spelled(tool_format, {}), spelled(tool_format, {"a": 1})
    for model in models:
        request = model.request(tool_format, closed(), source=end, choice="required")
        assert model.accepts(request, f"{begin}So\n{end}{good}")
        assert not model.accepts(request, f"{begin}So\n{end}{bad}")
        assert not model.accepts(request, f"{begin}So{bad}{end}{good}")


def test_granites_other_opener_is_checked_too(models):
    request = models[0].request("granite3", closed())
    assert models[0].accepts(request, 'So <tool_call>[{"name": "f", "arguments": {}}]')
    assert not models[0].accepts(request, 'So <tool_call>[{"name": "g", "arguments": {}}]')


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
NODE |= {"additionalProperties": False}
INTEGERS = {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2}
# A property's schema, values that fit it, and values that do not.
VALUES = [
    ({"type": "string", "minLength": 1, "maxLength": 3}, ["é\n\\", '"'], ["", "abcd", 1234]),
    ({"type": "string", "pattern": "^a/[0-9]"}, ["a/1", "a/1b"], ["ba/1", "a/"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    ({"type": ["integer", "null"], "minimum": 2, "maximum": 30}, [2, 30, None], [1, 31, 2.5]),
    ({"anyOf": [{"type": "number"}, {"type": "boolean"}]}, [-1.5, 3, True], ["a", None]),
    ({"enum": ["🦔", 1, None]}, ["🦔", 1, None], ["a", 2]),
    (INTEGERS, [[1], [1, 2]], [[], [1, 2, 3], ["a"]]),
    ({"$ref": "#/$defs/node"}, [{}, {"next": {"next": {}}}], [{"next": 1}, {"b": {}}]),
    ({"type": "object", "additionalProperties": INTEGERS}, [{"b": [1], "c": [2]}], [{"b": 1}]),
    ({"anyOf": [{"enum": ["a", ""]}, INTEGERS, {"type": "null"}]}, ["", [1], None], ["b", []]),
    ({"type": ["string", "integer"], "minimum": 10}, ["1a", "true", 12], [1]),
    ({}, [{"b": [None, "c", {}]}, 1.5], []),
]


@pytest.mark.parametrize("tool_format", KEYWORD_FORMATS)
@pytest.mark.parametrize(("schema", "good", "bad"), VALUES)
def test_values_are_enforced(models, tool_format, schema, good, bad):
    whole = closed(a=schema) | {"$defs": {"node": NODE}}
    request = models[0].request(tool_format, whole, choice="required")
    texts = [spelled(tool_format, {"a": value}) for value in good + bad]
    assert [models[0].accepts(request, t) for t in texts] == [True] * len(good) + [False] * len(bad)
    assert [read_back(tool_format, whole, text)["a"] for text in texts[: len(good)]] == good


def test_glm_may_write_line_breaks_or_none(models):
    schema = closed(a={"type": ["string", "null"]}, b={"type": "integer"})
    call = spelled("glm", {"a": "x", "b": 1})
    for model in models:
        request = model.request("glm", schema, source="</think>")
        for text in f"\n<think>So</think>\nWait\n{call}\n{call}", call.replace("\n", ""):
            assert model.accepts(request, text)
            assert not model.accepts(request, text.replace("1", "y"))


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, " 1\n", " 1\n"),
        ({"type": "string"}, '{"b": 1}', '{"b": 1}'),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 1\n", 1),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "null", "null"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "no such type"}, "[1]", [1]),
    ],
    ids=lambda value: f"{value!s:.20}",
)
@pytest.mark.parametrize("tool_format", ["glm", "qwen3_xml"])
def test_a_schema_says_which_values_are_strings(tool_format, schema, text, expected):
    whole = closed(a=schema) | {"$defs": {"text": {"type": "string"}}}
    assert read_back(tool_format, whole, spelled(tool_format, {"a": text})) == {"a": expected}


STRING = {"type": "string"}
KEPT = ["", "\n", "\n\n  a\n\n", "True", "None", "['a']", "<a>\n</function>\n</tool_", "a\r"]
WITH_TAGS = ["<parameter>\n</parameter>\n</a>", "a\n<parameter=z>", "grep <parameter=b>"]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        *[(STRING, text, text) for text in KEPT + WITH_TAGS],
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": "object"}, "{'b': [False, None, \"'\"]}", {"b": [False, None, "'"]}),
        ({"type": "array"}, "['a'] * 2", "['a'] * 2"),
        ({}, "{b: 1}", "{b: 1}"),
    ],
)
def test_values_in_xml(schema, text, expected):
    arguments = read_back("qwen3_xml", closed(a=schema, b={}), spelled("qwen3_xml", {"a": text}))
    assert arguments == {"a": expected}


def test_the_next_parameter_ends_a_value_that_was_not_closed():
    text = spelled("qwen3_xml", {"a": "x\n", "b": "y"}).replace("</parameter>\n", "")
    assert read_back("qwen3_xml", closed(a=STRING, b=STRING), text) == {"a": "x\n", "b": "y"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, KEPT, WITH_TAGS),
        ({"type": "boolean"}, ["True", "False", "true"], ["None"]),
        ({"enum": [False, 1, None]}, ["False", "None"], ["True"]),
        ({"allOf": [{"type": "boolean"}, {"const": False}]}, ["false"], ["True"]),
        ({"type": ["string", "null"], "minLength": 5}, ["None", "null", "Nones"], ["Non"]),
        ({"anyOf": [STRING, {"const": False}]}, ["False", "Truer"], ["True", "true"]),
    ],
)
def test_spellings_that_are_enforced_in_xml(models, schema, good, bad):
    for model in models:
        request = model.request("qwen3_xml", closed(a=schema))
        texts = good + bad
        assert [t for t in texts if model.accepts(request, spelled("qwen3_xml", {"a": t}))] == good


def test_the_line_break_after_a_value_is_optional_and_no_part_of_it(models):
    request = models[0].request("qwen3_xml", closed(a=STRING | {"minLength": 2}))
    for value, is_valid in ("xy", True), ("x\n", False), ("x\n\n", True):
        text = spelled("qwen3_xml", {"a": value}).replace("\n</parameter>", "</parameter>")
        assert models[0].accepts(request, text) == is_valid


def test_the_tags_of_xml_may_be_tokens(tmp_path):
    model = Model(tmp_path, list(TOOL_FORMATS["qwen3_xml"].marks))
    with closing(model.compiler):
        request = model.request("qwen3_xml", closed(a=STRING, b={"const": "x"}, c={}))
        assert model.accepts(request, spelled("qwen3_xml", {"a": "\n", "b": "x", "c": 1}))


def test_an_enforced_call_in_xml_may_leave_the_reasoning_open(models):
    request = models[0].request("qwen3_xml", closed(), source="</think>", choice="required")
    assert models[0].accepts(request, "<think>So\n" + spelled("qwen3_xml", {}))
    assert not models[0].accepts(request, "<think>So\n" + spelled("qwen3_xml", {"a": 1}))


@pytest.mark.parametrize("tool_format", KEYWORD_FORMATS)
def test_properties_are_enforced(models, tool_format):
    one = {"const": 1}
    schema = {"properties": {"a": one, "b": one, "c:d": one, "e": False}, "required": ["b"]}
    request = models[0].request(tool_format, schema | {"additionalProperties": {"const": 2}})
    good = [{"b": 1}, {"a": 1, "b": 1, "c:d": 1}, {"b": 1, "aa": 2}]
    for arguments in [*good, {}, {"a": 1}, {"b": 1, "a": 2}, {"b": 1, "e": 2}, {"b": 1, "z": 1}]:
        assert models[0].accepts(request, spelled(tool_format, arguments)) == (arguments in good)


def test_a_tool_may_have_many_properties(models):
    schema = {"properties": {f"p{at}": {"type": "integer"} for at in range(500)}}
    request = models[0].request("olmo3", schema, choice="required")
    assert models[0].accepts(request, spelled("olmo3", {"p5": 1, "p499": 2}))


@pytest.mark.parametrize("tool_format", KEYWORD_FORMATS)
def test_whatever_the_grammar_allows_is_a_valid_call(models, tool_format):
    properties = {f"p{at}": schema for at, (schema, _, _) in enumerate(VALUES)}
    schema = closed(**properties) | {"required": ["p0"], "$defs": {"node": NODE}}
    request = models[0].request(tool_format, schema, choice="required", parallel=False)
    texts = random_texts(request, 12)
    assert len(texts) > 5
    for text in texts:
        jsonschema.validate(read_back(tool_format, schema, text), schema)


@pytest.mark.parametrize(
    ("tool_format", "schema", "named"),
    [
        ("gemma4", closed(a={"prefixItems": [{}]}), "prefixItems"),
        ("gemma4", closed(a={"format": "email"}), "the format 'email'"),
        ("gemma4", closed(a={"oneOf": [{"type": "array"}, {"minLength": 1}]}), "oneOf"),
        ("gemma4", closed(a={"enum": [[]], "maxItems": 1}), "enum beside maxItems"),
        ("glm", closed(a={"format": "email"}), "the format 'email'"),
        ("glm", closed(a={"oneOf": [{"type": "array"}, {"minLength": 1}]}), "oneOf"),
        ("glm", closed(a={"enum": ["[]"], "minLength": 3}), "enum beside minLength"),
        ("qwen3_xml", closed(a={"format": "email"}), "the format 'email'"),
        ("qwen3_xml", {"properties": {"a>": {}}}, "or a line break"),
        ("olmo3", closed(a={}) | {"maxProperties": 1}, "maxProperties"),
        ("olmo3", {"patternProperties": {"a": {}}}, "patternProperties"),
    ],
)
def test_only_a_strict_tool_must_be_enforceable(models, tool_format, schema, named):
    with pytest.raises(
        RequestError, match=f"{named} cannot be enforced in the {tool_format} format"
    ):
        models[0].request(tool_format, schema)
    request = models[0].request(tool_format, schema, strict=False, choice="required")
    assert models[0].accepts(request, spelled(tool_format, {"a": []}))
