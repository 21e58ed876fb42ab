"""Bad requests get an error that names the cause, and harm nobody."""

import gzip
import json
from contextlib import suppress

import openai
import psutil
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tests.support.marks import with_drafts_too
from tests.support.servers import CHAT, COMPLETIONS, GENERATE, joined, read

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}


def part(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


def function(**fields):
    return {"tools": [TOOL | {"function": {"name": "f"} | fields}], "tool_choice": "required"}


ON_BOTH = [
    ({"top_k": 0.5}, "top_k"),
    ({"top_p": "1"}, "top_p"),
    ({"temperature": -1}, "temperature"),
    ({"max_tokens": True}, "max_tokens"),
    ({"seed": 10**30}, "seed"),
    ({"n": 129}, "n"),
    ({"n": 2, "best_of": 3}, "best_of"),
    ({"stop": [str(i) for i in range(65)]}, "stop"),
    ({"stop": "x" * 257}, "stop"),
    ({"stop": {"a": 1}}, "stop"),
    ({"bad_words": ["x"] * 1025}, "bad_words"),
    ({"logit_bias": {"320": -5}}, "logit_bias"),
    ({"beam_width": 5}, "beam_width"),
    ({"regex": "("}, "regex"),
    ({"grammar": "start: missing"}, "grammar"),
    ({"response_format": {"type": "yaml"}}, "response_format"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": False}}},
        "response_format",
    ),
    ({"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
    ({"stream": "yes"}, "stream"),
    ({"stream_options": {"chunk_size": 2}}, "stream_options"),
    ({"cache_salt": 5}, "cache_salt"),
    ({"model": ["tiny"]}, "model"),
    ({"adapter": "/some/folder"}, "adapter"),
    ({"typical_p": 0.9}, "typical_p"),
    ({"Top2": 1}, "Top2"),
]
ON_COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [5, 320]}, "prompt"),
    ({"prompt": [[5], [-1]], "echo": True}, "prompt"),
    ({"prompt": [5, "a"]}, "prompt"),
    ({"prompt": "", "add_special_tokens": False}, "prompt"),
    ({"prompt": {"prompt": "a", "images": ["picture.png"]}}, "prompt"),
    ({"prompt": [{"prompt": "a", "adapter": "folder"}]}, "prompt"),
    ({"prompt": [1] * 256}, "prompt"),
    ({"prompt": "a " * 5_000_000}, "prompt"),
    ({"prompt": ["a"] * 1025}, "prompt"),
    ({"prompt": ["a"] * 9, "n": 128}, "n"),
    ({"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": 250}, "logprobs"),
    ({"prompt": [[5] * 255] * 8, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
    ({"prompt": ["ab c" * 7500] * 1000}, "prompt"),
    ({"logprobs": 21}, "logprobs"),
    ({"suffix": "end"}, "suffix"),
]
ON_CHAT = [
    ({"messages": []}, "messages"),
    ({"messages": [HI]}, "messages"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages"),
    ({"messages": [{"role": "user", "content": "a " * 5_000_000}]}, "messages"),
    ({"messages": [{"role": "user", "content": "a" * 300}]}, "messages"),
    (part(type="image_url", image_url={"url": "data:,"}), "messages"),
    (part(type="input_audio", input_audio={}), "messages"),
    ({"max_completion_tokens": -1}, "max_completion_tokens"),
    ({"logprobs": 3}, "logprobs"),
    ({"top_logprobs": 3}, "top_logprobs"),
    ({"chat_template": "a"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
    ({"messages": HI * 1000, "chat_template_kwargs": {"eos_token": "x" * 10**6}}, "messages"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "tool_choice"),
    ({"tools": [TOOL, TOOL]}, "tools"),
    ({"tools": [{"type": "web_search"}]}, "tools"),
    (function(name='f"'), "tools"),
    (function(parameters={"type": "array"}), "tools"),
    (
        function(parameters={"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, strict=True),
        "tools",
    ),
]
BAD = [(COMPLETIONS, {"prompt": "a"} | bad, field) for bad, field in ON_BOTH + ON_COMPLETIONS]
BAD += [(CHAT, {"messages": HI} | bad, field) for bad, field in ON_BOTH + ON_CHAT]


def test_bad_fields_are_named_and_a_stream_beside_them_is_unharmed(server):
    good = {"prompt": "Rivers", "n": 8, "seed": 1, "max_tokens": 240, "ignore_eos": True}
    alongside = server.open(COMPLETIONS, good | {"stream": True})
    for path, body, field in BAD:
        for stream in False, True:
            answer = server.call(path, {"stream": stream} | body)
            assert answer.status == 400, (path, str(body)[:200], answer.text)
            error = answer.body["error"]
            assert (error["type"], error["param"]) == ("invalid_request_error", field), error
            assert field in error["message"] and len(error["message"]) < 1000
    expected = server.post(COMPLETIONS, **good)["choices"]
    assert joined(read(alongside.getresponse()).body)["choices"] == expected


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/tokenize", "/detokenize", GENERATE])
def test_bad_bodies(plain_server, path):
    for body, status, message in [
        (b"", 400, "not JSON"),
        (b"{'a': 1}", 400, "not JSON"),
        (b'{"a": NaN}', 400, "not JSON"),
        (b'{"a": "\xff"}', 400, "not JSON"),
        (b'{"a": "\\ud800"}', 400, "not JSON"),
        (b'{"a": ' + b"9" * 100_000 + b"}", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "64 levels"),
        (b'{"a": ' + b"[" * 100_000, 400, "64 levels"),
        (b'{"a": [' + b"0," * 2**21 + b"0]}", 413, "commas and brackets"),
    ]:
        answer = plain_server.call(path, body)
        error = answer.body["error"]
        assert answer.status == status
        assert message in (error if path == GENERATE else error["message"])


LONG = "x" * 300
TOO_LONG = [
    *(
        (COMPLETIONS, {"prompt": prompt})
        for prompt in (LONG, "x" * 255, LONG * 1000, LONG * 20_000)
    ),
    *((COMPLETIONS, {"prompt": prompt}) for prompt in ([5] * 256, [[5], [5] * 300], ["a", LONG])),
    (COMPLETIONS, {"prompt": [5] * 255, "model": "soft"}),
    (COMPLETIONS, {"prompt": [[5], [5] * 255], "model": "soft"}),
    *((CHAT, {"messages": [{"role": "user", "content": LONG * n}]}) for n in (1, 1000, 20_000)),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_gets_the_code_and_words_that_clients_look_for(plain_server, stream):
    words = "This model's maximum context length is 256 tokens"
    for path, body in TOO_LONG:
        answer = plain_server.call(path, body | {"stream": stream})
        error = answer.body["error"]
        assert (answer.status, error["code"]) == (400, "context_length_exceeded"), error
        assert words in error["message"] and error["param"] in ("prompt", "messages")
    for body in {"text_input": LONG}, {"text_input": "a", "prompt_embedding_table": [0] * 64 * 256}:
        answer = plain_server.call(GENERATE + "_stream" * stream, body | {"max_tokens": 1})
        assert answer.status == 400 and words in answer.body["error"]


def test_tokenizing_has_its_own_limit(plain_server):
    assert plain_server.post("/tokenize", prompt=LONG)["count"] == 301
    error = plain_server.call("/tokenize", {"prompt": LONG * 1500}).body["error"]
    assert error["code"] is None and "limit of 262144 tokens" in error["message"]


def test_the_openai_packages_fields_are_known_unless_they_ask_for_what_is_not_here(plain_server):
    def unknown(path, body, kind):
        values = {"suffix": "", "best_of": 1, "modalities": ["text"], "verbosity": "medium"}
        values |= {"functions": [], "function_call": "none"}
        return {
            name
            for name in kind.CompletionCreateParamsBase.__annotations__
            if f"{name}: not supported"
            in plain_server.call(path, body | {"top_p": 9, name: values.get(name, {})}).text
        }

    assert not unknown(COMPLETIONS, {"prompt": "a"}, completion_create_params)
    absent = {"audio", "moderation", "web_search_options"}
    assert unknown(CHAT, {"messages": HI}, chat_create_params) == absent
    plain_server.post(CHAT, messages=HI, max_tokens=1, prompt_cache_options={"ttl": "30m"})


def test_a_response_format_is_strict_only_if_it_says_so(plain_server):
    schema = {"type": "array", "uniqueItems": True}
    for strict, status in ({}, 200), ({"strict": False}, 200), ({"strict": True}, 400):
        wanted = {"type": "json_schema", "json_schema": {"schema": schema} | strict}
        body = {"prompt": "a", "max_tokens": 1, "response_format": wanted}
        assert plain_server.call(COMPLETIONS, body).status == status


def test_a_large_body_is_refused_before_it_has_arrived(plain_server):
    connection = plain_server.open(COMPLETIONS, b"", {"content-length": 2**25 + 1})
    assert read(connection.getresponse()).status == 413
    assert plain_server.call(COMPLETIONS, iter([b" " * 2**20] * 33)).status == 413
    bomb = gzip.compress(b" " * 2**26)
    assert plain_server.call(COMPLETIONS, bomb, {"content-encoding": "gzip"}).status == 413
    assert plain_server.call(COMPLETIONS, b"{}", {"content-encoding": "gzip"}).status == 400
    assert plain_server.call(COMPLETIONS, b"{}", {"content-encoding": "br"}).status == 415


@pytest.mark.parametrize(
    "start",
    [
        b"GET /health HTTP/1.1\r\nx: " + b"a" * 2**16,
        b"GET /health HTTP/1.1\r\nx: " + b"a" * 2**16 + b"\r\n\r\n",
        b"POST /tokenize HTTP/1.1\r\nauthorization: Bearer sesame\r\n"
        b"transfer-encoding: chunked\r\n\r\n0\r\n" + b"x: y\r\n" * 2**17,
    ],
    ids=["endless", "whole", "trailers"],
)
def test_long_headers_are_cut_off(plain_server, start):
    with plain_server.socket() as client:
        with suppress(ConnectionError):
            client.sendall(start)
        assert client.recv(1000).startswith(b"HTTP/1.1 400")


def test_only_the_first_of_pipelined_requests_is_answered(plain_server):
    with plain_server.socket() as client, client.makefile("rb") as answers:
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n" * 100)
        text = answers.read()
    assert text.count(b"HTTP/1.1 200") == 1 and b"connection: close" in text


def test_refused_bodies_do_not_pile_up(plain_server):
    process = psutil.Process(plain_server.process.pid)
    body = json.dumps({"prompt": "a", "unknown": "x" * 30_000_000}).encode()
    before = process.memory_info().rss
    assert {plain_server.call(COMPLETIONS, body).status for _ in range(40)} == {400}
    assert process.memory_info().rss - before < 25 * len(body)


def test_a_byte_order_mark_is_skipped(plain_server):
    body = json.dumps({"prompt": "é"}, ensure_ascii=False).encode("utf-8-sig")
    assert plain_server.call("/tokenize", body).body["count"] == 3


@with_drafts_too
def test_rules_that_run_out_of_tokens_are_the_clients_error(server):
    request = {"prompt": "a", "regex": "xy", "bad_words": ["y"]}
    answer = server.call(COMPLETIONS, request)
    assert (answer.status, answer.body["error"]["param"]) == (400, None)
    with pytest.raises(openai.APIError, match="leave no token"):
        list(
            server.openai.completions.create(
                model="tiny", prompt="a", stream=True, extra_body=request
            )
        )


def test_every_route_but_health_and_metrics_wants_the_key(plain_server):
    posts = [COMPLETIONS, CHAT, "/tokenize", "/detokenize", GENERATE, f"{GENERATE}_stream"]
    posts += [
        "/v2/models/ensemble/versions/1/infer",
        "/health",
        "//v1/completions",
        "/v2/health/live/",
    ]
    for key in "", "Bearer", "Bearer wrong", "Basic sesame", "Bearer sésame":
        headers = {"authorization": key}
        for path in posts:
            assert plain_server.call(path, {}, headers).status == 401
        assert plain_server.call("/v1/models", None, headers).status == 401
        for path in "/health", "/metrics", "/v2/health/live", "/v2/health/ready":
            assert plain_server.call(path, None, headers).status == 200
    with pytest.raises(openai.AuthenticationError):
        plain_server.openai.with_options(api_key="wrong").models.list()


def test_unknown_routes(plain_server):
    assert plain_server.call("/v1/audio/speech", {}).status == 404
    answer = plain_server.call(COMPLETIONS)
    assert (answer.status, answer.body["error"]["message"]) == (
        405,
        f"there is no GET {COMPLETIONS}",
    )
