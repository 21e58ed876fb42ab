"""The tree that was measured for a set of heads, stored beside them."""

import json
from pathlib import Path

from jaxllm.checkpoint.json_file import read_json
from jaxllm.checkpoint.source import TREE_FILE
from jaxllm.types.checks import Checks
from jaxllm.types.drafters import checked_paths
from jaxllm.types.errors import CheckpointError
from jaxllm.types.tree import Tree

_FORMAT_VERSION = 1


def tree_as_json(tree: Tree, accuracy: list[list[float]]) -> str:
    """`accuracy` is by head and rank. It is there for people; the engine does not read it."""
    fields = {
        "format_version": _FORMAT_VERSION,
        "choices": tree.paths[1:],
        "chances": [round(chance, 7) for chance in tree.chance[1:]],
        "accuracy": [[round(share, 5) for share in head] for head in accuracy],
    }
    return "{\n" + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in fields.items()) + "\n}\n"


def read_tree(folder: Path, num_heads: int) -> Tree | None:
    path = folder / TREE_FILE
    if not path.is_file():
        return None
    raw, check = read_json(path), Checks(CheckpointError, f"{path}: ")
    if check.integer("format_version", raw.get("format_version"), 1) > _FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {raw['format_version']}; upgrade jaxllm to read it"
        )
    paths, listed = checked_paths("choices", raw.get("choices"), check), raw.get("chances")
    if not isinstance(listed, list) or len(listed) != len(paths):
        check.refuse("chances", f"a list of {len(paths)} numbers, one for each path", listed)
    chances = {p: check.positive("chances", c, 1) for p, c in zip(paths, listed, strict=True)}
    for node, chance in chances.items():
        if len(node) > 1 and chances.get(node[:-1], 0) < chance:
            raise CheckpointError(f"{path}: the parent of {list(node)} is missing or less likely")
    if (depth := max(map(len, paths))) > num_heads:
        raise CheckpointError(
            f"{path} needs {depth} heads, but there are {num_heads}; "
            "`jaxllm medusa tree` makes a new one"
        )
    return Tree.from_chances(chances)
