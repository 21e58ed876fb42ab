"""The split-K kernel: a matmul that dequantises its weight in registers.

The experts' grouped matmul shares its loop, `multiply`.
"""

import triton
import triton.language as tl

from pallas_kernels.float8.triton_kernel import dequantize
from pallas_kernels.target import Target


def accumulates_fast(tile_tokens: int, target: Target) -> bool:
    """Hopper's tensor cores add FP8 products with about 14 bits, so small tiles move their sums to
    float32 after every block. In large tiles that is slow, and they do as cuBLAS does."""
    return tile_tokens >= 128 or target.is_batch_invariant


@triton.jit
def matmul_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,
    zero_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,  # inputs that lie in one group and one block; 0: scale the finished sum
    PER_BYTE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    USE_PTX: tl.constexpr,  # for 16-bit floats only
    FAST_ACCUMULATION: tl.constexpr,
    IS_STACK: tl.constexpr,  # the grid's last axis counts unquantised matmuls, and not splits
    BLOCK_T: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program multiplies a block of tokens and of outputs, over one split of the inputs (K)."""
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    output = tl.program_id(1) * BLOCK_O + tl.arange(0, BLOCK_O)
    row = below(output, OUTPUTS, OUTPUTS % BLOCK_O != 0)[:, None]
    split, is_token = tl.program_id(2), (token < num_tokens)[None, :]
    BLOCKS: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
    share = tl.cdiv(BLOCKS, tl.num_programs(2))
    first_block = split * share
    if IS_STACK:
        x_ptr += split.to(tl.int64) * num_tokens * INPUTS
        values_ptr += split.to(tl.int64) * OUTPUTS * INPUTS
        first_block, share = 0, BLOCKS
    total = multiply(
        (x_ptr, token[None, :], is_token),
        (values_ptr, scale_ptr, zero_ptr, row),
        first_block,
        tl.minimum(first_block + share, BLOCKS),
        OUTPUTS,
        INPUTS,
        GROUP,
        SPAN,
        PER_BYTE,
        HAS_FP8,
        USE_PTX,
        FAST_ACCUMULATION,
        BLOCK_K,
    )
    out_at = (split * num_tokens + token).to(tl.int64)[None, :] * OUTPUTS + output[:, None]
    tl.store(out_ptr + out_at, total, is_token & (output < OUTPUTS)[:, None])


@triton.jit
def multiply(
    inputs: tl.tuple,  # their address, `[1, tokens]` rows, and which of those are real
    weights: tl.tuple,  # the addresses of a `MatmulWeight`, then `[outputs, 1]` rows
    first_block: tl.tensor,
    end_block: tl.tensor,
    ROWS: tl.constexpr,  # of the whole weight
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PER_BYTE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    USE_PTX: tl.constexpr,
    FAST_ACCUMULATION: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALES_BLOCKS: tl.constexpr = False,  # a block is one span, and its sums are scaled
) -> tl.tensor:
    """Returns float32 `[outputs, tokens]`, summed over some blocks of the inputs.

    The weight is the left operand, which tensor cores can take straight from registers.
    """
    token, is_token, row = inputs[1], inputs[2], weights[3]
    BYTES: tl.constexpr = INPUTS // PER_BYTE
    BLOCK_B: tl.constexpr = BLOCK_K // PER_BYTE
    GROUPS: tl.constexpr = INPUTS // GROUP
    dtype = inputs[0].dtype.element_ty
    row_ptr = weights[0] + row.to(tl.int64) * BYTES
    token_ptr = inputs[0] + token.to(tl.int64) * INPUTS

    total = tl.zeros([row.shape[0], token.shape[1]], tl.float32)
    for block in range(first_block, end_block):
        byte = block * BLOCK_B + tl.arange(0, BLOCK_B)
        in_row = (byte < BYTES) | (BYTES % BLOCK_B == 0)
        stored = tl.load(row_ptr + byte[None, :], in_row[None, :], 0.0)
        if SPAN > 0:
            span = block * (BLOCK_K // SPAN) + tl.arange(0, BLOCK_K // SPAN)
            group = below(span // (GROUP // SPAN), GROUPS, BYTES % BLOCK_B != 0)
            group = row * GROUPS + group[None, :]
            scale = tl.load(weights[1] + group)
        if PER_BYTE == 2:
            zero = _load_bytes(weights[2], group, ROWS * GROUPS)
            zero = _spread(_offset_float(zero, dtype), BLOCK_B)
            factor = _spread(scale.to(dtype), BLOCK_B)
            low, high = _offset_nibbles(stored, dtype, USE_PTX)
            low, high = (low - zero) * factor, (high - zero) * factor
        for half in tl.static_range(PER_BYTE):
            if PER_BYTE == 2:
                at = byte // 16 * 32 + half * 16 + byte % 16  # see `pack_nibbles`
                weight = high if half else low
            else:
                at = byte
                weight = dequantize(stored, HAS_FP8) if stored.dtype == tl.uint8 else stored
                if SPAN > 0 and not SCALES_BLOCKS:
                    weight = weight.to(tl.float32) * _spread(scale, BLOCK_B)
                elif weight.dtype == tl.float16 and dtype == tl.bfloat16:
                    weight = weight.to(tl.float32)  # see `launch.py`
            x = tl.load(token_ptr + at[:, None], is_token & in_row[:, None], 0.0)
            if SCALES_BLOCKS:
                total = tl.fma(tl.dot(weight.to(dtype), x, input_precision="ieee"), scale, total)
            elif dtype == tl.float8e4nv and not FAST_ACCUMULATION:
                total = tl.dot(weight, x, total, max_num_imprecise_acc=BLOCK_K)
            else:
                total = tl.dot(weight.to(dtype), x, total, input_precision="ieee")
                total = awaited(total, USE_PTX and stored.dtype != dtype)

    if SPAN == 0 and weights[1] is not None:
        total *= tl.load(weights[1] + row)
    return total


@triton.jit
def awaited(total: tl.tensor, IS_NEEDED: tl.constexpr) -> tl.tensor:
    """Makes Triton wait for a matmul. From four warps on, Hopper's would run on into the next
    iteration. That is a race if the weight is in registers, or if a branch reads the sums."""
    if IS_NEEDED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def below(index: tl.tensor, END: tl.constexpr, MAY_PASS: tl.constexpr) -> tl.tensor:
    """Clamps an index only if needed, since loads at clamped indices are not vectorised."""
    if MAY_PASS:
        index = tl.minimum(index, END - 1)
    return index


@triton.jit
def _load_bytes(bytes_ptr: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    if COUNT % 4 == 0:  # Triton fetches words ahead of time, but not bytes
        loaded = (
            tl.load(bytes_ptr.to(tl.pointer_type(tl.int32)) + index // 4) >> index % 4 * 8 & 255
        )
    else:
        loaded = tl.load(bytes_ptr + index).to(tl.int32)
    return loaded


@triton.jit
def _offset_nibbles(
    stored: tl.tensor, dtype: tl.constexpr, USE_PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Applies `_offset_float` to the low and the high nibbles. Triton would go byte by byte."""
    if USE_PTX:
        top = tl.full(stored.shape, 0x43 if dtype == tl.bfloat16 else 0x64, tl.uint8)
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, top;
            mov.b32 top, $5;
            and.b32 low, $4, 0x0f0f0f0f;
            shr.u32 high, $4, 4;
            and.b32 high, high, 0x0f0f0f0f;
            prmt.b32 $0, low, top, 0x4140;
            prmt.b32 $1, low, top, 0x4342;
            prmt.b32 $2, high, top, 0x4140;
            prmt.b32 $3, high, top, 0x4342;
            }""",
            constraints="=r,=r,=r,=r,r,r",
            args=[stored, top],
            dtype=(tl.uint16, tl.uint16),
            is_pure=True,
            pack=4,
        )
        low, high = low.to(dtype, bitcast=True), high.to(dtype, bitcast=True)
    else:
        low, high = _offset_float(stored & 15, dtype), _offset_float(stored >> 4, dtype)
    return low, high


@triton.jit
def _offset_float(small: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts an integer below 128, plus a constant, by setting bits. A cast is far slower."""
    if dtype == tl.float32:
        bits = small.to(tl.uint32) | 0x4B000000
    else:
        bits = small.to(tl.uint16) | (0x4300 if dtype == tl.bfloat16 else 0x6400)
    return bits.to(dtype, bitcast=True)


@triton.jit
def _spread(spans: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each column until there are `WIDTH`."""
    ROWS: tl.constexpr = spans.shape[0]
    COUNT: tl.constexpr = spans.shape[1]
    return tl.reshape(tl.broadcast_to(spans[:, :, None], ROWS, COUNT, WIDTH // COUNT), ROWS, WIDTH)
