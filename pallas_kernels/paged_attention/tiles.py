"""Describes a ragged batch of prefill and decode rows, and cuts it into tiles of queries."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.target import Target

LONG_TILE = 128  # tokens
# Up to this many tokens, one kernel takes all rows. In larger steps each kind of row has its own.
SMALL_STEP = 256
_PROGRAMS_PER_MULTIPROCESSOR = 2
_WIDE_QUERIES = 64  # in a tile for prefill, large trees or shared prefixes
_MOST_QUERY_VALUES = 2**14  # in a tile, whose sums must fit in registers


class SharedPrefixes[Array](NamedTuple):
    """Keys that several rows read together, in a pass before their own. See `shared.py`.

    That pass leaves *parts*: one token's attention over one range of keys, with its softmax mass.
    """

    tiles: Array  # [tiles, fields of Tile], whose `first_token` is an index into `members`
    members: Array  # [parts, 2] a token of the batch, and the part that the tile makes for it
    rows: Array  # [rows, 3] the last three fields of each row's own tiles


class RaggedBatch(NamedTuple):
    """One row for each sequence. The rows' new tokens lie end to end, followed by padding.

    New token i of a row has its KV at index `past + i` of the sequence. In a causal row that is
    also its position. In a tree row it is node i of the tree: it has position `past + depth[i]`,
    and sees the past and its own ancestors. All rows have one tree, or each slot has its own.
    """

    slot: jax.Array  # [rows] where its pages start in `page_table`; they may run on into later rows
    num_tokens: jax.Array  # [rows] new tokens; 0 in an unused row
    past: jax.Array  # [rows] tokens cached before them
    is_tree: jax.Array  # [rows]
    page_table: jax.Array  # [tables, slots, pages a sequence]
    ancestors: jax.Array  # [slots or no axis, nodes, ceil(nodes / 32)] see `tree_mask`
    depth: jax.Array  # [slots or no axis, nodes]
    shared: SharedPrefixes[jax.Array] | None = None
    # A drafter runs a tree level by level. Then the nodes before this one have their KV already,
    # and the new tokens are the next ones.
    first_node: jax.Array | int = 0
    is_causal: bool = True  # if not, a layer may let each token see all of its row's new tokens


class Tile(NamedTuple):
    """Consecutive new tokens of one row, which read the row's KV together."""

    slot: jax.Array
    first_token: jax.Array  # in the batch
    num_tokens: jax.Array  # 0 in an unused tile; those come last
    offset: jax.Array  # of the first token in its row
    past: jax.Array
    num_keys: jax.Array  # up to the last that the tile may see; 0 in a tile of padding
    is_tree: jax.Array
    # Only a batch with shared prefixes has these fields. A layer with a window ignores them.
    first_key: jax.Array | int = 0  # the keys before it are in the parts
    first_part: jax.Array | int = 0  # the row's. Each of its tokens has `num_parts`, in a run
    num_parts: jax.Array | int = 0


class LongTile(NamedTuple):
    """`LONG_TILE` consecutive tokens of a prefill row. A row's last two tiles may overlap."""

    slot: jax.Array
    first_token: jax.Array  # in the batch
    position: jax.Array  # of that token


class LongRows(NamedTuple):
    """A second tiling of the batch, for the Mosaic kernel, which takes only long prefill rows."""

    tiles: jax.Array  # [tiles, fields of LongTile] int32, those with the most keys first
    num_tiles: jax.Array  # [1] that are in use
    other_tiles: jax.Array  # [tiles, fields of Tile] for the rest of `AttentionPlan.tiles`
    # If the kernel cannot read the pool, it reads a copy of these pages. A tile's `slot` then is
    # the index of its row's first page in the copy.
    copied_pages: jax.Array | None  # [tables, pages]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionPlan:
    """All that the layers of one step share."""

    tiles: jax.Array  # [tiles, fields of Tile] int32
    page_table: jax.Array
    ancestors: jax.Array
    depth: jax.Array
    lone_tiles: jax.Array | None  # for one-token rows (decodes), if `tiles` leaves those out
    long_rows: LongRows | None
    shared: SharedPrefixes[jax.Array] | None
    tokens_per_tile: int = field(metadata={"static": True})
    page_size: int = field(metadata={"static": True})
    target: Target = field(metadata={"static": True})


class Mask(NamedTuple):
    """What a query sees, in a drafter's layers. Long rows and shared prefixes ignore it."""

    is_causal: bool = True  # if not, it sees all of its row. See `RaggedBatch.is_causal`
    first_key: int = 0  # no query sees the keys before this one
    has_fixed_window: bool = False  # every query's window starts where that of its row's first does


class Variant(NamedTuple):
    """How a layer's attention differs from the plain kind. See `paged_attention`."""

    window: int | None
    softcap: float | None
    sinks: jax.Array | None
    latent_size: int
    mask: Mask = Mask()


