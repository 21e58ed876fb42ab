"""Responses and Messages through their own SDKs, from a model that reasons and calls a tool."""

import asyncio
import json
from contextlib import closing
from itertools import groupby

import agents
import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.agents import (
    ANSWER,
    AROUND,
    BROKEN,
    CHAT_TOOL,
    MESSAGES_TOOL,
    PREAMBLE,
    QUESTION,
    RESPONSES_TOOL,
    RESULT,
    THOUGHT,
    without_ids,
    write_agent_model,
)
from tests.support.servers import CHAT, KEY, MESSAGES, RESPONSES, SMALL_FLAGS, read, serving
from tests.support.waiting import eventually

RULE = "Be brief."
ASKED = {"role": "user", "content": QUESTION}
ARGUMENTS = '{"city": "Łódź"}'
EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_agent_model(tmp_path_factory.mktemp("agent"))
    flags = *SMALL_FLAGS, "--enable-trainer-routes", "--enable-prompt-tokens-details"
    with serving(folder, *flags, env={"JAXLLM_TRAINER_KEY": "millet"}) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def claude(server):
    url = f"http://{server.address}"
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client:
        yield client


def chat(server, call_id=None, tool=CHAT_TOOL):
    """The chat route's answer to the question, or to the result of the call with this id."""
    messages = [{"role": "system", "content": RULE}, ASKED]
    if call_id:
        function = {"name": "weather", "arguments": ARGUMENTS}
        call = {"id": call_id, "type": "function", "function": function}
        said = {"content": PREAMBLE, "reasoning_content": THOUGHT, "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call_id, "content": RESULT}
        messages += [{"role": "assistant"} | said, result]
    answer = server.post(CHAT, messages=messages, tools=[tool])
    return answer["choices"][0]["message"], answer["usage"]


def assert_same_prompt(usage, num_tokens):
    """The chat's prompt is as long as the one before it, and found all of that in the cache."""
    assert usage["prompt_tokens"] == num_tokens
    assert usage["prompt_tokens_details"]["cached_tokens"] == (num_tokens - 1) // 4 * 4


def respond(server, stream, **request):
    responses = server.openai.responses
    if not stream:
        return responses.create(model="tiny", **request)
    with responses.stream(model="tiny", **request) as events:
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        response = events.get_final_response()
    assert "".join(deltas) == response.output_text
    return response


def send(claude, stream, **request):
    request = {"model": "tiny", "max_tokens": 100} | request
    if not stream:
        return claude.messages.create(**request)
    with claude.messages.stream(**request) as events:
        return events.get_final_message()


@both_ways
@pytest.mark.parametrize("store", [False, True])
def test_a_conversation_in_responses(server, stream, store):
    settings = {"instructions": RULE, "tools": [RESPONSES_TOOL], "store": store}
    first = respond(server, stream, input=QUESTION, **settings)
    reasoning, _, call = first.output
    said, usage = chat(server)
    assert reasoning.content[0].text == said["reasoning_content"] == THOUGHT
    assert first.output_text == said["content"] == PREAMBLE
    assert (call.name, call.arguments) == tuple(said["tool_calls"][0]["function"].values())
    assert first.usage.output_tokens == usage["completion_tokens"]
    assert first.usage.output_tokens_details.reasoning_tokens == 4

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    if store:
        last = respond(server, stream, previous_response_id=first.id, input=[result], **settings)
    else:
        last = respond(server, stream, input=[ASKED, *first.output, result], **settings)
    said, usage = chat(server, call.call_id)
    assert (last.status, last.output_text) == ("completed", said["content"])
    assert last.output_text == ANSWER
    assert last.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 4
    assert_same_prompt(usage, last.usage.input_tokens)


@both_ways
def test_a_conversation_in_messages(server, claude, stream):
    settings = {"system": RULE, "tools": [MESSAGES_TOOL]}
    first = send(claude, stream, messages=[ASKED], **settings)
    thinking, text, call = first.content
    said, usage = chat(server)
    assert (thinking.thinking, text.text) == (said["reasoning_content"], said["content"])
    assert (call.name, call.input) == ("weather", json.loads(ARGUMENTS))
    assert (first.stop_reason, first.usage.output_tokens) == (
        "tool_use",
        usage["completion_tokens"],
    )
    assert first.usage.output_tokens_details.thinking_tokens == 4

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [ASKED, {"role": "assistant", "content": first.content}]
    messages.append({"role": "user", "content": [result]})
    last = send(claude, stream, messages=messages, **settings)
    said, usage = chat(server, call.id)
    assert [block.text for block in last.content] == [said["content"]] == [ANSWER]
    assert last.stop_reason == "end_turn" and last.usage.cache_read_input_tokens > 0
    assert_same_prompt(usage, last.usage.input_tokens + last.usage.cache_read_input_tokens)
    counted = claude.messages.count_tokens(model="tiny", messages=messages, **settings)
    assert counted.input_tokens == usage["prompt_tokens"]


@both_ways
def test_a_run_of_openai_agents(server, stream):
    cities = []

    @agents.function_tool
    def weather(city: str):
        """Gives a city's weather."""
        cities.append(city)
        return RESULT

    async def run():
        async with openai.AsyncOpenAI(base_url=server.openai.base_url, api_key=KEY) as client:
            provider = agents.OpenAIProvider(openai_client=client)
            assert type(provider.get_model("tiny")) is agents.OpenAIResponsesModel
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="a", model="tiny", instructions=RULE, tools=[weather])
    result = asyncio.run(run())
    first, last = result.raw_responses
    function = CHAT_TOOL["function"] | {"parameters": weather.params_json_schema, "strict": True}
    said, usage = chat(server, first.output[-1].call_id, CHAT_TOOL | {"function": function})
    assert cities == ["Łódź"] and result.final_output == said["content"] == ANSWER
    assert_same_prompt(usage, last.usage.input_tokens)


