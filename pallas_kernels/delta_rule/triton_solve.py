"""Solves for the deltas of several tokens at once, within a Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, addend: tl.tensor | None = None) -> tl.tensor:
    """Multiplies in the type of `right`, and adds up in float32."""
    return tl.dot(left.to(right.dtype), right, addend, input_precision="ieee")


@triton.jit
def inverse_below_diagonal(matrix: tl.tensor, dtype: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Returns the reference's `_unit_lower_inverse` less the identity, for a model of this type.

    The identity's share is the largest, so callers add it in float32. `matrix` has `2**BITS` rows.
    """
    row, column = tl.arange(0, 1 << BITS)[:, None], tl.arange(0, 1 << BITS)[None, :]
    apart = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(apart == 1, -matrix, 0.0))
    negated = tl.where(row > column, -matrix, 0.0)
    if dtype != tl.float32:  # no entry exceeds 1, so float16 has range enough, and the most digits
        negated = negated.to(tl.float16)
    for level in range(1, BITS):
        joined = dot(dot(inverse, negated), inverse.to(negated.dtype))
        inverse = tl.where(apart >> level == 1, joined, inverse)
    return tl.where(row == column, 0.0, inverse)
