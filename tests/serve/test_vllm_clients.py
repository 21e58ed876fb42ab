"""The fields that vLLM's clients send."""

import re

import pytest

from tests.support.servers import CHAT, COMPLETIONS, both_ways

PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
EBNF = 'root ::= "x" [0-9]'


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", PAIR, r"\[[12], ?[12]\]"),
        ("regex", "a[bc]", "a[bc]"),
        ("choice", ["yes", "no"], "yes|no"),
        ("grammar", EBNF, "x[0-9]"),
    ],
)
def test_structured_outputs_and_guided_fields(kind, value, pattern, server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 0}
    [new], [old] = (
        both_ways(server, CHAT, **body | fields)["choices"]
        for fields in (
            {"structured_outputs": {kind: value}},
            {f"guided_{kind}": value, "guided_decoding_backend": "xgrammar"},
        )
    )
    assert new == old and re.fullmatch(pattern, new["message"]["content"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"guided_regex": "("}, "guided_regex cannot be used"),
        ({"guided_json": 5}, "guided_json must be"),
        ({"structured_outputs": {"jsn": {}}}, "structured_outputs: each key"),
        ({"structured_outputs": []}, "structured_outputs must be"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice and guided_regex exclude"),
        (
            {"guided_regex": "a", "response_format": {"type": "json_object"}},
            "response_format and guided_regex",
        ),
        ({"allowed_token_ids": [1] * 1025}, "allowed_token_ids"),
    ],
)
def test_errors_name_the_clients_field(fields, named, server):
    answer = server.call(COMPLETIONS, {"prompt": "Hi"} | fields)
    assert answer.status == 400 and named in answer.body["error"]["message"]


def test_truncation_and_allowed_tokens(server):
    text = "one two three " * 999
    body = {"max_tokens": 6, "truncate_prompt_tokens": 9, "allowed_token_ids": [70, 71]}
    body |= {"return_token_ids": True, "seed": 0}
    [choice] = both_ways(server, COMPLETIONS, prompt=text, echo=True, **body)["choices"]
    assert choice["prompt_token_ids"] == server.post("/tokenize", prompt=text)["tokens"][-9:]
    assert set(choice["token_ids"]) <= {70, 71} and text.endswith(choice["text"][:-6])
    answer = server.post(CHAT, messages=[{"role": "user", "content": text}], **body)
    assert answer["usage"]["prompt_tokens"] == 9