def names(events):
    """The types of events, with each run of one type as one."""
    return [name for name, _ in groupby(e["type"] for e in events if e["type"] != "ping")]


def response_both_ways(server, **request):
    """Returns the response and its events, which must fit the SDK's types and add up to it."""
    request |= {"tools": [RESPONSES_TOOL], "cache_salt": "warm"}
    events, whole = (server.post(RESPONSES, **request, stream=each) for each in (True, False))
    Response.model_validate(whole)
    EVENTS.validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    streamed = events[-1]["response"]
    streamed["usage"]["input_tokens_details"] = whole["usage"]["input_tokens_details"]
    assert without_ids(streamed) == without_ids(whole)
    for at, item in enumerate(streamed["output"]):
        own = [event for event in events if event.get("output_index") == at]
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == text
        assert own[-1]["item"] == item
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
    return whole, events


def test_the_events_of_a_response(server):
    def item(stem, has_part=True):
        inner = [f"{stem}.delta", f"{stem}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    _, events = response_both_ways(server, input=QUESTION)
    items = *item("reasoning_text"), *item("output_text"), *item("function_call_arguments", False)
    assert names(events) == [
        f"response.{n}" for n in ("created", "in_progress", *items, "completed")
    ]
    assert events[0]["response"]["output"] == []


def test_the_events_of_a_message(server):
    request = {"messages": [ASKED], "tools": [MESSAGES_TOOL], "max_tokens": 100}
    events = [e for e in server.post(MESSAGES, **request, stream=True) if e["type"] != "ping"]
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    anthropic.types.Message.model_validate(server.post(MESSAGES, **request))
    block = [f"content_block_{name}" for name in ("start", "delta", "stop")]
    assert names(events) == ["message_start", *block * 3, "message_delta", "message_stop"]
    assert events[0]["message"]["content"] == []


def message_both_ways(claude, text, **more):
    request = {"messages": [{"role": "user", "content": text}], "tools": [MESSAGES_TOOL]} | more
    whole, streamed = (
        without_ids(send(claude, each, **request).model_dump(exclude_none=True, exclude={"usage"}))
        for each in (False, True)
    )
    assert whole == streamed
    return whole


def test_text_around_a_call_keeps_its_place(server, claude):
    content = message_both_ways(claude, AROUND)["content"]
    assert [block.get("text", block["type"]) for block in content] == ["One.", "tool_use", "Two."]
    response, _ = response_both_ways(server, input=AROUND)
    assert [item["type"] for item in response["output"]] == ["message", "function_call", "message"]

    # Sent back, the three are one turn again, as on the chat route.
    call = {"id": response["output"][1]["call_id"], "name": "weather", "arguments": "{}"}
    said = {"role": "assistant", "content": "One.Two.", "tool_calls": [call]}
    last = {"role": "user", "content": RESULT}
    later = server.post(RESPONSES, previous_response_id=response["id"], input=[last])
    usage = server.post(CHAT, messages=[{"role": "user", "content": AROUND}, said, last])["usage"]
    assert_same_prompt(usage, later["usage"]["input_tokens"])


@pytest.mark.parametrize(("most", "count"), [(1, 0), (2, 1), (6, 2), (11, 3)])
def test_an_answer_that_is_cut_off(server, claude, most, count):
    response, events = response_both_ways(server, input=QUESTION, max_output_tokens=most)
    assert (events[-1]["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    statuses = [item["status"] for item in response["output"]]
    assert statuses == ["completed", "completed", "incomplete"][3 - count :]
    message = message_both_ways(claude, QUESTION, max_tokens=most)
    assert (message["stop_reason"], len(message["content"])) == ("max_tokens", count)


def test_arguments_that_are_not_json_reach_the_client(server, claude):
    [call] = message_both_ways(claude, BROKEN)["content"]
    [item] = response_both_ways(server, input=BROKEN)[0]["output"]
    assert call["input"] == {"invalid_json": item["arguments"]} and "Oslo" in item["arguments"]


def test_stop_sequences_and_a_prefill(claude):
    message = message_both_ways(claude, RESULT, stop_sequences=["< 6"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "< 6")
    assert message["content"] == [{"type": "text", "text": "It is 5 "}]
    messages = [ASKED, {"role": "assistant", "content": RESULT}]
    assert send(claude, False, messages=messages).content[0].text == ANSWER


def test_thinking_and_effort_reach_the_template(server, claude):
    def prompt_tokens(**more):
        return server.post("/tokenize", messages=[ASKED], **more)["count"]

    off, high = {"enable_thinking": False}, prompt_tokens(reasoning_effort="high")
    assert prompt_tokens() not in (high, prompt_tokens(chat_template_kwargs=off))
    request = {"model": "tiny", "messages": [ASKED]}
    assert (
        claude.messages.count_tokens(**request, output_config={"effort": "high"}).input_tokens
        == high
    )
    response = server.post(RESPONSES, input=QUESTION, reasoning={"effort": "high"})
    assert response["usage"]["input_tokens"] == high

    def types(**more):
        return [block["type"] for block in message_both_ways(claude, QUESTION, **more)["content"]]

    disabled = {"thinking": {"type": "disabled"}}
    counted = claude.messages.count_tokens(**request, **disabled)
    assert counted.input_tokens == prompt_tokens(chat_template_kwargs=off)
    assert types(thinking={"type": "enabled", "budget_tokens": 1024})[0] == "thinking"
    assert types(**disabled) == ["text", "tool_use"]
    reasons_anyway = {"chat_template_kwargs": {"enable_thinking": True}}
    assert types(**disabled, extra_body=reasons_anyway) == ["text", "tool_use"]


def test_tool_choice(server, claude):
    now = {"name": "now"}
    for choice in {"type": "any"}, {"type": "tool"} | now:
        choice |= {"disable_parallel_tool_use": True}
        tools = [MESSAGES_TOOL] * (choice["type"] == "tool") + [now | {"input_schema": {}}]
        message = message_both_ways(claude, RESULT, tools=tools, tool_choice=choice)
        assert message["content"][-1] == {"type": "tool_use", "name": "now", "input": {}}
    message = message_both_ways(claude, QUESTION, tool_choice={"type": "none"})
    assert message["stop_reason"] == "end_turn"

    named = {"type": "function"} | now
    for choice in named, {"type": "allowed_tools", "mode": "required", "tools": [named]}:
        request = {"tools": [RESPONSES_TOOL, named], "parallel_tool_calls": False}
        response = server.post(RESPONSES, input=QUESTION, tool_choice=choice, **request)
        assert (response["output"][-1]["name"], response["tool_choice"]) == ("now", choice)


@pytest.fixture
def paused(server):
    """Holds requests in the queue, and gives a function that calls the trainer's routes."""

    def control(route):
        assert (
            server.call(f"/trainer/{route}", b"", {"authorization": "Bearer millet"}).status == 200
        )

    control("pause")
    yield control
    control("resume")
    server.wait_until_idle()


def open_both(server, stream):
    bodies = {RESPONSES: {"input": QUESTION}, MESSAGES: {"messages": [ASKED]}}
    connections = [server.open(path, body | {"stream": stream}) for path, body in bodies.items()]
    eventually(lambda: server.metric("sequences_waiting") == 2, "both requests")
    return connections


@both_ways
def test_hanging_up_aborts(server, paused, stream):
    for connection in open_both(server, stream):
        connection.close()
    eventually(lambda: not server.metric("open_outputs"), "the aborts")
    assert server.metric("sequences_waiting") == 0


def test_an_aborted_answer_does_not_look_whole(server, paused):
    first, second = open_both(server, False)
    paused("abort_all")
    with closing(first), closing(second):
        response, message = (read(each.getresponse()).body for each in (first, second))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": None})
    assert message["stop_reason"] == "pause_turn"
