"""Block sizes and grids for the Triton kernels of paged attention.

Nothing that varies between token buckets is a compile-time constant of a kernel, so a model
needs at most six kernels however many buckets it has.
"""

from functools import partial

import jax
import jax.numpy as jnp
import jax_triton
from triton import next_power_of_2

from pallas_kernels.paged_attention.tiles import AttentionPlan
from pallas_kernels.paged_attention.triton_kernel import attention_kernel, merge_kernel
from pallas_kernels.target import Target

_NARROW_ROWS = 16  # the fewest that a matrix unit takes: right for decoding
_WIDE_ROWS = 64  # right for prompts and large trees
_MAX_NARROW_TOKENS = 256  # up to here, narrow tiles also help a prompt to fill the GPU
_FEW_SPLITS, _MAX_SPLITS = 8, 32
_TOKENS_OF_A_WIDE_ROW = 16
_PROGRAMS_PER_MULTIPROCESSOR = 2


def tokens_per_tile(num_tokens: int, num_rows: int, group: int) -> int:
    narrow = num_tokens <= max(num_rows, _MAX_NARROW_TOKENS)
    narrow &= num_tokens < _TOKENS_OF_A_WIDE_ROW * num_rows
    return max(1, (_NARROW_ROWS if narrow else _WIDE_ROWS) // group)


def attend(
    q: jax.Array, pool: jax.Array, layer: jax.Array, plan: AttentionPlan, window: int | None
) -> jax.Array:
    num_tokens, kv_heads, group, head_dim = q.shape
    target = plan.target
    block_q = max(_NARROW_ROWS, next_power_of_2(plan.tokens_per_tile * group))
    block_d = max(16, next_power_of_2(head_dim))
    num_warps, deepest = (4 if block_q * block_d <= 64 * 128 else 8), 3
    if block_q == _NARROW_ROWS:
        # FP8's blocks are half the size, so more of them must be on their way.
        num_warps, deepest = (2, 6) if (pool.itemsize, q.itemsize) == (1, 2) else (4, 4)
    block_k, num_stages = _key_pipeline(block_q, block_d * q.itemsize, deepest, target)

    num_programs = len(plan.tiles) * kv_heads
    num_splits = 1
    if num_tokens <= _MAX_NARROW_TOKENS:
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * target.num_multiprocessors
        num_splits = max(1, min(_MAX_SPLITS, wanted // num_programs))
    split = num_splits > 1
    whole = jax.ShapeDtypeStruct(q.shape, q.dtype)
    parts = jax.ShapeDtypeStruct((*q.shape[:-1], num_splits, head_dim), jnp.float32)

    call = partial(jax_triton.triton_call, **target.triton_options)
    out, lse = call(
        q,
        pool,
        layer.reshape(1),
        plan.tiles,
        plan.page_table,
        plan.ancestors,
        plan.depth,
        pool.shape[1],
        plan.page_table.shape[1],
        kernel=attention_kernel,
        name="paged_attention",
        out_type=(
            parts if split else whole,
            jax.ShapeDtypeStruct(parts.shape[:-1] if split else (1,), jnp.float32),
        ),
        grid=(num_programs, num_splits),
        num_warps=num_warps,
        num_stages=num_stages,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PAGE=plan.page_size,
        WINDOW=window or 0,
        TREE_WORDS=plan.ancestors.shape[1] if len(plan.depth) > 1 else 0,
        BLOCK_Q=block_q,
        BLOCK_K=block_k,
        BLOCK_D=block_d,
        SKIP_MASKS=block_q > _NARROW_ROWS,
        SPLIT=split,
        HAS_FP8=target.has_fp8,
    )
    if not split:
        return out
    block_s = _FEW_SPLITS if num_splits <= _FEW_SPLITS else _MAX_SPLITS
    return call(
        out,
        lse,
        num_splits,
        kernel=merge_kernel,
        name="paged_attention_merge",
        out_type=whole,
        grid=(num_tokens * kv_heads * group,),
        num_warps=block_s // _FEW_SPLITS,
        HEAD_DIM=head_dim,
        BLOCK_S=block_s,
        BLOCK_D=block_d,
    )


def _key_pipeline(block_q: int, head_bytes: int, deepest: int, target: Target) -> tuple[int, int]:
    """Keys in a block and pipeline stages: the most that fit in shared memory."""
    block_k = max(16, min(64, 16384 // head_bytes))
    for num_stages in range(deepest, 1, -1):
        needed = (block_q + 2 * block_k * num_stages) * head_bytes + 4 * block_q * block_k
        if needed <= target.shared_memory_bytes:
            return block_k, num_stages
    return 16, 1
