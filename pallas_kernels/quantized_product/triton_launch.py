"""Block sizes and grids for the weight-only product."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax_triton
from triton import cdiv

from pallas_kernels.quantized_product.packed import Packed
from pallas_kernels.quantized_product.triton_kernel import product_kernel
from pallas_kernels.target import Target


class Blocks(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int
    programs_per_multiprocessor: int  # the inputs are split until there are this many


# For a weight of 8 and of 4 bits. The first that holds the tokens is taken, or else the last.
_BLOCKS = {
    8: [(8, 32, 256, 4, 16), (16, 32, 256, 4, 16), (32, 64, 128, 4, 4), (64, 64, 128, 3, 4)],
    4: [(8, 64, 256, 4, 16), (16, 64, 256, 3, 16), (32, 64, 256, 3, 4), (64, 64, 128, 3, 4)],
}
# A float32 product is unrolled into single multiplications, and a large one compiles slowly.
_FLOAT32_BLOCKS = [(16, 16, 64, 2, 16)]
# From four warps on, Hopper multiplies asynchronously. With the weight in registers, Triton 3.6
# then gave sums that differed from run to run. It was no faster for few tokens either.
_WARPS = 2
_MAX_SPLITS, _MIN_BLOCKS_PER_SPLIT = 4, 2


def product(x: jax.Array, weight: Packed, target: Target) -> jax.Array:
    (num_tokens, num_inputs), (num_outputs, num_groups) = x.shape, weight.scale.shape
    bits, is_float32 = 8 if weight.zero is None else 4, x.dtype == jnp.float32
    choices = _FLOAT32_BLOCKS if is_float32 else _BLOCKS[bits]
    blocks = Blocks(*next((each for each in choices if num_tokens <= each[0]), choices[-1]))
    grid = cdiv(num_tokens, blocks.tokens), cdiv(num_outputs, blocks.outputs)
    wanted = blocks.programs_per_multiprocessor * target.num_multiprocessors // math.prod(grid)
    possible = num_inputs // (_MIN_BLOCKS_PER_SPLIT * blocks.inputs)
    num_splits = max(1, min(_MAX_SPLITS, wanted, possible))
    group = num_inputs // num_groups
    is_grouped = num_groups > 1 or weight.zero is not None
    parts = jax_triton.triton_call(
        *(x, weight.values, weight.scale, weight.scale if weight.zero is None else weight.zero),
        num_tokens,
        kernel=product_kernel,
        name="quantized_product",
        out_type=jax.ShapeDtypeStruct(
            (num_splits, num_tokens, num_outputs), jnp.float32 if num_splits > 1 else x.dtype
        ),
        grid=(*grid, num_splits),
        num_warps=_WARPS,
        num_stages=blocks.stages,
        **target.triton_options,
        OUTPUTS=num_outputs,
        INPUTS=num_inputs,
        GROUP=group,
        SPAN=math.gcd(group, blocks.inputs) if is_grouped else 0,
        PER_BYTE=8 // bits,
        HAS_FP8=target.has_fp8,
        USE_PTX=not is_float32,
        BLOCK_T=blocks.tokens,
        BLOCK_O=blocks.outputs,
        BLOCK_K=blocks.inputs,
    )
    return parts.sum(0).astype(x.dtype)  # XLA fuses this into whatever comes next
