"""Block sizes and grids for the products with few tokens."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from triton import cdiv, next_power_of_2

from pallas_kernels.launch import launch
from pallas_kernels.matmul.gemv_kernel import gemv_kernel
from pallas_kernels.matmul.operands import MatmulWeight
from pallas_kernels.matmul.triton_kernel import matmul_kernel
from pallas_kernels.target import Target


class Blocks(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int
    programs_per_multiprocessor: int  # the inputs are split until there are this many
    # From four warps on, Hopper multiplies asynchronously. With a weight that is widened in
    # registers, Triton 3.6 then gave sums that differed from run to run.
    warps: int = 2


# By the bits of a weight and of an input. The first that holds the tokens is taken, or the last.
_BLOCKS: dict[tuple[int, int], list[tuple[int, ...]]] = {
    (16, 16): [(8, 32, 128, 4, 4), (16, 32, 128, 4, 4), (64, 64, 128, 6, 1, 4)],
    (8, 8): [(8, 32, 256, 4, 4), (16, 32, 256, 4, 4), (64, 64, 256, 6, 1, 4)],
    (8, 16): [(8, 32, 256, 4, 16), (16, 32, 256, 4, 16), (32, 64, 128, 4, 4), (64, 64, 128, 3, 4)],
    (4, 16): [(8, 64, 256, 4, 16), (16, 64, 256, 3, 16), (32, 64, 256, 3, 4), (64, 64, 128, 3, 4)],
}
# A float32 product is unrolled into single multiplications, and a large one compiles slowly.
_FLOAT32_BLOCKS: list[tuple[int, ...]] = [(16, 16, 64, 2, 16)]
_MAX_SPLITS, _MIN_BLOCKS_PER_SPLIT = 4, 2
_CROWDED_STAGES = 3  # if there are more programs than that, so that more of them fit at once
# For one token, by the bits of a weight: the most rows, warps and inputs of a program.
_FOR_SHORT_ROWS = {16: (1, 8, 4096), 8: (2, 1, 4096), 4: (4, 2, 4096)}
_FOR_LONG_ROWS = {16: (2, 16, 16384), 8: (2, 1, 4096), 4: (8, 4, 4096)}
_SHORT_ROW = 4096  # inputs
_RUN_BITS = 128  # what a thread loads at once


def matmul(x: jax.Array, weight: MatmulWeight, dtype: DTypeLike, target: Target) -> jax.Array:
    """`[splits, tokens, outputs]`, of this type if there is one split and else float32."""
    bits = 4 if weight.zero is not None else 8 * weight.values.itemsize
    group = x.shape[1] // (1 if weight.scale is None else weight.scale.shape[1])
    # INT8 is too slow to convert to float32.
    suits_vector = bits == 4 or (group == x.shape[1] and weight.values.dtype != jnp.int8)
    suits_vector &= (len(x), x.itemsize) == (1, 2) and group * bits % _RUN_BITS == 0
    kernel = _one_token if target.is_hopper and suits_vector else _few_tokens
    return kernel(x, weight, dtype, bits, group, target)


def _one_token(
    x: jax.Array, weight: MatmulWeight, dtype: DTypeLike, bits: int, group: int, target: Target
) -> jax.Array:
    num_inputs, num_outputs, run = x.shape[1], len(weight.values), _RUN_BITS // bits
    blocks = _FOR_SHORT_ROWS if num_inputs <= _SHORT_ROW else _FOR_LONG_ROWS
    (most_rows, most_warps, most_inputs), per_warp = blocks[bits], 32 * run
    rows = math.gcd(most_rows, num_outputs)
    share = min(most_inputs, next_power_of_2(max(num_inputs, per_warp)))
    warps, num_splits = min(most_warps, share // per_warp), cdiv(num_inputs, share)
    return launch(
        gemv_kernel,
        *(x, *weight),
        target=target,
        name="gemv",
        out_type=_parts(num_splits, x, weight, dtype),
        grid=(num_outputs // rows, num_splits),
        num_warps=warps,
        INPUTS=num_inputs,
        GROUP=group,
        RUN=run,
        THREADS=32 * warps,
        PIECES=share // (warps * per_warp),
        BLOCK_O=rows,
        USE_PTX=True,
    )


def _few_tokens(
    x: jax.Array, weight: MatmulWeight, dtype: DTypeLike, bits: int, group: int, target: Target
) -> jax.Array:
    (num_tokens, num_inputs), num_outputs = x.shape, len(weight.values)
    is_float32 = x.dtype == jnp.float32
    choices = _FLOAT32_BLOCKS if is_float32 else _BLOCKS[bits, 8 * x.itemsize]
    blocks = Blocks(*next((each for each in choices if num_tokens <= each[0]), choices[-1]))
    grid = cdiv(num_tokens, blocks.tokens), cdiv(num_outputs, blocks.outputs)
    wanted = blocks.programs_per_multiprocessor * target.num_multiprocessors // math.prod(grid)
    possible = num_inputs // (_MIN_BLOCKS_PER_SPLIT * blocks.inputs)
    num_splits = max(1, min(_MAX_SPLITS, wanted, possible))
    is_grouped = group < num_inputs or bits == 4
    return launch(
        matmul_kernel,
        *(x, *weight, num_tokens),
        target=target,
        name="matmul",
        out_type=_parts(num_splits, x, weight, dtype),
        grid=(*grid, num_splits),
        num_warps=blocks.warps,
        num_stages=blocks.stages if wanted else min(blocks.stages, _CROWDED_STAGES),
        OUTPUTS=num_outputs,
        INPUTS=num_inputs,
        GROUP=group,
        SPAN=math.gcd(group, blocks.inputs) if is_grouped else 0,
        PER_BYTE=2 if bits == 4 else 1,
        HAS_FP8=target.has_fp8,
        USE_PTX=not is_float32,
        BLOCK_T=blocks.tokens,
        BLOCK_O=blocks.outputs,
        BLOCK_K=blocks.inputs,
    )


def _parts(
    num_splits: int, x: jax.Array, weight: MatmulWeight, dtype: DTypeLike
) -> jax.ShapeDtypeStruct:
    dtype = jnp.float32 if num_splits > 1 else dtype
    return jax.ShapeDtypeStruct((num_splits, len(x), len(weight.values)), dtype)
