"""Each family's format of calls and reasoning through a real server, streamed and not."""

import json

import jsonschema
import pytest

from jaxllm.inputs.chat import formats
from tests.serve.test_tools import BOTH, CITY, STRICT, ask, calls
from tests.support.chat_templates import HARMONY, XML_PARAMETERS
from tests.support.scripted_model import write_scripted_model
from tests.support.servers import SMALL_FLAGS, serving

ECHO = "{% if thinking %}on{% else %}{{ thinking }}{% endif %}"
ECHO += "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
JSON_CALLS = ['{"name": "weather", ', '"arguments": {"city": "Łódź', '"}}, ', '{"name": "now", ']
JSON_CALLS += ['"arguments": {}}']
QUOTE = '<|"|>'
DEEPSEEK = formats.TOOL_FORMATS["deepseek_v3"]
CALLS, (CALL, SEP, CALL_END), CALLS_END = DEEPSEEK.opener, DEEPSEEK.other_marks, DEEPSEEK.closer

# Each has the template's hints, its special tokens, and scripts. "A" reasons and calls both tools,
# "B" answers, and "C" is malformed. A token can occur only once, so a repeated mark is text.
FORMATS = {
    "gemma4": (
        f"<|tool_call> {QUOTE} <channel|>",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", QUOTE],
        [
            *("<|channel>", "thought", "\nSo\n", "<channel|>", "<|tool_call>", "call:weather"),
            *("{city:", QUOTE, f"Łódź{QUOTE}}}", "<tool_call|>", "<|tool_call>call:now{}<tool_"),
            "call|>",
        ],
        ["<|channel>thought\nSo<channel|>", "Yes"],
        ["<|tool_call>call:", f"weather{{city:{QUOTE}Oslo}}"],
    ),
    "granite3": (
        "<|start_of_role|> <|tool_call|> </think> <response></response>",
        ["<|tool_call|>"],
        ["<think>", "So</think>", "<|tool_call|>", "[", *JSON_CALLS, "]"],
        ["<think>So</think><resp", "onse>Yes</resp", "onse>"],
        ["<tool_call>[", "{name: weather}]"],
    ),
    "olmo3": (
        "<functions> <function_calls> environment <think>",
        ["<function_calls>", "</function_calls>"],
        [
            *("<think>", "So</think>", "<function_calls>", "weather(city=", '"Łódź")', "\nnow()"),
            "</function_calls>",
        ],
        ["<think>So</think>", "Yes"],
        ["<function_calls>weather", "(Oslo)"],
    ),
    "phi4": (
        "<|/tool|> </think>",
        ["<|tool_call|>", "<|/tool_call|>"],
        ["<think>", "So</think>", "<|tool_call|>", "[", *JSON_CALLS, "]", "<|/tool_call|>"],
        ["<think>So</think>", "Yes"],
        ["<|tool_call|>[", "weather]"],
    ),
    "qwen3_xml": (
        "<tool_call> <function= <parameter= </think>",
        ["<tool_call>", "</tool_call>"],
        [
            *("<think>", "So</think>", "<tool_call>", "\n<function=weather", ">\n<parameter=ci"),
            *("ty>\nŁódź\n</", "parameter>\n</function>\n", "</tool_call>", "\n<tool_call>\n<fun"),
            *("ction=now>\n</func", "tion>\n</tool_", "call>"),
        ],
        ["<think>So</think>", "Yes"],
        ["<tool_call>\n<function=weather>", "\n<parameter=city\nOslo"],
    ),
    "ministral3": (
        "[TOOL_CALLS] [ARGS] [/THINK]",
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        [
            *("[THINK]", "So", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]"),
            *('{"city": "Łódź"}', "[TOOL_CALLS]no", "w[ARGS]{", "}"),
        ],
        ["[THINK]So[/THINK]", "Yes"],
        ["[TOOL_CALLS]weather ", "(Oslo)"],
    ),
    "glm": (
        "<tool_call> <arg_key> </think>",
        ["<tool_call>", "</tool_call>", "<arg_key>", "<arg_value>"],
        [
            *("<think>", "So</think>", "<tool_call>", "weather\n", "<arg_key>", "city</arg_key>\n"),
            *("<arg_value>", "Łódź</arg_value>\n", "</tool_call>", "<tool_call>no", "w\n</tool_"),
            "call>",
        ],
        ["<think>So</think>", "Yes"],
        ["<tool_call>weather<arg_key>", "city<arg_value>Oslo"],
    ),
    "deepseek_v3": (
        f"{CALLS} ```json </think>",
        [CALLS, CALL, SEP, CALL_END, CALLS_END],
        [
            *("<think>", "So</think>", CALLS, CALL, "function", SEP, "weather\n```json\n"),
            *('{"city": "Łódź"}\n```', CALL_END, f"\n{CALL}function{SEP}now\n```"),
            *("json\n{", f"}}\n```{CALL_END}", CALLS_END),
        ],
        ["<think>So</think>", "Yes"],
        [f"{CALLS}{CALL}weather", "(Oslo)"],
    ),
    "deepseek_v31": (
        f"{CALLS} </think>",
        [CALLS, CALL, SEP, CALL_END, CALLS_END],
        [
            *("<think>", "So</think>", CALLS, CALL, "weather", SEP, '{"city": "Łódź"}', CALL_END),
            *(f"{CALL}now", f"{SEP}{{", f"}}{CALL_END}", CALLS_END),
        ],
        ["<think>So</think>", "Yes"],
        [f"{CALLS}{CALL}weather", "(Oslo)"],
    ),
    "functools": (  # chosen by the flag, and with Granite 3.2's reasoning
        "Here is my response:",
        [],
        [
            *("Here is my thought", " process: So\nHere is my", " response:\n", "functools["),
            *(*JSON_CALLS, "]"),
        ],
        ["Here is my thought process: So Here is my response: ", "Yes"],
        ["functools[0", "] is wrong"],
    ),
}


