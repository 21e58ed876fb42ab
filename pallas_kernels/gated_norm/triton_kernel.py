"""The gated norm in Triton. A program takes a few value heads of one token."""

import math

import jax
import triton
import triton.language as tl

from pallas_kernels.epilogue import Norm
from pallas_kernels.launch import launch
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.matmul.triton_split_k import load_total
from pallas_kernels.target import Target
from pallas_kernels.triton_sums import row_sums

_HEADS_TOGETHER, _WARPS = 16, 4


def gated_norm(
    y: jax.Array, z: SplitKOutput, norm: Norm, is_real: jax.Array, target: Target
) -> jax.Array:
    num_tokens, heads, group, size = y.shape
    assert not norm.adds_one
    return launch(
        gated_norm_kernel,
        *(*z.arrays, num_tokens, y, norm.gain, norm.eps, is_real),
        target=target,
        name="gated_norm",
        out_type=jax.ShapeDtypeStruct((num_tokens, heads * group * size), y.dtype),
        grid=(num_tokens, triton.cdiv(heads * group, _HEADS_TOGETHER)),
        num_warps=_WARPS,
        SPLITS=len(z.parts),
        OUTPUTS=math.prod(z.parts.shape[2:]),
        HEADS=heads,
        GROUP=group,
        SIZE=size,
        IS_INVARIANT=target.is_batch_invariant,
        BLOCK_H=_HEADS_TOGETHER,
        BLOCK_S=triton.next_power_of_2(size),
    )


@triton.jit
def gated_norm_kernel(
    parts_ptr: tl.tensor,
    token_scale_ptr: tl.tensor | None,
    output_scale_ptr: tl.tensor | None,
    lora_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    y_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    eps: tl.tensor,
    is_real_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEADS: tl.constexpr,  # of keys
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    exists, at = (
        (head < HEADS * GROUP) & (lane < SIZE),
        (token * HEADS * GROUP + head) * SIZE + lane,
    )
    sums = parts_ptr, token_scale_ptr, output_scale_ptr, lora_ptr, bias_ptr, num_tokens
    output = (head // GROUP + 1) * (OUTPUTS // HEADS) - (GROUP - head % GROUP) * SIZE + lane
    gate = load_total(sums, token, output, exists, SPLITS, OUTPUTS)
    y = tl.load(y_ptr + at, exists, 0.0).to(tl.float32)
    gain = tl.load(gain_ptr + lane, lane < SIZE, 0.0).to(tl.float32)
    is_real = tl.load(is_real_ptr + token) != 0
    y *= tl.rsqrt(row_sums(y * y, IS_INVARIANT) / SIZE + eps)
    tl.store(out_ptr + at, tl.where(is_real, y * gain * gate * tl.sigmoid(gate), 0.0), exists)
