"""A scripted model for agents' conversations, and its tool in each protocol."""

from tests.support.scripted_model import write_scripted_model

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Gives a city's weather."}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": CITY}}
RESPONSES_TOOL = {"type": "function", **WEATHER, "parameters": CITY}
MESSAGES_TOOL = WEATHER | {"input_schema": CITY}

# The last character of the last message chooses the script.
QUESTION, RESULT, AROUND, BROKEN = "Is it cold?", "It is 5 C", "Talk around it;", "Break it!"
THOUGHT, PREAMBLE, ANSWER = "Let me see.", "Asking.", "It is 5 < 6 degrees in Łódź."
_SCRIPTS = {
    "?": [
        *("<think>", "\nLet me", " see.\n", "</think>", "\n\n", "Asking.", "<tool_call>"),
        *('\n{"name": "', "weather", '", "arguments": ', '{"ci', 'ty": "Łódź', '"}', "}\n"),
        "</tool_call>",
    ],
    "C": ["It is", " 5 < 6", " degrees", " in Łódź."],
    ";": ['One.<tool_call>{"name": "weather", "arguments": {}}</tool_call>', "Two."],
    "!": ['<tool_call>{"name": "weather", "arguments": {"city": ', "Oslo}}</tool_call>"],
}
_TEMPLATE = (
    "{# <tool_call> #}{{ tools | tojson if tools }}{{ reasoning_effort }}{% for m in messages %}"
    "</s>{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.tool_call_id }}{{ m.content }}"
    "{% endfor %}{{ '</think>' if enable_thinking is false }}"
)


def write_agent_model(folder):
    """Its prompt shows all of a conversation."""
    added = "<think>", "</think>", "<tool_call>", "</tool_call>"
    return write_scripted_model(folder, _SCRIPTS, _TEMPLATE, added)[0]


def without_ids(value):
    """Leaves out what differs between two answers to one request."""
    if isinstance(value, dict):
        fleeting = "id", "call_id", "created_at", "completed_at"
        return {key: without_ids(item) for key, item in value.items() if key not in fleeting}
    return list(map(without_ids, value)) if isinstance(value, list) else value
