"""A matmul for many tokens on Hopper, in Pallas Mosaic GPU. It runs wide experts, and stands in for
cuBLAS under batch invariance, since it adds 16-bit products in the order of the Triton kernel.

The kernel is persistent and warp-specialised. A producer warpgroup fetches blocks with TMA, and
runs ahead into the next tile while two consumers, with half of its tokens each, store the last.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic import ROW_BYTES, SWIZZLED, Ring, kernel, tiling
from pallas_kernels.target import Target

TILE_TOKENS, _OUTPUTS, _STAGES = 128, 256, 4  # with `ROW_BYTES` of inputs, these fill shared memory
_ROWS = TILE_TOKENS // 2  # of one consumer
_ALIGNMENT = 8  # of a tile's first token and first output
_TILES_IN_A_BAND = 16  # of tokens. The tiles in flight then cover a square, and share most in L2


class Groups(NamedTuple):
    """Makes it a grouped matmul, in which every `TILE_TOKENS` tokens have their own expert."""

    expert: jax.Array  # [tokens / TILE_TOKENS]
    num_used: jax.Array  # [1] of those. The results of later tokens are undefined
    scale: jax.Array | None  # [experts * outputs] float32; multiplies the sums


class _Tile(NamedTuple):
    first_token: jax.Array
    first_output: jax.Array
    first_weight_row: jax.Array
    num_done: jax.Array  # blocks that its program has fetched before


def suits(x: jax.Array, weight: jax.Array, target: Target) -> bool:
    """Whether both have 16 bits, and there are whole tiles for two thirds of the GPU."""
    if not target.is_hopper or x.itemsize != 2 or x.dtype != weight.dtype:
        return False
    (num_tokens, num_inputs), num_outputs = x.shape, weight.size // x.shape[1]
    num_tiles = (num_tokens // TILE_TOKENS) * (num_outputs // _OUTPUTS)
    is_aligned = not num_tokens % _ALIGNMENT and covers(num_outputs, num_inputs, x.dtype)
    return is_aligned and 3 * num_tiles >= 2 * target.num_multiprocessors


def covers(num_outputs: int, num_inputs: int, dtype: DTypeLike) -> bool:
    """Whether whole blocks cover such a weight."""
    has_whole_rows = not num_inputs * jnp.dtype(dtype).itemsize % ROW_BYTES
    return has_whole_rows and num_outputs >= _OUTPUTS and not num_outputs % _ALIGNMENT


@jax.enable_x64(False)  # a trainer may have it on, and indices here are 32-bit
def matmul(
    x: jax.Array, weight: jax.Array, dtype: DTypeLike, target: Target, groups: Groups | None = None
) -> jax.Array:
    """Multiplies `[tokens, inputs]` by `[outputs, inputs]`, and gives this type. With `groups`, the
    weight has a first axis of experts. FP8 products add up in the tensor cores throughout."""
    shape, block_size = (len(x), weight.shape[-2]), ROW_BYTES // x.itemsize
    num_blocks = x.shape[1] // block_size
    num_tiles = pl.cdiv(shape[0], TILE_TOKENS) * pl.cdiv(shape[1], _OUTPUTS)

    def program(x: Any, weight: Any, groups: Any, out: Any, ring: Ring, results: Any) -> None:
        me, scale = lax.axis_index("warpgroup"), groups and groups.scale
        each_tile = partial(_for_each_tile, shape, num_blocks, groups)

        @pl.when(me == 2)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            each_tile(partial(_fetch, x, weight, ring, num_blocks))
            ring.drain()

        @pl.when(me < 2)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            ring.free_all()
            each_tile(partial(_compute, out, scale, ring, results, me, num_blocks))
            plgpu.wait_smem_to_gmem(0)

    # A stage holds a block of the tokens, and below it one of the weight.
    stages = _STAGES, TILE_TOKENS + _OUTPUTS, block_size
    blocks = plgpu.SMEM(stages, x.dtype, transforms=tiling(x.dtype))
    piece = _ROWS, ROW_BYTES // jnp.dtype(dtype).itemsize
    return kernel(
        program,
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=[Ring.of(blocks, 2), plgpu.SMEM((2, 2, *piece), dtype, transforms=SWIZZLED)],
        grid=(min(target.num_multiprocessors, num_tiles),),
        grid_names=("program",),
        num_threads=3,
        thread_name="warpgroup",
    )(x, weight.reshape(-1, x.shape[1]), groups)


def _for_each_tile(
    shape: tuple[int, int], num_blocks: int, groups: Any, work: Callable[[_Tile], None]
) -> None:
    """The last tile of each axis overlaps the one before, and writes the same bits there."""
    me, num_programs = lax.axis_index("program"), lax.axis_size("program")
    rows = groups.num_used[0] if groups else pl.cdiv(shape[0], TILE_TOKENS)  # of tiles
    columns = pl.cdiv(shape[1], _OUTPUTS)
    per_band = _TILES_IN_A_BAND * columns

    def start(tile: jax.Array, size: int, end: int, expert: Any = 0) -> jax.Array:
        """Multiplies last, so that the compiler sees the alignment."""
        first = jnp.minimum(tile * (size // _ALIGNMENT), (end - size) // _ALIGNMENT)
        return (first + expert * (end // _ALIGNMENT)) * _ALIGNMENT

    @pl.loop(0, lax.div(rows * columns - me + num_programs - 1, num_programs))
    def _(turn: jax.Array) -> None:
        index = turn * num_programs + me
        top, within = lax.div(index, per_band) * _TILES_IN_A_BAND, lax.rem(index, per_band)
        height = jnp.minimum(rows - top, _TILES_IN_A_BAND)
        row, column = top + lax.rem(within, height), lax.div(within, height)
        output = partial(start, column, _OUTPUTS, shape[1])
        weight_row = output(groups.expert[row] if groups else 0)
        work(_Tile(start(row, TILE_TOKENS, shape[0]), output(), weight_row, turn * num_blocks))


def _fetch(x: Any, weight: Any, ring: Ring, num_blocks: int, tile: _Tile) -> None:
    @pl.loop(0, num_blocks)
    def _(block: jax.Array) -> None:
        stage, size = lax.rem(tile.num_done + block, _STAGES), ring.buffers.shape[-1]
        buffer, is_full = ring.buffers.at[stage], ring.is_full.at[stage]
        inputs = pl.ds(block * size, size)
        tokens = x.at[pl.ds(tile.first_token, TILE_TOKENS), inputs]
        outputs = weight.at[pl.ds(tile.first_weight_row, _OUTPUTS), inputs]
        plgpu.barrier_wait(ring.is_free.at[stage])
        plgpu.copy_gmem_to_smem(tokens, buffer.at[:TILE_TOKENS], is_full)
        plgpu.copy_gmem_to_smem(outputs, buffer.at[TILE_TOKENS:], is_full)


def _compute(
    out: Any,
    scale: Any,
    ring: Ring,
    results: Any,  # two pieces for each consumer, so that one is filled while the other leaves
    me: jax.Array,
    num_blocks: int,
    tile: _Tile,
) -> None:
    def start_product(sums: Any, block: Any) -> None:
        stage = lax.rem(tile.num_done + block, _STAGES)
        plgpu.barrier_wait(ring.is_full.at[stage])
        own, weight = (ring.buffers.at[stage, at] for at in (own_rows, slice(TILE_TOKENS, None)))
        plgpu.wgmma(sums, own, weight.transpose((1, 0)))

    def free(block: Any) -> None:
        plgpu.barrier_arrive(ring.is_free.at[lax.rem(tile.num_done + block, _STAGES)])

    def multiply(sums: Any) -> jax.Array:
        start_product(sums, 0)

        @pl.loop(1, num_blocks)
        def _(block: jax.Array) -> None:
            start_product(sums, block)
            plgpu.wgmma_wait(1)
            free(block - 1)

        return sums[...]

    own_rows, width = pl.ds(me * _ROWS, _ROWS), results.shape[-1]
    if scale is not None:  # it arrives during the matmul
        columns, layout = pl.ds(tile.first_weight_row, _OUTPUTS), plgpu.Layout.WGMMA.reduce(0)
        scale = plgpu.load(scale.at[columns], layout=layout, optimized=False)
    total = pl.run_scoped(multiply, plgpu.ACC((_ROWS, _OUTPUTS), jnp.float32))
    free(num_blocks - 1)
    if scale is not None:
        total *= lax.broadcast_in_dim(scale, total.shape, [1])
    for index, first in enumerate(range(0, _OUTPUTS, width)):
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        results[me, index % 2] = total[:, first : first + width].astype(out.dtype)
        plgpu.commit_smem()
        place = pl.ds(tile.first_token + me * _ROWS, _ROWS), pl.ds(tile.first_output + first, width)
        plgpu.copy_smem_to_gmem(results.at[me, index % 2], out.at[place])
