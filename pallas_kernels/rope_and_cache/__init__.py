"""From a layer's QKV product to its rotated queries, and its keys and values in the pool."""

import jax

from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.rope_and_cache import reference
from pallas_kernels.rope_and_cache.reference import Rotation
from pallas_kernels.target import Target

__all__ = ["Rotation", "rope_and_cache"]


def rope_and_cache(
    qkv: SplitKOutput,
    rotation: Rotation,
    pool: jax.Array,
    layer: jax.Array,
    slot_mapping: jax.Array,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Returns the queries `[tokens, kv_heads, group, head_dim]` and the pool.

    A value that has overflowed is stored as zero, with a NaN in its key. As 0 * inf is NaN, it
    would otherwise spoil the queries that must not see it too, and through the prefix cache other
    requests. In a key, the mask keeps it from them.

    Args:
        qkv: `[tokens, kv_heads, group + 2, head_dim]`: queries, key and value.
        pool: as `paged_attention` takes it.
        entries: `[tokens]`. Where they repeat, either token may win.
    """
    if not target.is_hopper:
        return reference.rope_and_cache(qkv, rotation, pool, layer, slot_mapping)
    from pallas_kernels.rope_and_cache import triton_kernel

    return triton_kernel.rope_and_cache(qkv, rotation, pool, layer, slot_mapping, target)
