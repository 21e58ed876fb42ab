"""Tool calls and reasoning through a real server, from models that write a script."""

import json
from contextlib import ExitStack
from dataclasses import asdict

import jsonschema
import pytest

from jaxllm import LLM, SamplingParams
from tests.support.scripted_model import write_scripted_model
from tests.support.servers import CHAT, SMALL_FLAGS, both_ways, serving

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Łódź"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
BOTH = [("weather", {"city": "Łódź"}), ("now", {})]
THOUGHT = ["<think>", "\nLet me", " see.\n", "</think>", "\n\n"]
PLAIN = ["It is", " 5 < 6", " degrees."]

# The scripts for "A" call both tools, those for "B" none, and those for "C" name a wrong city.
# The one for "D" calls a tool and stops, without ever ending its reasoning.
FAMILIES = {
    "hermes": {
        "hint": "<tool_call> </think> enable_thinking",
        "added": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        "scripts": {
            "A": [
                *THOUGHT,
                *(
                    "<tool_call>",
                    '\n{"name": "',
                    "weather",
                    '", "arguments": ',
                    '{"ci',
                    'ty": "Łódź',
                ),
                *(
                    '"}',
                    "}\n",
                    "</tool_call>",
                    "\n<tool",
                    '_call>\n{"name": "now", ',
                    '"arguments"',
                ),
                *(": {}}\n</", "tool_call>"),
            ],
            "B": PLAIN,
            "C": ['<tool_call>\n{"name": "weather", "arguments": {"city": "', 'Rome"}}'],
            "D": ["<think>\nAsk.\n<tool", '_call>{"name": "now", "arguments": {}}</tool_call>'],
        },
    },
    "llama3": {
        "hint": "<|start_header_id|> ipython",
        "special": ["<|python_tag|>"],
        "scripts": {
            "A": [
                *("<|python_tag|>", '{"name": "', "weather", '", "parameters": ', '{"city": "Łódź'),
                *('"}', "}; ", '{"name": "now", ', '"parameters": {}}'),
            ],
            "B": PLAIN,
            "C": ['{"name": "weather", "parameters": {"city": "', 'Rome"}}'],
        },
    },
    "mistral": {
        "hint": "[TOOL_CALLS]",
        "special": ["[TOOL_CALLS]"],
        "scripts": {
            "A": [
                *("[TOOL_CALLS]", ' [{"name": "', "weather", '", "arguments": ', '{"city": "Łódź'),
                *('"}', "}, ", '{"name": "now", ', '"arguments": {}, "id": "a1b2c3d4e"}]'),
            ],
            "B": PLAIN,
            "C": ['[TOOL_CALLS][{"name": "weather", "arguments": {"city": "', 'Rome"}}]'],
        },
    },
}


