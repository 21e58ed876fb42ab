"""KV compaction in `jax.numpy`: one gather and one scatter."""

import jax
import jax.numpy as jnp


def compact_kv(pool: jax.Array, source: jax.Array, destination: jax.Array) -> jax.Array:
    plane = jnp.arange(len(pool))[:, None]  # indexing both axes keeps XLA from transposing the pool
    moved = pool[plane, source.reshape(1, -1)]
    # An index repeats only with the same value.
    place = pool.at[plane, destination.reshape(1, -1)]
    return place.set(moved, unique_indices=True, mode="promise_in_bounds")
