"""Verifies a tree of draft tokens, for speculative decoding. Plain decoding has only the root.

At each node, sample a token from the model exactly as plain decoding would. If a child holds that
token, its logits are valid too, so move there and repeat. Drafts thus change only how many tokens a
step gives, at any temperature.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.scheduler.plan import NO_TOKEN


class AcceptedPath[Extra](NamedTuple):
    """Each row's accepted path, `[rows, depth + 1]`. Entries past `num_tokens` mean nothing."""

    nodes: jax.Array  # the accepted path, from the root
    tokens: jax.Array  # sampled at those nodes, then `NO_TOKEN`
    extras: Extra
    num_tokens: jax.Array  # [rows] at least 1


def verify_tree[Extra](
    sample_at: Callable[[jax.Array, jax.Array], tuple[jax.Array, Extra]],
    choose_child: Callable[[jax.Array, jax.Array], jax.Array],
    num_rows: int,
    depth: int,
    is_sampling_cheap: bool,
) -> AcceptedPath[Extra]:
    """Follows each row's tree from its root for as long as the draft tokens are accepted.

    `sample_at(node [rows], level)` gives each row's token at that node, and anything else to keep.
    `choose_child(node, token)` gives the child that holds the token, or 0.
    """
    unroll = is_sampling_cheap or depth == 0

    def visit(
        state: tuple[jax.Array, jax.Array], level: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array, Extra]]:
        node, is_active = state
        if unroll:
            token, extra = sample_at(node, level)
        else:  # most paths end early
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample_at, node, level))
            token, extra = lax.cond(is_active.any(), sample_at, lambda *_: nothing, node, level)
        child = jnp.where(is_active, choose_child(node, token), 0) if depth else node
        return (child, child > 0), (node, jnp.where(is_active, token, NO_TOKEN), extra)

    root = jnp.zeros(num_rows, jnp.int32), jnp.ones(num_rows, bool)
    _, levels = lax.scan(visit, root, jnp.arange(depth + 1, dtype=jnp.int32), unroll=unroll)
    nodes, tokens, extras = jax.tree.map(lambda x: x.swapaxes(0, 1), levels)
    return AcceptedPath(nodes, tokens, extras, (tokens != NO_TOKEN).sum(-1, dtype=jnp.int32))
