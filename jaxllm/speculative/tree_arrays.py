"""The shapes of draft trees as the devices hold them."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.speculative.tree import Tree
from pallas_kernels.tree_mask import ancestor_bits, own_bits


class TreeArrays(NamedTuple):
    """One tree for all sequences, or with a leading axis one for each."""

    parent: Any  # [..., nodes]; the root's is negative
    depth: Any  # [..., nodes]
    ancestors: Any  # [..., nodes, words] see `tree_mask`

    @classmethod
    def of_fixed(cls, tree: Tree) -> Self:
        arrays = tree.parent, tree.depth, ancestor_bits(tree.parent)
        return cls._make(np.array(array, np.int32) for array in arrays)

    @classmethod
    def of_parents(cls, parent: jax.Array, max_depth: int) -> Self:
        """Takes `[rows, nodes]`."""
        num_nodes, above = parent.shape[1], jnp.maximum(parent, 0)
        own = own_bits(jnp.arange(num_nodes, dtype=jnp.int32), num_nodes)
        node = jnp.broadcast_to(jnp.arange(num_nodes), parent.shape)
        ancestors, depth = own[node], jnp.zeros_like(parent)
        for _ in range(max_depth):
            depth += node > 0
            node = jnp.take_along_axis(above, node, axis=1, mode="clip")
            ancestors |= own[node]
        return cls(parent, depth, ancestors)

    def at(self, sequence: jax.Array, node: jax.Array) -> Self:
        """Looks up one node of each of these sequences."""
        index = (sequence, node) if self.parent.ndim > 1 else node
        return jax.tree.map(lambda array: array[index], self)

    def paths(self, sequence: jax.Array, node: jax.Array, max_depth: int) -> jax.Array:
        """Lists each node's ancestors from the root on, itself, and then -1."""
        upwards = [node]
        for _ in range(max_depth):
            upwards.append(jnp.maximum(self.at(sequence, upwards[-1]).parent, 0))
        height = self.at(sequence, node).depth[:, None] - jnp.arange(max_depth + 1)[None]
        found = jnp.take_along_axis(jnp.stack(upwards, 1), height, axis=1, mode="clip")
        return jnp.where(height >= 0, found, -1)
