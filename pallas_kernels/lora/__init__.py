"""LoRA with an adapter of its own for each token: `shrink` applies A, and `expand` then adds B.

The adapters lie in banks, one in each slot. Their rank is a power of two of at least 16, their
dtype is that of the activations, and all their weights are finite, those of free slots too. A
fused projection has several parts, such as Q, K and V, each with its own A.
"""

import jax

from pallas_kernels.lora import reference
from pallas_kernels.target import Target


def shrink(
    x: jax.Array, a: jax.Array, layer: jax.Array, slot: jax.Array, target: Target
) -> jax.Array:
    """Each token's `x` times its adapter's A, or zero if it has none.

    Args:
        x: `[tokens, inputs]`.
        a: `[layers, slots, parts * rank, inputs]`.
        layer: int32 scalar.
        slot: int32 `[tokens]`, in any order; -1 is no adapter.

    Returns:
        float32 `[splits, tokens, parts * rank]`: partial sums, which `expand` adds up.
    """
    if target.uses_triton:
        from pallas_kernels.lora import triton_launch

        return triton_launch.shrink(x, a, layer, slot, target)
    return reference.shrink(x, a, layer, slot)


def expand(
    y: jax.Array,
    low: jax.Array,
    b: jax.Array,
    layer: jax.Array,
    slot: jax.Array,
    piece_parts: tuple[int, ...],
    target: Target,
) -> jax.Array:
    """`y` plus each token's `low` times its adapter's B. A token with none keeps its bits.

    Args:
        y: `[tokens, outer, pieces, width]`.
        low: from `shrink`.
        b: `[layers, slots, rank, outer, pieces, width]`.
        layer, slot: as for `shrink`.
        piece_parts: the part of `low` that each piece uses. Only the first part may serve several
            pieces, and the parts are in order, as in `(0, 0, 0, 1, 2)`.
    """
    num_pieces, num_parts = y.shape[2], low.shape[2] // b.shape[2]
    if piece_parts != (0,) * (num_pieces - num_parts) + tuple(range(num_parts)):
        raise ValueError(f"{piece_parts} does not deal {num_parts} parts to {num_pieces} pieces")
    if target.uses_triton:
        from pallas_kernels.lora import triton_launch

        return triton_launch.expand(y, low, b, layer, slot, target)
    return reference.expand(y, low, b, layer, slot, piece_parts)
