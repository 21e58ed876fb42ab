"""Two real servers behind the real `vllm-router`, and the gauges that llm-d's router reads."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import IncompleteRead
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.router import routing
from tests.support.servers import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    OTHER_KEY,
    RESPONSES,
    SMALL_FLAGS,
    both_ways,
    comparable,
    joined,
    read,
    serving,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 4, "ignore_eos": True}
FOR_RESPONSES = GREEDY | {"max_tokens": None, "max_output_tokens": 4}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# The keys are out of alphabetical order, which a router must keep for the prompt to be the same.
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"z": {}, "a": {}}}}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "none"}
PAGE_SIZE, NUM_SLOTS = 4, 4  # as in `SMALL_FLAGS`


@pytest.fixture(scope="module")
def servers(tiny_folder, served_adapters):
    flags = *SMALL_FLAGS, "--enable-trainer-routes", "--trainer-key=millet", "--max-loras=3"
    flags += tuple(f"--adapter={name}={path}" for name, path in served_adapters.items())
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            pair = list(pool.map(stack.enter_context, [serving(tiny_folder, *flags) for _ in "ab"]))
        yield pair
        assert not any("Traceback" in server.log for server in pair)


@pytest.fixture(scope="module")
def router(servers):
    pytest.importorskip("vllm_router")
    with routing(servers) as router:
        yield router


def control(method, *servers):
    for server in servers:
        answer = server.call(f"/trainer/{method}", b"", {"authorization": "Bearer millet"})
        assert answer.status == 200, answer.text


def user(text):
    return {"role": "user", "content": text}


def hold(router, servers, path, body):
    """Sends a request through the router to paused servers. Returns its server and connection."""
    before = {server: server.metric("open_outputs") for server in servers}
    connection = router.open(path, body)
    [home] = eventually(
        lambda: [server for server in servers if server.metric("open_outputs") > before[server]],
        "the request to reach a server",
    )
    return home, connection


def gauges(server):
    families = text_string_to_metric_families(server.call("/metrics").text)
    ours = (family for family in families if family.name.startswith("vllm:"))
    return {f.name.removeprefix("vllm:"): f.samples[0] for f in ours if f.type == "gauge"}


def load_of(server):
    found = gauges(server)
    names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    adapters = found["lora_requests_info"].labels
    return (
        *(found[name].value for name in names),
        adapters["running_lora_adapters"],
        adapters["waiting_lora_adapters"],
    )


def test_the_gauges_of_an_idle_server(servers):
    server, before = servers[0], time.time()
    found = gauges(server)
    assert load_of(server) == (0, 0, 0, "", "")
    cache, adapters = found["cache_config_info"], found["lora_requests_info"]
    num_pages = f"{server.metric('kv_pages'):.0f}"
    assert cache.labels == {"block_size": str(PAGE_SIZE), "num_gpu_blocks": num_pages}
    assert (cache.value, adapters.labels["max_lora"]) == (1, "3")
    assert adapters.value == pytest.approx(before, abs=3600)  # in seconds since 1970


def test_the_gauges_follow_the_load(servers):
    server = servers[0]
    body = GREEDY | {"prompt": [1, 2, 3], "max_tokens": 250, "stream": True}
    while True:  # until the engine is paused before the request has ended
        control("pause", server)
        first = server.open(COMPLETIONS, body | {"model": "7"})
        eventually(lambda: load_of(server) == (0, 1, 0, "", "7"), "the request to queue")
        before = server.metric("generated_tokens_total")
        while (num_tokens := server.metric("generated_tokens_total") - before) == 0:
            control("resume", server)
            control("pause", server)
        if num_tokens < 250:
            break
        read(first.getresponse())
    later = [server.open(COMPLETIONS, body | {"model": name}) for name in ("soft", "7", "tiny")]
    eventually(lambda: load_of(server)[1] == 3, "the other requests to queue")
    num_used, num_pages = server.metric("kv_pages_used"), server.metric("kv_pages")
    assert num_used * PAGE_SIZE >= 2 + num_tokens
    assert load_of(server) == (1, 3, pytest.approx(num_used / num_pages), "7", "7,soft")
    for connection in first, *later:
        connection.close()
    control("resume", server)
    eventually(lambda: load_of(server) == (0, 0, 0, "", ""), "the aborted requests to leave")


def test_a_mixed_load_gets_the_answers_of_one_server(router, servers):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"z": 1}'}}
    called = {"role": "assistant", "content": None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c", "content": "2"}
    cases = [
        (COMPLETIONS, {"prompt": "Once upon a time"}),
        (COMPLETIONS, {"prompt": [[5, 6, 7], [8, 9]], "echo": True}),
        (COMPLETIONS, {"prompt": ["One", "Two"], "temperature": 0.7, "seed": 1, "n": 2}),
        (COMPLETIONS, {"prompt": "With an adapter", "model": "7"}),
        (CHAT, {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 2}),
        (CHAT, {"messages": [user([{"type": "text", "text": "In parts"}])], "stop": ["e"]}),
        (CHAT, {"messages": [user("Call f"), called, result], **TOOLS, "tool_choice": "required"}),
    ]
    cases = [(path, GREEDY | body | {"return_token_ids": True}) for path, body in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        routed = list(pool.map(lambda case: both_ways(router, case[0], **case[1]), cases))
    direct = [servers[0].post(path, **body) for path, body in cases]
    assert comparable(routed) == comparable(direct)
    assert [model.id for model in router.openai.models.list()] == ["tiny", "7", "soft"]


def test_the_agents_protocols_pass_through(router):
    [choice] = router.post(CHAT, messages=[user("Hi")], **GREEDY)["choices"]
    text = choice["message"]["content"]
    assert router.post(MESSAGES, messages=[user("Hi")], **GREEDY)["content"][0]["text"] == text
    events = router.post(MESSAGES, messages=[user("Hi")], stream=True, **GREEDY)
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == text
    response = router.post(RESPONSES, input="Hi", stream=True, **FOR_RESPONSES)[-1]["response"]
    assert router.openai.responses.retrieve(response["id"]).output_text == text


def test_keys_and_refusals_pass_through(router):
    body = GREEDY | {"messages": [user("Hi")]}
    assert router.call(CHAT, body, {"authorization": f"Bearer {OTHER_KEY}"}).status == 200
    assert router.call(CHAT, body, {"authorization": "Bearer wrong"}).status == 401
    answer = router.call(CHAT, body | {"no_stop_trim": True})
    assert (answer.status, answer.body["error"]["message"]) == (400, "no_stop_trim: not supported")


def next_turn(body, answer):
    """Adds an answer and a question to a body. Returns the answer's prompt and cached tokens."""
    usage = answer["usage"]
    if "input" in body:
        body["input"] += *answer["output"], user("Go on.")
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    body["messages"] += answer["choices"][0]["message"], user("Go on.")
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def converse(router, servers, path, bodies):
    """Gives each conversation three turns. Returns their first servers, and each turn's counts."""
    control("pause", *servers)  # the first turns overlap, so the router spreads them by load
    homes, connections = zip(*(hold(router, servers, path, body) for body in bodies), strict=True)
    control("resume", *servers)
    answers = [read(connection.getresponse()).body for connection in connections]
    counts = [[next_turn(body, answer)] for body, answer in zip(bodies, answers, strict=True)]
    for _ in range(2):  # the servers are idle now, so by load all would go to the same one
        for body, turns in zip(bodies, counts, strict=True):
            turns.append(next_turn(body, router.post(path, **body)))
    return homes, counts


