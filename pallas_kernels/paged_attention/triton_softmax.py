"""The state of an online softmax in base 2: each row's maximum, total and weighted sum."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a finite starting maximum, or a fully masked block gives NaN


@triton.jit
def empty_softmax(sinks: tl.tuple, has_sink: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    """`sinks` has their address, and each row's query head. A sink is like a first key whose value
    is zero."""
    head = sinks[1]
    best, total = tl.full(head.shape, LOWEST, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks[0] is not None:
        best = tl.where(has_sink, tl.load(sinks[0] + head).to(tl.float32) * LOG2_E, best)
        total = tl.where(has_sink, 1.0, total)
    return best, total, tl.zeros([head.shape[0], BLOCK_D], tl.float32)


@triton.jit
def joined(first: tl.tuple, second: tl.tuple, USE_PTX: tl.constexpr) -> tl.tuple:
    """Joins the softmaxes of two ranges of keys. An empty one changes no bit of the other."""
    best = tl.maximum(first[0], second[0])
    fade, mass = exp2(first[0] - best, USE_PTX), exp2(second[0] - best, USE_PTX)
    weighted = tl.fma(first[2], fade[:, None], second[2] * mass[:, None])
    return best, tl.fma(first[1], fade, second[1] * mass), weighted


@triton.jit
def exp2(x: tl.tensor, USE_PTX: tl.constexpr) -> tl.tensor:
    """`exp2` as Triton compiles it. XLA would add three instructions, to keep subnormal results."""
    if USE_PTX:
        flushing: tl.constexpr = "ex2.approx.ftz.f32 $0, $1;"
        x = tl.inline_asm_elementwise(flushing, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        x = tl.exp2(x)
    return x
