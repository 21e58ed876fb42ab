"""Clients cannot learn of each other's prompts or end each other's requests. Web pages stay out."""

import json
from contextlib import closing
from http.client import HTTPConnection
from unittest.mock import Mock

import grpc
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
import uvicorn

from serve.errors import ApiError
from serve.http.connection import Connection
from serve.service import RequestContext
from tests.support.commands import run
from tests.support.servers import COMPLETIONS, GENERATE, KEY, ORIGIN, OTHER_KEY, read
from tests.support.services import service_without_engine
from tests.support.triton import inputs
from tests.support.waiting import eventually

SHORT = {"prompt": "a", "max_tokens": 1}
INFER = "/v2/models/tensorrt_llm"
STOP = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}
ENDLESS = {"input_ids": [5], "input_lengths": 1, "request_output_len": 250}
ENDLESS |= {"num_return_sequences": 128}


def keyed(key):
    return {"authorization": f"Bearer {key}"}


def usage(server, prompt, key=KEY, **more):
    answer = server.call(COMPLETIONS, SHORT | {"prompt": prompt} | more, keyed(key))
    assert answer.status == 200, answer.text
    return answer.body["usage"]


def cached(server, prompt, key=KEY, **more):
    return usage(server, prompt, key, **more)["prompt_tokens_details"]["cached_tokens"]


def test_hits_in_a_shared_cache_are_not_reported(plain_server):
    prompt, before = [11, *range(100, 120)], plain_server.metric("cached_tokens_total")
    for salt in None, None, "", "":
        assert "prompt_tokens_details" not in usage(plain_server, prompt, cache_salt=salt)
    assert plain_server.metric("cached_tokens_total") == before
    assert [cached(plain_server, prompt, cache_salt=salt) for salt in "aab"] == [0, 20, 0]
    assert plain_server.metric("cached_tokens_total") == before + 20


@pytest.mark.parametrize("salt", [None, "same"])
def test_each_key_has_its_own_cache(medusa_server, salt):
    prompt, keys = [12, *range(100, 120)], [KEY, OTHER_KEY, KEY, OTHER_KEY]
    assert [cached(medusa_server, prompt, key, cache_salt=salt) for key in keys] == [0, 0, 20, 20]


@pytest.mark.parametrize("module", [httpclient, grpcclient])
def test_triton_takes_a_salt_and_uses_its_keys_cache(plain_server, module):
    address = plain_server.address if module is httpclient else plain_server.grpc_address
    prompt, salt = [13, *range(100, 120)], module.__name__
    given = {"input_ids": prompt, "input_lengths": 21, "request_output_len": 1, "cache_salt": salt}
    with module.InferenceServerClient(address) as client:
        client.infer("tensorrt_llm", inputs(module, "tensorrt_llm", given), headers=keyed(KEY))
    assert cached(plain_server, prompt, OTHER_KEY, cache_salt=salt) == 0
    assert cached(plain_server, prompt, KEY, cache_salt=salt) == 20


def test_a_blank_key_in_the_environment_does_not_open_the_server(tiny_folder, monkeypatch):
    monkeypatch.setenv("JAXLLM_API_KEY", " ")
    assert "--api-key" in run("serve", tiny_folder, "--port=0", status=2).err


def assert_goes_on(server):
    """An abort reaches the engine before a request that is sent after it."""
    before = server.metric("steps_total")
    eventually(
        lambda: server.metric("steps_total") > before + 10 or not server.metric("open_outputs"),
        "some steps",
    )
    assert server.metric("open_outputs") == 128


def test_only_its_own_client_can_stop_a_request_over_http(plain_server):
    def stop(headers, source="127.0.0.1"):
        with closing(HTTPConnection(plain_server.address, source_address=(source, 0))) as client:
            client.request("POST", f"{INFER}/generate", json.dumps(STOP | {"id": "1"}), headers)
            assert read(client.getresponse()).status == 200

    with closing(plain_server.open(f"{INFER}/generate", ENDLESS | {"id": "1"})) as connection:
        eventually(lambda: plain_server.metric("kv_pages_used"), "the request to run")
        stop(keyed(KEY), source="127.0.0.2")
        stop(keyed(KEY) | {"x-forwarded-for": "192.0.2.1"})
        stop(keyed(OTHER_KEY))
        assert_goes_on(plain_server)
        stop(keyed(KEY))
        assert min(read(connection.getresponse()).body["sequence_length"]) < 251
    plain_server.wait_until_idle()


def test_only_its_own_client_can_stop_a_request_over_grpc(plain_server):
    def connect():
        apart = [("grpc.use_local_subchannel_pool", 1)]  # as if in another process
        return grpcclient.InferenceServerClient(plain_server.grpc_address, channel_args=apart)

    def send(method, values, key, **more):
        given = inputs(grpcclient, "tensorrt_llm", values)
        method("tensorrt_llm", given, request_id="1", headers=keyed(key), **more)

    results = []
    with connect() as client, connect() as stranger:
        send(
            client.async_infer, ENDLESS, KEY, callback=lambda result, error: results.append(result)
        )
        eventually(lambda: plain_server.metric("kv_pages_used"), "the request to run")
        send(stranger.infer, STOP, KEY)
        send(client.infer, STOP, OTHER_KEY)
        assert_goes_on(plain_server)
        send(client.infer, STOP, KEY)
        assert eventually(lambda: results, "the answer")[0].as_numpy("sequence_length").min() < 251
    plain_server.wait_until_idle()


