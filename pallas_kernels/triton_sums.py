"""Sums within a Triton kernel, in an order that no layout can change."""

import triton
import triton.language as tl


@triton.jit
def row_sums(x: tl.tensor, IS_INVARIANT: tl.constexpr) -> tl.tensor:
    """Sums `[rows, columns]` to `[rows, 1]`.

    The order of `tl.sum` follows how Triton spreads `x` over threads, which any other load in the
    kernel can change. Under batch invariance, neighbours are added in pairs, level by level.
    """
    if not IS_INVARIANT:
        total = tl.sum(x, 1, keep_dims=True)
    elif x.shape[1] == 1:
        total = x
    else:
        total = row_sums(tl.sum(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2), 2), True)
    return total


@triton.jit
def whole_sum(x: tl.tensor, IS_INVARIANT: tl.constexpr) -> tl.tensor:
    if IS_INVARIANT:
        x = row_sums(tl.reshape(x, 1, x.numel), True)
    return tl.sum(x)