def write_family(folder, family):
    spec = dict(FAMILIES[family])
    template = f"{{# {spec.pop('hint')} #}}" + "{{ tools | tojson }}{{ messages[-1].content }}"
    return write_scripted_model(folder, **spec, template=template)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Each server is started when it is first wanted. Its heads are right `depth` tokens ahead."""
    servers = {}

    def get(family, depth=0):
        if (family, depth) not in servers:
            model, heads = write_family(tmp_path_factory.mktemp(family), family)
            flags = [f"--medusa={heads}", f"--medusa-choices={[[0] * depth]}"] if depth else []
            servers[family, depth] = stack.enter_context(serving(model, *SMALL_FLAGS, *flags))
        return servers[family, depth]

    with ExitStack() as stack:
        yield get


def ask(server, script, role="user", **more):
    request = {"messages": [{"role": role, "content": script}], "tools": TOOLS, "max_tokens": 200}
    return both_ways(server, CHAT, **request | more)["choices"][0]


def calls(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


SERVERS = [("hermes", 0), ("hermes", 5)] + [
    pytest.param(*server, marks=pytest.mark.slow)
    for server in [("hermes", 2), ("llama3", 3), ("mistral", 4)]
]


@pytest.mark.parametrize(("family", "depth"), SERVERS)
def test_free_calls(start, family, depth):
    server = start(family, depth)
    choice = ask(server, "A")
    assert (calls(choice), choice["finish_reason"]) == (BOTH, "tool_calls")
    assert choice["message"]["content"] is None
    assert choice["message"].get("reasoning_content") == (
        "Let me see." if family == "hermes" else None
    )
    ids = {call["id"] for call in choice["message"]["tool_calls"]}
    assert len(ids) == 2 and all((len(each) == 9) == (family == "mistral") for each in ids)
    accepted = server.metric("accepted_tokens_total") / server.metric("generated_tokens_total")
    assert accepted > 0.5 if depth else accepted == 0

    request = {"model": "tiny", "messages": [{"role": "user", "content": "A"}], "tools": TOOLS}
    with server.openai.chat.completions.stream(**request) as stream:
        [streamed] = stream.get_final_completion().choices
    assert calls(streamed.model_dump()) == BOTH

    choice = ask(server, "B")
    assert choice["message"] == {"role": "assistant", "content": "It is 5 < 6 degrees."}
    assert choice["finish_reason"] == "stop"
    assert calls(ask(server, "A", parallel_tool_calls=False)) == BOTH[:1]
    assert calls(ask(server, "A", tool_choice="none")) == []
    for max_tokens in range(1, 10):
        assert ask(server, "A", max_tokens=max_tokens)["finish_reason"] == "length"


@pytest.mark.parametrize(("family", "depth"), SERVERS)
def test_enforced_calls(start, family, depth):
    server = start(family, depth)
    # Away from its script, the model would like to end, and otherwise writes at random.
    for seed in range(4):
        choice = ask(server, "B", tool_choice="required", seed=seed, temperature=1, max_tokens=999)
        assert calls(choice) and choice["finish_reason"] == "tool_calls"
        for name, arguments in calls(choice):
            jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})
    named = {"type": "function", "function": {"name": "now"}}
    choice = ask(server, "A", tool_choice=named)
    assert (calls(choice), choice["message"]["content"]) == (BOTH[1:], None)
    assert choice["message"].get("reasoning_content") == (
        "Let me see." if family == "hermes" else None
    )

    assert calls(ask(server, "C")) == [("weather", {"city": "Rome"})]
    assert all(
        arguments != {"city": "Rome"} for _, arguments in calls(ask(server, "C", tools=STRICT))
    )
    assert calls(ask(server, "A", tools=STRICT, parallel_tool_calls=False)) == BOTH[:1]
    assert ask(server, "B", tools=STRICT)["message"]["content"] == "It is 5 < 6 degrees."


@pytest.mark.parametrize("depth", [0, 5])
def test_a_format_binds_the_answer_and_not_the_reasoning(start, depth):
    server = start("hermes", depth)
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    message = ask(server, "A", tools=None, response_format=wanted)["message"]
    assert message["reasoning_content"] == "Let me see."
    jsonschema.validate(json.loads(message["content"]), CITY)
    assert calls(ask(server, "A", response_format=wanted, parallel_tool_calls=False)) == BOTH[:1]
    for field, value in ("regex", "yes"), ("choice", ["yes"]), ("grammar", 'start: "yes"'):
        message = ask(server, "A", tools=None, **{field: value})["message"]
        assert (message["reasoning_content"], message["content"]) == ("Let me see.", "yes")

    # This template lets a system message write the marks that some templates do.
    for more in {}, {"regex": "yes"}:
        message = ask(server, "<think>", "system", tools=None, **more)["message"]
        assert message["reasoning_content"] == "Let me see."
    message = ask(server, "</think>", "system", tools=None, regex="<think>no")["message"]
    assert message == {"role": "assistant", "content": "<think>no"}


def test_a_call_within_reasoning_is_made(start):
    choice = ask(start("hermes"), "D")
    assert (calls(choice), choice["finish_reason"]) == (BOTH[1:], "tool_calls")
    assert choice["message"]["reasoning_content"] == "Ask."


def test_only_allowed_tools_are_called(start):
    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}

    server = start("hermes")
    for mode in "auto", "required":
        choice = ask(server, "A", tool_choice=allowed(mode), parallel_tool_calls=False)
        assert calls(choice) == BOTH[1:]
    assert ask(server, "B", tool_choice=allowed("auto"))["message"]["content"] == "".join(PLAIN)
    request = {"messages": [{"role": "user", "content": "A"}], "tools": TOOLS}
    narrowed = server.post("/tokenize", **request, tool_choice=allowed("auto"))
    assert narrowed == server.post("/tokenize", **request)  # so the prefix cache still hits


@pytest.mark.parametrize("family", ["hermes", pytest.param("mistral", marks=pytest.mark.slow)])
def test_python_gets_the_calls_too(family, tmp_path):
    def chat(script, **more):
        return llm.chat([{"role": "user", "content": script}], tools=TOOLS, **more)[0].outputs[0]

    with LLM(write_family(tmp_path, family)[0], max_num_batched_tokens=16, max_num_seqs=4) as llm:
        whole = chat("A")
        assert (calls({"message": asdict(whole)}), whole.content) == (BOTH, "")
        assert whole.reasoning_content == ("Let me see." if family == "hermes" else "")
        assert whole.text == "".join(FAMILIES[family]["scripts"]["A"]).removeprefix("[TOOL_CALLS]")
        stream = llm.stream_chat([{"role": "user", "content": "A"}], tools=TOOLS)
        pieces = [delta.outputs[0] for delta in stream]
        assert calls({"message": asdict(pieces[-1])}) == BOTH
        assert not any(piece.tool_calls for piece in pieces[:-1])
        for name in "text", "content", "reasoning_content":
            assert "".join(getattr(piece, name) for piece in pieces) == getattr(whole, name)

        assert (chat("B").content, chat("B").tool_calls) == ("".join(PLAIN), [])
        assert calls({"message": asdict(chat("B", tool_choice=TOOLS[1]))}) == BOTH[1:]
        [bound] = llm.chat([{"role": "user", "content": "A"}], SamplingParams(regex="<think>no"))
        assert bound.outputs[0].text == bound.outputs[0].content == "<think>no"


def test_python_and_the_server_build_one_prompt(plain_server, llm):
    call = {"id": "call_1", "function": {"name": "now", "arguments": "{}"}}
    messages = [{"role": "Developer", "content": "a</s>"}, {"role": "user", "content": "b"}]
    messages += [
        {"role": "assistant", "tool_calls": [call] * 2},
        {"role": "ipython", "content": ""},
    ]
    ids = plain_server.post("/tokenize", messages=messages, tools=TOOLS[1:])["tokens"]
    [result] = llm.chat(messages, SamplingParams(max_tokens=0), tools=TOOLS[1:])
    assert result.prompt_token_ids == ids
    assert result.prompt.count('{"name": "now", "parameters": {}}') == 2


def test_a_model_without_a_format_can_still_be_made_to_call(plain_server):
    messages = [{"role": "user", "content": "Hi"}]
    answer = plain_server.call(CHAT, {"messages": messages, "tools": TOOLS[1:]})
    assert (answer.status, answer.body["error"]["param"]) == (400, "tools")
    request = {"messages": messages, "tools": TOOLS[1:], "tool_choice": "required", "seed": 0}
    assert calls(both_ways(plain_server, CHAT, **request)["choices"][0]) == BOTH[1:]


def test_only_a_strict_tool_must_be_enforceable(start):
    unique = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    function = {"name": "f", "parameters": CITY | {"properties": {"city": unique}}}
    request = {"messages": [{"role": "user", "content": "B"}], "tool_choice": "required"}
    for strict, status in (False, 200), (True, 400):
        tools = [{"type": "function", "function": function | {"strict": strict}}]
        answer = start("llama3", 3).call(CHAT, request | {"tools": tools})
        assert answer.status == status
    assert answer.body["error"]["param"] == "tools" and "uniqueItems" in answer.text
