"""Block sizes and grids for the Triton kernels of LoRA.

Sizes are run-time arguments, so all of a model's projections and token buckets share three forms
of each kernel: for one token, for few and for many.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton import cdiv

from pallas_kernels.launch import launch
from pallas_kernels.lora.triton_kernel import expand_kernel, shrink_kernel
from pallas_kernels.target import Target


class Blocks(NamedTuple):
    max_splits: int
    shrink_tokens: int
    shrink_columns: int
    shrink_inputs: int  # of 16 bits
    shrink_warps: int
    shrink_stages: int
    expand_tokens: int
    expand_width: int
    expand_warps: int


_FOR_FEW = Blocks(8, 16, 16, 256, 4, 4, 32, 64, 4)
_FOR_MANY = Blocks(4, 32, 64, 128, 4, 4, 32, 128, 4)
_MAX_FEW_TOKENS = 256
_INPUTS_PER_SPLIT = 512  # at least: `expand` reads every split again for each block of outputs
_PROGRAMS_PER_MULTIPROCESSOR = 2
_TEAMS = 4  # this many slots of a block of tokens shrink side by side
_STACKED_RANKS = 64  # in one product of `expand`


def shrink(
    x: jax.Array, a: jax.Array, layer: jax.Array, slot: jax.Array, target: Target
) -> jax.Array:
    (num_tokens, num_inputs), (num_slots, num_columns) = x.shape, a.shape[1:3]
    blocks = _blocks_for(num_tokens)
    num_programs = cdiv(num_tokens, blocks.shrink_tokens) * cdiv(num_columns, blocks.shrink_columns)
    wanted = cdiv(_PROGRAMS_PER_MULTIPROCESSOR * target.num_multiprocessors, num_programs)
    num_splits = min(blocks.max_splits, cdiv(num_inputs, _INPUTS_PER_SPLIT), wanted)
    return launch(
        shrink_kernel,
        *(x, a, layer.reshape(1), slot, num_tokens, num_slots, num_columns, num_inputs),
        target=target,
        name="lora_shrink",
        out_type=jax.ShapeDtypeStruct((num_splits, num_tokens, num_columns), jnp.float32),
        grid=(num_programs, num_splits, min(_TEAMS, num_slots, num_tokens)),
        num_warps=blocks.shrink_warps,
        num_stages=blocks.shrink_stages,
        ALIGNMENT=math.gcd(num_inputs, 8),
        BLOCK_T=blocks.shrink_tokens,
        BLOCK_C=blocks.shrink_columns,
        BLOCK_K=32 if x.dtype == jnp.float32 else blocks.shrink_inputs,
    )


def expand(
    y: jax.Array,
    low: jax.Array,
    b: jax.Array,
    layer: jax.Array,
    slot: jax.Array,
    target: Target,
) -> jax.Array:
    (num_tokens, outer, pieces, width), (num_slots, rank) = y.shape, b.shape[1:3]
    blocks = _blocks_for(num_tokens)
    if len(low) > blocks.max_splits:
        low = low.sum(0, keepdims=True)
    # A float32 product is unrolled into single multiplications, and a large one compiles slowly.
    stacked_ranks = 16 if y.dtype == jnp.float32 else _STACKED_RANKS
    block_r = min(rank, stacked_ranks)
    width_blocks = cdiv(width, blocks.expand_width)
    y_ref = jax.new_ref(y)
    launch(
        expand_kernel,
        *(y_ref, low, b, layer.reshape(1), slot, num_tokens, num_slots),
        *(len(low) * num_tokens, low.shape[2], pieces * width, width),
        target=target,
        name="lora_expand",
        out_type=(),
        grid=(pieces * width_blocks, cdiv(num_tokens, blocks.expand_tokens), outer),
        num_warps=blocks.expand_warps,
        num_stages=1,
        ALIGNMENT=math.gcd(width, 8),
        RANK=rank,
        MAX_SPLITS=blocks.max_splits,
        BLOCK_T=blocks.expand_tokens,
        BLOCK_W=blocks.expand_width,
        BLOCK_R=block_r,
        BLOCK_S=stacked_ranks // block_r,
    )
    return jax.freeze(y_ref)


def _blocks_for(num_tokens: int) -> Blocks:
    return _FOR_FEW if num_tokens <= _MAX_FEW_TOKENS else _FOR_MANY
