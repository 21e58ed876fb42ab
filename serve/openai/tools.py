"""A chat request's tools, and how it wants them used."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxllm.frontend.grammar import lenient
from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError
from serve.limits import MAX_TOOLS, check_count
from serve.openai.dialect import PLAIN_JSON, TOOL_FORMATS, TOOL_NAME, Dialect, ToolFormat
from serve.openai.fields import Fields

_check = Checks(RequestError)
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    schema: str  # of its arguments
    is_strict: bool


@dataclass(frozen=True)
class ToolUse:
    shown: list[Any]  # for the template
    allowed: tuple[Tool, ...]
    format: ToolFormat
    is_required: bool
    is_single: bool


def read_tool_use(body: Fields, dialect: Dialect) -> ToolUse | None:
    shown, choice = body.take("tools", []), body.take("tool_choice", "auto")
    is_single = not body.flag("parallel_tool_calls", True)
    if not isinstance(shown, list):
        _check.refuse("tools", "a list", shown)
    check_count("tools", shown, MAX_TOOLS)
    tools = {tool.name: tool for tool in map(_tool, range(len(shown)), shown)}
    if len(tools) < len(shown):
        raise RequestError("tools: two of them have the same name")
    if isinstance(choice, dict):
        with Fields("tool_choice", choice) as named:
            named.choice("type", ("function",))
            with named.nested("function") as function:
                name = function.text("name")
        if name not in tools:
            raise RequestError(f"tool_choice names {name!r:.200}, which is not among the tools")
        tools, choice, is_single = {name: tools[name]}, "required", True
    is_required = _check.choice("tool_choice", choice, ("auto", "none", "required")) == "required"
    if is_required and not tools:
        raise RequestError("tool_choice is required, but there are no tools")
    if choice == "none" or not tools:
        return None
    if not is_required and dialect.shows_tools and not dialect.tools:
        raise RequestError(
            f"tools: this model's chat template asks for calls in none of {', '.join(TOOL_FORMATS)}"
            '; tool_choice "required" or a named tool still works'
        )
    tool_format = dialect.tools or PLAIN_JSON
    return ToolUse(shown, tuple(tools.values()), tool_format, is_required, is_single)


def _tool(index: int, given: object) -> Tool:
    path = f"tools[{index}]"
    with Fields(path, given) as tool:
        tool.choice("type", ("function",))
        tool.drop("cache_control")
        function = tool.nested("function")  # the template is shown whatever else it holds
    name, is_strict = function.text("name"), function.flag("strict")
    if not TOOL_NAME.fullmatch(name):
        _check.refuse(f"{path}.function.name", "up to 128 letters, digits and _.:-", name)
    schema = function.take("parameters", {})
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        _check.refuse(f"{path}.function.parameters", "the schema of an object", schema)
    schema = {"type": "object"} | (schema or _NO_ARGUMENTS)
    return Tool(name, json.dumps(schema if is_strict else lenient(schema)), is_strict)
