"""Launches the experts' Triton kernels: a sort, and two grouped matmuls."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from pallas_kernels.experts.operands import ExpertMatmul, Finish, most_tiles
from pallas_kernels.experts.triton_kernel import grouped_matmul_kernel, sort_kernel
from pallas_kernels.launch import launch
from pallas_kernels.matmul.triton_kernel import accumulates_fast
from pallas_kernels.matmul.triton_mxfp4 import arranged
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

_SORT_BLOCK, _PAIRS_PER_WARP = 4096, 256
_FEWEST_INPUTS = 32  # in a block, for the tensor cores
_TILES_TOGETHER = 8  # these run side by side, so that an expert's tiles find its weight in L2
# With these registers a thread, two programs of eight warps fit a multiprocessor. One then
# multiplies while the other starts or ends.
_TWO_PROGRAMS = 128


class Sorted(NamedTuple):
    experts: jax.Array  # [tokens, top_k]
    lists: jax.Array  # see `sort_kernel`
    counts: jax.Array | None


def sort(experts: jax.Array, num_experts: int, target: Target) -> Sorted:
    if len(experts) == 1:  # each pair is a tile
        return Sorted(experts, experts, None)
    block = min(_SORT_BLOCK, next_power_of_2(experts.size))
    sizes = num_experts * len(experts) + experts.size, num_experts + 1
    lists, counts = launch(
        sort_kernel,
        *(experts, *experts.shape),
        target=target,
        name="sort_by_expert",
        out_type=tuple(jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes),
        grid=(num_experts + 1,),
        num_warps=cdiv(block, _PAIRS_PER_WARP),
        EXPERTS=num_experts,
        BLOCK=block,
    )
    return Sorted(experts, lists, counts)


def grouped_matmul(
    x: jax.Array, matmul: ExpertMatmul, pairs: Sorted, finish: Finish, target: Target
) -> jax.Array:
    (num_tokens, top_k), weight, num_inputs = pairs.experts.shape, matmul.weight, x.shape[1]
    num_experts, num_outputs, glu = matmul.shape[0], math.prod(matmul.shape[1:]), finish.glu
    inputs, num_pairs = matmul.inputs(x, target), num_tokens * top_k
    group = weight.group_size(num_inputs)
    blocks = block_sizes(
        "grouped_matmul",
        target,
        weight_bits=weight.bits,
        input_bits=8 * inputs.values.itemsize,
        tokens=num_tokens,
        inputs=num_inputs,
        has_groups=group < num_inputs,
        pairs_an_expert=cdiv(num_pairs, num_experts),
        shared_memory=target.shared_memory_bytes // 1024,
    )
    block_k = min(blocks["inputs"], max(_FEWEST_INPUTS, next_power_of_2(num_inputs)))
    span = math.gcd(group, block_k) if group < num_inputs or weight.bits == 4 else 0
    if weight.bits == 4 and weight.zero is None:
        inputs = inputs._replace(values=arranged(inputs.values, block_k, target))
    num_tiles = most_tiles(num_pairs, num_experts + 1, blocks["tokens"])
    num_tiles = num_pairs if pairs.counts is None else num_tiles
    together = 1 if num_tokens <= blocks["tokens"] else _TILES_TOGETHER
    sums_a_thread = blocks["tokens"] * blocks["outputs"] // (32 * blocks["warps"])
    fits_twice = blocks["warps"] == 8 and sums_a_thread <= 64 and inputs.values.itemsize == 2
    return launch(
        grouped_matmul_kernel,
        *(*inputs, *weight, None if matmul.layer is None else matmul.layer.reshape(1)),
        *(matmul.bias, finish.addend, finish.weights),
        *(pairs.lists, pairs.counts, num_tokens, len(x)),
        target=target,
        name="grouped_matmul",
        out_type=jax.ShapeDtypeStruct((num_pairs, num_outputs // (2 if glu else 1)), x.dtype),
        grid=(together * cdiv(num_outputs, blocks["outputs"]), cdiv(num_tiles, together)),
        num_warps=blocks["warps"],
        num_stages=blocks["stages"],
        max_registers=_TWO_PROGRAMS if fits_twice else 0,
        EXPERTS=num_experts,
        TOP_K=top_k,
        OUTPUTS=num_outputs,
        INPUTS=num_inputs,
        GROUP=group,
        SPAN=span,
        PER_BYTE=2 if weight.bits == 4 else 1,
        GATE=glu.activation if glu else "",
        INTERLEAVED=bool(glu and glu.is_interleaved),
        LIMIT=glu.limit if glu else 0.0,
        ALPHA=glu.alpha if glu else 1.0,
        HAS_FP8=target.has_fp8,
        USE_PTX=x.dtype != jnp.float32,
        FAST_ACCUMULATION=accumulates_fast(blocks["tokens"], target),
        TOGETHER=together,
        BLOCK_E=next_power_of_2(num_experts + 1),
        BLOCK_T=blocks["tokens"],
        BLOCK_O=blocks["outputs"],
        BLOCK_K=span if span and inputs.scale is not None else block_k,
    )
