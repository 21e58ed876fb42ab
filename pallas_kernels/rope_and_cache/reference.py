"""Rotating and storing in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import float8
from pallas_kernels.matmul import SplitKOutput


class Rotation(NamedTuple):
    """Dimension i of a head is paired with i + head_dim / 2."""

    cos: jax.Array  # [..., head_dim / 2] float32
    sin: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """`x` is `[..., kv_heads, any, head_dim]`."""
        cos, sin = self.cos[..., None, None, :], self.sin[..., None, None, :]
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def rope_and_cache(
    qkv: SplitKOutput,
    rotation: Rotation,
    pool: jax.Array,
    layer: jax.Array,
    slot_mapping: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    q, k, v = jnp.split(qkv.total(), [-2, -1], axis=-2)
    k, is_finite = rotation.apply(k), jnp.isfinite(v)
    kv = jnp.concatenate([jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)], axis=2)
    kv = float8.to_bits(kv) if pool.dtype == jnp.uint8 else kv
    if len(slot_mapping) == 1:  # for a scatter of one entry, XLA would spend a second kernel
        pool = jax.lax.dynamic_update_slice(pool, kv[None], (layer, slot_mapping[0], 0, 0, 0))
    else:
        pool = pool.at[layer, slot_mapping].set(kv, unique_indices=True, mode="promise_in_bounds")
    return rotation.apply(q), pool
