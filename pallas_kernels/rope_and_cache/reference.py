"""QK norm, RoPE and the write to the KV cache in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import float8
from pallas_kernels.epilogue import Norm
from pallas_kernels.epilogue.reference import rms_norm
from pallas_kernels.matmul import SplitKOutput


class Rotation(NamedTuple):
    """RoPE at some positions. Dimension i of a head is paired with i + head_dim / 2."""

    cos: jax.Array  # [..., head_dim / 2] float32
    sin: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates `x`, which is `[..., kv_heads, any, head_dim]`."""
        cos, sin = self.cos[..., None, None, :], self.sin[..., None, None, :]
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class QKNorm(NamedTuple):
    """RMS norms over each query and key head, before RoPE. Both have the same epsilon."""

    q: Norm
    k: Norm


def split_and_rotate(
    qkv: jax.Array, rotation: Rotation, qk_norm: QKNorm | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits `[..., kv_heads, group + 2, head_dim]` on its second last axis."""
    q, k, v = jnp.split(qkv, [-2, -1], axis=-2)
    if qk_norm is not None:
        q, k = rms_norm(q, qk_norm.q), rms_norm(k, qk_norm.k)
    return rotation.apply(q), rotation.apply(k), v


def rope_and_cache(
    qkv: SplitKOutput,
    rotation: Rotation,
    pool: jax.Array,
    layer: jax.Array,
    slot_mapping: jax.Array,
    qk_norm: QKNorm | None,
    kv_scale: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    q, k, v = split_and_rotate(qkv.total(), rotation, qk_norm)
    if kv_scale is not None:
        q, k, v = q * kv_scale[0], k / kv_scale[0], v / kv_scale[1]
    is_finite = jnp.isfinite(v)
    kv = jnp.concatenate([jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)], axis=2)
    kv = float8.to_bits(kv) if pool.dtype == jnp.uint8 else kv
    if len(slot_mapping) == 1:  # for a scatter of one entry, XLA would spend a second kernel
        pool = jax.lax.dynamic_update_slice(pool, kv[None], (layer, slot_mapping[0], 0, 0, 0))
    else:
        pool = pool.at[layer, slot_mapping].set(kv, unique_indices=True, mode="promise_in_bounds")
    return q, pool
