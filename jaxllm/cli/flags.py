"""Makes a flag of each field of `EngineOptions` and `SamplingParams`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args, get_origin

import typer

from jaxllm.types.options import EngineOptions
from jaxllm.types.params import SamplingParams

type Given = dict[str, Any]  # the flags that the user gave, by field name
type Command = Callable[..., None]

Model = Annotated[str, typer.Argument(help="Hub id or folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_GROUPS: dict[str, Any] = {"sampling": SamplingParams, "engine": EngineOptions}


def with_settings(command: Command) -> Command:
    """Replace the command's parameters `sampling` and `engine` with one flag for each field."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for group, settings in _GROUPS.items():
            values = {
                field.name: arguments.pop(field.name) for field in dataclasses.fields(settings)
            }
            arguments[group] = {name: v for name, v in values.items() if v not in (None, [])}
            settings(**arguments[group])  # a bad value is refused before the model loads
        command(**arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name not in _GROUPS]
    flags = [
        _flag(field, group)
        for group, settings in _GROUPS.items()
        for field in dataclasses.fields(settings)
    ]
    wrapper.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    return wrapper


def _flag(field: dataclasses.Field[Any], group: str) -> inspect.Parameter:
    choices = get_args(field.type) or (field.type,)
    lists = [list[get_args(c)[0]] for c in choices if get_origin(c) is Sequence]  # type: ignore[misc]
    kind: Any = (lists or choices)[0]
    option = typer.Option(
        help=field.metadata["help"] + (" May be repeated." if lists else ""),
        rich_help_panel=group.capitalize(),
        show_default=group == "engine" and field.default is not None and str(field.default),
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
