"""The tree that was measured for a set of heads, stored beside them."""

import json
from pathlib import Path

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.speculative.config import checked_paths
from jaxllm.speculative.tree import Tree
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.source import TREE_FILE

_FORMAT_VERSION = 1


def tree_as_json(tree: Tree, accuracy: list[list[float]]) -> str:
    """Serialises a tree. `accuracy`, by head and rank, is for people; the engine ignores it."""
    fields = {
        "format_version": _FORMAT_VERSION,
        "choices": tree.paths[1:],
        "chances": [round(probability, 7) for probability in tree.probability[1:]],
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
    probabilities = {p: check.positive("chances", c, 1) for p, c in zip(paths, listed, strict=True)}
    for node, probability in probabilities.items():
        if len(node) > 1 and probabilities.get(node[:-1], 0) < probability:
            raise CheckpointError(f"{path}: the parent of {list(node)} is missing or less likely")
    if (depth := max(map(len, paths))) > num_heads:
        raise CheckpointError(
            f"{path} needs {depth} heads, but there are {num_heads}; "
            "`jaxllm medusa tree` makes a new one"
        )
    return Tree.from_probabilities(probabilities)
