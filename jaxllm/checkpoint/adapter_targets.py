"""Which modules the names and patterns in a LoRA's config select, by the rules of PEFT."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex  # type: ignore[import-untyped]

from jaxllm.types.checks import Checks
from jaxllm.types.errors import CheckpointError

_check = Checks(CheckpointError)
_DEFAULT_MODULES = ("q_proj", "v_proj")  # PEFT's choice for each of the families
_MATCH_SECONDS = 1.0
_MAX_REPEATS = 10_000


@dataclass(frozen=True)
class Targets:
    """A string is a pattern for a module's whole name, and a tuple lists the ends of names."""

    included: str | tuple[str, ...]
    excluded: str | tuple[str, ...]
    layers: frozenset[int]  # empty for all

    def selects(self, module: str, layer: int | None) -> bool:
        if _is_among("exclude_modules", self.excluded, module):
            return False
        if isinstance(self.included, str) and self.included.lower() == "all-linear":
            return layer is not None
        # PEFT filters by layer neither a pattern's matches nor a name that is given in full.
        is_filtered = not isinstance(self.included, str) and module not in self.included
        if is_filtered and self.layers and layer not in self.layers:
            return False
        return _is_among("target_modules", self.included, module)


def read_targets(raw: dict[str, Any]) -> Targets:
    def names(field: str, default: tuple[str, ...]) -> str | tuple[str, ...]:
        value = default if raw.get(field) is None else raw[field]
        if isinstance(value, str):
            return value
        if not isinstance(value, list | tuple) or not all(isinstance(n, str) for n in value):
            _check.refuse(field, "a pattern or a list of names", value)
        return tuple(value)

    # It says where a name holds its layer's number, and these models have just one such place.
    names("layers_pattern", ())
    layers = [] if raw.get("layers_to_transform") is None else raw["layers_to_transform"]
    layers = layers if isinstance(layers, list) else [layers]
    return Targets(
        included=names("target_modules", _DEFAULT_MODULES),
        excluded=names("exclude_modules", ()),
        layers=frozenset(_check.integer("each of layers_to_transform", n, 0) for n in layers),
    )


def by_pattern[T](field: str, values: Mapping[str, T], module: str, default: T) -> T:
    """The value of the first pattern that matches all of the name, or all that follows a dot."""
    for pattern, value in values.items():
        if _matches(field, pattern, module, before=r"(.*\.)?"):
            return value
    return values.get(module, default)


def _is_among(field: str, names: str | tuple[str, ...], module: str) -> bool:
    if isinstance(names, str):
        return _matches(field, names, module)
    return any(f".{module}".endswith(f".{name}") for name in names)


def _matches(field: str, pattern: str, module: str, before: str = "") -> bool:
    # `re` cannot be stopped, and would hold up every thread for as long as a pattern backtracks.
    whole = f"{before}({pattern})" if before else pattern
    try:
        # The timeout does not cover compiling, which writes out counted repeats.
        counts = regex.findall(r"\{([0-9]+)", "".join(pattern.split()))
        if math.prod(int(count) or 1 for count in counts) > _MAX_REPEATS:
            raise ValueError("its repeat counts are too large")
        return regex.fullmatch(whole, module, timeout=_MATCH_SECONDS, concurrent=True) is not None
    except Exception as error:  # a malformed pattern raises errors of several kinds
        raise CheckpointError(
            f"{field} has the unusable pattern {reprlib.repr(pattern)}: {error}"
        ) from error
