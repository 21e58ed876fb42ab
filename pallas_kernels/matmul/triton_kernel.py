"""The split-K kernel: a matmul with few tokens, which dequantises its weight in registers.

The experts' grouped matmul shares its loop, `multiply`.
"""

import triton
import triton.language as tl

from pallas_kernels.float8.triton_kernel import dequantize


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
    total = multiply(
        (x_ptr, None, token[None, :], is_token),
        (values_ptr, scale_ptr, zero_ptr, row),
        split * share,
        tl.minimum(split * share + share, BLOCKS),
        OUTPUTS,
        INPUTS,
        GROUP,
        SPAN,
        PER_BYTE,
        HAS_FP8,
        USE_PTX,
        BLOCK_K,
    )
    out_at = (split * num_tokens + token).to(tl.int64)[None, :] * OUTPUTS + output[:, None]
    tl.store(out_ptr + out_at, total, is_token & (output < OUTPUTS)[:, None])


@triton.jit
def multiply(
    inputs: tl.tuple,  # their address and any scales', then `[1, tokens]` rows, and which are real
    weights: tl.tuple,  # the addresses of a `MatmulWeight`, then `[outputs, 1]` rows
    first_block: tl.tensor,
    end_block: tl.tensor,
    ROWS: tl.constexpr,  # of the whole weight
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,  # with scales for groups of inputs, a whole block
    PER_BYTE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    USE_PTX: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns float32 `[outputs, tokens]`, summed over some blocks of the inputs.

    The weight is the left operand, which tensor cores can take straight from registers.
    """
    token, is_token, row = inputs[2], inputs[3], weights[3]
    BYTES: tl.constexpr = INPUTS // PER_BYTE
    BLOCK_B: tl.constexpr = BLOCK_K // PER_BYTE
    GROUPS: tl.constexpr = INPUTS // GROUP
    IS_MXFP4: tl.constexpr = PER_BYTE == 2 and weights[2] is None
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
            if not IS_MXFP4:
                scale = tl.load(weights[1] + group)
        if IS_MXFP4:
            exponent = _load_bytes(weights[1], group, ROWS * GROUPS)
            low, high = _from_mxfp4(stored, exponent, dtype)
        elif PER_BYTE == 2:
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
                if SPAN > 0 and inputs[1] is None:
                    weight = weight.to(tl.float32) * _spread(scale, BLOCK_B)
                elif weight.dtype == tl.float16 and dtype == tl.bfloat16:
                    weight = weight.to(tl.float32)  # see `launch.py`
            x = tl.load(token_ptr + at[:, None], is_token & in_row[:, None], 0.0)
            if SPAN > 0 and inputs[1] is not None:
                x_scale = tl.load(inputs[1] + token * GROUPS + block // (GROUP // SPAN))
                total = tl.fma(tl.dot(weight, x), scale * x_scale, total)
            elif dtype == tl.float8e4nv:  # the tensor cores' own sums have too few digits
                total = tl.dot(weight, x, total, max_num_imprecise_acc=BLOCK_K)
            else:
                total = tl.dot(weight.to(dtype), x, total, input_precision="ieee")

    if IS_MXFP4 and dtype == tl.bfloat16:
        total *= 2.0**64  # see `_from_mxfp4`
    if SPAN == 0 and weights[1] is not None:
        total *= tl.load(weights[1] + row)
    if SPAN == 0 and inputs[1] is not None:
        total *= tl.load(inputs[1] + token)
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
def _from_mxfp4(
    stored: tl.tensor, exponent: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Dequantises the low and the high nibbles, by moving their bits into a wider float's fields.

    That float is too small by a power of two, which the scale makes up for. In bfloat16 it has
    room for only some of that, and the result stays 2**64 times too small.
    """
    if dtype == tl.bfloat16:
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, a, b, c, d;
            and.b32 low, $4, 0x0f0f0f0f;
            shr.u32 high, $4, 4;
            and.b32 high, high, 0x0f0f0f0f;
            prmt.b32 a, low, 0, 0x4140; prmt.b32 b, low, 0, 0x4342;
            prmt.b32 c, high, 0, 0x4140; prmt.b32 d, high, 0, 0x4342;
            mul.lo.u32 a, a, 0x1040; mul.lo.u32 b, b, 0x1040;
            mul.lo.u32 c, c, 0x1040; mul.lo.u32 d, d, 0x1040;
            and.b32 $0, a, 0x81c081c0; and.b32 $1, b, 0x81c081c0;
            and.b32 $2, c, 0x81c081c0; and.b32 $3, d, 0x81c081c0;
            }""",
            constraints="=r,=r,=r,=r,r",
            args=[stored],
            dtype=(tl.uint16, tl.uint16),
            is_pure=True,
            pack=4,
        )
        low, high = low.to(dtype, bitcast=True), high.to(dtype, bitcast=True)
        scale = (exponent + (126 - 64) << 7).to(tl.uint16).to(dtype, bitcast=True)
    else:
        low, high = _fp4_as_float32(stored & 15), _fp4_as_float32(stored >> 4)
        scale = (exponent + 14 << 23).to(tl.float32, bitcast=True)
    scale = _spread(scale, stored.shape[1])
    return low * scale, high * scale


@triton.jit
def _fp4_as_float32(nibbles: tl.tensor) -> tl.tensor:
    """The result is 2**14 times too small."""
    bits = nibbles.to(tl.uint16)
    bits = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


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
