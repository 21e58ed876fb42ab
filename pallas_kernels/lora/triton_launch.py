"""Launches the Triton kernels of LoRA, with block sizes from `pallas_kernels.tuning`.

Sizes are run-time arguments, so a model's linear layers and token buckets share a few kernels.
"""

import math

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from pallas_kernels.launch import launch
from pallas_kernels.lora.reference import Lora
from pallas_kernels.lora.triton_kernel import expand_gemv_kernel, expand_kernel, shrink_kernel
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

_INPUTS_PER_SPLIT = 512  # at least
_PROGRAMS_PER_MULTIPROCESSOR = 2
_SLOT_GROUPS = 4  # this many slots of a block of tokens shrink side by side
_STACKED_RANKS = 64  # in one matmul of `expand`


def shrink(lora: Lora, target: Target) -> jax.Array:
    x, a, _, layer, slot = lora
    (num_tokens, num_inputs), (num_slots, num_columns) = x.shape, a.shape[1:3]
    blocks = block_sizes("lora_shrink", target, tokens=num_tokens)
    num_programs = cdiv(num_tokens, blocks["tokens"]) * cdiv(num_columns, blocks["columns"])
    wanted = cdiv(_PROGRAMS_PER_MULTIPROCESSOR * target.num_multiprocessors, num_programs)
    num_splits = min(blocks["splits"], cdiv(num_inputs, _INPUTS_PER_SPLIT))
    num_splits = num_splits if target.is_batch_invariant else min(num_splits, wanted)
    return launch(
        shrink_kernel,
        *(x, a, layer.reshape(1), slot, num_tokens, num_slots, num_columns, num_inputs),
        target=target,
        name="lora_shrink",
        out_type=jax.ShapeDtypeStruct((num_splits, num_tokens, num_columns), jnp.float32),
        grid=(num_programs, num_splits, min(_SLOT_GROUPS, num_slots, num_tokens)),
        num_warps=blocks["warps"],
        num_stages=blocks["stages"],
        ALIGNMENT=math.gcd(num_inputs, 8),
        BLOCK_T=blocks["tokens"],
        BLOCK_C=blocks["columns"],
        BLOCK_K=32 if x.dtype == jnp.float32 else blocks["inputs"],
    )


def expand(low: jax.Array, lora: Lora, target: Target) -> jax.Array:
    _, _, b, layer, slot = lora
    num_tokens, (_, num_slots, rank, outer, pieces, width) = len(slot), b.shape
    blocks = block_sizes("lora_expand", target, tokens=num_tokens, outputs=outer * pieces * width)
    if num_tokens == 1 and not target.is_batch_invariant:
        kernel, options = expand_gemv_kernel, {"MAX_SPLITS": next_power_of_2(len(low))}
    else:
        # A float32 matmul is unrolled into single multiplications, so a large one compiles slowly.
        stacked_ranks = 16 if b.dtype == jnp.float32 else _STACKED_RANKS
        block_r = min(rank, stacked_ranks)
        options = {
            "MAX_SPLITS": block_sizes("lora_shrink", target, tokens=num_tokens)["splits"],
            "IS_INVARIANT": target.is_batch_invariant,
            "BLOCK_T": blocks["tokens"],
            "BLOCK_R": block_r,
            "BLOCK_S": min(stacked_ranks // block_r, next_power_of_2(num_slots)),
        }
        kernel = expand_kernel
    return launch(
        kernel,
        *(low, b, layer.reshape(1), slot, num_tokens, num_slots),
        *(len(low) * num_tokens, low.shape[2], pieces * width, width),
        target=target,
        name="lora_expand",
        out_type=jax.ShapeDtypeStruct((num_tokens, outer, pieces, width), b.dtype),
        grid=(pieces * cdiv(width, blocks["outputs"]), cdiv(num_tokens, blocks["tokens"]), outer),
        num_warps=blocks["warps"],
        num_stages=1,
        ALIGNMENT=math.gcd(width, 8),
        RANK=rank,
        BLOCK_W=blocks["outputs"],
        **options,
    )
