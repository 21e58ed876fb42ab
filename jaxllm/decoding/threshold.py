"""Finds the cut-off of top-k and top-p by searching its bits, which is far cheaper than a sort."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

_BITS_PER_PASS = 2


def ordered_bits(x: jax.Array) -> jax.Array:
    """float32 to uint32, keeping the order."""
    bits, sign = lax.bitcast_convert_type(x, jnp.uint32), jnp.uint32(1 << 31)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def threshold_for_mass(keys: jax.Array, mass: jax.Array, wanted: jax.Array) -> jax.Array:
    """For each row, the highest t such that the entries with `keys >= t` have the `wanted` mass.

    `keys` and `mass` are `[rows, entries]`. The best entry is always kept; where the whole row
    falls short, t is 0.
    """

    def refine(index: jax.Array, found: jax.Array) -> jax.Array:
        shift = jnp.uint32(32 - _BITS_PER_PASS * (index + 1))
        digit = jnp.zeros_like(found)
        for trial in range(1, 1 << _BITS_PER_PASS):
            above = keys >= (found | jnp.uint32(trial) << shift)[:, None]
            digit += jnp.where(above, mass, 0.0).sum(-1) >= wanted
        return found | digit << shift

    # A loop cannot be part of a CUDA graph. A `cond` around one would then be decided on the
    # host, which would have to wait for the device.
    search = partial(lax.fori_loop, 0, 32 // _BITS_PER_PASS, refine)
    # Without the barrier XLA judges the search cheap, and runs it whether the `cond` holds or not.
    start = lax.optimization_barrier(jnp.zeros(len(keys), jnp.uint32))
    found = lax.platform_dependent(start, cpu=search, default=partial(search, unroll=True))
    return jnp.minimum(found, keys.max(-1))
