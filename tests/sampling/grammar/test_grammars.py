import json
import re

import pytest

from jaxllm import LLM, EngineError, RequestError, SamplingParams
from jaxllm.sampling.grammar.compiler import expression, json_expression, lenient
from jaxllm.sampling.grammar.matcher_pool import _Process
from tests.support.engines import SMALL, greedy
from tests.support.tiny_models import write_model
from tests.support.tokenizers import sentencepiece_like, write_tokenizer

SHORT = {"type": "string", "maxLength": 8}
PERSON = {"name": SHORT, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
LIST = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}]}
SCHEMAS = [
    {
        "type": "object",
        "properties": PERSON,
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {
        "type": "array",
        "items": {"enum": ["a", "鼹鼠", 3, None, 'q"\n']},
        "minItems": 2,
        "maxItems": 5,
    },
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 500},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    {"$defs": {"p": {"const": {"k": [1]}}}, "anyOf": [{"$ref": "#/$defs/p"}, SHORT]},
    LIST,
]


def texts(llm, **settings):
    [result] = llm.generate("Hi", SamplingParams(**{"seed": 0, "max_tokens": 200} | settings))
    return [output.text for output in result.outputs]


def test_two_hundred_sampled_answers_validate(llm):
    import jsonschema  # here, so that the GPU tests can be collected without it

    params = [SamplingParams(json_schema=s, n=20, seed=1, max_tokens=200) for s in SCHEMAS]
    whole = 0
    for schema, result in zip(SCHEMAS, llm.generate(["Hi"] * 10, params), strict=True):
        assert len({output.text for output in result.outputs}) > 1
        for output in result.outputs:
            if output.finish_reason == "length":
                assert len(output.token_ids) == 200
                continue
            jsonschema.validate(
                json.loads(output.text), schema, format_checker=jsonschema.FormatChecker()
            )
            whole += 1
    assert whole >= 180


def test_regex(llm):
    pattern = r"(yes|no)/[0-9]{2,4}é+\."
    assert all(re.fullmatch(pattern, text) for text in texts(llm, regex=pattern, n=12))


def test_choices_stay_text(llm):
    choices = ["a", "ab", "(x|y)*", 'q"\\\n\x7f', "🦔", "</s>", "x</s>", "<s>", "/", ""]
    assert set(texts(llm, choice=choices, n=240, temperature=100)) == set(choices)


def test_a_schema_may_be_text_a_boolean_or_a_model(llm):
    class Model:
        model_json_schema = staticmethod(lambda: {"const": 5})

    assert texts(llm, json_schema=Model) == texts(llm, json_schema='{"const": 5}') == ["5"]
    assert texts(llm, json_schema=True) == texts(llm, json_schema={})


def test_a_complete_grammar_stops_even_at_the_last_token(llm):
    output = llm.generate("Hi", SamplingParams(choice=["xyz"], max_tokens=3))[0].outputs[0]
    assert (output.text, output.finish_reason) == ("xyz", "stop")


@pytest.mark.parametrize("settings", [{"ignore_eos": True}, {"min_tokens": 50}])
def test_ends_are_put_off_only_while_the_grammar_can_go_on(settings, llm):
    assert texts(llm, regex="x{1,9}", logit_bias={297: 50}, **settings) == ["x" * 9]
    assert texts(llm, regex="x{1,9}", logit_bias={297: 50}) == ["x"]


def test_ignore_eos_leaves_stop_ids_alone(llm):
    [x] = llm.get_tokenizer().encode("x", add_special_tokens=False)
    assert texts(llm, regex="yx+", stop_token_ids=[x], ignore_eos=True) == ["y"]


def test_spellings_of_special_tokens_stay_text(llm):
    assert texts(llm, regex="<s>a</s>") == ["<s>a</s>"]
    assert texts(llm, json_schema={"const": "<|user|>"}) == ['"<|user|>"']
    assert texts(llm, regex="") == [""]


def test_kept_special_tokens_stay_in_the_text(llm):
    grammar = 'start: <s> "a" <[298]> "b" </s>'
    assert texts(llm, grammar=grammar) == ["ab"]
    assert texts(llm, grammar=grammar, keep_special_tokens=[297, 298]) == ["a<|user|>b"]
    assert texts(llm, grammar=grammar, keep_special_tokens=[298], stop="<|user|>") == ["a"]


def test_expressions_compose(llm):
    parts = [expression(SamplingParams(**s)) for s in ({"regex": "a/b"}, {"choice": ['"']})]
    parts += [expression(SamplingParams(json_schema={"const": 1})), "<s>"]
    parts.append(json_expression("tools", '{"const": "<s>"}'))
    grammar = f"start: head {' '.join(parts)} // no line break\nhead[lazy]: /x*y/ // here"
    assert re.fullmatch('x*ya/b"1"<s>"', texts(llm, grammar=grammar)[0])
    assert expression(SamplingParams(grammar=grammar)) is None
    for text in "{", "[]", '{"$ref": "#"}', '{"const": NaN}':
        with pytest.raises(RequestError, match="tools cannot be used"):
            json_expression("tools", text)


