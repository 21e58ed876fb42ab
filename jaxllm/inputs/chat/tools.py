"""A chat's tools, and how its request wants them used."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.inputs.chat.formats import TOOL_NAME
from jaxllm.sampling.grammar.compiler import lenient
from jaxllm.tokenizer.files import import_from_transformers

_check = Checks(RequestError)
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    schema: str  # of its arguments
    is_strict: bool


@dataclass(frozen=True)
class ToolUse:
    shown: list[dict[str, Any]]  # for the template
    allowed: tuple[Tool, ...]
    is_required: bool = False
    is_single: bool = False

    @property
    def is_enforced(self) -> bool:
        """Whether only a grammar can keep the request's promise."""
        is_narrowed = len(self.allowed) < len(self.shown)
        return self.is_required or is_narrowed or any(tool.is_strict for tool in self.allowed)


def read_tool_use(tools: object, choice: object = None, parallel: object = None) -> ToolUse | None:
    """Reads OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. Returns `None` if the model
    is to see no tools."""
    is_single = parallel is not None and not _check.flag("parallel_tool_calls", parallel)
    if not isinstance(tools, list | tuple | None):
        _check.refuse("tools", "a list", tools)
    shown = [_definition(f"tools[{at}]", tool) for at, tool in enumerate(tools or ())]
    by_name = {tool.name: tool for tool in map(_tool, range(len(shown)), shown)}
    if len(by_name) < len(shown):
        raise RequestError.about("tools:", "two of them have the same name")
    names = list(by_name)
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(listed)}}:
            names = [_chosen_name(each, by_name) for each in listed]
            choice = _check.choice("tool_choice.allowed_tools.mode", mode, ("auto", "required"))
        case {"type": "allowed_tools"}:
            _check.refuse("tool_choice.allowed_tools", "an object with a mode and tools", choice)
        case {}:
            names, choice, is_single = [_chosen_name(choice, by_name)], "required", True
        case None:
            choice = "auto"
    is_required = _check.choice("tool_choice", choice, ("auto", "none", "required")) == "required"
    if is_required and not names:
        raise RequestError.about("tool_choice", "is required, but there are no tools")
    if choice == "none" or not names:
        return None
    return ToolUse(
        shown, tuple(map(by_name.__getitem__, dict.fromkeys(names))), is_required, is_single
    )


def function_of(tool: Mapping[str, Any]) -> Any:
    """Returns a tool's function. A tool may be its function alone, as `transformers` allows."""
    return tool.get("function", tool)


def _definition(path: str, given: object) -> dict[str, Any]:
    if callable(given):
        describe = import_from_transformers("get_json_schema", "transformers.utils")
        try:
            given = describe(given)
        except Exception as error:  # its errors have no common base
            raise RequestError.about(path, f"cannot be described: {error}") from error
    if not isinstance(given, Mapping):
        _check.refuse(path, "a dict with a type and a function", given)
    _check.choice(f"{path}.type", given.get("type", "function"), ("function",))
    return dict(given)


def _tool(index: int, given: Mapping[str, Any]) -> Tool:
    path, function = f"tools[{index}].function", function_of(given)
    if not isinstance(function, Mapping):
        _check.refuse(path, "a dict with a name", function)
    name, strict, schema = map(function.get, ("name", "strict", "parameters"))
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
        _check.refuse(f"{path}.name", "up to 128 letters, digits and _.:-", name)
    is_strict = strict is not None and _check.flag(f"{path}.strict", strict)
    if schema is not None and (
        not isinstance(schema, dict) or schema.get("type", "object") != "object"
    ):
        _check.refuse(f"{path}.parameters", "the schema of an object", schema)
    schema = {"type": "object"} | (schema or _NO_ARGUMENTS)
    try:
        return Tool(name, json.dumps(schema if is_strict else lenient(schema)), is_strict)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError.about(f"{path}.parameters", f"is not JSON: {error}") from error


def _chosen_name(choice: object, known: Mapping[str, Tool]) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}} if name in known:
            return name
        case {"type": "function", "function": {"name": str(name)}}:
            raise RequestError.about(
                "tool_choice", f"names {name[:200]!r}, which is not among the tools"
            )
    wanted = 'a tool as {"type": "function", "function": {"name": ...}}'
    return _check.refuse("tool_choice", wanted, choice)
