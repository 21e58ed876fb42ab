"""Declares the fields of the settings classes, and has pydantic validate them.

The classes are plain dataclasses, so users can replace, pickle and subclass them as usual.
"""

import json
import os
from collections.abc import Callable
from dataclasses import field, fields
from functools import cache
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, GetPydanticSchema, TypeAdapter

from jaxllm.checks import Checks

_STRICT = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
# What a value must be, by the type of pydantic's error.
_REQUIREMENTS = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "string_type": "a string",
    "string_unicode": "valid Unicode",
    "too_short": "a list of at least one entry",
    "literal_error": "one of {expected}",
    "value_error": "{error}",
}


def setting[T](default: T, description: str, flag_type: object = None, **bounds: float) -> T:
    """Declares a field that is also a command-line flag, of `flag_type` if not of its own type.

    `bounds` are pydantic's `gt`, `ge` and `le`.
    """
    metadata = {"help": description, "flag_type": flag_type, "bounds": bounds}
    return field(default=default, metadata=metadata)


def converted(convert: Callable[[Any], object], stored_type: Any = Any) -> GetPydanticSchema:
    """Annotates a type whose values go through `convert`, and must then be a `stored_type`.

    `convert` refuses a value with a `ValueError` that says what is allowed, such as "a list".
    """
    annotation = Annotated[stored_type, BeforeValidator(convert)]
    return GetPydanticSchema(lambda _, handler: handler(annotation))


def one_of(*choices: str) -> GetPydanticSchema:
    """Annotates a `str`. With a `Literal`, type checkers would refuse users' own variables."""
    return GetPydanticSchema(lambda _, handler: handler(Literal[choices]))


def as_schema_text(schema: Any) -> str:
    """Takes a JSON schema as text, as parsed JSON or as a Pydantic model."""
    try:
        if hasattr(schema, "model_json_schema"):  # a Pydantic model, whose defaults may be infinite
            schema = json.loads(json.dumps(schema.model_json_schema()), parse_constant=str)
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(parsed, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"JSON ({error!s:.200})") from None
    if not isinstance(parsed, dict | bool):
        raise ValueError("a JSON object")
    return text


def from_numpy(value: Any) -> object:
    """Converts a NumPy scalar to Python's own, which strict validation requires."""
    is_scalar = isinstance(value, (np.generic, np.ndarray)) and not value.ndim
    return value.item() if is_scalar else value


def _path_text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise ValueError("a name or a path")
    return text


AS_PATH = converted(_path_text)
Text = Annotated[str, Field(min_length=0)]  # any constraint makes pydantic refuse lone surrogates


def validate_fields(declaring_class: type, settings: object, check: Checks) -> None:
    """Replaces the fields of `settings` with validated copies, or refuses the first bad one."""
    given = {name: from_numpy(value) for name, value in vars(settings).items()}
    try:
        vars(settings).update(_adapter(declaring_class).validate_python(given))
        return
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False)[0]
    name, *inner = first["loc"]
    indices = "".join(f"[{step}]" for step in inner if isinstance(step, int))
    requirement = _REQUIREMENTS.get(first["type"], "valid").format_map(first.get("ctx", {}))
    if first["type"] == "literal_error":
        requirement = requirement.replace("'", "")
    path = f"{name}: each key" if "[key]" in inner else f"{name}{indices}"
    check.refuse(path, requirement, first["input"])


@cache
def _adapter(declaring_class: Any) -> TypeAdapter[Any]:
    annotations = {
        each.name: Annotated[each.type, Field(**each.metadata.get("bounds", {}))]
        for each in fields(declaring_class)
    }
    return TypeAdapter(pydantic.with_config(_STRICT)(TypedDict("Fields", annotations)))  # type: ignore[operator]
