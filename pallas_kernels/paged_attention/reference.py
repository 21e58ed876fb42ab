"""Paged attention in `jax.numpy`: the path for CPUs and older GPUs, and the kernels' oracle.

Both loops have bounds that are data, so the cost follows the real context lengths.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import float8
from pallas_kernels.kv_pool import CacheLayer, read_kv
from pallas_kernels.paged_attention.tiles import AttentionPlan, Tile, Variant
from pallas_kernels.tree_mask import sees

TOKENS_PER_TILE = 32
_KEYS_PER_BLOCK = 128
_LOWEST = -1e30  # a finite starting maximum: with -inf, a fully masked block would give NaN

type _Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running maximum, total and weighted sum


def attend(
    q: jax.Array,
    pool: jax.Array,
    layer: CacheLayer,
    plan: AttentionPlan,
    variant: Variant,
) -> jax.Array:
    """Each tile adds its keys to the running softmax of its tokens. Shared tiles are only more of
    them, so this needs no parts."""
    tiles, members = plan.tiles, jnp.arange(len(q))
    if plan.shared:
        tiles = jnp.vstack([tiles, plan.shared.tiles.at[:, 1].add(len(q))])  # `first_token`
        members = jnp.append(members, plan.shared.members[:, 0])
    is_real = Tile(*tiles.T).num_keys > 0
    real_tiles = jnp.flatnonzero(is_real, size=len(tiles))

    def run(width: int, tile: Tile, softmax: jax.Array) -> jax.Array:
        lane = jnp.arange(width)
        tokens = jnp.where(lane < tile.num_tokens, members[tile.first_token + lane], len(q))
        queries = q.at[tokens].get(mode="clip").astype(jnp.float32)
        start = _split(softmax.at[tokens].get(mode="clip").swapaxes(0, 1))
        result = _attend_tile(queries, pool, layer, plan, tile, variant, start)
        return softmax.at[tokens].set(jnp.concatenate(result, -1).swapaxes(0, 1), mode="drop")

    def visit(index: jax.Array, softmax: jax.Array) -> jax.Array:
        tile = Tile(*tiles[real_tiles[index]])
        if plan.tokens_per_tile == 1:
            return run(1, tile, softmax)
        # A decoding row should not pay for a whole tile of queries.
        narrow, wide = partial(run, 1), partial(run, plan.tokens_per_tile)
        return lax.cond(tile.num_tokens == 1, narrow, wide, tile, softmax)

    zeros = jnp.zeros((*q.shape[:-1], variant.latent_size or q.shape[-1]), jnp.float32)
    start = zeros[..., :1] + _LOWEST, zeros[..., :1], zeros
    if variant.sinks is not None:  # a sink is like a first key whose value is zero
        start = zeros[..., :1] + variant.sinks.reshape(q.shape[1], -1, 1), zeros[..., :1] + 1, zeros
    _, total, weighted = _split(lax.fori_loop(0, is_real.sum(), visit, jnp.concatenate(start, -1)))
    return (weighted / jnp.maximum(total, 1e-30)).astype(q.dtype)  # padding has no keys


def _split(softmax: jax.Array) -> _Softmax:
    return softmax[..., :1], softmax[..., 1:2], softmax[..., 2:]


def soft_capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def _attend_tile(
    q: jax.Array,
    pool: jax.Array,
    layer: CacheLayer,
    plan: AttentionPlan,
    tile: Tile,
    variant: Variant,
    start: _Softmax,
) -> _Softmax:
    """Online softmax over blocks of keys. `q` is `[width, kv_heads, group, head_dim]`."""
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    window, softcap, _, latent_size, mask = variant
    is_invariant, path = plan.target.is_batch_invariant, None
    if is_invariant and plan.depth.shape[-1] > 1:
        tile, path = _as_if_accepted(plan, tile)
    query = tile.past + tile.offset + jnp.arange(len(q))
    first_key = jnp.int32(tile.first_key)
    if window is not None:
        earliest = jnp.where(tile.is_tree | mask.has_fixed_window, tile.past, query[0])
        first_key = jnp.maximum(earliest - window + 1, 0)
    first_key = jnp.maximum(first_key, mask.first_key)
    origin = first_key - first_key % _KEYS_PER_BLOCK if is_invariant else first_key
    pages, width = plan.page_table.reshape(len(plan.page_table), -1), plan.page_table.shape[2]

    def visit(block: jax.Array, state: _Softmax) -> _Softmax:
        best, total, weighted = state
        key = origin + block * _KEYS_PER_BLOCK + jnp.arange(_KEYS_PER_BLOCK)
        # Past the end, read the last key again: what lies there may be NaN, and 0 * NaN is NaN.
        stored = jnp.clip(key, first_key, tile.num_keys - 1)
        if path is not None:
            level = jnp.clip(stored - tile.past, 0, len(path) - 1)
            stored += path[level] - level
        page = pages[layer.table, tile.slot * width + stored // plan.page_size]
        entries = page * plan.page_size + stored % plan.page_size
        heads = (1, q.shape[-1] // 2) if latent_size else (q.shape[1], q.shape[-1])
        kv = read_kv(pool, layer, entries, *heads)
        kv = (float8.from_bits(kv) if kv.dtype == jnp.uint8 else kv).astype(jnp.float32)
        k, v = kv[:, :, 0], kv[:, :, 1]
        if latent_size:
            k = kv.reshape(len(kv), 1, -1).repeat(q.shape[1], axis=1)
            v = k[..., :latent_size]
        scores = einsum("qhgd,khd->hqgk", q, k) / math.sqrt(q.shape[-1])
        scores = soft_capped(scores, softcap)
        visible = _visible(query[:, None], key[None, :], plan, tile, variant)
        scores = jnp.where(visible[None, :, None, :], scores, -jnp.inf)
        new_best = jnp.maximum(best, scores.max(-1, keepdims=True))
        decay, weights = jnp.exp(best - new_best), jnp.exp(scores - new_best)
        return (
            new_best,
            total * decay + weights.sum(-1, keepdims=True),
            weighted * decay + einsum("hqgk,khd->hqgd", weights, v),
        )

    num_blocks = -(-(tile.num_keys - origin) // _KEYS_PER_BLOCK)
    return lax.fori_loop(0, num_blocks, visit, start)


def _as_if_accepted(plan: AttentionPlan, tile: Tile) -> tuple[Tile, jax.Array]:
    """Turns the tile of one node into a causal one at the node's position. Also returns the node
    at each depth on its path, since that is where those keys lie."""
    ancestors, depth = plan.ancestors, plan.depth
    if depth.ndim > 1:
        ancestors, depth = ancestors[tile.slot], depth[tile.slot]
    nodes, node = jnp.arange(len(depth)), jnp.minimum(tile.offset, len(depth) - 1)
    path = jnp.flatnonzero(sees(ancestors, node, nodes), size=len(depth))
    offset = jnp.where(tile.is_tree, depth[node], tile.offset)
    causal = tile._replace(offset=offset, num_keys=tile.past + offset + 1, is_tree=0 * tile.is_tree)
    return causal, jnp.where(tile.is_tree, path, nodes)


def _visible(
    query: jax.Array, key: jax.Array, plan: AttentionPlan, tile: Tile, variant: Variant
) -> jax.Array:
    """Whether a query sees a key, given their indices in the sequence's KV."""
    visible = ((key <= query) | (not variant.mask.is_causal)) & (key < tile.num_keys)
    ancestors, depth, num_nodes = plan.ancestors, plan.depth, plan.depth.shape[-1]
    if num_nodes > 1:
        if depth.ndim > 1:
            ancestors, depth = ancestors[tile.slot], depth[tile.slot]
        in_tree = (tile.is_tree != 0) & (key >= tile.past)
        query_node = jnp.clip(query - tile.past, 0, num_nodes - 1)
        key_node = jnp.clip(key - tile.past, 0, num_nodes - 1)
        visible &= ~in_tree | sees(ancestors, query_node, key_node)
        query = jnp.where(tile.is_tree, tile.past + depth[query_node], query)
        key = jnp.where(in_tree, tile.past + depth[key_node], key)
    query = tile.past if variant.mask.has_fixed_window else query
    return visible if variant.window is None else visible & (query - key < variant.window)
