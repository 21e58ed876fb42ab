"""LoRA in `jax.numpy`: products with all of a layer's slots, masked to each token's own."""

import jax
import jax.numpy as jnp
from jax import lax


def shrink(x: jax.Array, a: jax.Array, layer: jax.Array, slot: jax.Array) -> jax.Array:
    is_own = slot[:, None] == jnp.arange(a.shape[1])
    low = _product("ti,sci->tsc", x, a[layer])
    return jnp.where(is_own[:, :, None], low, 0.0).sum(1)[None]


def expand(
    y: jax.Array,
    low: jax.Array,
    b: jax.Array,
    layer: jax.Array,
    slot: jax.Array,
    piece_parts: tuple[int, ...],
) -> jax.Array:
    num_slots, rank = b.shape[1:3]
    is_own = slot[:, None] == jnp.arange(num_slots)
    by_piece = low.sum(0).astype(b.dtype).reshape(len(y), 1, -1, rank)[:, :, piece_parts, :]
    update = _product("tspr,sropw->topw", jnp.where(is_own[..., None, None], by_piece, 0), b[layer])
    return jnp.where((slot >= 0)[:, None, None, None], (y + update).astype(y.dtype), y)


def _product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST)
