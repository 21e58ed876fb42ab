"""KV compaction after speculative decoding: makes each row's accepted KV contiguous."""

import jax

from pallas_kernels.kv_compaction import reference
from pallas_kernels.target import Target


def compact_kv(
    pool: jax.Array, source: jax.Array, destination: jax.Array, target: Target
) -> jax.Array:
    """`pool[:, destination] = pool[:, source]`, in place if the pool is donated.

    Args:
        pool: `[planes, entries, ...]`.
        source, destination: `[rows, moves]`. A row's entries may overlap, since it reads them all
            before it writes. Rows share none, except in moves of an entry onto itself.
    """
    if target.uses_triton:
        from pallas_kernels.kv_compaction import triton_kernel

        return triton_kernel.compact_kv(pool, source, destination, target)
    return reference.compact_kv(pool, source, destination)