def wide_tile_tokens(group: int, head_dim: int) -> int:
    """Returns the most tokens that a Triton program takes at once."""
    padded = 1 << (head_dim - 1).bit_length()
    return max(1, min(_WIDE_QUERIES, _MOST_QUERY_VALUES // padded) // group)


def tiles_at_once(target: Target, kv_heads: int) -> int:
    """Counts the tiles that keep a GPU busy. Each has a program for every KV head."""
    return max(1, _PROGRAMS_PER_MULTIPROCESSOR * target.num_multiprocessors // kv_heads)


def cut_into_tiles(
    batch: RaggedBatch, num_tokens: int, tokens_per_tile: int, is_left_out: jax.Array | None = None
) -> jax.Array:
    """Covers every token with a tile. The padding is one more row, which has no keys."""
    num_rows = len(batch.slot)
    most_waste = (num_rows + 1) * (tokens_per_tile - 1)
    num_tiles = min(num_tokens, (num_tokens + most_waste) // tokens_per_tile)
    counts = jnp.append(batch.num_tokens, num_tokens - batch.num_tokens.sum())
    covered = counts if is_left_out is None else jnp.where(jnp.append(is_left_out, 0), 0, counts)
    row, offset = _deal(covered, num_tiles, tokens_per_tile)
    size = jnp.clip(counts[row] - offset, 0, tokens_per_tile)
    real_row = jnp.minimum(row, num_rows - 1)
    is_real = row < num_rows
    is_tree = batch.is_tree.astype(bool) & (batch.num_tokens > 1)  # a lone root is causal
    end = batch.first_node + jnp.where(batch.is_causal, offset + size, counts[row])
    tile = Tile(
        slot=batch.slot[real_row],
        first_token=(jnp.cumsum(counts) - counts)[row] + offset,
        num_tokens=size,
        offset=batch.first_node + offset,
        past=batch.past[real_row],
        num_keys=jnp.where(is_real, batch.past[real_row] + end, 0),
        is_tree=is_real & is_tree[real_row],
    )
    tiles = jnp.stack(tile[:7], axis=1).astype(jnp.int32)
    if batch.shared is None:
        return tiles
    shared = jnp.where(is_real[:, None], batch.shared.rows[real_row], 0)
    # As one fusion, the two can take XLA several seconds to compile.
    return jnp.hstack([jax.lax.optimization_barrier(tiles), shared])


def lone_tiles(batch: RaggedBatch, num_tokens: int) -> jax.Array:
    """Makes a tile for each row of one token. The spare tiles may cover some padding."""
    return cut_into_tiles(batch, num_tokens, 1, batch.num_tokens != 1)[: len(batch.slot)]


def set_long_rows_apart(
    batch: RaggedBatch, num_tokens: int, tokens_per_tile: int, page_size: int, most_copies: int
) -> LongRows:
    """Tiles the long prefill rows apart from the others. With `most_copies`, a row counts as long
    only if its pages fit in a copy of that many."""
    is_long = (batch.num_tokens >= LONG_TILE) & ~batch.is_tree.astype(bool)
    slot, copied_pages = batch.slot, None
    if most_copies:
        num_pages = -(-(batch.past + batch.num_tokens) // page_size)
        is_long &= num_pages <= most_copies
        ends = jnp.cumsum(jnp.where(is_long, num_pages, 0))
        is_long &= ends <= most_copies
        row, index = _deal(jnp.where(is_long, num_pages, 0), most_copies, 1)
        last = jnp.maximum(num_pages[row] - 1, 0)
        slot, copied_pages = (
            ends - num_pages,
            batch.page_table[:, slot[row], jnp.minimum(index, last)],
        )
    counts = jnp.where(is_long, batch.num_tokens, 0)
    whole = num_tokens // LONG_TILE
    row, offset = _deal(counts, whole + min(whole, len(counts)), LONG_TILE)
    is_used = offset < counts[row]
    offset = jnp.minimum(offset, counts[row] - LONG_TILE)
    tile = LongTile(
        slot=slot[row],
        first_token=(jnp.cumsum(batch.num_tokens) - batch.num_tokens)[row] + offset,
        position=batch.past[row] + offset,
    )
    order = jnp.argsort(jnp.where(is_used, -tile.position, 1))
    return LongRows(
        jnp.stack(tile, axis=1).astype(jnp.int32)[order],
        is_used.sum(keepdims=True, dtype=jnp.int32),
        cut_into_tiles(batch, num_tokens, tokens_per_tile, is_long | (batch.num_tokens == 1)),
        copied_pages,
    )


def _deal(counts: jax.Array, num_tiles: int, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns each tile's row and its offset there. Spare tiles lie past the last row's end."""
    tile_counts = -(-counts // size)
    tile_ends, index = jnp.cumsum(tile_counts), jnp.arange(num_tiles)
    row = jnp.minimum((index[:, None] >= tile_ends).sum(1), len(counts) - 1)
    return row, (index - (tile_ends - tile_counts)[row]) * size
