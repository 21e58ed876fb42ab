"""The shape of the tree of tokens that a step verifies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tree:
    """Node 0 is the sequence's newest token, and every other node is a guess at what follows.

    Parents come before children, so the first n nodes are a tree too: that is how a step uses
    a smaller one. The default is the tree of one node, which is plain decoding.
    """

    parent: tuple[int, ...] = (-1,)
    rank: tuple[int, ...] = (0,)  # which of the drafter's candidates for its depth a node holds
    depth: tuple[int, ...] = (0,)

    @classmethod
    def from_paths(cls, paths: Sequence[Sequence[int]]) -> "Tree":
        """Each path lists the ranks from the root to a node, and follows its parent's path."""
        nodes = [(), *map(tuple, paths)]
        return cls(
            parent=(-1, *(nodes.index(path[:-1], 0, i) for i, path in enumerate(nodes) if i)),
            rank=(0, *(path[-1] for path in nodes[1:])),
            depth=tuple(map(len, nodes)),
        )

    def __len__(self) -> int:
        return len(self.parent)

    def max_depth(self, num_nodes: int | None = None) -> int:
        return max(self.depth[:num_nodes])

    def ancestor_bits(self) -> np.ndarray:
        """`[nodes, ceil(nodes / 32)]` int32: bit j of row i is set if j is i or above i."""
        sees = np.eye(len(self), 32 * -(-len(self) // 32), dtype=bool)
        for node, parent in enumerate(self.parent[1:], start=1):
            sees[node] |= sees[parent]
        return np.packbits(sees, axis=1, bitorder="little").view("<i4")
