"""The shape of the tree of tokens that a step verifies: a fixed one, or one grown each time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

MAX_NODES = 128  # with the root

# The ranks of the draft tokens that lead from the root to a node: 0 is a drafter's best.
type TreePath = tuple[int, ...]


@dataclass(frozen=True)
class Tree:
    """Node 0 is the sequence's newest token, and every other node is a draft token.

    Likelier nodes come first, and so parents before children. The first n nodes are then the best
    tree of that size, which is how a step uses a smaller one. The default is the tree of one node,
    which is plain decoding.
    """

    paths: tuple[TreePath, ...] = ((),)
    probability: tuple[float, ...] = (1.0,)  # that each node is accepted

    @classmethod
    def from_probabilities(cls, probabilities: Mapping[TreePath, float]) -> "Tree":
        """Sorts paths into a tree, and adds the root. Every path's parent must be there, and be at
        least as likely."""
        paths = sorted(probabilities, key=lambda path: (-probabilities[path], len(path), path))
        return cls(((), *paths), (1.0, *(probabilities[path] for path in paths)))

    @classmethod
    def from_paths(cls, paths: Iterable[Iterable[int]]) -> "Tree":
        """Builds a tree from paths in any order, and adds missing parents. The acceptance
        probabilities are those of typical heads."""
        nodes = {path[: i + 1] for path in map(tuple, paths) for i in range(len(path))}
        return cls.from_probabilities(
            {path: math.prod(0.45 / (rank + 1) ** 1.7 for rank in path) for path in nodes}
        )

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def parent(self) -> list[int]:
        return [-1, *(self.paths.index(path[:-1]) for path in self.paths[1:])]

    @property
    def depth(self) -> list[int]:
        return [len(path) for path in self.paths]

    @property
    def rank(self) -> list[int]:
        """Which of the drafter's candidates for its depth each node holds."""
        return [0, *(path[-1] for path in self.paths[1:])]

    @property
    def max_depth(self) -> int:
        return max(self.depth)

    @property
    def num_ranks(self) -> int:
        return max(self.rank) + 1

    @property
    def deepest(self) -> list[int]:
        """For each node, the greatest depth among the nodes up to it."""
        return list(accumulate(self.depth, max))

    @property
    def inner_nodes(self) -> list[list[int]]:
        """The nodes that have children, by their depth."""
        parents = sorted(set(self.parent[1:]))
        return [[n for n in parents if len(self.paths[n]) == d] for d in range(self.max_depth)]

    @property
    def width(self) -> int:
        """The most nodes of one depth that have children."""
        return max(map(len, self.inner_nodes), default=0)

    def cut(self, max_depth: int) -> "Tree":
        nodes = zip(self.paths, self.probability, strict=True)
        return Tree.from_probabilities({path: c for path, c in nodes if 0 < len(path) <= max_depth})


@dataclass(frozen=True)
class GrownTree:
    """Bounds a tree that is grown for each sequence in each step, from the drafter's probabilities.

    Its nodes are sorted like those of a `Tree`, but only the device knows their shape.
    """

    size: int
    max_depth: int

    def __len__(self) -> int:
        return self.size

    @property
    def probability(self) -> tuple[float, ...]:
        """What a good drafter gives on chat: about 3.7 tokens from 32 nodes."""
        return 1.0, *(0.58 / node**0.9 for node in range(1, self.size))

    @property
    def deepest(self) -> list[int]:
        return [min(node, self.max_depth) for node in range(self.size)]

    @property
    def width(self) -> int:
        return math.isqrt(self.size - 2) + 1

    @property
    def num_ranks(self) -> int:
        return min(self.size - 1, 2 * self.width) if self.max_depth > 1 else self.size - 1


type TreeShape = Tree | GrownTree


def usual_tree() -> Tree:
    """The 63 paths that Medusa's authors found for Vicuna-7B, known as mc_sim_7b_63."""
    num_children: dict[TreePath, int] = {(): 10, (0,): 10, (1,): 7, (2,): 3, (3,): 2}
    num_children |= {(rank,): 1 for rank in range(4, 10)}
    num_children |= {(0, 0): 10, (0, 1): 3, (0, 2): 2, (1, 0): 2, (2, 0): 1, (0, 0, 0): 2}
    num_children |= {(0, rank): 1 for rank in range(3, 8)}
    return Tree.from_paths((*path, rank) for path, n in num_children.items() for rank in range(n))
