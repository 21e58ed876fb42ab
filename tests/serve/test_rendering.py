"""The `/render` routes give a router the tokens that the engine would get."""

import pytest

from tests.support.servers import CHAT, COMPLETIONS, RESPONSES

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
WITH_TOOLS = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"}


def engines_tokens(server, path, **body):
    choices = server.post(path, **body, max_tokens=1, return_token_ids=True)["choices"]
    return [{"token_ids": choice["prompt_token_ids"]} for choice in choices]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "Once upon"},
        {"prompt": ["One", [5, 6]], "add_special_tokens": False},
        {"prompt": "Once upon", "truncate_prompt_tokens": 3},
    ],
)
def test_a_completion(body, server):
    rendered = server.post(f"{COMPLETIONS}/render", **body)
    assert rendered == engines_tokens(server, COMPLETIONS, **body)


@pytest.mark.parametrize("more", [{}, WITH_TOOLS, {"truncate_prompt_tokens": 3}])
def test_a_chat(more, server):
    steps = server.metric("steps_total")
    rendered = server.post(f"{CHAT}/render", messages=HI, stream=True, **more)
    assert server.metric("steps_total") == steps
    assert [rendered] == engines_tokens(server, CHAT, messages=HI, **more)


def test_a_response_has_the_tokens_of_its_chat(server):
    tools = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"}
    rendered = server.post(f"{RESPONSES}/render", instructions="Be brief.", input="Hi", **tools)
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    assert [rendered] == engines_tokens(server, CHAT, messages=messages, **WITH_TOOLS)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (COMPLETIONS, {"prompt": [5, 320]}, "prompt"),
        (COMPLETIONS, {"prompt": [5, "a"]}, "prompt"),
        (CHAT, {"messages": HI, "colour": 1}, "colour"),
        (RESPONSES, {"input": "Hi " * 999}, "input"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_refusals_name_the_field(path, body, named, server):
    answer = server.call(f"{path}/render", body)
    assert (answer.status, answer.body["error"]["param"]) == (400, named)
    assert server.call(f"{path}/render", body, {"authorization": ""}).status == 401
