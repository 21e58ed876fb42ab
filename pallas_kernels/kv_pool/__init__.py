"""How the kernels address the KV pool, which is `[planes, pages * page_size, runs, 2, run_size]`.

An *entry* is an index on the second axis. It holds one token's KV for each of the layers that share
a page table. A plane holds as many such layers side by side as it has room for, which for most
models is one. Their heads fill the runs in order, keys at index 0 and values at index 1.

If all heads have one size, a run is one head. Otherwise there is a single run, so that no layer
finds another's old keys where it keeps its values: keys may be NaN, and values must be finite.
"""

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

    def locate(self, pool: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the plane, the run and the offset in it, for a layer with `size` keys a token."""
        per_plane, run_size = pool.shape[2] * pool.shape[4] // size, pool.shape[4]
        return self.number // per_plane, *divmod(self.number % per_plane * size, run_size)


def own_part(stored: jax.Array, run: jax.Array, offset: jax.Array, size: int) -> jax.Array:
    """Cuts a layer's KV out of `[entries, runs, 2, run_size]`, and keeps those axes."""
    shape = len(stored), max(1, size // stored.shape[3]), 2, min(size, stored.shape[3])
    return lax.dynamic_slice(stored, (0 * run, run, 0 * run, offset), shape)


def read_kv(
    pool: jax.Array, layer: CacheLayer, entries: jax.Array, kv_heads: int, head_dim: int
) -> jax.Array:
    """Returns `[entries, kv_heads, 2, head_dim]`."""
    plane, run, offset = layer.locate(pool, size := kv_heads * head_dim)
    return _regrouped(own_part(pool[plane, entries], run, offset, size), head_dim)


def write_kv(pool: jax.Array, layer: CacheLayer, entries: jax.Array, kv: jax.Array) -> jax.Array:
    """Stores `[entries, kv_heads, 2, head_dim]`. Where entries repeat, either may win."""
    plane, run, offset = layer.locate(pool, size := kv.shape[1] * kv.shape[3])
    kv = _regrouped(kv, min(size, pool.shape[4]))
    if len(entries) == 1:  # for a scatter of one entry, XLA would spend a second kernel
        return lax.dynamic_update_slice(pool, kv[None], (plane, entries[0], run, 0 * run, offset))
    starts = jnp.stack(jnp.broadcast_arrays(plane, entries, run, offset), axis=1)
    axes = lax.ScatterDimensionNumbers((1, 2, 3), (0, 1), (0, 1, 2, 4))
    return lax.scatter(pool, starts, kv, axes, unique_indices=True, mode="promise_in_bounds")


def _regrouped(kv: jax.Array, run_size: int) -> jax.Array:
    return kv.swapaxes(1, 2).reshape(len(kv), 2, -1, run_size).swapaxes(1, 2)
