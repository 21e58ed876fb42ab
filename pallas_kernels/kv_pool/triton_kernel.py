"""The pool's addressing, for Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def first_key_at(
    pool_ptr: tl.tensor,
    num_entries: tl.tensor,
    layer: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STRIDE: tl.constexpr,  # from one entry to the next
    RUN: tl.constexpr,  # from a key to its value
) -> tl.tensor:
    """Points to a head's key in entry 0. `layer` is `CacheLayer.number`, in 64 bits."""
    PER_PLANE: tl.constexpr = STRIDE // (KV_HEADS * 2 * HEAD_DIM)
    PER_RUN: tl.constexpr = RUN // HEAD_DIM
    head += layer % PER_PLANE * KV_HEADS
    column = head // PER_RUN * 2 * RUN + head % PER_RUN * HEAD_DIM
    return pool_ptr + layer // PER_PLANE * num_entries * STRIDE + column
