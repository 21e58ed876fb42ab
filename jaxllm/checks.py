"""Checks single values, such as those of checkpoints and messages. Each check returns the value as
a plain Python type, or raises an error that names the field. Settings classes use `fields`."""

import os
import reprlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from jaxllm.errors import RequestError


class _ShortRepr(reprlib.Repr):
    """Shows the start of a value, with little work however large the value is."""

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        return super().repr_dict(dict(islice(x.items(), self.maxdict + 1)), level)  # which sorts

    def repr_int(self, x: int, level: int) -> str:
        is_huge = x.bit_length() > 4096  # Python will not print it
        return "so large a number" if is_huge else super().repr_int(x, level)


@dataclass(frozen=True)
class Checks:
    error: type[ValueError]
    prefix: str = ""

    def refuse(self, name: str, wanted: str, value: object) -> NoReturn:
        problem = f"must be {wanted}, not {_ShortRepr(maxlevel=3).repr(value):.300}"
        if issubclass(self.error, RequestError):
            raise self.error.about(name, problem, self.prefix) from None
        raise self.error(f"{self.prefix}{name} {problem}") from None

    def integer(self, name: str, value: Any, low: int, high: int | None = None) -> int:
        if not _is_within(value, Integral, low, high):
            self.refuse(name, f"an integer {_limits(low, high)}", value)
        return int(value)

    def token_ids(self, name: str, ids: Sequence[Any], size: int) -> list[int]:
        return [
            i if type(i) is int and 0 <= i < size else self.integer(f"{name}[{at}]", i, 0, size - 1)
            for at, i in enumerate(ids)
        ]

    def number(self, name: str, value: Any, low: float, high: float | None = None) -> float:
        if not _is_within(value, Real, low, sys.float_info.max if high is None else high):
            self.refuse(name, f"a finite number {_limits(low, high)}", value)
        return float(value)

    def positive(self, name: str, value: object, high: float | None = None) -> float:
        return self.number(name, value, 0, high) or self.refuse(name, "above 0", value)

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool | np.bool_):
            self.refuse(name, "true or false", value)
        return bool(value)

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, f"one of {', '.join(choices)}", value)
        return value

    def path(self, name: str, value: object) -> str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text:
            self.refuse(name, "a name or a path", value)
        return text

    def text(self, name: str, value: object) -> str:
        if not isinstance(value, str):
            self.refuse(name, "a string", value)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            self.refuse(name, f"valid Unicode (see character {error.start})", value)
        return value


def _is_within(value: Any, kind: type, low: float, high: float | None) -> bool:
    value = value.item() if isinstance(value, np.generic) else value
    is_kind = isinstance(value, kind) and not isinstance(value, bool)
    return is_kind and low <= value and (high is None or value <= high)


def _limits(low: float, high: float | None) -> str:
    return f"of at least {low}" if high is None else f"from {low} to {high}"
