"""Finishes a layer's QKV matmul: norms and rotates queries and keys, and caches keys and values."""

import jax

from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.rope_and_cache import reference
from pallas_kernels.rope_and_cache.reference import QKNorm, Rotation
from pallas_kernels.target import Target

__all__ = ["QKNorm", "Rotation", "rope_and_cache"]


def rope_and_cache(
    qkv: SplitKOutput,
    rotation: Rotation,
    pool: jax.Array,
    layer: jax.Array,
    slot_mapping: jax.Array,
    target: Target,
    qk_norm: QKNorm | None = None,
    kv_scale: jax.Array | None = None,
    query_factor: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Returns the queries `[tokens, kv_heads, group, head_dim]` and the pool.

    A value that has overflowed is stored as zero, with a NaN in its key. As 0 * inf is NaN, it
    would otherwise spoil the queries that must not see it too, and through the prefix cache other
    requests. In a key, the mask keeps it from them.

    Args:
        qkv: `[tokens, kv_heads, group + 2, head_dim]`: queries, key and value.
        pool: as `paged_attention` takes it.
        slot_mapping: `[tokens]`, each one's entry in the pool. Where they repeat, either may win.
        kv_scale: `[2]`. Keys and values are divided by these, and queries multiplied by the first.
        query_factor: multiplies the queries, for an attention scale other than `head_dim**-0.5`.
    """
    arguments = qkv, rotation, pool, layer, slot_mapping, qk_norm, kv_scale, query_factor
    if not target.is_hopper:
        return reference.rope_and_cache(*arguments)
    from pallas_kernels.rope_and_cache import triton_kernel

    return triton_kernel.rope_and_cache(*arguments, target)
