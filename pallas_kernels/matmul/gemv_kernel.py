"""The GEMV kernel: a matmul with one token, which needs no tensor cores.

A program takes a share of a few rows, and each thread reads runs of 16 bytes of them straight into
registers. Every tensor has one element a thread. Rows and inputs are held in tuples: given an axis
for them, Triton would move them between threads. FP8 and INT4 weights are dequantised there too.
"""

import triton
import triton.language as tl

from pallas_kernels.float8.triton_kernel import dequantize_word
from pallas_kernels.lora.triton_kernel import shrink_one_token


@triton.jit
def gemv_kernel(
    x_ptr: tl.tensor,  # of 16 bits
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,
    zero_ptr: tl.tensor | None,
    lora_x_ptr: tl.tensor | None,
    lora_a_ptr: tl.tensor | None,
    layer_ptr: tl.tensor | None,
    slot_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    low_ptr: tl.tensor | None,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # inputs in a thread's load of 16 bytes; divides a group
    THREADS: tl.constexpr,
    PIECES: tl.constexpr,  # runs of each row for one thread
    BLOCK_O: tl.constexpr,  # divides the outputs
    USE_PTX: tl.constexpr,
    LORA_SLOTS: tl.constexpr,
    LORA_ROWS: tl.constexpr,  # of an adapter's A; 0 without LoRA
    LORA_SHARE: tl.constexpr,  # inputs of such a row for one program
) -> None:
    """Multiplies one token by the weight. With LoRA, the first programs apply A beside the others,
    which saves a launch."""
    LORA_PROGRAMS: tl.constexpr = LORA_ROWS * ((INPUTS + LORA_SHARE - 1) // LORA_SHARE)
    block, split = tl.program_id(0) - LORA_PROGRAMS, tl.program_id(1)
    num_outputs = (tl.num_programs(0) - LORA_PROGRAMS) * BLOCK_O
    operands = x_ptr, values_ptr, scale_ptr, zero_ptr, out_ptr, num_outputs, block * BLOCK_O, split
    if LORA_ROWS == 0:  # noqa: SIM114  (this test is made when the kernel is compiled)
        _multiply_rows(*operands, INPUTS, GROUP, RUN, THREADS, PIECES, BLOCK_O, USE_PTX)
    elif block >= 0:
        _multiply_rows(*operands, INPUTS, GROUP, RUN, THREADS, PIECES, BLOCK_O, USE_PTX)
    elif split == 0:
        lora = lora_x_ptr, lora_a_ptr, layer_ptr, slot_ptr, low_ptr
        shrink_one_token(*lora, INPUTS, LORA_SLOTS, LORA_ROWS, LORA_SHARE)


@triton.jit
def _multiply_rows(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,
    zero_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_outputs: tl.tensor,
    first_output: tl.tensor,
    split: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    THREADS: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK_O: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = INPUTS // RUN
    pieces: tl.tuple = ()
    for piece in tl.static_range(PIECES):  # loads come first, though ptxas may move some later
        run = (split * PIECES + piece) * THREADS + tl.arange(0, THREADS)
        in_row = (run < RUNS) | (RUNS % (PIECES * THREADS) == 0)
        rows: tl.tuple = ()  # each has four words, a scale, and in INT4 a zero
        for r in tl.static_range(BLOCK_O):
            row = (first_output + r).to(tl.int64)
            at = values_ptr.to(tl.pointer_type(tl.uint32)) + (row * RUNS + run) * 4
            words = _stream_words(at, in_row) if USE_PTX else _load_words(at, in_row)
            scale = 1.0
            if zero_ptr is not None or GROUP < INPUTS:
                group = row * (INPUTS // GROUP) + run // (GROUP // RUN)
                scale = tl.load(scale_ptr + group, in_row, 0.0)
            elif scale_ptr is not None:
                scale = tl.load(scale_ptr + row)
            if zero_ptr is not None:
                rows += ((words, scale, tl.load(zero_ptr + group, in_row, 0)),)
            else:
                rows += ((words, scale),)
        x: tl.tuple = ()
        for start in tl.static_range(0, RUN, 8):
            x += _floats(_load_words(x_ptr + run * RUN + start, in_row), x_ptr, USE_PTX)
        pieces += ((rows, x),)

    sums: tl.tuple = ()
    for r in tl.static_range(BLOCK_O):
        total = tl.zeros([THREADS], tl.float32)
        for piece in tl.static_range(PIECES):
            rows, x = pieces[piece]
            if zero_ptr is not None:
                dot = _int4_dot(rows[r][0], rows[r][2], x)
            else:
                dot = _dot(_floats(rows[r][0], values_ptr, USE_PTX), x)
            total = tl.fma(dot, rows[r][1], total)
        sums += (total,)
    y = tl.sum(tl.reshape(_stack(sums, 0, 1), THREADS, BLOCK_O), 0)
    tl.store(out_ptr + split * num_outputs + first_output + tl.arange(0, BLOCK_O), y)


@triton.jit
def _dot(weights: tl.tuple, x: tl.tuple) -> tl.tensor:
    total = weights[0] * x[0]
    for i in tl.static_range(1, len(x)):
        total = tl.fma(weights[i], x[i], total)
    return total


@triton.jit
def _int4_dot(words: tl.tuple, zero: tl.tensor, x: tl.tuple) -> tl.tensor:
    """Dots INT4 weights with `x`, and converts no nibble. Masked where it lies, a nibble reads as a
    subnormal float32 that is 2**149 times too small. The input makes up for its bit position and
    for 2**80 of that, the sum for the rest."""
    x_sum = x[0]
    for i in tl.static_range(1, 32):
        x_sum += x[i]
    total = zero.to(tl.uint32).to(tl.float32, bitcast=True) * (x_sum * -(2.0**80))
    for i in tl.static_range(32):  # see `pack_nibbles`
        two_bytes = words[i % 16 // 4] >> i % 4 // 2 * 16
        nibble = (two_bytes & 15 << i % 2 * 8 + i // 16 * 4).to(tl.float32, bitcast=True)
        total = tl.fma(nibble, x[i] * 2.0 ** (80 - i % 2 * 8 - i // 16 * 4), total)
    return total * 2.0**69


@triton.jit
def _floats(words: tl.tuple, source_ptr: tl.tensor, USE_PTX: tl.constexpr) -> tl.tuple:
    """Converts the FP8 or 16-bit values in four words to float32."""
    dtype = source_ptr.dtype.element_ty
    values: tl.tuple = ()
    for i in tl.static_range(4):
        if dtype.primitive_bitwidth == 8:
            values += dequantize_word(words[i], USE_PTX)
        else:
            for half in tl.static_range(2):
                bits = (words[i] >> half * 16).to(tl.uint16)
                values += (bits.to(dtype, bitcast=True).to(tl.float32),)
    return values


@triton.jit
def _load_words(at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Loads the four 32-bit words at each address, or zeros where masked."""
    at = tl.multiple_of(at.to(tl.pointer_type(tl.uint32)), 16)
    words = tl.load(at[:, None] + tl.arange(0, 4)[None, :], mask[:, None], 0)
    even, odd = tl.split(tl.reshape(words, at.shape[0], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _stream_words(at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Loads words that are read once, past L1. Kept there, they would slow even later kernels."""
    load: tl.constexpr = """{
        .reg .pred wanted;
        setp.ne.u32 wanted, $5, 0;
        mov.u32 $0, 0; mov.u32 $1, 0; mov.u32 $2, 0; mov.u32 $3, 0;
        @wanted ld.global.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];
    }"""
    return tl.inline_asm_elementwise(
        load, "=r,=r,=r,=r,l,r", [at, mask.to(tl.int32)], (tl.uint32,) * 4, is_pure=False, pack=1
    )


@triton.jit
def _stack(items: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Stacks every `STEP`th item, on new last axes of size two."""
    if len(items) == STEP:
        stacked = items[FIRST]
    else:
        stacked = tl.join(_stack(items, FIRST, 2 * STEP), _stack(items, FIRST + STEP, 2 * STEP))
    return stacked
