"""Reads and writes states within a Triton kernel. A program holds some rows of one."""

import triton
import triton.language as tl

from pallas_kernels.delta_rule.operands import NO_STATE

_NO_STATE = tl.constexpr(NO_STATE)


@triton.jit
def state_share(
    KEY: tl.constexpr, VALUE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> tl.tuple:
    """Returns the program's value head, and the columns and rows of its block of that state. Then
    comes the block: the places of its elements within a state, and which of them exist."""
    BLOCKS: tl.constexpr = (VALUE + BLOCK_V - 1) // BLOCK_V
    head, key = tl.program_id(0) // BLOCKS, tl.arange(0, BLOCK_K)
    value = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    within = (head * VALUE + value[:, None]) * KEY + key[None, :]
    return head, key, value, (within, (value < VALUE)[:, None] & (key < KEY)[None, :])


@triton.jit
def load_state(
    pool_ptr: tl.tensor, place: tl.tensor, block: tl.tuple, SIZE: tl.constexpr
) -> tl.tensor:
    stored = tl.load(pool_ptr + place.to(tl.int64) * SIZE + block[0], block[1], 0.0)
    return tl.where(place == _NO_STATE, 0.0, stored)


@triton.jit
def store_state(
    pool_ptr: tl.tensor, place: tl.tensor, state: tl.tensor, block: tl.tuple, SIZE: tl.constexpr
) -> None:
    if place != _NO_STATE:
        tl.store(pool_ptr + place.to(tl.int64) * SIZE + block[0], state, block[1])
