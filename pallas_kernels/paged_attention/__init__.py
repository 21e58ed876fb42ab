"""Ragged, paged attention: prefill, decode and speculative tree verification in one batch.

Call `plan_attention` once a step and `paged_attention` once a layer.
"""

from dataclasses import replace
from functools import partial

import jax

from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.paged_attention import reference
from pallas_kernels.paged_attention.tiles import (
    LONG_TILE,
    SMALL_STEP,
    AttentionPlan,
    Mask,
    RaggedBatch,
    SharedPrefixes,
    Variant,
    cut_into_tiles,
    lone_tiles,
    set_long_rows_apart,
)
from pallas_kernels.target import Target

__all__ = [
    "AttentionPlan",
    "Mask",
    "RaggedBatch",
    "SharedPrefixes",
    "paged_attention",
    "plan_attention",
]

# The Mosaic kernel reads no FP8. In a step of this size, it pays to dequantise its pages for it.
_FEWEST_TOKENS_TO_COPY, _COPIED_KEYS_PER_TOKEN = 1536, 2


def plan_attention(
    batch: RaggedBatch,
    *,
    num_tokens: int,
    group: int,
    head_dim: int,
    page_size: int,
    target: Target,
    is_fp8: bool = False,
    longest_row: int | None = None,
) -> AttentionPlan:
    """Tiles a batch that is padded to `num_tokens`, with `group` query heads for each KV head.

    `longest_row` bounds a row's new tokens, which spares the launches for longer ones.
    """
    longest_row = longest_row or num_tokens
    if longest_row == 1 if target.uses_triton else target.is_batch_invariant:
        tile_tokens = 1
    elif target.uses_triton:
        from pallas_kernels.paged_attention import triton_launch

        tile_tokens = triton_launch.tokens_per_tile(num_tokens, len(batch.slot), group, head_dim)
    else:
        tile_tokens = min(num_tokens, reference.TOKENS_PER_TILE)
    is_large = target.uses_triton and num_tokens > SMALL_STEP and longest_row > 1
    is_lone, long_rows = batch.num_tokens == 1, None
    has_long_rows = is_large and target.uses_mosaic_attention and longest_row >= LONG_TILE
    if has_long_rows and (not is_fp8 or num_tokens >= _FEWEST_TOKENS_TO_COPY):
        copies = -(-_COPIED_KEYS_PER_TOKEN * num_tokens // page_size) if is_fp8 else 0
        long_rows = set_long_rows_apart(batch, num_tokens, tile_tokens, page_size, copies)
    return AttentionPlan(
        tiles=cut_into_tiles(batch, num_tokens, tile_tokens, is_lone if is_large else None),
        page_table=batch.page_table,
        ancestors=batch.ancestors,
        depth=batch.depth,
        lone_tiles=lone_tiles(batch, num_tokens) if is_large else None,
        long_rows=long_rows,
        shared=batch.shared,
        tokens_per_tile=tile_tokens,
        page_size=page_size,
        target=target,
    )


def paged_attention(
    q: jax.Array,
    pool: jax.Array,
    layer: CacheLayer,
    plan: AttentionPlan,
    window: int | None = None,
    softcap: float | None = None,
    sinks: jax.Array | None = None,
    latent_size: int = 0,
    mask: Mask | None = None,
) -> jax.Array:
    """Attends to keys and values that are already in the pool, the new tokens' included.

    Args:
        q: `[tokens, kv_heads, group, head_dim]`.
        pool: see `kv_pool`. The values in a sequence's pages must be finite, to the end of its
            last page. All else that it does not own may be NaN. The pool has the type of `q`, or
            holds FP8's bits as uint8 if the plan was made for that.
        window: a query sees the keys less than this many positions behind it. Each row then reads
            its own keys, whatever the batch shares.
        softcap: a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: `[kv_heads * group]` logits that join the softmax's denominator.
        latent_size: if given, a token's whole entry is one key that all of `q` reads, and its value
            is that many of the key's first numbers.

    Returns:
        An array like `q`, but as wide as a value, with zeros for padding tokens.
    """
    variant = Variant(window, softcap, sinks, latent_size, mask or Mask())
    plan = replace(plan, shared=None) if window else plan
    if not plan.target.uses_triton:
        return reference.attend(q, pool, layer, plan, variant)
    from pallas_kernels.paged_attention import triton_launch

    parts = triton_launch.attend_to_shared(q, pool, layer, plan, variant)
    attend = partial(triton_launch.attend, q, pool, layer, variant=variant, shared_parts=parts)
    out = None
    if plan.lone_tiles is not None:
        lone = replace(plan, tiles=plan.lone_tiles, tokens_per_tile=1, depth=plan.depth[..., :1])
        out = attend(lone)
    if plan.long_rows is not None:
        from pallas_kernels.paged_attention import mosaic_kernel

        if not latent_size and mosaic_kernel.suits(q, plan.page_size):
            out = attend(replace(plan, tiles=plan.long_rows.other_tiles), out=out)
            return mosaic_kernel.attend(q, pool, layer, plan, variant, out)
    return attend(plan, out=out)
