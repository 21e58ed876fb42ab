"""Reads a checkpoint's JSON files."""

import json
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.weights.formats.git_lfs import refuse_pointer


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := parse_json(path), dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {reprlib.repr(content)}")
    return content


def parse_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())  # from bytes, a byte-order mark is understood
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except json.JSONDecodeError as error:
        refuse_pointer(path)
        rest = error.doc[error.pos :].partition("\n")[0]
        found = f"at {rest[:40]!r}" if error.doc.strip() else "it is empty"
        raise CheckpointError(
            f"{path} is not readable as JSON: {error.msg} (line {error.lineno}, {found})"
        ) from error
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not readable as JSON: {error}") from error


@dataclass(frozen=True)
class ConfigSection:
    """One object of a config file. Errors give a setting's whole path, and null means unset."""

    raw: dict[str, Any]
    prefix: str

    @property
    def check(self) -> Checks:
        return Checks(CheckpointError, self.prefix)

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.raw.get(name) is None else self.raw[name]

    def section(self, name: str) -> "ConfigSection":
        if not isinstance(raw := self.get(name, {}), dict):
            self.check.refuse(name, "an object", raw)
        return ConfigSection(raw, f"{self.prefix}{name}.")

    def with_defaults(self, **defaults: Any) -> "ConfigSection":
        return ConfigSection(defaults | self.raw, self.prefix)

    def with_values(self, **values: Any) -> "ConfigSection":
        return ConfigSection(self.raw | values, self.prefix)

    def positive(self, name: str) -> float:
        return self.check.positive(name, self.get(name))

    def size(self, name: str, default: int | None = None) -> int:
        return self.check.integer(name, self.get(name, default), 1)

    def flag(self, name: str) -> bool:
        return self.check.flag(name, self.get(name, False))

    def among(self, name: str, *choices: Any, default: Any = None) -> Any:
        value = self.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            shown = ", ".join(str(choice) for choice in choices if choice is not None)
            raise CheckpointError(
                f"{self.prefix}{name}={reprlib.repr(self.get(name))} is not supported; "
                f"these are: {shown}"
            )
        return value

    def forbid(self, *names: str) -> None:
        for name in names:
            if value := self.get(name):
                raise CheckpointError(f"{self.prefix}{name}={reprlib.repr(value)} is not supported")

    def group_size(self, default: int) -> int:
        """Reads `group_size`. For a single group, files write -1 and `Scheme` has 0."""
        size = self.get("group_size", default)
        return 0 if size == -1 else self.check.integer("group_size", size, 1, 2**30)

    def block(self, name: str) -> tuple[int, int]:
        """Reads a block's size as rows and columns."""
        sizes = self.get(name)
        if isinstance(sizes, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", sizes):
            sizes = [int(size) for size in sizes.split("x")]
        if not isinstance(sizes, list) or len(sizes) != 2:
            self.check.refuse(name, "two sizes", sizes)
        rows, columns = (self.check.integer(name, size, 1, 2**30) for size in sizes)
        return rows, columns

    def pattern(self, name: str, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error:
            self.check.refuse(name, "a regular expression", pattern)
        return pattern
