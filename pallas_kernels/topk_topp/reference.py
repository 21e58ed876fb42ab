"""The top-k and top-p threshold in `jax.numpy`: a radix search, from the highest bits down."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_BITS_PER_PASS = 2
_SIGN = np.uint32(1 << 31)
_LARGEST_SUBNORMAL = np.uint32(0x007FFFFF)


def topk_topp_threshold(
    logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array
) -> jax.Array:
    keys = _key_of(logits)
    uses_top_k, uses_top_p = top_k > 0, top_p < 1

    def by_count(floor: jax.Array) -> jax.Array:
        found = _threshold_for_mass(keys, jnp.ones_like(logits), top_k)
        return jnp.where(uses_top_k, jnp.maximum(found, floor), floor)

    def by_probability(floor: jax.Array) -> jax.Array:
        scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]
        mass = jnp.where(keys >= floor[:, None], jnp.exp(scaled), 0.0)
        found = _threshold_for_mass(keys, mass, top_p * mass.sum(-1))
        return jnp.where(uses_top_p, jnp.maximum(found, floor), floor)

    floor = _key_of(jnp.full(len(logits), -jnp.inf, jnp.float32))  # lower keys are those of NaN
    floor = lax.cond(uses_top_k.any(), by_count, lambda floor: floor, floor)
    floor = lax.cond(uses_top_p.any(), by_probability, lambda floor: floor, floor)
    return _lowest_with(floor)


def _key_of(x: jax.Array) -> jax.Array:
    """Maps float32 to uint32, keeping the order. The zeros and the subnormals share one key."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    size = jnp.maximum(bits & ~_SIGN, _LARGEST_SUBNORMAL) - _LARGEST_SUBNORMAL
    return jnp.where(bits >= _SIGN, _SIGN - size, _SIGN + size)


def _lowest_with(key: jax.Array) -> jax.Array:
    """Returns the lowest float32 that has this key."""
    bits = jnp.where(key > _SIGN, key - _SIGN, (_SIGN - key) | _SIGN) + _LARGEST_SUBNORMAL
    return lax.bitcast_convert_type(bits, jnp.float32)


def _threshold_for_mass(keys: jax.Array, mass: jax.Array, wanted: jax.Array) -> jax.Array:
    """Finds each row's highest t such that the entries with `keys >= t` have the `wanted` mass.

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
