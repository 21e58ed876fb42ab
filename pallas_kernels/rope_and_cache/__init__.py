"""Finishes a layer's QKV matmul: norms and rotates queries and keys, and caches keys and values."""

import jax

from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.rope_and_cache import reference
from pallas_kernels.rope_and_cache.reference import QKNorm, Rotation
from pallas_kernels.target import Target

__all__ = ["QKNorm", "Rotation", "rope_and_cache"]


def rope_and_cache(
    qkv: SplitKOutput,
    rotation: Rotation,
    pool: jax.Array,
    layer: CacheLayer,
    slot_mapping: jax.Array,
    target: Target,
    qk_norm: QKNorm | None = None,
    kv_scale: jax.Array | None = None,
    query_factor: float = 1.0,
    kv_projections: int = 2,
) -> tuple[jax.Array, jax.Array]:
    """Returns the queries `[tokens, kv_heads, group, head_dim]` and the pool.

    A value that has overflowed is stored as zero, with a NaN in its key. As 0 * inf is NaN, it
    would otherwise spoil the queries that must not see it too, and through the prefix cache other
    requests. In a key, the mask keeps it from them.

    Args:
        qkv: `[tokens, kv_heads, group + kv_projections, head_dim]`: queries, key and value.
        pool: as `paged_attention` takes it.
        slot_mapping: `[tables, tokens]`, each one's entry. Where they repeat, either may win.
        kv_scale: `[2]`. Keys and values are divided by these, and queries multiplied by the first.
        query_factor: multiplies the queries, for an attention scale other than `head_dim**-0.5`.
        kv_projections: with 1, the value is the key before its norm and RoPE. With 0 there are only
            queries, and nothing is stored.
    """
    arguments = qkv, rotation, pool, layer, slot_mapping, qk_norm, kv_scale
    if not target.is_hopper:
        return reference.rope_and_cache(*arguments, query_factor, kv_projections)
    from pallas_kernels.rope_and_cache import triton_kernel

    return triton_kernel.rope_and_cache(*arguments, query_factor, kv_projections, target)
