"""Block sizes and grids for the products with few tokens."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from pallas_kernels.launch import launch
from pallas_kernels.product.packed import Packed
from pallas_kernels.product.triton_kernel import product_kernel
from pallas_kernels.product.vector_kernel import int4_vector_kernel, vector_kernel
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
# For one token, by the bits of a weight: the most rows and warps in a program, and its inputs.
_VECTOR_BLOCKS, _VECTOR_SHARE = {16: (2, 16), 8: (4, 4), 4: (8, 4)}, 4096


def product(x: jax.Array, weight: Packed, target: Target) -> jax.Array:
    """`[splits, tokens, outputs]`."""
    bits = 4 if weight.zero is not None else 8 * weight.values.itemsize
    group = x.shape[1] // (1 if weight.scale is None else weight.scale.shape[1])
    # INT8 is too slow to convert to float32.
    has_vector_kernel = bits == 4 or (group == x.shape[1] and weight.values.dtype != jnp.int8)
    if target.is_hopper and (len(x), x.itemsize) == (1, 2) and has_vector_kernel:
        return _one_token(x, weight, bits, group, target)
    return _few_tokens(x, weight, bits, group, target)


def _one_token(x: jax.Array, weight: Packed, bits: int, group: int, target: Target) -> jax.Array:
    num_inputs, num_outputs = x.shape[1], len(weight.values)
    (most_rows, most_warps), per_warp = _VECTOR_BLOCKS[bits], 32 * 128 // bits
    rows, share = math.gcd(most_rows, num_outputs), next_power_of_2(max(num_inputs, per_warp))
    share = min(share, _VECTOR_SHARE)
    warps, num_splits = min(most_warps, share // per_warp), cdiv(num_inputs, share)
    own = {"GROUP": group} if bits == 4 else {"BLOCK_K": warps * per_warp}
    return launch(
        int4_vector_kernel if bits == 4 else vector_kernel,
        *(x, *weight) if bits == 4 else (x, weight.values, weight.scale),
        target=target,
        name="vector_product",
        out_type=_parts(num_splits, x, weight),
        grid=(num_outputs // rows, num_splits),
        num_warps=warps,
        INPUTS=num_inputs,
        SHARE=share,
        BLOCK_O=rows,
        **own,
    )


def _few_tokens(x: jax.Array, weight: Packed, bits: int, group: int, target: Target) -> jax.Array:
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
        product_kernel,
        *(x, *weight, num_tokens),
        target=target,
        name="product",
        out_type=_parts(num_splits, x, weight),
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


def _parts(num_splits: int, x: jax.Array, weight: Packed) -> jax.ShapeDtypeStruct:
    whole = jnp.bfloat16 if x.itemsize == 1 else x.dtype  # FP8's sums still lack a scale
    dtype = jnp.float32 if num_splits > 1 else whole
    return jax.ShapeDtypeStruct((num_splits, len(x), len(weight.values)), dtype)