@pytest.mark.parametrize(
    "name", [n if n == "gemma4" else pytest.param(n, marks=pytest.mark.slow) for n in FORMATS]
)
def test_a_format_goes_through_the_server_and_back(name, tmp_path):
    hints, special, *pieces = FORMATS[name]
    scripts = dict(zip("ABC", pieces, strict=True))
    model, _ = write_scripted_model(tmp_path, scripts, f"{{# {hints} #}}{ECHO}", special=special)
    flags = ["--tool-format=functools"] if name == "functools" else []
    with serving(model, *SMALL_FLAGS, *flags) as server:
        choice = ask(server, "A")
        message = choice["message"]
        assert (calls(choice), choice["finish_reason"]) == (BOTH, "tool_calls")
        assert (message["reasoning_content"], message["content"]) == ("So", None)
        assert calls(ask(server, "A", parallel_tool_calls=False)) == BOTH[:1]
        answer = {"role": "assistant", "reasoning_content": "So", "content": "Yes"}
        assert ask(server, "B")["message"] == ask(server, "B", tools=None)["message"] == answer

        malformed = ask(server, "C")
        assert malformed["message"] == {"role": "assistant", "content": "".join(scripts["C"])}
        assert malformed["finish_reason"] == "stop"
        assert ask(server, "A", max_tokens=len(scripts["A"]) - 3)["finish_reason"] == "length"

        named = ask(server, "A", tools=STRICT, tool_choice=STRICT[0], max_tokens=999)
        [(tool, arguments)] = calls(named)
        jsonschema.validate(arguments, CITY)
        assert (tool, named["message"]["reasoning_content"]) == ("weather", "So")

        results = [{"role": "tool", "content": each} for each in ("Cold", "Noon")]
        history = [{"role": "user", "content": "A"}, message, *results]
        ids = server.post("/tokenize", messages=history, tools=STRICT)["tokens"]
        prompt = server.post("/detokenize", tokens=ids)["prompt"]
        first = next(
            piece for piece in scripts["A"] if "call" in piece.lower() or "functools" in piece
        )
        written = "".join(scripts["A"][scripts["A"].index(first) :])
        assert prompt.startswith(json.dumps(STRICT, ensure_ascii=False) + "A" + written)
        assert "Cold" in prompt and prompt.endswith("Noon")
        ids = server.post("/tokenize", messages=history[:1], reasoning_effort="none")["tokens"]
        assert server.post("/detokenize", tokens=ids)["prompt"] == "FalsenullA"


