"""Checks of single values. Each returns the value in its plain form, or raises an error that
names the field."""

import math
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NoReturn

import numpy as np


@dataclass(frozen=True)
class Checks:
    error: type[ValueError]
    prefix: str = ""

    def refuse(self, name: str, wanted: str, value: object) -> NoReturn:
        raise self.error(f"{self.prefix}{name} must be {wanted}, not {reprlib.repr(value)}")

    def integer(self, name: str, value: object, low: int, high: int | None = None) -> int:
        if isinstance(value, Integral) and not isinstance(value, bool):
            number = int(value)
            if low <= number and (high is None or number <= high):
                return number
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        self.refuse(name, f"an integer {limits}", value)

    def number(self, name: str, value: object, low: float, high: float | None = None) -> float:
        if isinstance(value, Real) and not isinstance(value, bool):
            number = float(value) if abs(value) < 1e308 else math.nan
            if low <= number and (high is None or number <= high):
                return number
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        self.refuse(name, f"a finite number {limits}", value)

    def positive(self, name: str, value: object, high: float | None = None) -> float:
        return self.number(name, value, 0, high) or self.refuse(name, "above 0", value)

    def flag(self, name: str, value: object) -> bool:
        if isinstance(value, bool | np.bool_):
            return bool(value)
        self.refuse(name, "true or false", value)

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if isinstance(value, str) and value in choices:
            return value
        self.refuse(name, f"one of {', '.join(choices)}", value)

    def text(self, name: str, value: object) -> str:
        if not isinstance(value, str):
            self.refuse(name, "a string", value)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            self.refuse(name, f"valid Unicode (see character {error.start})", value)
        return value