def test_beams_tell_a_special_token_from_its_spelling(llm):
    grammar = 'start: (<s> | "<s>" | <|user|>) "a"'
    found = texts(llm, grammar=grammar, beam_width=4, keep_special_tokens=[298])
    assert sorted(found) == ["<s>a", "<|user|>a", "a"]


@pytest.mark.parametrize("beam_width", [1, 2])
def test_end_tokens_and_padding_in_a_grammar(beam_width, llm):
    assert texts(llm, grammar='start: "a" </s> "b"', beam_width=beam_width) == ["a"]
    settings = {"beam_width": beam_width, "ignore_eos": True}
    assert texts(llm, grammar='start: "a" <[310]>?', **settings) == ["a"]
    with pytest.raises(EngineError, match="no token to choose"):
        texts(llm, grammar='start: "a" <[310]>', **settings)


def test_sentencepiece(tmp_path):
    folder = write_tokenizer(write_model(tmp_path), sentencepiece_like)
    with LLM(folder, **SMALL) as llm:
        found = texts(llm, regex="( [abc]){3}é", n=4)
        for word in "\n", "7", "b", " b":
            bias = {llm.get_tokenizer().encode(f"\n{word}")[-1]: 100}
            assert word in texts(llm, max_tokens=4, logit_bias=bias)[0]
            assert word not in texts(llm, max_tokens=4, logit_bias=bias, bad_words=word)[0]
    assert all(re.fullmatch("( [abc]){3}é", text) for text in found)


@pytest.mark.parametrize(
    "settings",
    [
        {"json_schema": False},
        {"json_schema": {"type": "integer", "minimum": 5, "maximum": 4}},
        {"json_schema": {"type": "object", "properties": {"a": False}, "required": ["a"]}},
        {"json_schema": {"type": "thing"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"$ref": "#/nowhere"}},
        {"json_schema": {"$ref": "#"}},
        {"json_schema": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}},
        {
            "json_schema": {
                "$ref": "#/$defs/a",
                "$defs": {"a": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}},
            }
        },
        {"json_schema": {"enum": [2**53 + 1]}},
        {"json_schema": {"x-guidance": 5}},
        {"regex": "(a"},
        {"regex": "a(?=b)"},
        {"regex": r"[^\s\S]"},
        {"grammar": ""},
        {"grammar": "start: other"},
        {"grammar": "start: <[310]>"},
        {"grammar": 'start: "a" <[320]>'},
        {"grammar": "start: <nothing>"},
    ],
    ids=str,
)
def test_impossible_grammars_are_refused(settings, llm):
    with pytest.raises(RequestError, match=f"{next(iter(settings))} cannot be used"):
        llm.generate("Hi", SamplingParams(**settings))


@pytest.mark.parametrize("beam_width", [1, 2])
def test_a_grammar_whose_process_dies_fails_that_request_alone(beam_width, llm, monkeypatch):
    send = _Process.send

    def dying(self, batches):
        if any('"xyz"' in batch.job.source and batch.matchers[0].token_ids for batch in batches):
            self.kill()
        send(self, batches)

    monkeypatch.setattr(_Process, "send", dying)
    with pytest.raises(EngineError, match="its grammar cannot go on: it takes too much"):
        texts(llm, grammar='start: "xyz"', beam_width=beam_width)
    assert texts(llm, regex="xyz") == ["xyz"]


def test_a_grammar_that_hits_a_limit_fails_that_request_alone(llm):
    stream = llm.stream("Hi", greedy(200))
    count = len(next(stream).outputs[0].token_ids)
    with pytest.raises(EngineError, match=r"its grammar cannot go on: .*items"):
        texts(llm, grammar=f'start: "x" "y" {"a? " * 2100}\na: "z"')
    assert count + sum(len(delta.outputs[0].token_ids) for delta in stream) == 200


def test_a_lenient_schema_keeps_what_can_be_enforced(llm):
    fields = {"mail": {"type": "string", "pattern": r"^(?!\.)[a-z.]{1,4}@[a-z]\.org$"}}
    fields["tags"] = {"type": "array", "items": {"enum": [1]}, "maxItems": 1, "uniqueItems": True}
    schema = {"properties": fields, "required": ["mail", "tags"], "additionalProperties": False}
    for text in texts(llm, json_schema=lenient(schema | {"type": "object"}), n=4):
        assert re.fullmatch(r'{"mail": ?"[a-z.]{1,4}@[a-z]\.org", ?"tags": ?\[1?]}', text)
