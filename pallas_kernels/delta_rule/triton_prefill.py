"""The delta rule's Triton kernels for chunks. Together they do what `reference._solve_tile` does.

The first works out, for all tiles at once, what does not depend on the state. That leaves the
second, which must take a row's tiles in turn, a few matmuls for each.
"""

import triton
import triton.language as tl

from pallas_kernels.delta_rule.triton_solve import dot, inverse_below_diagonal
from pallas_kernels.delta_rule.triton_state import load_state, state_share, store_state


@triton.jit
def solve_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    destinations_ptr: tl.tensor,
    num_tokens: tl.tensor,
    rows_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    inverse_ptr: tl.tensor,  # [tokens, heads, TILE] what earlier tokens add to a delta
    scores_ptr: tl.tensor,  # the same shape: how much of each delta a query reads
    factors_ptr: tl.tensor,  # [tokens, heads, 4]; see below
    PAGE: tl.constexpr,
    TILE_BITS: tl.constexpr,
    HEADS: tl.constexpr,  # of values
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """A program takes one value head, in one tile at a time."""
    TILE: tl.constexpr = 1 << TILE_BITS
    head, key, lane = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :], tl.arange(0, TILE)
    each = tl.arange(0, BLOCK_R)
    _, counts, positions = _row(rows_ptr, num_rows, tl.minimum(each, num_rows - 1))
    is_chunk = (each >= tl.load(chunk_rows_ptr)) & (each < tl.load(chunk_rows_ptr + 1))
    num_tiles = _tile_at(positions + counts - 1, PAGE, TILE) + 1 - _tile_at(positions, PAGE, TILE)
    num_tiles = tl.where(is_chunk, num_tiles, 0)
    for index in range(tl.program_id(1), tl.sum(num_tiles), tl.num_programs(1)):
        is_before = tl.cumsum(num_tiles, 0) <= index
        row = _row(rows_ptr, num_rows, tl.sum(is_before.to(tl.int32)))
        tile = _tile_at(row[2], PAGE, TILE) + index - tl.sum(tl.where(is_before, num_tiles, 0))
        token, length = _tokens_of(tile, row, PAGE, TILE)
        live, at = lane < length, (token + lane).to(tl.int64) * HEADS + head
        key_at, is_key = (at // GROUP * KEY)[:, None] + key, live[:, None] & (key < KEY)
        q, k = tl.load(q_ptr + key_at, is_key, 0.0), tl.load(k_ptr + key_at, is_key, 0.0)
        beta = tl.load(beta_ptr + at, live, 0.0)
        total = tl.cumsum(tl.load(log_decay_ptr + at, live, 0.0), 0)
        snapshot = tl.load(destinations_ptr + num_tokens + token + length - 1)
        # The columns are the decay up to each token, its beta, the decay after it, and the index
        # of any snapshot as a float. The scan would have to wait for that in a load of its own.
        which, each_token = (
            tl.arange(0, 4)[None, :],
            (tl.exp(total), beta, tl.exp(tl.min(total) - total)),
        )
        factors = tl.zeros([TILE, 4], tl.float32) + snapshot
        for i in tl.static_range(3):
            factors = tl.where(which == i, each_token[i][:, None], factors)
        tl.store(factors_ptr + at[:, None] * 4 + which, factors, live[:, None])
        sees = lane[:, None] >= lane[None, :]
        decay = tl.exp(tl.where(sees, total[:, None] - total[None, :], float("-inf")))
        square_at = at[:, None] * TILE + lane[None, :]
        tl.store(scores_ptr + square_at, decay * dot(q, tl.trans(k)), live[:, None])
        inverse = inverse_below_diagonal(
            beta[:, None] * decay * dot(k, tl.trans(k)), k.dtype, TILE_BITS
        )
        tl.store(inverse_ptr + square_at, inverse * beta[None, :], live[:, None])


@triton.jit
def scan_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    source_ptr: tl.tensor,
    destinations_ptr: tl.tensor,
    num_states: tl.tensor,
    states_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_ptr: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes some rows of one value head's state, through one chunk at a time.

    It holds them as columns. Tensor cores take narrow right operands, so one prompt fills the GPU.
    """
    head, key, value, block = state_share(KEY, VALUE, BLOCK_K, BLOCK_V)
    key, value, lane = key[None, :], value[None, :], tl.arange(0, TILE)[:, None]
    block = tl.trans(block[0]), tl.trans(block[1])
    pool_ptr = states_ptr + tl.load(layer_ptr).to(tl.int64) * num_states * (HEADS * KEY * VALUE)
    first_row = tl.load(chunk_rows_ptr) + tl.program_id(1)
    for index in range(first_row, tl.load(chunk_rows_ptr + 1), tl.num_programs(1)):
        row = _row(rows_ptr, num_rows, index)
        first, count, position = row
        state = load_state(pool_ptr, tl.load(source_ptr + first), block, HEADS * KEY * VALUE)
        last_tile = _tile_at(position + count - 1, PAGE, TILE)
        for tile in range(_tile_at(position, PAGE, TILE), last_tile + 1):
            token, length = _tokens_of(tile, row, PAGE, TILE)
            live, at = lane < length, token.to(tl.int64) * HEADS + head
            key_at = lane * (HEADS // GROUP * KEY) + key
            q = tl.load(q_ptr + at // GROUP * KEY + key_at, live & (key < KEY), 0.0)
            k = tl.load(k_ptr + at // GROUP * KEY + key_at, live & (key < KEY), 0.0)
            square_at = lane * (HEADS * TILE) + tl.arange(0, TILE)[None, :]
            inverse = tl.load(inverse_ptr + at * TILE + square_at, live, 0.0)
            scores = tl.load(scores_ptr + at * TILE + square_at, live, 0.0)
            value_at = lane * (HEADS * VALUE) + value
            v = tl.load(v_ptr + at * VALUE + value_at, live & (value < VALUE), 0.0)
            pair_ptr = factors_ptr + at * 4 + (lane * (HEADS * 4) + tl.arange(0, 2)[None, :])

            narrow = state.to(k.dtype)
            before, beta = tl.split(tl.load(pair_ptr, live, 0.0))
            missing = (v.to(tl.float32) - before[:, None] * dot(k, narrow)).to(k.dtype)
            delta = dot(inverse, missing, beta[:, None] * missing.to(tl.float32))
            out = dot(scores, delta.to(k.dtype), before[:, None] * dot(q, narrow))
            after, snapshot = tl.split(tl.load(pair_ptr + 2, live, 0.0))
            # Each maximum picks out a value that all of the tile's tokens share.
            state = _exact_dot(tl.trans(k), delta * after[:, None], state * tl.max(before * after))
            tl.store(out_ptr + at * VALUE + value_at, out, live & (value < VALUE))
            store_state(pool_ptr, tl.max(snapshot).to(tl.int32), state, block, HEADS * KEY * VALUE)
        own = tl.load(destinations_ptr + first + count - 1)
        store_state(pool_ptr, own, state, block, HEADS * KEY * VALUE)


@triton.jit
def _row(rows_ptr: tl.tensor, num_rows: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Returns a row's first token, its number of tokens, and its position."""
    at = rows_ptr + index
    return tl.load(at), tl.load(at + num_rows), tl.load(at + 2 * num_rows)


@triton.jit
def _tile_at(position: tl.tensor, PAGE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Tiles are numbered through a whole sequence, and each page starts a new one."""
    return position // PAGE * ((PAGE + TILE - 1) // TILE) + position % PAGE // TILE


@triton.jit
def _tokens_of(tile: tl.tensor, row: tl.tuple, PAGE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Returns the first of a tile's tokens that are in this row, and their number."""
    first, count, position = row
    PER_PAGE: tl.constexpr = (PAGE + TILE - 1) // TILE
    page_start = tile // PER_PAGE * PAGE
    start = page_start + tile % PER_PAGE * TILE
    end = tl.minimum(tl.minimum(start + TILE, page_start + PAGE), position + count)
    start = tl.maximum(start, position)
    return first + start - position, end - start


@triton.jit
def _exact_dot(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Splits `right` into two 16-bit pieces. Rounded to one, it would double a state's error."""
    if left.dtype != tl.float32:
        high = (right.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        right, addend = right - high, dot(left, high.to(left.dtype), addend)
    return dot(left, right.to(left.dtype), addend)