def test_xml_within_reasoning_that_the_prompt_opened(tmp_path):
    types = {"id": "string", "text": "string", "lines": "array", "force": "boolean"}
    schema = {"properties": {key: {"type": name} for key, name in types.items()}}
    tool = {"type": "function", "function": {"name": "edit", "parameters": schema}}
    arguments = {"id": "12", "text": "\n  {}\n", "lines": [1, 2], "force": True}
    call = ["<tool_call>", "\n<function=edit>\n<para", "meter=id>\n12\n</parameter>\n<parameter="]
    call += ["text>\n\n  {}\n", "\n</parameter>\n<parameter=lines>\n[1, 2]\n</param"]
    call += ["eter>\n<parameter=force>\nTrue", "\n</parameter>\n</function>\n", "</tool_call>"]
    added = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    model, _ = write_scripted_model(tmp_path, {"\n": ["So\n\n", *call]}, XML_PARAMETERS, added)
    with serving(model, *SMALL_FLAGS) as server:
        for tool_choice in "auto", "required", tool:
            choice = ask(server, "Hi", tools=[tool], tool_choice=tool_choice)
            message = choice["message"]
            assert (calls(choice), choice["finish_reason"]) == ([("edit", arguments)], "tool_calls")
            assert (message["reasoning_content"], message["content"]) == ("So", None)

        cut = ask(server, "Hi", tools=[tool], max_tokens=5)
        assert (calls(cut), cut["finish_reason"]) == ([], "length")
        assert cut["message"]["reasoning_content"] == "So\n\n" + "".join(call[:4])

        history = [{"role": "user", "content": "Hi"}, message, {"role": "tool", "content": "Done"}]
        ids = server.post("/tokenize", messages=history, tools=[tool])["tokens"]
        prompt = server.post("/detokenize", tokens=ids)["prompt"]
        assert prompt == f"edit<user>Hi<assistant>{''.join(call)}<tool>Done<think>\n"


def test_harmony(tmp_path):
    to_f, final = "<|channel|>commentary to=functions.f", "<|channel|>final<|message|>"
    thought = ["<|channel|>", "analysis", "<|message|>", "So", "<|end|>", "<|start|>", "assistant"]
    scripts = {
        "A": [*thought, f"{to_f} ", "<|constrain|>", 'json<|message|>{"a": 1}', "<|call|>", "More"],
        "B": ["<|channel|>analysis<|mess", "age|>Hm<|end|><|start|>assistant", final, "Yes"],
        "C": ["<|channel|>fin", "al **Yes**"],  # its header never ends
        "D": [to_f + '<|message|>{"a": <', "b>}"],
    }
    template = HARMONY + "{{ (messages | selectattr('role', 'eq', 'user') | list)[-1].content }}"
    model, _ = write_scripted_model(tmp_path, scripts, template, special=formats.HARMONY.marks)
    tools = [{"type": "function", "function": {"name": "f"}}]
    with serving(model, *SMALL_FLAGS) as server:
        call, answer, garbled, invalid = (ask(server, name, tools=tools) for name in scripts)
        message = call["message"]
        assert (calls(call), call["finish_reason"]) == ([("f", {"a": 1})], "tool_calls")
        assert (message["reasoning_content"], message["content"]) == ("So", None)
        assert answer["message"] == {
            "role": "assistant",
            "reasoning_content": "Hm",
            "content": "Yes",
        }
        assert garbled["message"] == {"role": "assistant", "content": "**Yes**"}
        assert invalid["message"]["tool_calls"][0]["function"]["arguments"] == '{"a": <b>}'
        assert invalid["finish_reason"] == "stop"
        cut = ask(server, "A", tools=tools, max_tokens=8)
        assert (calls(cut), cut["finish_reason"]) == ([], "length")

        result = {"role": "tool", "content": "5", "tool_call_id": message["tool_calls"][0]["id"]}
        history = [{"role": "user", "content": "A"}, message, result]
        ids = server.post("/tokenize", messages=history, tools=tools)["tokens"]
        written = (
            "".join(thought) + ' to=functions.f<|message|>{"a": 1}<|call|><|start|>f<|message|>5'
        )
        assert written in server.post("/detokenize", tokens=ids)["prompt"]
