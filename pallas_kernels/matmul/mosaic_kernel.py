"""A 16-bit matmul for many tokens on Hopper, in Pallas Mosaic GPU. It stands in for cuBLAS under
batch invariance, since it adds each result's products in the order of the Triton kernel.

The kernel is persistent and warp-specialised. A producer warpgroup fetches blocks with TMA, and
runs ahead into the next tile while two consumers, with half of its tokens each, store the last.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic import SWIZZLED, TILED, Ring, kernel
from pallas_kernels.target import Target

_TOKENS, _OUTPUTS, _INPUTS, _STAGES = 128, 256, 64, 4  # these fill shared memory
_ROWS = _TOKENS // 2  # of one consumer
_ALIGNMENT = 8  # of a tile's first token and first output
_PIECE_BYTES = 128  # of a row of results, the most that can be swizzled
_TILES_IN_A_BAND = 16  # of tokens. The tiles in flight then cover a square, and share most in L2


def suits(x: jax.Array, weight: jax.Array, target: Target) -> bool:
    """Whether whole tiles cover the result, and are enough for two thirds of the GPU."""
    if not target.is_hopper or x.itemsize != 2 or x.dtype != weight.dtype:
        return False
    (num_tokens, num_inputs), num_outputs = x.shape, weight.size // x.shape[1]
    is_aligned = not (num_tokens % _ALIGNMENT or num_outputs % _ALIGNMENT or num_inputs % _INPUTS)
    num_tiles = (num_tokens // _TOKENS) * (num_outputs // _OUTPUTS)
    return is_aligned and 3 * num_tiles >= 2 * target.num_multiprocessors


@jax.enable_x64(False)  # a trainer may have it on, and indices here are 32-bit
def matmul(x: jax.Array, weight: jax.Array, dtype: DTypeLike, target: Target) -> jax.Array:
    """Multiplies `[tokens, inputs]` by `[outputs, inputs]`, and gives this type."""
    shape, num_blocks = (len(x), len(weight)), x.shape[1] // _INPUTS
    num_tiles = pl.cdiv(shape[0], _TOKENS) * pl.cdiv(shape[1], _OUTPUTS)
    each_tile = partial(_for_each_tile, shape, num_blocks)

    def program(x: Any, weight: Any, out: Any, ring: Ring, results: Any) -> None:
        me = lax.axis_index("warpgroup")

        @pl.when(me == 2)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            each_tile(partial(_fetch, x, weight, ring, num_blocks))
            ring.drain()

        @pl.when(me < 2)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            ring.free_all()
            each_tile(partial(_compute, out, ring, results, me, num_blocks))
            plgpu.wait_smem_to_gmem(0)

    # A stage holds a block of the tokens, and below it one of the weight.
    blocks = plgpu.SMEM((_STAGES, _TOKENS + _OUTPUTS, _INPUTS), x.dtype, transforms=TILED)
    piece = _ROWS, _PIECE_BYTES // jnp.dtype(dtype).itemsize
    return kernel(
        program,
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=[Ring.of(blocks, 2), plgpu.SMEM((2, 2, *piece), dtype, transforms=SWIZZLED)],
        grid=(min(target.num_multiprocessors, num_tiles),),
        grid_names=("program",),
        num_threads=3,
        thread_name="warpgroup",
    )(x, weight)


def _for_each_tile(
    shape: tuple[int, int], num_blocks: int, work: Callable[[jax.Array, jax.Array, jax.Array], None]
) -> None:
    """`work` gets a tile's first token and output, and the number of blocks fetched before it.

    The last tile of each axis overlaps the one before, and writes the same bits there.
    """
    me, width = lax.axis_index("program"), lax.axis_size("program")
    rows, columns = pl.cdiv(shape[0], _TOKENS), pl.cdiv(shape[1], _OUTPUTS)
    band = math.gcd(rows, _TILES_IN_A_BAND)

    def start(tile: jax.Array, size: int, end: int) -> jax.Array:
        return jnp.minimum(tile * (size // _ALIGNMENT), (end - size) // _ALIGNMENT) * _ALIGNMENT

    @pl.loop(0, lax.div(rows * columns - me + width - 1, width))
    def _(turn: jax.Array) -> None:
        index = turn * width + me
        row = lax.div(index, band * columns) * band + lax.rem(index, band)
        column = lax.rem(lax.div(index, band), columns)
        work(start(row, _TOKENS, shape[0]), start(column, _OUTPUTS, shape[1]), turn * num_blocks)


def _fetch(
    x: Any,
    weight: Any,
    ring: Ring,
    num_blocks: int,
    token: jax.Array,
    output: jax.Array,
    num_done: jax.Array,
) -> None:
    @pl.loop(0, num_blocks)
    def _(block: jax.Array) -> None:
        stage, inputs = lax.rem(num_done + block, _STAGES), pl.ds(block * _INPUTS, _INPUTS)
        buffer, is_full = ring.buffers.at[stage], ring.is_full.at[stage]
        plgpu.barrier_wait(ring.is_free.at[stage])
        plgpu.copy_gmem_to_smem(x.at[pl.ds(token, _TOKENS), inputs], buffer.at[:_TOKENS], is_full)
        rows = weight.at[pl.ds(output, _OUTPUTS), inputs]
        plgpu.copy_gmem_to_smem(rows, buffer.at[_TOKENS:], is_full)


def _compute(
    out: Any,
    ring: Ring,
    results: Any,  # two pieces for each consumer, so that one is filled while the other leaves
    me: jax.Array,
    num_blocks: int,
    token: jax.Array,
    output: jax.Array,
    num_done: jax.Array,
) -> None:
    def start_product(sums: Any, block: Any) -> None:
        stage = lax.rem(num_done + block, _STAGES)
        plgpu.barrier_wait(ring.is_full.at[stage])
        own, weight = (ring.buffers.at[stage, rows] for rows in (own_rows, slice(_TOKENS, None)))
        plgpu.wgmma(sums, own, weight.transpose((1, 0)))

    def free(block: Any) -> None:
        plgpu.barrier_arrive(ring.is_free.at[lax.rem(num_done + block, _STAGES)])

    def multiply(sums: Any) -> jax.Array:
        start_product(sums, 0)

        @pl.loop(1, num_blocks)
        def _(block: jax.Array) -> None:
            start_product(sums, block)
            plgpu.wgmma_wait(1)
            free(block - 1)

        return sums[...]

    own_rows, width = pl.ds(me * _ROWS, _ROWS), results.shape[-1]
    total = pl.run_scoped(multiply, plgpu.ACC((_ROWS, _OUTPUTS), jnp.float32))
    free(num_blocks - 1)
    for index, first in enumerate(range(0, _OUTPUTS, width)):
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        results[me, index % 2] = total[:, first : first + width].astype(out.dtype)
        plgpu.commit_smem()
        place = pl.ds(token + me * _ROWS, _ROWS), pl.ds(output + first, width)
        plgpu.copy_smem_to_gmem(results.at[me, index % 2], out.at[place])
