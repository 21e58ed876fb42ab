"""The attention mask of a tree: one bit set for each node, of itself and the nodes above it.

The attention kernel tests the bits as it goes, so no dense mask is ever stored.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


def ancestor_bits(parent: Sequence[int]) -> np.ndarray:
    """Packs the mask as int32 `[nodes, ceil(nodes / 32)]`. The root is 0; parents come first."""
    sees = np.eye(len(parent), 32 * -(-len(parent) // 32), dtype=bool)
    for node in range(1, len(parent)):
        sees[node] |= sees[parent[node]]
    return np.packbits(sees, axis=1, bitorder="little").view("<i4")


def own_bits(node: jax.Array, num_nodes: int) -> jax.Array:
    """Returns the sets that hold only these nodes, `[..., ceil(num_nodes / 32)]`."""
    is_own_word = node[..., None] // 32 == jnp.arange(-(-num_nodes // 32))[(None,) * node.ndim]
    return jnp.where(is_own_word, jnp.int32(1) << node[..., None] % 32, 0)


def sees(bits: jax.Array, query_node: jax.Array, key_node: jax.Array) -> jax.Array:
    return (bits[query_node, key_node // 32] >> (key_node % 32)) & 1 == 1
