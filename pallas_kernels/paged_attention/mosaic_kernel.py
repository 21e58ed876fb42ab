"""Flash attention for long prefill chunks on Hopper, in Pallas Mosaic GPU.

The kernel is persistent and warp-specialised. Each program works through *items*: one query head of
one tile. A producer warpgroup fetches pages with TMA. Two consumers take half of the tile's tokens
each, and take turns at the tensor cores, so one's softmax overlaps the other's matmuls.

A head of 256 or more fills a consumer's registers with its sums, so its queries stay in shared
memory. A head of 512 is two items, which compute the same scores and half of the values each.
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
from pallas_kernels.kv_pool import CacheLayer, own_part
from pallas_kernels.mosaic import SWIZZLED, Ring, kernel, tiling
from pallas_kernels.paged_attention.tiles import LONG_TILE, AttentionPlan, LongTile, Variant

_ROWS = LONG_TILE // 2  # of one warpgroup
_KEYS_PER_COPY = 64
_PIECE = 64  # columns of a head: 128 bytes, the most that can be swizzled
_MOST_VALUES = 256  # columns of a head that one item sums
# By head size, the keys in a block and the stages of their rings. They fill shared memory.
_PIPELINES = {64: (128, 2), 128: (128, 2), 256: (64, 2), 512: (64, 1)}
_LOWEST = -1e30  # a finite starting maximum: with -inf, a fully masked block would give NaN

type _Softmax = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # weights, best, total, weighted


class _Problem(NamedTuple):
    """All that is fixed when the kernel is compiled."""

    group: int
    head_dim: int
    page_size: int
    run_size: int
    window: int | None
    softcap: float | None
    num_keys: int  # in a block
    num_stages: int

    @property
    def value_dim(self) -> int:
        return min(self.head_dim, _MOST_VALUES)

    @property
    def is_wide(self) -> bool:
        return self.head_dim >= _MOST_VALUES

    def first_key(self, position: jax.Array) -> Any:
        return 0 if self.window is None else jnp.maximum(position - self.window + 1, 0)


class _Item(NamedTuple):
    tile: LongTile
    column: jax.Array  # its first one among all heads' results
    last_block: jax.Array  # of keys. They are taken from the last to the first
    num_blocks: jax.Array


def suits(q: jax.Array, page_size: int) -> bool:
    return q.itemsize == 2 and q.shape[-1] in _PIPELINES and page_size % _KEYS_PER_COPY == 0


def attend(
    q: jax.Array,
    pool: jax.Array,
    layer: CacheLayer,
    plan: AttentionPlan,
    variant: Variant,
    out: jax.Array,
) -> jax.Array:
    """Returns `out` with the tokens of `plan.long_rows` filled in."""
    assert plan.long_rows is not None
    num_tokens, kv_heads, group, head_dim = q.shape
    table, size = plan.page_table, kv_heads * head_dim
    if (pages := plan.long_rows.copied_pages) is not None:
        plane, run, offset = layer.locate(pool, size)
        bits = pool.reshape(len(pool), -1, plan.page_size, *pool.shape[2:])[
            plane, pages[layer.table]
        ]
        bits = own_part(bits.reshape(-1, *pool.shape[2:]), run, offset, size)
        pool = from_bits(bits).astype(q.dtype)[None]
        index, layer = jnp.arange(pages.shape[1]), CacheLayer(jnp.int32(0), jnp.int32(0))
        table = (index[:, None] + index[None])[None]
    sizes = group, head_dim, plan.page_size, pool.shape[4]
    problem = _Problem(*sizes, variant.window, variant.softcap, *_PIPELINES[head_dim])
    items_per_tile = kv_heads * group * head_dim // problem.value_dim
    num_programs = min(plan.target.num_multiprocessors, len(plan.long_rows.tiles) * items_per_tile)

    def program(q: Any, pool: Any, which: Any, number: Any, tiles: Any, *others: Any) -> None:
        count, table, *sinks, (queries, keys, values, results, turns) = others
        me, resident = lax.axis_index("warpgroup"), None
        if problem.is_wide:
            results, resident = queries.buffers
            queries, results = queries._replace(buffers=results), results.at[0]
        rings = queries, keys, values
        each_item = partial(_for_each_item, problem, tiles, count[0], items_per_tile)

        @pl.when(me == 2)
        def _() -> None:
            plgpu.set_max_registers(24, action="decrease")
            per_plane = pool.shape[2] // (2 * size)
            plane, first = lax.div(number[0], per_plane), lax.rem(number[0], per_plane) * size
            each_item(partial(_fetch, problem, q, pool, plane, first, table, which[0], *rings))
            for ring in rings:
                ring.drain()

        @pl.when(me < 2)
        def _() -> None:
            plgpu.set_max_registers(240, action="increase")
            for ring in rings:
                ring.free_all()
            pl.when(me == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            buffers = *rings, resident, results, turns
            each_item(
                partial(_compute, problem, out_ref, sinks[0] if sinks else None, *buffers, me)
            )
            pl.when(me == 0)(lambda: plgpu.barrier_wait(turns.at[0]))
            plgpu.wait_smem_to_gmem(0)

    out_ref = jax.new_ref(out.reshape(num_tokens, -1))
    kernel(
        program,
        scratch_types=[_shared_memory(problem, q.dtype)],
        grid=(num_programs,),
        grid_names=("program",),
        num_threads=3,
        thread_name="warpgroup",
    )(
        q.reshape(num_tokens, -1),
        pool.reshape(*pool.shape[:2], -1),
        *layer.arrays,
        plan.long_rows.tiles,
        plan.long_rows.num_tiles,
        table,
        *(() if variant.sinks is None else (variant.sinks.astype(jnp.float32),)),
    )
    return jax.freeze(out_ref).reshape(q.shape)


def _shared_memory(problem: _Problem, dtype: Any) -> tuple[Any, ...]:
    """Wide queries arrive in one layout, and are read in another. Their results replace them."""
    by_token = partial(plgpu.SMEM, dtype=dtype, transforms=SWIZZLED)  # any token may come first
    tiled = partial(plgpu.SMEM, dtype=dtype, transforms=tiling(dtype))
    halves = 2, problem.head_dim // _PIECE, _ROWS, _PIECE
    queries = Ring.of(by_token((1, *halves)), halves[0] * halves[1])
    if problem.is_wide:
        queries = queries._replace(buffers=plgpu.RefUnion(queries.buffers, tiled(halves)))
    block, num_copies = (problem.num_stages, problem.num_keys), problem.num_keys // _KEYS_PER_COPY
    return (
        queries,
        Ring.of(tiled((*block, problem.head_dim)), num_copies),
        Ring.of(tiled((*block, problem.value_dim)), num_copies),
        None if problem.is_wide else by_token(halves),
        plgpu.Barrier(num_barriers=2),
    )


def _for_each_item(
    problem: _Problem,
    tiles: Any,
    num_tiles: jax.Array,
    items_per_tile: int,
    work: Callable[[_Item, jax.Array], None],
) -> None:
    """Deals the items to programs in snake order, which evens the load as the longest come first.

    `work` also gets the number of blocks that went through the rings before.
    """
    me, width = lax.axis_index("program"), lax.axis_size("program")

    def index(turn: jax.Array) -> jax.Array:
        return turn * width + jnp.where(turn & 1 == 0, me, width - 1 - me)

    def visit(turn: jax.Array, num_done: jax.Array) -> jax.Array:
        at = lax.div(index(turn), items_per_tile)
        tile = LongTile(*(tiles[at, field] for field in range(len(LongTile._fields))))
        last_block = lax.div(tile.position + LONG_TILE - 1, problem.num_keys)
        num_blocks = last_block + 1 - lax.div(problem.first_key(tile.position), problem.num_keys)
        column = lax.rem(index(turn), items_per_tile) * problem.value_dim
        work(_Item(tile, column, last_block, num_blocks), num_done)
        return num_done + num_blocks

    num_items = num_tiles * items_per_tile
    whole = lax.div(num_items, width)
    lax.fori_loop(0, whole + (index(whole) < num_items).astype(jnp.int32), visit, jnp.int32(0))


def _fetch(
    problem: _Problem,
    q: Any,
    pool: Any,
    plane: jax.Array,
    layer_start: jax.Array,  # among the keys of an entry
    tables: Any,
    table: jax.Array,
    queries: Ring,
    keys: Ring,
    values: Ring,
    item: _Item,
    num_done: jax.Array,
) -> None:
    tile, head_dim, page_size = item.tile, problem.head_dim, problem.page_size
    head = lax.div(item.column, head_dim)
    start, run_size = layer_start + lax.div(head, problem.group) * head_dim, problem.run_size
    key_column = lax.div(start, run_size) * 2 * run_size + lax.rem(start, run_size)
    value_column = key_column + run_size + lax.rem(item.column, head_dim)

    def fetch_block(ring: Ring, column: jax.Array, step: Any) -> None:
        stage, entries = lax.rem(num_done + step, problem.num_stages), []
        first, last = (
            lax.div(key, _KEYS_PER_COPY) * _KEYS_PER_COPY
            for key in (problem.first_key(tile.position), tile.position + LONG_TILE - 1)
        )
        for offset in range(0, problem.num_keys, _KEYS_PER_COPY):
            # Keys that nobody sees may have no page, so others stand in for them.
            key = jnp.clip((item.last_block - step) * problem.num_keys + offset, first, last)
            page = tables[table, tile.slot, lax.div(key, page_size)]
            entries.append(page * page_size + lax.rem(key, page_size))
        plgpu.barrier_wait(ring.is_free.at[stage])
        for part, entry in enumerate(entries):
            plgpu.copy_gmem_to_smem(
                pool.at[plane, pl.ds(entry, _KEYS_PER_COPY), pl.ds(column, ring.buffers.shape[-1])],
                ring.buffers.at[stage, pl.ds(part * _KEYS_PER_COPY, _KEYS_PER_COPY)],
                ring.is_full.at[stage],
            )

    fetch_block(keys, key_column, 0)
    plgpu.barrier_wait(queries.is_free.at[0])
    for half in range(2):
        for piece in range(head_dim // _PIECE):
            rows = pl.ds(tile.first_token + half * _ROWS, _ROWS)
            source = q.at[rows, pl.ds(head * head_dim + piece * _PIECE, _PIECE)]
            plgpu.copy_gmem_to_smem(
                source, queries.buffers.at[0, half, piece], queries.is_full.at[0]
            )

    @pl.loop(1, item.num_blocks)  # in the order in which the consumers need them
    def _(step: jax.Array) -> None:
        fetch_block(keys, key_column, step)
        fetch_block(values, value_column, step - 1)

    fetch_block(values, value_column, item.num_blocks - 1)


def _compute(
    problem: _Problem,
    out: Any,
    sinks: Any,
    queries: Ring,
    keys: Ring,
    values: Ring,
    resident: Any,
    results: Any,
    turns: Any,
    me: jax.Array,
    item: _Item,
    num_done: jax.Array,
) -> None:
    _, head_dim, _, _, window, softcap, num_keys, num_stages = problem
    value_dim, dtype, layout = problem.value_dim, out.dtype, plgpu.Layout.WGMMA
    pieces = [slice(start, start + _PIECE) for start in range(0, head_dim, _PIECE)]
    scale = math.log2(math.e) * (softcap or head_dim**-0.5)  # the softmax is in base 2
    plgpu.barrier_wait(queries.is_full.at[0])
    q = []
    for index in range(len(pieces)):
        q.append(plgpu.load(queries.buffers.at[0, me, index], layout=layout))
        if problem.is_wide:
            resident[me, index] = q.pop()
    plgpu.commit_smem()  # TMA and the tensor cores may only go there after this
    if not problem.is_wide:
        plgpu.barrier_arrive(queries.is_free.at[0])

    def start_scores(scores: Any, stage: jax.Array, step: Any) -> None:
        # If the addresses did not seem to vary, the compiler would hoist them all, and spill.
        zero = (num_done + step) >> 31 if problem.is_wide else 0
        for index, piece in enumerate(pieces):
            part = resident.at[me + zero, index] if problem.is_wide else q[index]
            plgpu.wgmma(scores, part, keys.buffers.at[stage + zero, :, piece].transpose((1, 0)))

    def softmax_block(
        scores: jax.Array, best: jax.Array, step: Any, is_masked: bool
    ) -> tuple[jax.Array, jax.Array]:
        if softcap:
            scores = jnp.tanh(scores * (head_dim**-0.5 / softcap))
        if is_masked:
            row, column = (
                plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=layout)
                for axis in range(2)
            )
            query = row + (item.tile.position + me * _ROWS - (item.last_block - step) * num_keys)
            scores = jnp.where(column <= query, scores, -jnp.inf)
            if window is not None:
                scores = jnp.where(column > query - window, scores, -jnp.inf)
        best = jnp.maximum(best, scores.max(axis=1) * scale)
        return jnp.exp2(scores * scale - _across(best, num_keys)), best

    def begin(scores: Any) -> jax.Array:
        stage = lax.rem(num_done, num_stages)
        plgpu.barrier_wait(keys.is_full.at[stage])
        start_scores(scores, stage, 0)
        result = scores[...]
        plgpu.barrier_arrive(keys.is_free.at[stage])
        return result

    def advance(step: jax.Array, state: _Softmax, is_masked: bool) -> _Softmax:
        """Runs this block's QK matmul together with the PV matmul of the block before."""
        weights, best, total, weighted = state
        stage, before = (lax.rem(num_done + step - lag, num_stages) for lag in range(2))

        def matmuls(scores: Any, sums: Any) -> tuple[jax.Array, ...]:
            sums[...] = weighted
            plgpu.barrier_wait(keys.is_full.at[stage])
            plgpu.barrier_wait(values.is_full.at[before])
            plgpu.barrier_wait(turns.at[me])
            start_scores(scores, stage, step)
            plgpu.wgmma(sums, weights, values.buffers.at[before])
            plgpu.barrier_arrive(turns.at[1 - me])
            result = plgpu.wgmma_accumulator_load(scores, wait_n=1)
            plgpu.barrier_arrive(keys.is_free.at[stage])
            return *softmax_block(result, best, step, is_masked), sums[...]

        new, new_best, weighted = pl.run_scoped(matmuls, scores_type, sums_type)
        plgpu.barrier_arrive(values.is_free.at[before])
        decay = jnp.exp2(best - new_best)
        total = total * decay + new.sum(axis=1)
        return new.astype(dtype), new_best, total, weighted * _across(decay, value_dim)

    scores_type, sums_type = (plgpu.ACC((_ROWS, n), jnp.float32) for n in (num_keys, value_dim))
    lowest = plgpu.layout_cast(jnp.full(_ROWS, _LOWEST, jnp.float32), layout.reduce(1))
    weights, best = softmax_block(pl.run_scoped(begin, scores_type), lowest, 0, True)
    zeros = plgpu.layout_cast(jnp.zeros((_ROWS, value_dim), jnp.float32), layout)
    state = weights.astype(dtype), best, weights.sum(axis=1), zeros
    # The first steps hold the diagonal, and the last ones the edge of a window.
    clear_begin = item.last_block + 1 - lax.div(item.tile.position, num_keys)
    clear_end = item.num_blocks
    if window is not None:
        shared_from = problem.first_key(item.tile.position + LONG_TILE - 1) + num_keys - 1
        clear_end = jnp.maximum(item.last_block + 1 - lax.div(shared_from, num_keys), clear_begin)
    state = lax.fori_loop(1, clear_begin, partial(advance, is_masked=True), state)
    state = lax.fori_loop(clear_begin, clear_end, partial(advance, is_masked=False), state)
    if window is not None:
        state = lax.fori_loop(clear_end, item.num_blocks, partial(advance, is_masked=True), state)

    weights, best, total, weighted = state
    if sinks is not None:
        total += jnp.exp2(sinks[lax.div(item.column, head_dim)] * math.log2(math.e) - best)
    stage = lax.rem(num_done + item.num_blocks - 1, num_stages)
    plgpu.barrier_wait(values.is_full.at[stage])

    def finish(sums: Any) -> jax.Array:
        sums[...] = weighted
        plgpu.wgmma(sums, weights, values.buffers.at[stage])
        return sums[...]

    weighted = pl.run_scoped(finish, sums_type)
    plgpu.barrier_arrive(values.is_free.at[stage])

    result = (weighted * _across(1 / total, value_dim)).astype(dtype)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for index, piece in enumerate(pieces[: value_dim // _PIECE]):
        results[me, index] = result[:, piece]
    plgpu.commit_smem()
    rows = pl.ds(item.tile.first_token + me * _ROWS, _ROWS)
    for index, piece in enumerate(pieces[: value_dim // _PIECE]):
        columns = pl.ds(item.column + piece.start, _PIECE)
        plgpu.copy_smem_to_gmem(results.at[me, index], out.at[rows, columns])
    if problem.is_wide:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(queries.is_free.at[0])


def _across(column: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(column, (len(column), width), [0])
