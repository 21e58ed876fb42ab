"""Flash attention for long prefill chunks on Hopper, in Pallas Mosaic GPU.

The kernel is persistent and warp-specialised. Each program works through *items*: one query head of
one tile. A producer warpgroup fetches pages with TMA. Two consumers take half of the tile's tokens
each, and take turns at the tensor cores, so one's softmax overlaps the other's matmuls.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.float8 import from_bits
from pallas_kernels.mosaic import SWIZZLED, TILED, kernel
from pallas_kernels.paged_attention.tiles import LONG_TILE, AttentionPlan, LongTile

_ROWS = LONG_TILE // 2  # of one warpgroup
_KEYS, _KEYS_PER_COPY = 128, 64
_PIECE = 64  # columns of a head: 128 bytes, the most that can be swizzled
_STAGES = 2
_LOWEST = -1e30  # a finite starting maximum: with -inf, a fully masked block would give NaN

type _Softmax = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # weights, best, total, weighted


class _Ring(NamedTuple):
    """A ring of shared-memory buffers that the producer fills, and the two consumers read."""

    buffers: Any
    is_full: Any
    is_free: Any

    @classmethod
    def of(cls, buffers: Any, num_copies: int) -> "_Ring":
        barriers = partial(plgpu.Barrier, num_barriers=buffers.shape[0])
        return cls(buffers, barriers(num_arrivals=num_copies), barriers(num_arrivals=2))


class _Item(NamedTuple):
    tile: LongTile
    head: jax.Array
    num_blocks: jax.Array  # of keys. They are taken from the last to the first


def suits(q: jax.Array, page_size: int) -> bool:
    return q.itemsize == 2 and q.shape[-1] in (64, 128) and page_size % _KEYS_PER_COPY == 0


def attend(
    q: jax.Array, pool: jax.Array, layer: jax.Array, plan: AttentionPlan, out: jax.Array
) -> jax.Array:
    """Returns `out` with the tokens of `plan.long_rows` filled in."""
    assert plan.long_rows is not None
    table = plan.page_table
    if (pages := plan.long_rows.copied_pages) is not None:
        bits = pool.reshape(len(pool), -1, plan.page_size, *pool.shape[2:])[layer, pages]
        pool, layer = from_bits(bits).astype(q.dtype).reshape(1, -1, *pool.shape[2:]), 0 * layer
        table = jnp.arange(len(pages))[:, None] + jnp.arange(len(pages))[None]
    num_tokens, kv_heads, group, head_dim = q.shape
    num_heads, num_pieces = kv_heads * group, head_dim // _PIECE
    num_programs = min(plan.target.num_multiprocessors, len(plan.long_rows.tiles) * num_heads)
    by_token = partial(plgpu.SMEM, dtype=q.dtype, transforms=SWIZZLED)  # any token may come first
    by_key = plgpu.SMEM((_STAGES, _KEYS, head_dim), q.dtype, transforms=TILED)

    def program(
        q: Any, pool: Any, layer: Any, tiles: Any, count: Any, table: Any, scratch: Any
    ) -> None:
        queries, keys, values, results, turns = scratch
        rings, me = (queries, keys, values), lax.axis_index("warpgroup")
        each_item = partial(_for_each_item, tiles, count[0], num_heads)

        @pl.when(me == 2)
        def _() -> None:
            plgpu.set_max_registers(24, action="decrease")
            each_item(partial(_fetch, q, pool, layer[0], table, plan.page_size, group, *rings))
            for ring in rings:
                for stage in range(ring.buffers.shape[0]):
                    plgpu.barrier_wait(ring.is_free.at[stage])

        @pl.when(me < 2)
        def _() -> None:
            plgpu.set_max_registers(240, action="increase")
            for ring in rings:
                for stage in range(ring.buffers.shape[0]):
                    plgpu.barrier_arrive(ring.is_free.at[stage])
            pl.when(me == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            each_item(partial(_compute, out_ref, *rings, results.at[me], turns, me))
            pl.when(me == 0)(lambda: plgpu.barrier_wait(turns.at[0]))
            plgpu.wait_smem_to_gmem(0)

    out_ref = jax.new_ref(out.reshape(num_tokens, -1))
    scratch = (
        _Ring.of(by_token((1, 2, num_pieces, _ROWS, _PIECE)), 2 * num_pieces),
        _Ring.of(by_key, _KEYS // _KEYS_PER_COPY),
        _Ring.of(by_key, _KEYS // _KEYS_PER_COPY),
        by_token((2, num_pieces, _ROWS, _PIECE)),
        plgpu.Barrier(num_barriers=2),
    )
    kernel(
        program,
        scratch_types=[scratch],
        grid=(num_programs,),
        grid_names=("program",),
        num_threads=3,
        thread_name="warpgroup",
    )(
        q.reshape(num_tokens, -1),
        pool.reshape(*pool.shape[:2], -1),
        layer.reshape(1),
        plan.long_rows.tiles,
        plan.long_rows.num_tiles,
        table,
    )
    return jax.freeze(out_ref).reshape(q.shape)


def _for_each_item(
    tiles: Any, num_tiles: jax.Array, num_heads: int, work: Callable[[_Item, jax.Array], None]
) -> None:
    """Deals the items to programs in snake order, which evens the load as the longest come first.

    `work` also gets the number of blocks that went through the rings before.
    """
    me, width = lax.axis_index("program"), lax.axis_size("program")

    def index(turn: jax.Array) -> jax.Array:
        return turn * width + jnp.where(turn & 1 == 0, me, width - 1 - me)

    def visit(turn: jax.Array, num_done: jax.Array) -> jax.Array:
        at = lax.div(index(turn), num_heads)
        tile = LongTile(*(tiles[at, field] for field in range(len(LongTile._fields))))
        num_blocks = lax.div(tile.position + LONG_TILE + _KEYS - 1, _KEYS)
        work(_Item(tile, lax.rem(index(turn), num_heads), num_blocks), num_done)
        return num_done + num_blocks

    num_items = num_tiles * num_heads
    whole = lax.div(num_items, width)
    lax.fori_loop(0, whole + (index(whole) < num_items).astype(jnp.int32), visit, jnp.int32(0))


def _fetch(
    q: Any,
    pool: Any,
    layer: jax.Array,
    table: Any,
    page_size: int,
    group: int,
    queries: _Ring,
    keys: _Ring,
    values: _Ring,
    item: _Item,
    num_done: jax.Array,
) -> None:
    tile, head_dim = item.tile, keys.buffers.shape[-1]
    plgpu.barrier_wait(queries.is_free.at[0])
    for half in range(2):
        for piece in range(head_dim // _PIECE):
            rows = pl.ds(tile.first_token + half * _ROWS, _ROWS)
            source = q.at[rows, pl.ds(item.head * head_dim + piece * _PIECE, _PIECE)]
            plgpu.copy_gmem_to_smem(
                source, queries.buffers.at[0, half, piece], queries.is_full.at[0]
            )

    @pl.loop(0, item.num_blocks)
    def _(step: jax.Array) -> None:
        stage, entries = lax.rem(num_done + step, _STAGES), []
        last = lax.div(tile.position + LONG_TILE - 1, _KEYS_PER_COPY) * _KEYS_PER_COPY
        for offset in range(0, _KEYS, _KEYS_PER_COPY):
            # Keys that nobody sees may have no page, so others stand in for them.
            key = jnp.minimum((item.num_blocks - 1 - step) * _KEYS + offset, last)
            page = table[tile.slot, lax.div(key, page_size)]
            entries.append(page * page_size + lax.rem(key, page_size))
        for kind, ring in enumerate((keys, values)):
            columns = pl.ds((2 * lax.div(item.head, group) + kind) * head_dim, head_dim)
            plgpu.barrier_wait(ring.is_free.at[stage])
            for part, entry in enumerate(entries):
                plgpu.copy_gmem_to_smem(
                    pool.at[layer, pl.ds(entry, _KEYS_PER_COPY), columns],
                    ring.buffers.at[stage, pl.ds(part * _KEYS_PER_COPY, _KEYS_PER_COPY)],
                    ring.is_full.at[stage],
                )


def _compute(
    out: Any,
    queries: _Ring,
    keys: _Ring,
    values: _Ring,
    results: Any,
    turns: Any,
    me: jax.Array,
    item: _Item,
    num_done: jax.Array,
) -> None:
    head_dim, dtype, layout = keys.buffers.shape[-1], out.dtype, plgpu.Layout.WGMMA
    pieces = [slice(start, start + _PIECE) for start in range(0, head_dim, _PIECE)]
    scale = math.log2(math.e) / math.sqrt(head_dim)  # the softmax is in base 2
    plgpu.barrier_wait(queries.is_full.at[0])
    q = [plgpu.load(queries.buffers.at[0, me, i], layout=layout) for i in range(len(pieces))]
    plgpu.commit_smem()  # TMA may only write there after these reads
    plgpu.barrier_arrive(queries.is_free.at[0])

    def start_scores(scores: Any, stage: jax.Array) -> None:
        for part, piece in zip(q, pieces, strict=True):
            plgpu.wgmma(scores, part, keys.buffers.at[stage, :, piece].transpose((1, 0)))

    def softmax_block(
        scores: jax.Array, best: jax.Array, step: Any, is_masked: bool
    ) -> tuple[jax.Array, jax.Array]:
        if is_masked:
            row, column = (
                plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=layout)
                for axis in range(2)
            )
            lead = item.tile.position + me * _ROWS - (item.num_blocks - 1 - step) * _KEYS
            scores = jnp.where(column <= row + lead, scores, -jnp.inf)
        best = jnp.maximum(best, scores.max(axis=1) * scale)
        return jnp.exp2(scores * scale - _across(best, _KEYS)), best

    def begin(scores: Any) -> jax.Array:
        stage = lax.rem(num_done, _STAGES)
        plgpu.barrier_wait(keys.is_full.at[stage])
        start_scores(scores, stage)
        result = scores[...]
        plgpu.barrier_arrive(keys.is_free.at[stage])
        return result

    def advance(step: jax.Array, state: _Softmax, is_masked: bool) -> _Softmax:
        """Runs this block's QK matmul together with the PV matmul of the block before."""
        weights, best, total, weighted = state
        stage, before = (lax.rem(num_done + step - lag, _STAGES) for lag in range(2))

        def matmuls(scores: Any, sums: Any) -> tuple[jax.Array, ...]:
            sums[...] = weighted
            plgpu.barrier_wait(keys.is_full.at[stage])
            plgpu.barrier_wait(values.is_full.at[before])
            plgpu.barrier_wait(turns.at[me])
            start_scores(scores, stage)
            plgpu.wgmma(sums, weights, values.buffers.at[before])
            plgpu.barrier_arrive(turns.at[1 - me])
            result = plgpu.wgmma_accumulator_load(scores, wait_n=1)
            plgpu.barrier_arrive(keys.is_free.at[stage])
            return *softmax_block(result, best, step, is_masked), sums[...]

        new, new_best, weighted = pl.run_scoped(matmuls, scores_type, sums_type)
        plgpu.barrier_arrive(values.is_free.at[before])
        decay = jnp.exp2(best - new_best)
        total = total * decay + new.sum(axis=1)
        return new.astype(dtype), new_best, total, weighted * _across(decay, head_dim)

    scores_type, sums_type = (plgpu.ACC((_ROWS, n), jnp.float32) for n in (_KEYS, head_dim))
    lowest = plgpu.layout_cast(jnp.full(_ROWS, _LOWEST, jnp.float32), layout.reduce(1))
    weights, best = softmax_block(pl.run_scoped(begin, scores_type), lowest, 0, True)
    zeros = plgpu.layout_cast(jnp.zeros((_ROWS, head_dim), jnp.float32), layout)
    state = weights.astype(dtype), best, weights.sum(axis=1), zeros
    num_masked = item.num_blocks - lax.div(item.tile.position, _KEYS)
    state = lax.fori_loop(1, num_masked, partial(advance, is_masked=True), state)
    state = lax.fori_loop(num_masked, item.num_blocks, partial(advance, is_masked=False), state)

    weights, _, total, weighted = state
    stage = lax.rem(num_done + item.num_blocks - 1, _STAGES)
    plgpu.barrier_wait(values.is_full.at[stage])

    def finish(sums: Any) -> jax.Array:
        sums[...] = weighted
        plgpu.wgmma(sums, weights, values.buffers.at[stage])
        return sums[...]

    weighted = pl.run_scoped(finish, sums_type)
    plgpu.barrier_arrive(values.is_free.at[stage])

    result = (weighted * _across(1 / total, head_dim)).astype(dtype)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for index, piece in enumerate(pieces):
        results[index] = result[:, piece]
    plgpu.commit_smem()
    rows = pl.ds(item.tile.first_token + me * _ROWS, _ROWS)
    for index, piece in enumerate(pieces):
        columns = pl.ds(item.head * head_dim + piece.start, _PIECE)
        plgpu.copy_smem_to_gmem(results.at[index], out.at[rows, columns])


def _across(column: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(column, (len(column), width), [0])
