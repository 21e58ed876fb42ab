"""Launches the Triton kernels of paged attention."""

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.launch import launch
from pallas_kernels.paged_attention.tiles import SMALL_STEP, AttentionPlan, Variant
from pallas_kernels.paged_attention.triton_kernel import attention_kernel, merge_kernel
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

_NARROW_ROWS = 16  # the fewest that tensor cores take: right for decoding
_WIDE_ROWS = 64  # right for prefill and large trees
_MOST_QUERY_VALUES = 2**14  # in a tile, whose sums must fit in registers
_FEW_SPLITS, _MAX_SPLITS = 8, 32
_MERGE_DIMS = {_FEW_SPLITS: 128, _MAX_SPLITS: 16}  # for one warp
_TOKENS_OF_A_WIDE_ROW = 16
_PROGRAMS_PER_MULTIPROCESSOR, _MAX_WARPS_PER_MULTIPROCESSOR = 2, 32


def tokens_per_tile(num_tokens: int, num_rows: int, group: int, head_dim: int) -> int:
    narrow = num_tokens <= SMALL_STEP and num_tokens < _TOKENS_OF_A_WIDE_ROW * num_rows
    wide = min(_WIDE_ROWS, _MOST_QUERY_VALUES // next_power_of_2(head_dim))
    return max(1, (_NARROW_ROWS if narrow else wide) // group)


def attend(
    q: jax.Array,
    pool: jax.Array,
    layer: CacheLayer,
    plan: AttentionPlan,
    variant: Variant,
    out: jax.Array | None = None,
) -> jax.Array:
    """Fills in the tokens of `plan.tiles`. A large step can give `out` with others filled in."""
    num_tokens, kv_heads, group, key_size = q.shape
    target, head_dim = plan.target, variant.latent_size or key_size
    block_q = max(_NARROW_ROWS, next_power_of_2(plan.tokens_per_tile * group))
    block_d = max(16, next_power_of_2(head_dim))
    blocks = block_sizes(
        "attention",
        target,
        tokens=num_tokens,
        queries=block_q,
        head_dim=block_d,
        kv_bits=8 * pool.itemsize,
        input_bits=8 * q.itemsize,
    )
    is_narrow, num_warps = block_q == _NARROW_ROWS, blocks["warps"]
    block_k, num_stages = _key_pipeline(
        block_q, block_d * q.itemsize, blocks["keys"], blocks["stages"], target
    )

    num_programs, num_splits = len(plan.tiles) * kv_heads, 1
    if num_tokens <= SMALL_STEP:
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * target.num_multiprocessors
        # Wide tiles are chosen where the rows are few and long, so most of those in use are full.
        busy = len(plan.tiles) if is_narrow else cdiv(num_tokens, plan.tokens_per_tile)
        num_splits = max(1, min(_MAX_SPLITS, wanted // (busy * kv_heads)))
    else:  # most tiles may be unused, and even a program that ends at once takes time
        most = _MAX_WARPS_PER_MULTIPROCESSOR // num_warps * target.num_multiprocessors
        num_programs = min(len(plan.tiles), cdiv(most, kv_heads)) * kv_heads
    split = num_splits > 1
    whole = jax.ShapeDtypeStruct((*q.shape[:-1], head_dim), q.dtype)
    parts = jax.ShapeDtypeStruct((*q.shape[:-1], num_splits, head_dim), jnp.float32)
    lse = jax.ShapeDtypeStruct(parts.shape[:-1] if split else (1,), jnp.float32)
    given = () if out is None else (jax.new_ref(out),)

    results = launch(
        attention_kernel,
        *(q, pool, *layer.arrays, plan.tiles, plan.page_table, plan.ancestors, plan.depth),
        *(variant.sinks, len(plan.tiles), pool.shape[1], *plan.page_table.shape[1:], *given),
        target=target,
        name="paged_attention",
        out_type=(lse,) if given else (parts if split else whole, lse),
        grid=(num_programs, num_splits),
        num_warps=num_warps,
        num_stages=num_stages,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        STRIDE=pool.shape[2] * 2 * pool.shape[4],
        RUN=pool.shape[4],
        PAGE=plan.page_size,
        WINDOW=variant.window or 0,
        SOFTCAP=variant.softcap or 0,
        ROPE_DIM=key_size - head_dim,
        TREE_WORDS=plan.ancestors.shape[1] if len(plan.depth) > 1 else 0,
        BLOCK_Q=block_q,
        BLOCK_K=block_k,
        BLOCK_D=block_d,
        BLOCK_R=max(16, next_power_of_2(key_size - head_dim)),
        SKIP_MASKS=not is_narrow,
        # With half the bytes for as many instructions, masking costs more than a few spare keys.
        READ_WHOLE=is_narrow and pool.itemsize == 1 and plan.page_size % block_k == 0,
        SPLIT=split,
        HAS_FP8=target.has_fp8,
        USE_PTX=target.is_hopper,
    )
    if not split:
        return jax.freeze(given[0]) if given else results[0]
    block_s = _FEW_SPLITS if num_splits <= _FEW_SPLITS else _MAX_SPLITS
    block_d = min(block_d, _MERGE_DIMS[block_s])
    return launch(
        merge_kernel,
        *(*results, num_splits),
        target=target,
        name="paged_attention_merge",
        out_type=whole,
        grid=(num_tokens * kv_heads * group, cdiv(head_dim, block_d)),
        num_warps=1,
        HEAD_DIM=head_dim,
        BLOCK_S=block_s,
        BLOCK_D=block_d,
    )


def _key_pipeline(
    block_q: int, head_bytes: int, most_keys: int, deepest: int, target: Target
) -> tuple[int, int]:
    """Returns the most keys a block, and pipeline stages, that fit in shared memory."""
    for block_k in (size for size in (64, 32, 16) if size <= most_keys):
        for num_stages in range(deepest, 1, -1):
            needed = (block_q + 2 * block_k * num_stages) * head_bytes + 4 * block_q * block_k
            if needed <= target.shared_memory_bytes:
                return block_k, num_stages
    return 16, 1
