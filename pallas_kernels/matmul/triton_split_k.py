"""Reads a `SplitKOutput` within a Triton kernel."""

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
    """Returns some of one token's finished outputs, in float32."""
    at = token * OUTPUTS + output
    y = tl.load(sums[0] + at, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        y += tl.load(sums[0] + (split * sums[5] + token) * OUTPUTS + output, mask, 0.0).to(
            tl.float32
        )
    if sums[1] is not None:  # the token's scale
        y *= tl.load(sums[1] + token)
    if sums[2] is not None:  # the outputs' scales
        y *= tl.load(sums[2] + output, mask, 0.0)
    if sums[3] is not None:  # LoRA
        y += tl.load(sums[3] + at, mask, 0.0).to(tl.float32)
    if sums[4] is not None:  # the bias
        y += tl.load(sums[4] + output, mask, 0.0).to(tl.float32)
    return y
