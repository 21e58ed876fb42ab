"""Verifies a tree of guesses. Plain decoding is the tree of one node.

At each node, draw a token from the model exactly as plain decoding would. If a child holds that
token, its logits are valid too, so move there and repeat. Drafts thus change only how many tokens
a step gives, at any temperature.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.types.plan import NO_TOKEN


class Walk[Extra](NamedTuple):
    """`[rows, depth + 1]`. Entries past a row's `num_tokens` mean nothing."""

    nodes: jax.Array  # the accepted path, from the root
    tokens: jax.Array  # drawn at those nodes, then `NO_TOKEN`
    extras: Extra
    num_tokens: jax.Array  # [rows] at least 1


def walk_tree[Extra](
    draw: Callable[[jax.Array, jax.Array], tuple[jax.Array, Extra]],
    parent: jax.Array,
    node_tokens: jax.Array,
    num_nodes: jax.Array,
    depth: int,
) -> Walk[Extra]:
    """Walk each row's tree, which is the first `num_nodes` of `node_tokens` `[rows, nodes]`.

    `draw(node [rows], level)` gives each row's token at that node, and anything else to keep.
    """
    exists = jnp.arange(len(parent)) < num_nodes[:, None]

    def visit(
        state: tuple[jax.Array, jax.Array], level: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array, Extra]]:
        node, walking = state
        token, extra = draw(node, level)
        holds_it = exists & (parent == node[:, None]) & (node_tokens == token[:, None])
        goes_on = walking & holds_it.any(-1)
        child = jnp.where(goes_on, lax.argmax(holds_it, 1, jnp.int32), node)
        return (child, goes_on), (node, jnp.where(walking, token, NO_TOKEN), extra)

    root = jnp.zeros_like(num_nodes), jnp.ones(len(num_nodes), bool)
    _, levels = lax.scan(visit, root, jnp.arange(depth + 1, dtype=jnp.int32), unroll=depth == 0)
    nodes, tokens, extras = jax.tree.map(lambda x: x.swapaxes(0, 1), levels)
    return Walk(nodes, tokens, extras, (tokens != NO_TOKEN).sum(-1, dtype=jnp.int32))
