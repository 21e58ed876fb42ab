"""QK norm, RoPE and the write to the KV cache in `jax.numpy`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import float8
from pallas_kernels.epilogue import Norm
from pallas_kernels.epilogue.reference import rms_norm
from pallas_kernels.kv_pool import CacheLayer, write_kv
from pallas_kernels.matmul import SplitKOutput


class Rotation(NamedTuple):
    """RoPE at some positions. Dimension i of a head is paired with i + pairs, and those from
    2 * pairs on are left as they are."""

    cos: jax.Array  # [..., pairs] float32
    sin: jax.Array
    query_factor: jax.Array | None = None  # [...] float32

    @classmethod
    def none(cls, qkv_shape: tuple[int, ...]) -> "Rotation":
        shape = *qkv_shape[:-3], qkv_shape[-1] // 2
        return cls(jnp.ones(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates `x`, which is `[..., kv_heads, any, head_dim]`, and gives float32."""
        cos, sin = self.cos[..., None, None, :], self.sin[..., None, None, :]
        a, b, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QKNorm:
    """RMS norms over each query and key head, before RoPE. They differ only in their gains."""

    q: Norm
    k: Norm
    # Whether each value head is normed too, with no gain.
    norms_values: bool = field(default=False, metadata={"static": True})


def split_and_rotate(
    qkv: jax.Array,
    rotation: Rotation,
    qk_norm: QKNorm | None,
    query_factor: float,
    kv_projections: int = 2,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits `[..., kv_heads, group + kv_projections, head_dim]` on its second last axis."""
    q, kv = jnp.split(qkv, [qkv.shape[-2] - kv_projections], axis=-2)
    k, v = kv[..., :1, :], kv[..., -1:, :]
    if qk_norm is not None:
        q, k = rms_norm(q, qk_norm.q), rms_norm(k, qk_norm.k)
        if qk_norm.norms_values:
            v = rms_norm(v, Norm(jnp.ones((), v.dtype), qk_norm.k.eps))
    q = rotation.apply(q) * query_factor
    if rotation.query_factor is not None:
        q *= rotation.query_factor[..., None, None, None]
    return q.astype(v.dtype), rotation.apply(k).astype(v.dtype), v


def rope_and_cache(
    qkv: SplitKOutput,
    rotation: Rotation,
    pool: jax.Array,
    layer: CacheLayer,
    slot_mapping: jax.Array,
    qk_norm: QKNorm | None,
    kv_scale: jax.Array | None,
    query_factor: float,
    kv_projections: int,
) -> tuple[jax.Array, jax.Array]:
    q, k, v = split_and_rotate(qkv.total(), rotation, qk_norm, query_factor, kv_projections)
    if kv_scale is not None:
        q, k, v = q * kv_scale[0], k / kv_scale[0], v / kv_scale[1]
    if not kv_projections:
        return q, pool
    is_finite = jnp.isfinite(v)
    kv = jnp.concatenate([jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)], axis=2)
    kv = float8.to_bits(kv) if pool.dtype == jnp.uint8 else kv
    return q, write_kv(pool, layer, slot_mapping[layer.table], kv)
