"""Inputs for path choice and KV compaction, each with the answer that a plain loop gives."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.kv_compaction import compact_kv
from pallas_kernels.tree_path import choose_child


def random_parents(rng, num_nodes):
    return [-1, *(int(rng.integers(max(0, node - 9), node)) for node in range(1, num_nodes))]


class Case:
    def run(self, target):
        return np.asarray(self.function(target)(*self.arguments()))


@dataclass
class PathChoice(Case):
    """There are so few tokens that siblings often hold the same one."""

    num_rows: int
    num_nodes: int
    has_own_trees: bool = False

    def function(self, target):
        return jax.jit(partial(choose_child, target=target))

    def arguments(self):
        rng, rows = np.random.default_rng(0), self.num_rows
        sizes = rng.integers(self.num_nodes + 1, size=rows)
        sizes[::2] = self.num_nodes
        parent = np.array([random_parents(rng, self.num_nodes) for _ in range(rows)])
        parent = parent if self.has_own_trees else parent[0]
        tokens = rng.integers(3, size=(rows, self.num_nodes))
        child = rng.integers(1, self.num_nodes, size=rows)
        child[0] = self.num_nodes - 1
        token = np.where(np.arange(rows) % 3 < 2, tokens[range(rows), child], -2)
        node = np.broadcast_to(parent, tokens.shape)[range(rows), child]
        return [x.astype(np.int32) for x in (parent, tokens, sizes, node, token)]

    def expected(self):
        parents, *rows = self.arguments()
        parents = np.broadcast_to(parents, rows[0].shape)
        return np.array(
            [
                next((i for i in range(size) if parent[i] == node and held[i] == token), 0)
                for parent, held, size, node, token in zip(parents, *rows, strict=True)
            ]
        )


@dataclass
class Compaction(Case):
    """Sources overlap destinations, and moves past a row's path go from entry 0 to entry 0."""

    num_rows: int
    num_moves: int
    kv_heads: int
    head_dim: int
    dtype: str = "float32"

    def function(self, target):
        return jax.jit(partial(compact_kv, target=target))

    def arguments(self):
        rng, span = np.random.default_rng(0), self.num_moves + 3
        entries = 1 + rng.permutation(self.num_rows * span).reshape(self.num_rows, span)
        source, destination = np.zeros((2, self.num_rows, self.num_moves), np.int32)
        for row, own in enumerate(entries):
            count = self.num_moves - row % (self.num_moves + 1)
            source[row, :count] = own[np.sort(rng.choice(span, count, replace=False))]
            destination[row, :count] = own[:count]
        pool = rng.standard_normal((3, entries.size + 1, self.kv_heads, 2, self.head_dim))
        return pool.astype(jnp.dtype(self.dtype)), source, destination

    def expected(self):
        pool, source, destination = self.arguments()
        moved = pool.copy()
        moved[:, destination] = pool[:, source]
        assert (moved != pool).any()
        return moved


TREE_CASES = {
    "path, 2 nodes": PathChoice(1, 2),
    "path, 16 nodes": PathChoice(9, 16),
    "path, 37 nodes": PathChoice(20, 37),
    "path, a tree for each row": PathChoice(20, 37, has_own_trees=True),
    "path, 128 nodes": PathChoice(20, 128),
    "compaction, 1 move": Compaction(5, 1, 1, 8),
    "compaction, Llama": Compaction(6, 4, 8, 128),
    "compaction, odd sizes": Compaction(7, 5, 3, 80),
    "compaction, a chain": Compaction(2, 127, 2, 24),
}
