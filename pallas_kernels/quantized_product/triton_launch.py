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
    warps: int
    stages: int


# By the most tokens that each is for.
_BLOCKS = {
    16: Blocks(16, 64, 256, 4, 4),
    128: Blocks(64, 64, 128, 4, 3),
    math.inf: Blocks(128, 128, 64, 8, 3),
}
# A float32 product is unrolled into single multiplications, and a large one compiles slowly.
_FLOAT32_BLOCKS = Blocks(16, 32, 64, 4, 2)
_PROGRAMS_PER_MULTIPROCESSOR = 3
_MAX_SPLITS, _MIN_BLOCKS_PER_SPLIT = 8, 2


def product(x: jax.Array, weight: Packed, target: Target) -> jax.Array:
    (num_tokens, num_inputs), (num_outputs, num_groups) = x.shape, weight.scale.shape
    blocks = next(blocks for most, blocks in _BLOCKS.items() if num_tokens <= most)
    blocks = _FLOAT32_BLOCKS if x.dtype == jnp.float32 else blocks
    grid = cdiv(num_tokens, blocks.tokens), cdiv(num_outputs, blocks.outputs)
    wanted = _PROGRAMS_PER_MULTIPROCESSOR * target.num_multiprocessors // math.prod(grid)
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
        num_warps=blocks.warps,
        num_stages=blocks.stages,
        **target.triton_options,
        OUTPUTS=num_outputs,
        INPUTS=num_inputs,
        GROUP=group,
        SPAN=math.gcd(group, blocks.inputs) if is_grouped else 0,
        PER_BYTE=1 if weight.zero is None else 2,
        HAS_FP8=target.has_fp8,
        BLOCK_T=blocks.tokens,
        BLOCK_O=blocks.outputs,
        BLOCK_K=blocks.inputs,
    )
    return parts.sum(0).astype(x.dtype)  # XLA fuses this into whatever comes next
