"""Speculative decoding: follows a tree of draft tokens one level down from each row's node."""

import jax

from pallas_kernels.target import Target
from pallas_kernels.tree_path import reference


def choose_child(
    parent: jax.Array,
    node_tokens: jax.Array,
    num_nodes: jax.Array,
    node: jax.Array,
    token: jax.Array,
    target: Target,
) -> jax.Array:
    """Returns, for each row, the first child of `node` that holds `token`, or 0 if none does.

    Args:
        parent: `[nodes]`, or `[rows, nodes]` if each row has its own tree. The root's is negative.
        node_tokens: `[rows, nodes]`.
        num_nodes: `[rows]`; a row's tree is that many of the first nodes.
        node, token: `[rows]`.
    """
    if target.uses_triton:
        from pallas_kernels.tree_path import triton_kernel

        return triton_kernel.choose_child(parent, node_tokens, num_nodes, node, token, target)
    return reference.choose_child(parent, node_tokens, num_nodes, node, token)
