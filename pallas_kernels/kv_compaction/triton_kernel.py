"""KV compaction in Triton. It touches only the entries that move, and most do not."""

import math

import jax
import jax_triton
import triton
import triton.language as tl

from pallas_kernels.target import Target

_ELEMENTS_PER_PROGRAM = 8192


def compact_kv(
    pool: jax.Array, source: jax.Array, destination: jax.Array, target: Target
) -> jax.Array:
    (num_rows, num_moves), width = source.shape, math.prod(pool.shape[2:])
    block_m = triton.next_power_of_2(num_moves)
    block_w = min(triton.next_power_of_2(width), _ELEMENTS_PER_PROGRAM // block_m)
    pool_ref = jax.new_ref(pool)
    jax_triton.triton_call(
        *(pool_ref, source, destination, pool.shape[1]),
        kernel=compaction_kernel,
        name="kv_compaction",
        out_type=(),
        grid=(num_rows, len(pool), triton.cdiv(width, block_w)),
        **target.triton_options,
        MOVES=num_moves,
        WIDTH=width,
        BLOCK_M=block_m,
        BLOCK_W=block_w,
    )
    return jax.freeze(pool_ref)


@triton.jit
def compaction_kernel(
    pool_ptr: tl.tensor,
    source_ptr: tl.tensor,
    destination_ptr: tl.tensor,
    num_entries: tl.tensor,
    MOVES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """A program does all of one row's moves, for some columns of one plane."""
    move = tl.arange(0, BLOCK_M)
    at = tl.program_id(0) * MOVES + move
    source = tl.load(source_ptr + at, move < MOVES, 0).to(tl.int64)[:, None]
    destination = tl.load(destination_ptr + at, move < MOVES, 0).to(tl.int64)[:, None]
    column = (tl.program_id(2) * BLOCK_W + tl.arange(0, BLOCK_W))[None, :]
    plane_ptr = pool_ptr + tl.program_id(1).to(tl.int64) * num_entries * WIDTH
    is_moved = (source != destination) & (column < WIDTH)
    values = tl.load(plane_ptr + source * WIDTH + column, is_moved)
    tl.debug_barrier()  # one thread's destination can be another's source
    tl.store(plane_ptr + destination * WIDTH + column, values, is_moved)