@pytest.mark.parametrize(
    ("path", "field", "settings"),
    [
        (CHAT, "messages", GREEDY),
        (CHAT, "messages", GREEDY | TOOLS),
        (RESPONSES, "input", FOR_RESPONSES),
    ],
    ids=["chat", "chat with tools", "responses"],
)
def test_conversations_stay_with_their_prefix(path, field, settings, router, servers, request):
    # The router waits one second for a request's tokens, which a busy machine can miss.
    for attempt in range(5):
        before, salt = router.num_blind_placements(), f"{request.node.name} {attempt}"
        bodies = [settings | {field: [user(name * 20)], "cache_salt": salt} for name in "wxyz"]
        homes, counts = converse(router, servers, path, bodies)
        if router.num_blind_placements() == before:
            break
    else:
        pytest.fail("the router does not get the requests' tokens")
    assert [homes.count(server) for server in servers] == [2, 2]
    for turns in counts:
        for (previous, _), (_, cached) in pairwise(turns):
            assert cached >= previous // PAGE_SIZE * PAGE_SIZE > 0


def test_a_killed_server_fails_only_its_open_streams(router, servers):
    """This comes last, since it takes one of the module's servers."""
    survivor, victim = servers
    body = GREEDY | {"messages": [user("Are you there?")]}
    expected = comparable(survivor.post(CHAT, **body))
    control("pause", *servers)
    streams, wholes = [], []
    for at in range(4):
        home, connection = hold(
            router, servers, CHAT, body | STREAM | {"cache_salt": f"stream {at}"}
        )
        streams.append((home, connection.getresponse()))
    for at in range(2):
        wholes.append(hold(router, servers, CHAT, body | {"cache_salt": f"whole {at}"}))
    assert {home for home, _ in streams} == {home for home, _ in wholes} == set(servers)

    victim.process.kill()
    victim.process.wait()
    control("resume", survivor)
    for home, response in streams:
        if home is victim:
            with pytest.raises(IncompleteRead):
                read(response)
        else:
            assert comparable(joined(read(response).body)) == expected
    for _, connection in wholes:  # the router sends the victim's again
        assert comparable(read(connection.getresponse()).body) == expected
    for at in range(4):  # half of these prefixes were the victim's
        assert comparable(both_ways(router, CHAT, **body, cache_salt=f"stream {at}")) == expected
