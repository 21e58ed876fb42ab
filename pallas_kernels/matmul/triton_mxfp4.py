"""The matmul loop for MXFP4 weights, which it dequantises in the tensor cores' own registers.

Four threads share a row of the weight. In a block of four runs, each takes a whole run, which is
one load with one scale. The tensor cores then see the inputs in another order, that of `arranged`.
In other blocks, each thread takes a word of every run. Those loads have bank conflicts, which
matter little with many tokens.
"""

import jax
import triton
import triton.language as tl

from pallas_kernels.launch import launch
from pallas_kernels.matmul.operands import RUN
from pallas_kernels.matmul.triton_kernel import awaited
from pallas_kernels.target import Target

FOUR_RUNS = tl.constexpr(4 * RUN)
_ARRANGED_TOGETHER = 4096


def arranged(x: jax.Array, block_k: int, target: Target) -> jax.Array:
    """Returns `[tokens, inputs]` as `multiply_mxfp4` takes them, in blocks of this size."""
    if block_k != FOUR_RUNS.value:
        return x
    width = triton.cdiv(x.shape[1], block_k) * block_k
    return launch(
        arrange_kernel,
        x,
        target=target,
        name="arrange_inputs",
        out_type=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        grid=(len(x), triton.cdiv(width, _ARRANGED_TOGETHER)),
        num_warps=4,
        INPUTS=x.shape[1],
        WIDTH=width,
        BLOCK=_ARRANGED_TOGETHER,
    )


@triton.jit
def arrange_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Swaps the first and the third axis of each `[4, 4, 4, 2]` block, and pads with zeros.

    XLA's own transpose takes many times as long.
    """
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + token * INPUTS + at, at < INPUTS, 0.0)
    swapped = tl.permute(tl.reshape(x, BLOCK // 128, 4, 4, 4, 2), 0, 3, 2, 1, 4)
    tl.store(out_ptr + token * WIDTH + at, tl.reshape(swapped, BLOCK), at < WIDTH)


@triton.jit
def multiply_mxfp4(
    inputs: tl.tuple,  # as `multiply` takes them
    weights: tl.tuple,
    ROWS: tl.constexpr,  # of the whole weight
    INPUTS: tl.constexpr,
    USE_PTX: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns float32 `[outputs, tokens]`."""
    token, is_token, row = inputs[1], inputs[2], weights[3]
    RUNS: tl.constexpr = INPUTS // 32
    BLOCK_R: tl.constexpr = BLOCK_K // 32
    IS_WHOLE: tl.constexpr = INPUTS % BLOCK_K == 0
    dtype = inputs[0].dtype.element_ty
    row_ptr = weights[0].to(tl.pointer_type(tl.uint32)) + row.to(tl.int64) * (4 * RUNS)
    WIDTH: tl.constexpr = (
        (INPUTS + BLOCK_K - 1) // BLOCK_K * BLOCK_K if BLOCK_K == FOUR_RUNS else INPUTS
    )
    token_ptr = inputs[0] + token.to(tl.int64) * WIDTH

    total = tl.zeros([row.shape[0], token.shape[1]], tl.float32)
    for block in range(tl.cdiv(INPUTS, BLOCK_K)):
        word = block * (4 * BLOCK_R) + tl.arange(0, 4 * BLOCK_R)[None, :]
        words = tl.load(row_ptr + word, (word < 4 * RUNS) | IS_WHOLE, 0)
        run = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        scales = _load_scales(weights[1], row * RUNS + run, (run < RUNS) | IS_WHOLE, ROWS * RUNS)
        at = block * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(token_ptr + at, is_token & ((at < WIDTH) | (WIDTH % BLOCK_K == 0)), 0.0)
        weight = _dequantized(words, *scales, dtype)
        total = awaited(tl.dot(weight, x, total, input_precision="ieee"), USE_PTX)
    return total * 2.0**64 if dtype == tl.bfloat16 else total


@triton.jit
def _load_scales(
    scale_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the word that holds each scale, and which of its bytes that is."""
    if COUNT % 4 == 0:  # Triton fetches words ahead of time, but not bytes
        words = tl.load(scale_ptr.to(tl.pointer_type(tl.int32)) + (index >> 2), mask, 0)
        byte = index & 3
    else:
        words, byte = tl.load(scale_ptr + index, mask, 0).to(tl.int32), 0 * index
    return words, byte


@triton.jit
def _dequantized(
    words: tl.tensor, scales: tl.tensor, byte: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Moves each nibble's bits into the fields of a 16-bit float, two at a time, and scales them.

    That float is too small by a power of two, which the scale makes up for. In bfloat16 it has
    room for only some of that, and the result stays 2**64 times too small.

    Triton keeps every value in its thread only if the operands are broadcast right after their
    loads. Otherwise the whole weight passes through shared memory once more.
    """
    ROWS: tl.constexpr = scales.shape[0]
    RUNS: tl.constexpr = scales.shape[1]
    pair = tl.arange(0, 4)[None, None, :, None]
    shift = pair % 2 * 4  # these nibbles are not moved down first, which saves an instruction
    words = tl.reshape(words, ROWS, RUNS, 1, 4)
    if RUNS == 4:
        words = tl.permute(words, 0, 3, 2, 1)
        scales, byte = scales[:, None, None, :], byte[:, None, None, :]
    else:
        scales, byte = scales[:, :, None, None], byte[:, :, None, None]
    nibbles = words >> pair // 2 * 8 & 0x000F000F << shift
    if dtype == tl.bfloat16:
        # It puts the scale's byte, plus 126 - 64, in the exponent fields of two bfloat16.
        scale: tl.constexpr = """{
            .reg .b32 both, zero;
            prmt.b32 both, $2, 0, $3;
            mad.lo.u32 both, both, 128, 0x1f001f00;
            mov.b32 zero, 0x80008000;
            fma.rn.bf16x2 $0, $1, both, zero;
        }"""
        operands = nibbles * (0x1040 >> shift) & 0x81C081C0, scales, byte * 0x0101 + 0x4040
        bits = tl.inline_asm_elementwise(scale, "=r,r,r,r", operands, tl.uint32, True, 1)
        values = _halves(bits).to(dtype, bitcast=True)
    else:
        bits = (nibbles >> shift & 0x00080008) << 12 | (nibbles >> shift & 0x00070007) << 9
        factor = ((scales >> byte * 8 & 255) + 14 << 23).to(tl.float32, bitcast=True)
        values = _halves(bits).to(tl.float16, bitcast=True) * factor[:, :, :, :, None]
    return tl.reshape(values.to(dtype), ROWS, RUNS * 32)


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
