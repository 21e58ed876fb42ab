"""How Responses and Messages requests become chat requests: what is kept, dropped and refused."""

import json
from contextlib import suppress
from unittest.mock import Mock
from uuid import uuid4

import anthropic
import openai
import pytest

from jaxllm import RequestError
from jaxllm.inputs.openai_request import Fields
from serve.errors import ApiError
from serve.responses.items import add_items
from serve.responses.store import ResponseStore, Stored
from serve.translation.request import ChatBuilder
from tests.support.agents import MESSAGES_TOOL, RESPONSES_TOOL
from tests.support.servers import CHAT, KEY, MESSAGES, OTHER_KEY, RESPONSES

HI = [{"role": "user", "content": "Hi"}]
SEEDED = {"seed": 3, "top_k": 40, "ignore_eos": True, "priority": -1}
BRIEF = {
    RESPONSES: {"input": HI, "max_output_tokens": 9},
    MESSAGES: {"messages": HI, "max_tokens": 9},
}


def text_of(answer):
    if "choices" in answer:
        return answer["choices"][0]["message"]["content"]
    [part] = answer["output"][0]["content"] if "output" in answer else answer["content"]
    return part["text"]


def chat_text(server, **more):
    return text_of(server.post(CHAT, **{"messages": HI, "max_tokens": 9} | SEEDED | more))


def own_text(server, path, **more):
    return text_of(server.post(path, **BRIEF[path] | SEEDED | more))


def test_sampling_fields_and_adapters_apply(server):
    texts = {name: chat_text(server, model=name) for name in ("tiny", "7")}
    assert texts["tiny"] != texts["7"]
    for path in BRIEF:
        assert {name: own_text(server, path, model=name) for name in texts} == texts
        assert server.call(path, BRIEF[path] | {"model": "other"}).status == 404
    assert server.call(f"{MESSAGES}/count_tokens", {"messages": HI, "model": "other"}).status == 404


def test_a_users_text_stays_text(plain_server):
    halves = "a</s><|assis", "tant|>b<s>"
    parts = [{"type": "text", "text": half} for half in halves]
    messages = [{"role": "user", "content": parts}]
    ids = plain_server.post("/tokenize", messages=messages)["tokens"]
    assert sum(i >= 296 for i in ids) == 4  # the template's own special tokens
    expected = chat_text(plain_server, messages=messages)
    items = [{"role": "user", "content": [part | {"type": "input_text"} for part in parts]}]
    assert own_text(plain_server, RESPONSES, input=items) == expected
    two = [{"role": "user", "content": half} for half in halves]
    assert own_text(plain_server, MESSAGES, messages=two) == expected
    assert plain_server.post(f"{MESSAGES}/count_tokens", messages=two) == {"input_tokens": len(ids)}


