"""LoRA in `jax.numpy`: matmuls with all of a layer's slots, masked to each token's own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Lora(NamedTuple):
    """The operands of one linear layer's LoRA.

    The rank is a power of two of at least 16, and all weights are finite, in free slots too.
    A fused layer has several parts, such as Q, K and V, each with its own A. Its outputs are
    `[outer, pieces, width]`, or the last one or two of those axes. Each part but the first has one
    piece, in order, and the first has all that come before.
    """

    x: jax.Array  # [tokens, inputs], not quantised
    a: jax.Array  # [layers, slots, parts * rank, inputs]
    b: jax.Array  # [layers, slots, rank, *outputs]
    layer: jax.Array  # int32 scalar
    slot: jax.Array  # [tokens] int32, in any order; -1 is no adapter


def shrink(lora: Lora) -> jax.Array:
    is_own = lora.slot[:, None] == jnp.arange(lora.a.shape[1])
    low = _einsum("ti,sci->tsc", lora.x, lora.a[lora.layer])
    return jnp.where(is_own[:, :, None], low, 0.0).sum(1)[None]


def expand(low: jax.Array, lora: Lora) -> jax.Array:
    _, num_slots, rank, _, num_pieces, _ = lora.b.shape
    is_own, num_parts = lora.slot[:, None] == jnp.arange(num_slots), low.shape[2] // rank
    piece_parts = (0,) * (num_pieces - num_parts) + tuple(range(num_parts))
    by_piece = low.sum(0).astype(lora.b.dtype).reshape(-1, 1, num_parts, rank)[:, :, piece_parts, :]
    own = jnp.where(is_own[..., None, None], by_piece, 0)
    # `einsum` sorts its sums by letter. With the slot `a` first, an adapter's terms stay together.
    return _einsum("tapr,aropw->topw", own, lora.b[lora.layer]).astype(lora.b.dtype)


def _einsum(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST)
