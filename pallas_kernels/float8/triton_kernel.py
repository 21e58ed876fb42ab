"""Reads FP8 within a Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def widen(bits: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """From uint8 to float16, exactly."""
    if HAS_FP8:
        wide = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the same fields make a float16 that is 256 times too small, subnormals included
        sign, rest = (bits & 0x80).to(tl.uint16) << 8, (bits & 0x7F).to(tl.uint16) << 7
        rest = tl.where(rest == 0x3F80, 0x7E00, rest).to(tl.uint16)  # NaN
        wide = ((sign | rest).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    return wide
