"""The fused epilogue in Triton. A program holds a token's row, or a piece of it."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import float8
from pallas_kernels.epilogue.operands import SMALLEST_PEAK, Epilogue
from pallas_kernels.launch import launch
from pallas_kernels.matmul import MatmulInput, SplitKOutput
from pallas_kernels.matmul.triton_split_k import load_total
from pallas_kernels.target import Target
from pallas_kernels.triton_sums import whole_sum

_LARGEST, _SMALLEST_PEAK = tl.constexpr(float8.LARGEST), tl.constexpr(SMALLEST_PEAK)
# A warp's columns in a piece. A gate's many float32 scales load faster with four to a thread.
_PER_WARP, _PER_WARP_WITH_SCALES = 256, 128
# A few rows should each end soon, so they get many warps. Many rows should overlap instead.
_WARPS_FOR_FEW, _WARPS_FOR_MANY, _WARPS_FOR_A_PIECE = 16, 8, 4


def fused_epilogue(
    sums: SplitKOutput, epilogue: Epilogue, target: Target
) -> tuple[MatmulInput, jax.Array | None]:
    num_splits, num_tokens, *_, width = sums.parts.shape
    is_gated, residual = epilogue.gate is not None, epilogue.residual
    post_norm, norm, quant = epilogue.post_norm, epilogue.norm, epilogue.quant
    is_whole = bool(post_norm or norm) or (quant is not None and quant.scale is None)
    # The order of a norm's sum follows the number of warps, and the columns of each.
    is_fixed = target.is_batch_invariant and bool(post_norm or norm)
    are_few = num_tokens <= target.num_multiprocessors and not is_fixed
    has_many_scales = is_gated and is_whole and not are_few and sums.output_scale is not None
    per_warp = _PER_WARP_WITH_SCALES if has_many_scales else _PER_WARP
    warps = _WARPS_FOR_A_PIECE if not is_whole else _WARPS_FOR_FEW if are_few else _WARPS_FOR_MANY
    warps = min(warps, triton.next_power_of_2(triton.cdiv(width, per_warp)))
    num_pieces, shape = triton.cdiv(width, warps * per_warp), (num_tokens, width)
    rows, scale, stream = launch(
        epilogue_kernel,
        *(
            *sums.arrays,
            num_tokens,
            *((post_norm.gain, post_norm.eps) if post_norm else (None, 0.0)),
            residual,
            epilogue.stream_scale,
            *((norm.gain, norm.eps) if norm else (None, 0.0)),
            quant and quant.scale,
        ),
        target=target,
        name="fused_epilogue",
        out_type=(
            jax.ShapeDtypeStruct(shape, sums.dtype if quant is None else float8.FP8),
            jax.ShapeDtypeStruct((num_tokens,), jnp.float32),
            jax.ShapeDtypeStruct((1,) if residual is None else shape, sums.dtype),
        ),
        grid=(num_tokens * (1 if is_whole else num_pieces),),
        num_warps=warps,
        SPLITS=num_splits,
        WIDTH=width,
        GATE=epilogue.gate or "",
        FACTOR=epilogue.factor,
        POST_NORM_ADDS_ONE=bool(post_norm and post_norm.adds_one),
        NORM_ADDS_ONE=bool(norm and norm.adds_one),
        IS_INVARIANT=target.is_batch_invariant,
        BLOCK=warps * per_warp,
        PIECES=num_pieces if is_whole else 1,
    )
    return MatmulInput(rows, None if quant is None else scale), None if residual is None else stream


@triton.jit
def epilogue_kernel(
    parts_ptr: tl.tensor,
    token_scale_ptr: tl.tensor | None,
    output_scale_ptr: tl.tensor | None,
    lora_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    post_gain_ptr: tl.tensor | None,
    post_eps: tl.tensor,
    residual_ptr: tl.tensor | None,
    stream_scale_ptr: tl.tensor | None,
    gain_ptr: tl.tensor | None,
    eps: tl.tensor,
    given_scale_ptr: tl.tensor | None,
    rows_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    stream_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    FACTOR: tl.constexpr,
    POST_NORM_ADDS_ONE: tl.constexpr,
    NORM_ADDS_ONE: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,  # in one program. They wait in 16 bits, so that many programs fit at once
) -> None:
    PROGRAMS: tl.constexpr = (WIDTH + PIECES * BLOCK - 1) // (PIECES * BLOCK)  # for a row
    OUTPUTS: tl.constexpr = 2 * WIDTH if GATE != "" else WIDTH
    sums = parts_ptr, token_scale_ptr, output_scale_ptr, lora_ptr, bias_ptr, num_tokens
    token = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    first = tl.program_id(0) % PROGRAMS * BLOCK + tl.arange(0, BLOCK)
    row = token * WIDTH + first

    masks: tl.tuple = ()
    pieces: tl.tuple = ()
    gains: tl.tuple = ()
    post_gains: tl.tuple = ()
    residuals: tl.tuple = ()
    dtype = stream_ptr.dtype.element_ty
    stream_scale = 1.0 if stream_scale_ptr is None else tl.load(stream_scale_ptr).to(tl.float32)
    for i in tl.static_range(PIECES):  # all loads come first, since none may pass a store
        column = first + i * BLOCK
        masks += ((column < WIDTH) | (WIDTH % BLOCK == 0),)
        x = load_total(sums, token, column, masks[i], SPLITS, OUTPUTS)
        if GATE != "":
            up = load_total(sums, token, WIDTH + column, masks[i], SPLITS, OUTPUTS)
            x = activated(x, GATE) * up
        if residual_ptr is not None:
            residuals += (tl.load(residual_ptr + row + i * BLOCK, masks[i], 0.0),)
        if post_gain_ptr is not None:
            post_gains += (tl.load(post_gain_ptr + column, masks[i], 0.0),)
        else:
            x = _added(x, residuals, i, FACTOR) * stream_scale
        if gain_ptr is not None:
            gains += (tl.load(gain_ptr + column, masks[i], 0.0),)
        pieces += (x.to(dtype),)

    if post_gain_ptr is not None:
        updates = _normed(pieces, post_gains, post_eps, WIDTH, POST_NORM_ADDS_ONE, IS_INVARIANT)
        pieces = ()
        for i in tl.static_range(PIECES):
            total = _added(updates[i].to(tl.float32), residuals, i, FACTOR)
            pieces += ((total * stream_scale).to(dtype),)
    if residual_ptr is not None:
        for i in tl.static_range(PIECES):
            tl.store(stream_ptr + row + i * BLOCK, pieces[i], masks[i])
    if gain_ptr is not None:
        pieces = _normed(pieces, gains, eps, WIDTH, NORM_ADDS_ONE, IS_INVARIANT)
    if rows_ptr.dtype.element_ty == tl.float8e4nv:
        scale = _own_scale(pieces) if given_scale_ptr is None else tl.load(given_scale_ptr)
        tl.store(scale_ptr + token, scale)
    for i in tl.static_range(PIECES):
        x = pieces[i]
        if rows_ptr.dtype.element_ty == tl.float8e4nv:  # the conversion saturates
            x = (x.to(tl.float32) * (1 / scale)).to(tl.float8e4nv)
        tl.store(rows_ptr + row + i * BLOCK, x, masks[i])


@triton.jit
def activated(x: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """GELU's `(1 + tanh(y)) / 2` is the sigmoid of `2 * y`."""
    return x * tl.sigmoid(x if GATE == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _added(x: tl.tensor, residuals: tl.tuple, i: tl.constexpr, FACTOR: tl.constexpr) -> tl.tensor:
    if FACTOR != 1:
        x *= FACTOR
    if len(residuals) > 0:
        x += residuals[i].to(tl.float32)
    return x


@triton.jit
def _normed(
    pieces: tl.tuple,
    gains: tl.tuple,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ADDS_ONE: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
) -> tl.tuple:
    squares = tl.zeros(pieces[0].shape, tl.float32)
    for i in tl.static_range(len(pieces)):
        squares = tl.fma(pieces[i].to(tl.float32), pieces[i].to(tl.float32), squares)
    factor = tl.rsqrt(whole_sum(squares, IS_INVARIANT) / WIDTH + eps)
    normed: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        unit = pieces[i].to(tl.float32) * factor
        if ADDS_ONE:
            normed += ((unit * (1 + gains[i].to(tl.float32))).to(gains[i].dtype),)
        else:
            normed += (unit.to(gains[i].dtype) * gains[i],)
    return normed


@triton.jit
def _own_scale(pieces: tl.tuple) -> tl.tensor:
    peak = tl.full(pieces[0].shape, _SMALLEST_PEAK, tl.float32)
    for i in tl.static_range(len(pieces)):
        peak = tl.maximum(peak, tl.abs(pieces[i].to(tl.float32)))
    return tl.max(peak, 0) / _LARGEST
