"""The Triton kernels of a product with one token, which need no matrix unit.

A program takes a share of a few rows, and each thread reads 16 bytes of them at a time straight
into registers. Memory is thus read in order, which is a little faster than in tiles.
"""

import triton
import triton.language as tl

from pallas_kernels.float8.triton_kernel import widen


@triton.jit
def vector_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,  # one for each row
    out_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,  # of the inputs, for one program
    BLOCK_O: tl.constexpr,  # divides the outputs
    BLOCK_K: tl.constexpr,
) -> None:
    output = tl.program_id(0) * BLOCK_O + tl.arange(0, BLOCK_O)
    row_ptr = values_ptr + output[:, None].to(tl.int64) * INPUTS
    total = tl.zeros([BLOCK_O, BLOCK_K], tl.float32)
    for start in tl.static_range(0, SHARE, BLOCK_K):
        at = (tl.program_id(1) * SHARE + start + tl.arange(0, BLOCK_K))[None, :]
        in_row = (at < INPUTS) | (INPUTS % SHARE == 0)
        stored, x = tl.load(row_ptr + at, in_row, 0.0), tl.load(x_ptr + at, in_row, 0.0)
        weight = widen(stored, True) if stored.dtype == tl.uint8 else stored
        total = tl.fma(weight.to(tl.float32), x.to(tl.float32), total)
    y = tl.sum(total, 1)
    if scale_ptr is not None:
        y *= tl.load(scale_ptr + output)
    tl.store(out_ptr + tl.program_id(1) * tl.num_programs(0) * BLOCK_O + output, y)


@triton.jit
def int4_vector_kernel(
    x_ptr: tl.tensor,  # of 16 bits
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    zero_ptr: tl.tensor,
    out_ptr: tl.tensor,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,
    BLOCK_O: tl.constexpr,
) -> None:
    """A thread has one run of 32 inputs. Rows and inputs are held in tuples: given an axis for
    them, Triton would move them between threads.

    No nibble is converted. Masked where it lies, it reads as a subnormal float32 that is 2**149
    times too small. The input makes up for its place and for 2**80 of that, the sum for the rest.
    """
    run = tl.program_id(1) * (SHARE // 32) + tl.arange(0, SHARE // 32)
    in_row = (run < INPUTS // 32) | (INPUTS % SHARE == 0)
    first_output = tl.program_id(0) * BLOCK_O
    rows: tl.tuple = ()
    for r in tl.static_range(BLOCK_O):
        row = (first_output + r).to(tl.int64)
        group = row * (INPUTS // GROUP) + run // (GROUP // 32)
        words = _load_words(values_ptr + row * (INPUTS // 2) + run * 16, in_row)
        scale, zero = tl.load(scale_ptr + group, in_row, 0.0), tl.load(zero_ptr + group, in_row, 0)
        rows += ((words, scale, zero),)

    x_sum = tl.zeros(run.shape, tl.float32)
    inputs: tl.tuple = ()
    for start in tl.static_range(0, 32, 8):
        pairs = _load_words(x_ptr + run * 32 + start, in_row)
        for i in tl.static_range(8):
            bits = (pairs[i // 2] >> i % 2 * 16).to(tl.uint16)
            x = bits.to(x_ptr.dtype.element_ty, bitcast=True).to(tl.float32)
            x_sum += x
            inputs += (x * 2.0 ** (80 - i % 2 * 8 - start // 16 * 4),)

    sums: tl.tuple = ()
    for r in tl.static_range(BLOCK_O):
        words, scale, zero = rows[r]
        total = zero.to(tl.uint32).to(tl.float32, bitcast=True) * (x_sum * -(2.0**80))
        for i in tl.static_range(32):  # see `pack_nibbles`
            two_bytes = words[i % 16 // 4] >> i % 4 // 2 * 16
            nibble = two_bytes & 15 << i % 2 * 8 + i // 16 * 4
            total = tl.fma(nibble.to(tl.float32, bitcast=True), inputs[i], total)
        sums += (total * 2.0**69 * scale,)
    y = tl.sum(tl.reshape(_stack(sums, 0, 1), SHARE // 32, BLOCK_O), 0)
    split_ptr = out_ptr + tl.program_id(1) * tl.num_programs(0) * BLOCK_O
    tl.store(split_ptr + first_output + tl.arange(0, BLOCK_O), y)


@triton.jit
def _load_words(at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The four 32-bit words at each address."""
    at = tl.multiple_of(at.to(tl.pointer_type(tl.uint32)), 16)
    words = tl.load(at[:, None] + tl.arange(0, 4)[None, :], mask[:, None], 0)
    even, odd = tl.split(tl.reshape(words, at.shape[0], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _stack(items: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Every `STEP`th item, on new last axes of size two."""
    if len(items) == STEP:
        stacked = items[FIRST]
    else:
        stacked = tl.join(_stack(items, FIRST, 2 * STEP), _stack(items, FIRST + STEP, 2 * STEP))
    return stacked