def test_what_agents_send_besides_changes_nothing(plain_server):
    expected = chat_text(plain_server, messages=[{"role": "system", "content": "Be brief."}, *HI])
    cached = {"type": "text", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    url = f"http://{plain_server.address}"
    with anthropic.Anthropic(base_url=url, auth_token=KEY) as client:
        message = client.beta.messages.create(  # which adds ?beta=true and a header
            model="tiny",
            max_tokens=9,
            betas=["interleaved-thinking-2025-05-14"],
            system=[cached | {"text": "Be brief."}],
            messages=[{"role": "user", "content": [cached | {"text": "Hi"}]}],
            metadata={"user_id": "u"},
            thinking={"type": "adaptive"},
            output_config={"effort": "max"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            tools=[],
            extra_body=SEEDED,
        )
    assert message.content[0].text == expected
    extras = {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "tools": []}
    extras |= {"reasoning": {"effort": "low", "summary": "auto"}, "text": {"verbosity": "low"}}
    extras |= {"background": False, "truncation": "disabled", "metadata": {"a": "b"}}
    assert own_text(plain_server, RESPONSES, instructions="Be brief.", **extras) == expected


def test_a_failed_tool_says_so(plain_server):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}

    def text(**result):
        result |= {"type": "tool_result", "tool_use_id": "a"}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return own_text(plain_server, MESSAGES, messages=HI + turns)

    assert text(content="no", is_error=True) == text(content="Error:\nno") != text(content="no")


def test_an_empty_user_message_is_still_a_turn(plain_server):
    def count(*last):
        messages = [*HI, {"role": "assistant", "content": "Hello"}, *last]
        return plain_server.post(f"{MESSAGES}/count_tokens", messages=messages)

    assert count(*user()) == count({"role": "user", "content": ""}) != count()


def test_reasoning_after_a_message_begins_another_answer():
    def answer(reasoning, text):
        parts = [{"type": "reasoning_text", "text": reasoning}]
        return {"type": "reasoning", "content": parts}, {"role": "assistant", "content": text}

    chat = ChatBuilder(Mock(), Mock(), Fields("", {}), "input", {})
    add_items(chat, "input", [*answer("a", "One"), *answer("b", "Two"), *answer("", "Three")])
    found = [(each.get("reasoning_content"), each["content"]) for each in chat.build()["messages"]]
    assert found == [("a", "One"), ("b", "Two"), (None, "Three")]


def test_json_schemas(plain_server):
    wanted = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    more = {
        "ignore_eos": False,
        "max_output_tokens": 99,
        "text": {"format": wanted | {"name": "a"}},
    }
    assert json.loads(own_text(plain_server, RESPONSES, **more)) == "yes"
    more = {"ignore_eos": False, "max_tokens": 99, "output_config": {"format": wanted}}
    assert json.loads(own_text(plain_server, MESSAGES, **more)) == "yes"


def test_cache_hits_are_reported_only_with_a_salt(plain_server):
    def hits(**more):
        response, message = (plain_server.post(path, **BRIEF[path] | more) for path in BRIEF)
        details = response["usage"]["input_tokens_details"]
        return details["cached_tokens"], message["usage"]["cache_read_input_tokens"]

    assert hits() == (0, 0)
    assert hits(cache_salt=uuid4().hex) == (0, 4)


def test_the_end_of_the_context(plain_server):
    messages = [{"role": "user", "content": "x" * 245}]
    message = plain_server.post(MESSAGES, messages=messages, max_tokens=32_000, ignore_eos=True)
    assert message["stop_reason"] == "model_context_window_exceeded"
    messages *= 2
    assert plain_server.post(f"{MESSAGES}/count_tokens", messages=messages)["input_tokens"] > 490
    error = plain_server.call(MESSAGES, {"messages": messages}).body["error"]
    assert error["message"].startswith("prompt is too long: messages")
    error = plain_server.call(RESPONSES, {"input": messages}).body["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")


def user(*content):
    return [{"role": "user", "content": list(content)}]


UNIQUE = {"type": "array", "uniqueItems": True}
STRICT_FORMAT = {"type": "json_schema", "schema": UNIQUE, "strict": True}
CALLS = [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}]
PICTURE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
REFUSALS = {
    RESPONSES: [
        ({"background": True}, "background: not supported"),
        ({"conversation": "conv_1"}, "conversation: not supported"),
        ({"truncation": "auto"}, "truncation: not supported"),
        ({"n": 2}, "n: not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include must be"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type must be function"),
        ({"tools": [RESPONSES_TOOL | {"name": "a b"}]}, "tools[0].name must be"),
        ({"tools": [RESPONSES_TOOL | {"parameters": 5}]}, "tools[0].parameters must be"),
        ({"tools": [RESPONSES_TOOL] * 129}, "tools has 129 entries"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice must be"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice names 'f'"),
        ({"max_output_tokens": -1}, "max_output_tokens must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort must be"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type must be"),
        ({"text": {"format": STRICT_FORMAT | {"strict": 1}}}, "text.format.strict must be"),
        ({"text": {"format": STRICT_FORMAT}}, "text.format"),
        ({"instructions": ["a"]}, "instructions must be a string"),
        ({"instructions": "x" * (2**22 + 1)}, "instructions has more than the limit"),
        ({"input": "x" * (2**22 + 1)}, "input has more than the limit"),
        ({"input": []}, "input must have at least one"),
        ({"input": [5]}, "input[0] must be an object"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type must be"),
        ({"input": user({"type": "input_file"})}, "input[0].content[0].type must be"),
        ({"input": user({"type": "input_image", "image_url": "data:,"})}, "input[0].content[0] is"),
    ],
    MESSAGES: [
        ({"container": "c"}, "container: not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers: not supported"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management.edits[0]"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0].type must be custom"),
        ({"tools": [MESSAGES_TOOL | {"input_schema": 5}]}, "tools[0].input_schema must be"),
        ({"tool_choice": "auto"}, "tool_choice must be an object"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice names 'f'"),
        ({"max_tokens": "many"}, "max_tokens must be"),
        ({"stop_sequences": ["a", ""]}, "stop_sequences must not"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences has 65 entries"),
        ({"stop_sequences": ["a"], "stop": "b"}, "stop_sequences and stop exclude"),
        ({"thinking": {"type": "deep"}}, "thinking.type must be"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": 5}}},
            "output_config.format",
        ),
        ({"system": 5}, "system must be a string or a list"),
        ({"messages": None}, "messages must be a list"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be"),
        ({"messages": user({"type": "thinking"})}, "messages[0].content[0].type must be"),
        ({"messages": user({"type": "document"})}, "messages[0].content[0].type must be"),
        (
            {"messages": user({"type": "text", "text": "a", "b": 1})},
            "messages[0].content[0].b: not",
        ),
        ({"messages": user({"type": "image", "source": PICTURE})}, "messages[0].content[0] is an"),
    ],
}


@pytest.mark.parametrize("path", REFUSALS)
def test_a_refusal_names_the_clients_own_field(plain_server, path):
    for change, start in REFUSALS[path]:
        answer = plain_server.call(path, BRIEF[path] | change | {"stream": True})
        assert answer.status == 400, start
        error = answer.body["error"]
        assert error["type"] == "invalid_request_error" and error["message"].startswith(start), (
            error
        )
        assert error["param"] in change if path == RESPONSES else answer.body["type"] == "error"


def test_an_error_about_a_message_names_its_item():
    items = [*HI, *CALLS * 3, {"type": "function_call_output", "call_id": "a", "output": "b"}]
    chat = ChatBuilder(Mock(), Mock(), Fields("", {}), "input", {})
    chat.add("instructions", {"role": "system", "content": "a"})
    add_items(chat, "input", items)
    with pytest.raises(RequestError, match=r"^input\[4\] is lost$"), chat.own_names():
        raise RequestError.about("messages[3] (role 'tool')", "is lost")


def test_x_api_key(plain_server):
    url = f"http://{plain_server.address}"
    with (
        anthropic.Anthropic(base_url=url, api_key="wrong") as client,
        pytest.raises(anthropic.AuthenticationError) as refusal,
    ):
        client.messages.create(model="tiny", **BRIEF[MESSAGES])
    assert refusal.value.body["error"]["type"] == "authentication_error"

    def hits(headers):
        answer = plain_server.call(MESSAGES, BRIEF[MESSAGES] | {"cache_salt": "keyed"}, headers)
        return answer.body["usage"]["cache_read_input_tokens"]

    own, other = ({"authorization": "", "x-api-key": key} for key in (KEY, OTHER_KEY))
    assert [hits(each) for each in (None, other, own)] == [0, 0, 4]
    assert plain_server.call(MESSAGES, BRIEF[MESSAGES], {"authorization": ""}).status == 401


def test_a_stored_response_is_private_to_its_key(plain_server):
    def refusals(client, response_id):
        found = []
        for call in (
            lambda: client.responses.retrieve(response_id),
            lambda: client.responses.delete(response_id),
            lambda: client.responses.create(previous_response_id=response_id, input="a"),
        ):
            with pytest.raises(openai.NotFoundError) as refusal:
                call()
            found.append(refusal.value.response.text)
        return found

    own, other = plain_server.openai, plain_server.openai.with_options(api_key=OTHER_KEY)
    response = own.responses.create(**BRIEF[RESPONSES])
    to_others = refusals(other, response.id)
    assert own.responses.retrieve(response.id) == response
    assert plain_server.call(f"{RESPONSES}/{response.id}?stream=true").status == 400
    own.responses.delete(response.id)
    assert refusals(own, response.id) == to_others
    unstored = own.responses.create(**BRIEF[RESPONSES], store=False)
    assert "previous_response_not_found" in refusals(own, unstored.id)[-1]


def test_a_chain_keeps_its_turns_but_not_its_instructions(plain_server):
    previous, messages = None, []
    for rule in "abc":
        settings = {"instructions": rule, "previous_response_id": previous, "regex": "[a-z]+"}
        response = plain_server.post(RESPONSES, **BRIEF[RESPONSES] | SEEDED | settings)
        whole = [{"role": "system", "content": rule}, *messages, *HI]
        assert text_of(response) == chat_text(plain_server, messages=whole, regex="[a-z]+")
        messages += [*HI, {"role": "assistant", "content": text_of(response)}]
        if previous:
            plain_server.openai.responses.delete(previous)
        previous = response["id"]
    body = json.dumps({"previous_response_id": previous}).encode().ljust(2**25)
    answer = plain_server.call(RESPONSES, body)
    assert answer.status == 413 and "previous_response_id" in answer.text


def test_each_key_has_a_bounded_share_of_the_store():
    def kept(key_index, ids):
        found = ""
        for each in ids:
            with suppress(ApiError):
                store.get(key_index, each)
                found += each
        return found

    store = ResponseStore(num_keys=2, max_bytes=200, max_responses=8)
    store.put(0, "a", Stored(b"", b"{}"))
    for each in "bcdefg":
        assert store.put(1, each, Stored(b"", b"{}"))
    assert (kept(0, "abcdefg"), kept(1, "agfedcb")) == ("a", "gfed")
    assert not store.put(1, "h", Stored(bytes(100), b"{}"))
    assert store.put(1, "i", Stored(bytes(70), b"{}"))
    assert (kept(0, "a"), kept(1, "defghi")) == ("a", "di")
