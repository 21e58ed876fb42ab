"""The kernels' block sizes, as data.

`default.toml` has rules that cover every shape on every GPU. A table named for an architecture,
such as the `sm90.toml` that `benchmarks/tune_matmul.py` writes, overrides them for single shapes.
`batch_invariant.toml` comes before both, for a target that is batch invariant.
"""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from pallas_kernels.target import Target

FOLDER = Path(__file__).parent


def block_sizes(operation: str, target: Target, **shape: int) -> dict[str, int]:
    """Returns the sizes of the first rule that fits `shape`. The architecture's rules come first.

    A rule's `when` lists values that must be equal, or upper limits if they start with `max_`.
    """
    names = ["batch_invariant"] * target.is_batch_invariant
    tables = map(_read, [*names, f"sm{target.compute_capability}", "default"])
    rules = (rule for table in tables for rule in table.get(operation, ()))
    return next(rule["use"] for rule in rules if _fits(rule["when"], shape))


def _fits(conditions: dict[str, int], shape: dict[str, int]) -> bool:
    return all(
        shape[name.removeprefix("max_")] <= value
        if name.startswith("max_")
        else shape[name] == value
        for name, value in conditions.items()
    )


@cache
def _read(name: str) -> dict[str, Any]:
    path = FOLDER / f"{name}.toml"
    return tomllib.loads(path.read_text()) if path.exists() else {}
