"""The values of `LLM`'s `drafter` argument."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from jaxllm.checks import Checks
from jaxllm.errors import ConfigError
from jaxllm.fields import AS_PATH, validate_fields
from jaxllm.speculative.tree import MAX_NODES, TreePath

Choices = SkipValidation[Sequence[Sequence[int]] | None]  # see `checked_paths`
TreeSize = Annotated[int, Field(ge=2, le=MAX_NODES)] | None


@dataclass(frozen=True)
class Medusa:
    """Draft with the Medusa heads at `path`: a hub id, a folder or a weights file.

    `choices` is a tree as a list of paths, such as `[[0], [1], [0, 0]]`. It is used whole while the
    token budget allows. Without it, the engine sizes the tree by load and acceptance.
    `num_heads` uses only the first heads.
    """

    path: Annotated[str | os.PathLike[str], AS_PATH]
    choices: Choices = None
    num_heads: Annotated[int, Field(ge=1)] | None = None

    def __post_init__(self) -> None:
        _validate(self)


@dataclass(frozen=True)
class DraftModel:
    """Draft with the network at `path`, a hub id or a folder: EAGLE-3, DFlash, DSpark, or a small
    model with the same vocabulary.

    Each tree is grown from its probabilities, and sized by load and acceptance. `tree_size` fixes
    the number of nodes instead, and `choices` the whole shape, as for `Medusa`.
    """

    path: Annotated[str | os.PathLike[str], AS_PATH]
    choices: Choices = None
    tree_size: TreeSize = None

    def __post_init__(self) -> None:
        _validate(self)


@dataclass(frozen=True)
class MTP:
    """Draft with the multi-token prediction layer in the model's own checkpoint. The arguments are
    those of `DraftModel`."""

    choices: Choices = None
    tree_size: TreeSize = None

    def __post_init__(self) -> None:
        _validate(self)


@dataclass(frozen=True)
class NGram:
    """Draft what followed the newest tokens when they last occurred in the request."""


type DrafterChoice = Medusa | DraftModel | MTP | NGram


def has_whole_trees(choice: object) -> bool:
    """Whether the user has fixed the size of the trees."""
    return any(getattr(choice, name, None) is not None for name in ("choices", "tree_size"))


def _validate(choice: Medusa | DraftModel | MTP) -> None:
    name = type(choice).__name__
    validate_fields(type(choice), choice, Checks(ConfigError, f"{name}'s "))
    if choice.choices is not None:
        paths = checked_paths("choices", choice.choices, Checks(ConfigError))
        object.__setattr__(choice, "choices", paths)
        if getattr(choice, "tree_size", None):
            raise ConfigError(f"{name} takes choices or tree_size, not both")


def checked_paths(name: str, value: object, check: Checks) -> tuple[TreePath, ...]:
    """Checks a tree's paths. It counts nodes as it goes, so a huge tree is never copied."""

    def items(name: str, value: Any, wanted: str) -> enumerate[object]:
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple) or not value:
            check.refuse(name, wanted, value)
        return enumerate(value)

    paths, nodes = [], set[TreePath]([()])
    for i, given in items(name, value, "a list of paths, such as [[0], [1], [0, 0]]"):
        path: TreePath = ()
        for j, rank in items(f"{name}[{i}]", given, "a list of ranks, such as [0, 1]"):
            path += (check.integer(f"{name}[{i}][{j}]", rank, 0, MAX_NODES - 1),)
            nodes.add(path)
            if len(nodes) > MAX_NODES:
                raise check.error(
                    f"{check.prefix}{name} has more than {MAX_NODES} nodes, counting the root and "
                    "every path's parents"
                )
        paths.append(path)
    return tuple(paths)
