"""Reads `SplitKOutput` within a Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def load_total(
    sums: tl.tuple,  # the addresses of `SplitKOutput.arrays`, and the number of tokens
    token: tl.tensor,
    output: tl.tensor,
    mask: tl.tensor,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Some outputs of one token, in float32."""
    parts_at = sums[0] + token * OUTPUTS + output
    y = tl.load(parts_at, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        y += tl.load(parts_at + split * sums[4] * OUTPUTS, mask, 0.0).to(tl.float32)
    if sums[1] is not None:
        y *= tl.load(sums[1] + token)
    if sums[2] is not None:
        y *= tl.load(sums[2] + output, mask, 0.0)
    if sums[3] is not None:
        y += tl.load(sums[3] + output, mask, 0.0).to(tl.float32)
    return y
