"""Launches the Triton kernels of paged attention."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.launch import launch
from pallas_kernels.paged_attention.tiles import (
    SMALL_STEP,
    AttentionPlan,
    Variant,
    tiles_at_once,
    wide_tile_tokens,
)
from pallas_kernels.paged_attention.triton_kernel import (
    attention_kernel,
    merge_kernel,
)
from pallas_kernels.paged_attention.triton_segments import SEGMENTS, merge_segments_kernel
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

_NARROW_ROWS = 16  # the fewest that tensor cores take: right for decoding
_FEW_SPLITS, _MAX_SPLITS = 8, 32
_FEWEST_MERGE_DIMS, _MOST_MERGE_DIMS = 16, 128  # for one warp
_MOST_MERGE_PROGRAMS = 1024  # starting 8,192 takes 10 µs, however little each does
_TOKENS_OF_A_WIDE_ROW = 16
_MAX_WARPS_PER_MULTIPROCESSOR = 32

type Parts = tuple[jax.Array, jax.Array]  # float32 results, and the log2 of their softmax mass


def tokens_per_tile(num_tokens: int, num_rows: int, group: int, head_dim: int) -> int:
    narrow = num_tokens <= SMALL_STEP and num_tokens < _TOKENS_OF_A_WIDE_ROW * num_rows
    return max(1, _NARROW_ROWS // group) if narrow else wide_tile_tokens(group, head_dim)


def attend_to_shared(
    q: jax.Array, pool: jax.Array, layer: CacheLayer, plan: AttentionPlan, variant: Variant
) -> Parts | None:
    """Reads the shared prefixes, if the plan can have any."""
    if plan.shared is None:
        return None
    _, kv_heads, group, key_size = q.shape
    tiles, members, _ = plan.shared
    head_dim = variant.latent_size or key_size
    width = wide_tile_tokens(group, head_dim)
    plan = replace(plan, tiles=tiles, tokens_per_tile=width, depth=plan.depth[..., :1])
    return launch(
        attention_kernel,
        *_operands(q, pool, layer, plan, (None, members, None, None)),
        name="shared_prefix_attention",
        out_type=_parts_like(len(members), kv_heads, group, head_dim),
        grid=(tiles_at_once(plan.target, kv_heads) * kv_heads, 1),
        SPLIT=True,
        **_options(q, pool, plan, variant, is_shared=True),
    )


def attend(
    q: jax.Array,
    pool: jax.Array,
    layer: CacheLayer,
    plan: AttentionPlan,
    variant: Variant,
    shared_parts: Parts | None,
    out: jax.Array | None = None,
) -> jax.Array:
    """Fills in the tokens of `plan.tiles`. A large step can give `out` with others filled in."""
    num_tokens, kv_heads, group, _ = q.shape
    target, options = plan.target, _options(q, pool, plan, variant)
    head_dim, is_narrow = options["HEAD_DIM"], _is_narrow(plan, group)

    num_programs, num_splits = len(plan.tiles) * kv_heads, 1
    if num_tokens <= SMALL_STEP:
        # Wide tiles are chosen where the rows are few and long, so most of those in use are full.
        busy = len(plan.tiles) if is_narrow else cdiv(num_tokens, plan.tokens_per_tile)
        num_splits = max(1, min(_MAX_SPLITS, tiles_at_once(target, kv_heads) // busy))
    else:  # most tiles may be unused, and even a program that ends at once takes time
        most = _MAX_WARPS_PER_MULTIPROCESSOR // options["num_warps"] * target.num_multiprocessors
        num_programs = min(len(plan.tiles), cdiv(most, kv_heads)) * kv_heads
    split = num_splits > 1
    whole = jax.ShapeDtypeStruct((*q.shape[:-1], head_dim), q.dtype)
    no_lse = jax.ShapeDtypeStruct((1,), jnp.float32)
    outputs = _parts_like(*q.shape[:-1], num_splits, head_dim) if split else (whole, no_lse)
    if split and target.is_batch_invariant:
        shapes = ((*q.shape[:-1], SEGMENTS.value, size) for size in (head_dim, 2))
        outputs = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    given = () if out is None else (jax.new_ref(out),)

    results = launch(
        attention_kernel,
        *_operands(q, pool, layer, plan, (variant.sinks, None, *(shared_parts or (None, None)))),
        *given,
        name="paged_attention",
        out_type=(no_lse,) if given else outputs,
        grid=(num_programs, num_splits),
        SPLIT=split,
        **options,
    )
    if not split:
        return jax.freeze(given[0]) if given else results[0]
    if target.is_batch_invariant:
        return launch(
            merge_segments_kernel,
            *(*results, variant.sinks),
            target=target,
            name="paged_attention_merge",
            out_type=whole,
            grid=(num_tokens * kv_heads * group,),
            num_warps=cdiv(options["BLOCK_D"], _MOST_MERGE_DIMS),
            HEADS=kv_heads * group,
            **{name: options[name] for name in ("HEAD_DIM", "BLOCK_D", "USE_PTX")},
        )
    return _merge(results, whole, options["BLOCK_D"], target)


def _merge(parts: Parts, whole: jax.ShapeDtypeStruct, padded_dim: int, target: Target) -> jax.Array:
    """With many splits, several warps share a row's dimensions, unless the rows are many too."""
    num_splits, head_dim = parts[0].shape[-2:]
    block_d = min(padded_dim, _MOST_MERGE_DIMS)
    if num_splits > _FEW_SPLITS:
        spread = next_power_of_2(cdiv(whole.size, _MOST_MERGE_PROGRAMS))
        block_d = min(block_d, max(_FEWEST_MERGE_DIMS, spread))
    return launch(
        merge_kernel,
        *(*parts, num_splits),
        target=target,
        name="paged_attention_merge",
        out_type=whole,
        grid=(whole.size // head_dim, cdiv(head_dim, block_d)),
        num_warps=1,
        HEAD_DIM=head_dim,
        BLOCK_S=max(_FEW_SPLITS, next_power_of_2(num_splits)),
        BLOCK_D=block_d,
    )


def _is_narrow(plan: AttentionPlan, group: int) -> bool:
    return plan.tokens_per_tile * group <= _NARROW_ROWS


def _parts_like(*shape: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)


def _operands(
    q: jax.Array,
    pool: jax.Array,
    layer: CacheLayer,
    plan: AttentionPlan,
    optional: tuple[jax.Array | None, ...],
) -> tuple[Any, ...]:
    """Returns the inputs of `attention_kernel`. `optional` has the four that may be None."""
    arrays = q, pool, *layer.arrays, plan.tiles, plan.page_table, plan.ancestors, plan.depth
    return *arrays, *optional, len(plan.tiles), pool.shape[1], *plan.page_table.shape[1:]


def _options(
    q: jax.Array, pool: jax.Array, plan: AttentionPlan, variant: Variant, is_shared: bool = False
) -> dict[str, Any]:
    """Chooses the block sizes and other constants of `attention_kernel`."""
    num_tokens, kv_heads, group, key_size = q.shape
    target, head_dim = plan.target, variant.latent_size or key_size
    is_invariant = target.is_batch_invariant
    tile_tokens = wide_tile_tokens(group, head_dim) if is_invariant else plan.tokens_per_tile
    block_q = max(_NARROW_ROWS, next_power_of_2(tile_tokens * group))
    block_d = max(16, next_power_of_2(head_dim))
    blocks = block_sizes(
        "attention",
        target,
        is_large_step=num_tokens > SMALL_STEP,
        is_shared=is_shared,
        queries=block_q,
        head_dim=block_d,
        kv_bits=8 * pool.itemsize,
        input_bits=8 * q.itemsize,
    )
    is_narrow, num_nodes = _is_narrow(plan, group), plan.depth.shape[-1]
    block_k, num_stages = _key_pipeline(
        block_q, block_d * q.itemsize, blocks["keys"], blocks["stages"], target
    )
    reads_whole = is_narrow and pool.itemsize == 1 and plan.page_size % block_k == 0
    return {
        "target": target,
        "num_warps": blocks["warps"],
        "num_stages": num_stages,
        "TILE_FIELDS": plan.tiles.shape[1],
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "STRIDE": pool.shape[2] * 2 * pool.shape[4],
        "RUN": pool.shape[4],
        "PAGE": plan.page_size,
        "WINDOW": variant.window or 0,
        "SOFTCAP": variant.softcap or 0,
        "ROPE_DIM": key_size - head_dim,
        "TREE_WORDS": plan.ancestors.shape[-1] if num_nodes > 1 else 0,
        "TREE_STRIDE": num_nodes if plan.depth.ndim > 1 else 0,
        "IS_CAUSAL": variant.mask.is_causal,
        "FIRST_KEY": variant.mask.first_key,
        "FIXED_WINDOW": variant.mask.has_fixed_window,
        "BLOCK_Q": block_q,
        "BLOCK_K": block_k,
        "BLOCK_D": block_d,
        "BLOCK_R": max(16, next_power_of_2(key_size - head_dim)),
        # The blocks at a window's edge would run after later ones.
        "SKIP_MASKS": not is_narrow and not (is_invariant and variant.window),
        # With half the bytes for as many instructions, masking costs more than a few spare keys.
        "READ_WHOLE": reads_whole and not is_invariant,
        "IS_INVARIANT": is_invariant,
        "HAS_FP8": target.has_fp8,
        "USE_PTX": target.is_hopper,
    }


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
