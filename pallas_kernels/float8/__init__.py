"""FP8 (e4m3) values. They are kept as their bits, since Triton has no such type before Ada."""

import jax
import jax.numpy as jnp
from jax import lax

FP8 = jnp.float8_e4m3fn
LARGEST = 448.0


def quantize(x: jax.Array) -> jax.Array:
    """Converts to FP8. What is too large saturates, where a plain conversion would give NaN."""
    return jnp.clip(x, -LARGEST, LARGEST).astype(FP8)


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(quantize(x), jnp.uint8)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, FP8)
