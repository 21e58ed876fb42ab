"""The description of a ragged batch, and its division into units of work."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.target import Target


class RaggedBatch(NamedTuple):
    """One row for each sequence. The rows' new tokens lie end to end, followed by padding.

    New token i of a row has its KV at index `past + i` of the sequence. In a causal row that is
    also its position. In a tree row it is node i of the tree: it has position `past + depth[i]`,
    and sees the past and its own ancestors.
    """

    slot: jax.Array  # [rows] the sequence's row in `page_table`
    num_tokens: jax.Array  # [rows] new tokens; 0 in an unused row
    past: jax.Array  # [rows] tokens cached before them
    is_tree: jax.Array  # [rows]
    page_table: jax.Array  # [slots, pages a sequence]
    ancestors: jax.Array  # [nodes, ceil(nodes / 32)] from `tree_mask.ancestor_bits`
    depth: jax.Array  # [nodes]


class Tile(NamedTuple):
    """Consecutive new tokens of one row, which read the row's KV together."""

    slot: jax.Array
    first_token: jax.Array  # in the batch
    num_tokens: jax.Array  # 0 in an unused tile; those come last
    offset: jax.Array  # of the first token in its row
    past: jax.Array
    num_keys: jax.Array  # up to the tile's last token; 0 in a tile of padding
    is_tree: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionPlan:
    """All that the layers of one step share."""

    tiles: jax.Array  # [tiles, fields of Tile] int32
    page_table: jax.Array
    ancestors: jax.Array
    depth: jax.Array
    tokens_per_tile: int = field(metadata={"static": True})
    page_size: int = field(metadata={"static": True})
    target: Target = field(metadata={"static": True})


def cut_into_tiles(batch: RaggedBatch, num_tokens: int, tokens_per_tile: int) -> jax.Array:
    """Cover every token with a tile. The padding is one more row, which has no keys."""
    num_rows = len(batch.slot)
    most_waste = (num_rows + 1) * (tokens_per_tile - 1)
    num_tiles = min(num_tokens, (num_tokens + most_waste) // tokens_per_tile)
    counts = jnp.append(batch.num_tokens, num_tokens - batch.num_tokens.sum())
    tile_counts = -(-counts // tokens_per_tile)
    tile_ends = jnp.cumsum(tile_counts)

    index = jnp.arange(num_tiles)
    row = jnp.minimum((index[:, None] >= tile_ends).sum(1), num_rows)
    offset = (index - (tile_ends - tile_counts)[row]) * tokens_per_tile
    size = jnp.clip(counts[row] - offset, 0, tokens_per_tile)
    real_row = jnp.minimum(row, num_rows - 1)
    is_real = row < num_rows
    is_tree = batch.is_tree.astype(bool) & (batch.num_tokens > 1)  # a lone root is causal
    tile = Tile(
        slot=batch.slot[real_row],
        first_token=(jnp.cumsum(counts) - counts)[row] + offset,
        num_tokens=size,
        offset=offset,
        past=batch.past[real_row],
        num_keys=jnp.where(is_real, batch.past[real_row] + offset + size, 0),
        is_tree=is_real & is_tree[real_row],
    )
    return jnp.stack(tile, axis=1).astype(jnp.int32)
