"""Top-k in Triton. Many programs sum up a row's blocks, and then one selects among them."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels.launch import launch
from pallas_kernels.target import Target
from pallas_kernels.top_k.reference import BLOCK, TopK

_BLOCKS_TOGETHER = 32
_NO_KEY, _NO_ID = tl.constexpr(-(2**31) + 1), tl.constexpr(2**31 - 1)


def top_k(logits: jax.Array, count: int, target: Target) -> TopK:
    rows, vocab = logits.shape
    num_blocks, padded_count = triton.cdiv(vocab, BLOCK), triton.next_power_of_2(count)
    sizes = {"VOCAB": vocab, "BLOCKS": num_blocks, "BLOCK": BLOCK}
    summaries = launch(
        blocks_kernel,
        logits,
        target=target,
        name="top_k_blocks",
        out_type=(jax.ShapeDtypeStruct((rows, num_blocks), jnp.float32),) * 2,
        grid=(rows, triton.cdiv(num_blocks, _BLOCKS_TOGETHER)),
        num_warps=4,
        BLOCK_B=_BLOCKS_TOGETHER,
        **sizes,
    )
    shapes = ((rows, count), jnp.float32), ((rows, count), jnp.int32), ((rows, 1), jnp.float32)
    results = launch(
        select_kernel,
        *(logits, *summaries),
        target=target,
        name="top_k_select",
        out_type=tuple(jax.ShapeDtypeStruct(*shape) for shape in shapes),
        grid=(rows,),
        num_warps=max(4, min(16, padded_count // 8)),
        COUNT=count,
        BLOCK_B=triton.next_power_of_2(num_blocks),
        BLOCK_C=padded_count,
        **sizes,
    )
    return TopK(*results)


@triton.jit
def blocks_kernel(
    logits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    masses_ptr: tl.tensor,  # each block's sum of `exp(logit - maximum)`
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.program_id(1) * BLOCK_B + tl.arange(0, BLOCK_B)
    x, _ = _load_blocks(logits_ptr + row.to(tl.int64) * VOCAB, block, VOCAB, BLOCK)
    maxima = tl.max(x, 1)
    tl.store(maxima_ptr + row * BLOCKS + block, maxima, block < BLOCKS)
    masses = tl.sum(tl.exp(x - _finite(maxima)[:, None]), 1)
    tl.store(masses_ptr + row * BLOCKS + block, masses, block < BLOCKS)


@triton.jit
def select_kernel(
    logits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    normalizer_ptr: tl.tensor,
    COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    row, block, rank = tl.program_id(0), tl.arange(0, BLOCK_B), tl.arange(0, BLOCK_C)
    row_ptr = logits_ptr + row.to(tl.int64) * VOCAB
    maxima = tl.load(maxima_ptr + row * BLOCKS + block, block < BLOCKS, float("-inf"))
    masses = tl.load(masses_ptr + row * BLOCKS + block, block < BLOCKS, 0.0)
    peak = _finite(tl.max(maxima, 0))
    tl.store(normalizer_ptr + row, peak + tl.log(tl.sum(masses * tl.exp(maxima - peak), 0)))

    best_blocks = _select(maxima, block, min(COUNT, BLOCKS), BLOCKS, BLOCK_C)
    finalists, ids = _load_blocks(row_ptr, best_blocks, VOCAB, BLOCK)
    best = _select(finalists, ids, COUNT, 0, BLOCK_C)
    tl.store(ids_ptr + row * COUNT + rank, best, rank < COUNT)
    tl.store(values_ptr + row * COUNT + rank, tl.load(row_ptr + best), rank < COUNT)


@triton.jit
def _load_blocks(
    row_ptr: tl.tensor, block: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logits as they rank, and their ids. Those past the row's end rank last."""
    ids = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(row_ptr + ids, ids < VOCAB, float("-inf"))
    return tl.where(x == x, x, float("inf")), ids


@triton.jit
def _select(
    x: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr, FILLER: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tensor:
    """Returns the ids of the best, in order, and then `FILLER`."""
    bits = x.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # in the order of the floats
    chosen = tl.full([BLOCK_C], FILLER, tl.int32)
    for rank in range(COUNT):
        best = tl.min(tl.where(keys == tl.max(keys), ids, _NO_ID))
        keys = tl.where(ids == best, _NO_KEY, keys)
        chosen = tl.where(tl.arange(0, BLOCK_C) == rank, best, chosen)
    return chosen


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(x == float("-inf"), 0.0, x)
