"""Packed sequences: finds the texts that share a row. All arrays are `[..., tokens]`."""

import jax
import jax.numpy as jnp
from jax import lax


def text_starts(segment_ids: jax.Array) -> jax.Array:
    """Returns the index at which each token's text starts. A text is a run of equal ids."""
    index, is_start = jnp.arange(segment_ids.shape[-1]), segment_ids != jnp.roll(segment_ids, 1, -1)
    return lax.cummax(jnp.where(is_start, index, 0), axis=segment_ids.ndim - 1)


def text_lengths(segment_ids: jax.Array) -> jax.Array:
    """Returns the length of each token's text."""
    num_after = jnp.flip(text_starts(jnp.flip(segment_ids, -1)), -1)
    return segment_ids.shape[-1] - num_after - text_starts(segment_ids)