def test_grpc_checks_the_key_before_it_reads_the_message(plain_server):
    with grpc.insecure_channel(plain_server.grpc_address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        assert infer.future(b"\xff").code() == grpc.StatusCode.UNAUTHENTICATED
        call = infer.future(b"\xff", metadata=plain_server.headers.items())
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("origin", ["http://example.org", "null", f"{ORIGIN}0"])
def test_a_web_page_is_refused(server, origin):
    headers = {"origin": origin, "host": "example.org", "content-type": "text/plain"}
    for path, body in (COMPLETIONS, SHORT), (GENERATE, {}), ("/metrics", None):
        answer = server.call(path, body, headers)
        assert answer.status == 403 and "--allowed-origins" in answer.text
        assert "access-control-allow-origin" not in answer.headers


def test_a_rebound_name_is_refused_but_a_proxy_is_not(plain_server):
    def status(host):
        return plain_server.call("/v1/models", None, {"host": host}).status

    port = plain_server.port
    for name in "example.org", "EXAMPLE.org.", "localhost.example.org", "127.0.0.1.example.org":
        assert status(f"{name}:{port}") == 403
    for name in "localhost", "127.0.0.1", "[::1]", "host.docker.internal":
        assert status(f"{name}:{port}") == 200
    assert status("api.example.org") == status("api.example.org:8443") == 200
    as_curl = {"content-type": "application/x-www-form-urlencoded"}
    assert plain_server.call(COMPLETIONS, SHORT, as_curl).status == 200


def test_an_allowed_page_passes_its_preflight_and_can_read_answers(plain_server):
    def preflight(origin):
        asked = {"origin": origin, "access-control-request-method": "POST"}
        asked["access-control-request-headers"] = "authorization,content-type"
        with closing(HTTPConnection(plain_server.address)) as client:
            client.request("OPTIONS", COMPLETIONS, headers=asked)
            return read(client.getresponse())

    assert "access-control-allow-origin" not in preflight("http://example.org").headers
    answers = [preflight(ORIGIN)]
    assert "authorization" in answers[0].headers["access-control-allow-headers"]
    for body, key in (SHORT, KEY), (SHORT | {"stream": True}, KEY), (SHORT, "wrong"):
        answers.append(plain_server.call(COMPLETIONS, body, keyed(key) | {"origin": ORIGIN}))
    assert [answer.status for answer in answers] == [200, 200, 200, 401]
    assert {answer.headers["access-control-allow-origin"] for answer in answers} == {ORIGIN}


@pytest.mark.parametrize(("bytes_read", "is_dropped"), [(1, True), (30 * 2**16, False)])
def test_a_reader_that_drips_is_dropped(bytes_read, is_dropped):
    loop, config = Mock(), uvicorn.Config(Mock(), log_config=None)
    connection = Connection(30, config=config, server_state=Mock(), app_state={}, _loop=loop)
    connection.flow, connection.transport = Mock(), Mock()
    connection.transport.get_write_buffer_size.side_effect = [2**30, 2**30 - bytes_read]
    connection.pause_writing()
    _, check, unsent = loop.call_later.call_args.args
    check(unsent)
    assert connection.transport.abort.called == is_dropped


@pytest.mark.parametrize("key", [KEY, OTHER_KEY])
def test_a_small_request_does_not_wait_for_one_with_1024_outputs(plain_server, key):
    large = {"prompt": ["a"] * 8, "n": 128, "max_tokens": 250, "ignore_eos": True}
    before = plain_server.metric("generated_tokens_total")
    with closing(plain_server.open(COMPLETIONS, large)):
        eventually(lambda: plain_server.metric("generated_tokens_total") > before, "a token")
        assert usage(plain_server, "b", key)["completion_tokens"] == 1
        assert plain_server.metric("sequences_waiting") > 900
    plain_server.wait_until_idle()


def test_a_key_that_fills_the_server_leaves_the_others_their_share(monkeypatch):
    monkeypatch.setattr("serve.limits.MAX_HELD_BYTES", 8)
    service = service_without_engine(api_keys=("a", "b"), open_outputs={0: 8})
    first, second = RequestContext(key_index=0), RequestContext(key_index=1)
    service.hold(first, 8)
    for ask in service.check_room, service.hold:
        for context, amount in (first, 1), (second, 5):
            with pytest.raises(ApiError, match="try again later"):
                ask(context, amount)
        ask(second, 4)


def test_metrics_name_adapters_only_to_a_client(plain_server):
    for key, is_named in (KEY, True), ("wrong", False), ("", False):
        answer = plain_server.call("/metrics", headers={"authorization": f"Bearer {key}"})
        assert "vllm:num_requests_running" in answer.text
        assert ("vllm:lora_requests_info" in answer.text) == is_named
