"""Path choice in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import lax


def choose_child(
    parent: jax.Array,
    node_tokens: jax.Array,
    num_nodes: jax.Array,
    node: jax.Array,
    token: jax.Array,
) -> jax.Array:
    exists = jnp.arange(parent.shape[-1]) < num_nodes[:, None]
    holds_it = exists & (parent == node[:, None]) & (node_tokens == token[:, None])
    return lax.argmax(holds_it, 1, jnp.int32)
