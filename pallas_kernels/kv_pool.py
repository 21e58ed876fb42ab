"""How the kernels address the KV pool, which is `[planes, pages * page_size, width]`.

An *entry* is an index on the second axis. It holds one token's KV, `[kv_heads, 2, head_dim]` with
keys before values, for each of the layers that share a page table. A plane holds as many such
layers side by side as its width has room for, which for most models is one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class CacheLayer(NamedTuple):
    """Where a layer's KV lies. Both are int32 scalars."""

    table: jax.Array  # which page table lists its pages
    number: jax.Array  # among the layers in those pages

    @property
    def arrays(self) -> tuple[jax.Array, ...]:
        """The fields as a kernel takes them."""
        return self.table.reshape(1), self.number.reshape(1)

    def plane_and_column(self, pool: jax.Array, layer_width: int) -> tuple[jax.Array, jax.Array]:
        per_plane = pool.shape[-1] // layer_width
        return self.number // per_plane, self.number % per_plane * layer_width


def read_kv(
    pool: jax.Array, layer: CacheLayer, entries: jax.Array, kv_heads: int, head_dim: int
) -> jax.Array:
    """Returns `[entries, kv_heads, 2, head_dim]`."""
    plane, column = layer.plane_and_column(pool, width := kv_heads * 2 * head_dim)
    own = lax.dynamic_slice_in_dim(pool[plane, entries], column, width, axis=1)
    return own.reshape(len(entries), kv_heads, 2, head_dim)


def write_kv(pool: jax.Array, layer: CacheLayer, entries: jax.Array, kv: jax.Array) -> jax.Array:
    """Stores `[entries, kv_heads, 2, head_dim]`. Where entries repeat, either may win."""
    plane, column = layer.plane_and_column(pool, math.prod(kv.shape[1:]))
    rows = kv.reshape(len(entries), -1)
    if len(entries) == 1:  # for a scatter of one entry, XLA would spend a second kernel
        return lax.dynamic_update_slice(pool, rows[None], (plane, entries[0], column))
    starts = jnp.stack(jnp.broadcast_arrays(plane, entries, column), axis=1)
    axes = lax.ScatterDimensionNumbers((1,), (0, 1), (0, 1, 2))
    return lax.scatter(pool, starts, rows, axes, unique_indices=True, mode="promise_in_bounds")
