"""The delta rule's Triton kernels. A program holds some columns of one value head's state."""

import triton
import triton.language as tl

from pallas_kernels.delta_rule.operands import EPS, NO_STATE

_EPS, _NO_STATE = tl.constexpr(EPS), tl.constexpr(NO_STATE)


@triton.jit
def decode_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    source_ptr: tl.tensor,
    destinations_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_states: tl.tensor,
    out_ptr: tl.tensor,
    states_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    num_logged: tl.tensor,
    logged_k_ptr: tl.tensor,
    logged_delta_ptr: tl.tensor,
    logged_decay_ptr: tl.tensor,
    LEVELS: tl.constexpr,
    HEADS: tl.constexpr,  # of values
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes one decode token. In a tree it replays its ancestors first, so that no node
    waits for another."""
    token, layer = tl.program_id(1), tl.load(layer_ptr).to(tl.int64)
    head, key, value = _share(VALUE, BLOCK_K, BLOCK_V)
    within, exists = _state_block(head, key, value, KEY, VALUE)
    pool_ptr = states_ptr + layer * num_states * (HEADS * KEY * VALUE)
    ancestor = tl.load(paths_ptr + token * LEVELS)
    if ancestor >= 0:
        state = _load_state(
            pool_ptr, tl.load(source_ptr + token), within, exists, HEADS * KEY * VALUE
        )
        k, delta = tl.zeros([BLOCK_K], tl.float32), tl.zeros([BLOCK_V], tl.float32)
        decay, level = 1.0, 0
        while ancestor >= 0:
            at = ancestor * HEADS + head
            k = _unit(tl.load(k_ptr + at // GROUP * KEY + key, key < KEY, 0.0), 0)
            v = tl.load(v_ptr + at * VALUE + value, value < VALUE, 0.0).to(tl.float32)
            decay = tl.exp(tl.load(log_decay_ptr + at))
            state *= decay
            delta = tl.load(beta_ptr + at) * (v - tl.sum(k[:, None] * state, 0))
            state = tl.fma(k[:, None], delta[None, :], state)
            level += 1
            ancestor = tl.load(paths_ptr + token * LEVELS + level, level < LEVELS, -1)

        own = token * HEADS + head
        q = _unit(tl.load(q_ptr + own // GROUP * KEY + key, key < KEY, 0.0), 0) / KEY**0.5
        tl.store(out_ptr + own * VALUE + value, tl.sum(q[:, None] * state, 0), value < VALUE)
        for i in tl.static_range(2):
            place = tl.load(destinations_ptr + i * num_tokens + token)
            _store_state(pool_ptr, place, state, within, exists, HEADS * KEY * VALUE)
        logged = layer * num_logged * HEADS + own
        tl.store(logged_delta_ptr + logged * VALUE + value, delta, value < VALUE)
        if tl.min(value) == 0:
            tl.store(logged_decay_ptr + logged, decay)
            if head % GROUP == 0:
                tl.store(logged_k_ptr + logged // GROUP * KEY + key, k, key < KEY)


@triton.jit
def prefill_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    source_ptr: tl.tensor,
    destinations_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_states: tl.tensor,
    out_ptr: tl.tensor,
    states_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_BITS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes chunks in turn, a tile at a time, as `reference._solve_tile` does."""
    TILE: tl.constexpr = 1 << TILE_BITS
    head, key, value = _share(VALUE, BLOCK_K, BLOCK_V)
    within, exists = _state_block(head, key, value, KEY, VALUE)
    pool_ptr = states_ptr + tl.load(layer_ptr).to(tl.int64) * num_states * (HEADS * KEY * VALUE)
    lane, first_row = tl.arange(0, TILE), tl.load(chunk_rows_ptr) + tl.program_id(1)
    for row in range(first_row, tl.load(chunk_rows_ptr + 1), tl.num_programs(1)):
        token = tl.load(rows_ptr + row)
        end = token + tl.load(rows_ptr + num_rows + row)
        position = tl.load(rows_ptr + 2 * num_rows + row)
        state = _load_state(
            pool_ptr, tl.load(source_ptr + token), within, exists, HEADS * KEY * VALUE
        )
        while token < end:
            length = tl.minimum(tl.minimum(TILE, end - token), PAGE - position % PAGE)
            live, at = lane < length, (token + lane).to(tl.int64) * HEADS + head
            key_at, is_key = (
                (at // GROUP * KEY)[:, None] + key[None, :],
                live[:, None] & (key < KEY)[None, :],
            )
            value_at = at[:, None] * VALUE + value[None, :]
            is_value = live[:, None] & (value < VALUE)[None, :]
            k = _unit(tl.load(k_ptr + key_at, is_key, 0.0), 1)
            v = tl.load(v_ptr + value_at, is_value, 0.0).to(tl.float32)
            beta = tl.load(beta_ptr + at, live, 0.0)[:, None]
            total = tl.cumsum(tl.load(log_decay_ptr + at, live, 0.0), 0)
            sees = lane[:, None] >= lane[None, :]
            decay = tl.exp(tl.where(sees, total[:, None] - total[None, :], float("-inf")))
            kept = tl.exp(total)[:, None]

            overlap = beta * decay * tl.dot(k, tl.trans(k), input_precision=PRECISION)
            inverse = _unit_lower_inverse(overlap, lane, TILE_BITS, PRECISION)
            missing = beta * (v - kept * tl.dot(k, state, input_precision=PRECISION))
            delta = tl.dot(inverse, missing, input_precision=PRECISION)
            q = _unit(tl.load(q_ptr + key_at, is_key, 0.0), 1) / KEY**0.5
            scores = decay * tl.dot(q, tl.trans(k), input_precision=PRECISION)
            out = kept * tl.dot(q, state, input_precision=PRECISION)
            tl.store(
                out_ptr + value_at, out + tl.dot(scores, delta, input_precision=PRECISION), is_value
            )
            last = tl.sum(tl.where(lane == TILE - 1, total, 0.0))
            delta *= tl.exp(last - total)[:, None]
            state = state * tl.exp(last) + tl.dot(tl.trans(k), delta, input_precision=PRECISION)

            token, position = token + length, position + length
            for i in tl.static_range(2):
                place = tl.load(destinations_ptr + i * num_tokens + token - 1)
                _store_state(pool_ptr, place, state, within, exists, HEADS * KEY * VALUE)


@triton.jit
def commit_kernel(
    logged_k_ptr: tl.tensor,
    logged_delta_ptr: tl.tensor,
    logged_decay_ptr: tl.tensor,
    own_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    num_logged: tl.tensor,
    num_states: tl.tensor,
    states_ptr: tl.tensor,
    LEVELS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program applies one row's accepted path in one layer."""
    layer, row = tl.program_id(1).to(tl.int64), tl.program_id(2)
    head, key, value = _share(VALUE, BLOCK_K, BLOCK_V)
    within, exists = _state_block(head, key, value, KEY, VALUE)
    pool_ptr, own = states_ptr + layer * num_states * (HEADS * KEY * VALUE), tl.load(own_ptr + row)
    state = _load_state(pool_ptr, own, within, exists, HEADS * KEY * VALUE)
    for level in range(LEVELS):
        token = tl.load(tokens_ptr + row * LEVELS + level)
        if token >= 0:
            logged = (layer * num_logged + token) * HEADS + head
            k = tl.load(logged_k_ptr + logged // GROUP * KEY + key, key < KEY, 0.0)
            delta = tl.load(logged_delta_ptr + logged * VALUE + value, value < VALUE, 0.0)
            state = tl.fma(k[:, None], delta[None, :], state * tl.load(logged_decay_ptr + logged))
            snapshot = tl.load(snapshots_ptr + row * LEVELS + level)
            _store_state(pool_ptr, snapshot, state, within, exists, HEADS * KEY * VALUE)
    _store_state(pool_ptr, own, state, within, exists, HEADS * KEY * VALUE)


@triton.jit
def _share(VALUE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tuple:
    """Returns the program's value head, and the rows and columns of its state."""
    BLOCKS: tl.constexpr = (VALUE + BLOCK_V - 1) // BLOCK_V
    value = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    return tl.program_id(0) // BLOCKS, tl.arange(0, BLOCK_K), value


@triton.jit
def _state_block(
    head: tl.tensor, key: tl.tensor, value: tl.tensor, KEY: tl.constexpr, VALUE: tl.constexpr
) -> tl.tuple:
    within = (head * KEY + key[:, None]) * VALUE + value[None, :]
    return within, (key < KEY)[:, None] & (value < VALUE)[None, :]


@triton.jit
def _load_state(
    pool_ptr: tl.tensor, place: tl.tensor, within: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    stored = tl.load(pool_ptr + place.to(tl.int64) * SIZE + within, exists, 0.0)
    return tl.where(place == _NO_STATE, 0.0, stored)


@triton.jit
def _store_state(
    pool_ptr: tl.tensor,
    place: tl.tensor,
    state: tl.tensor,
    within: tl.tensor,
    exists: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    if place != _NO_STATE:
        tl.store(pool_ptr + place.to(tl.int64) * SIZE + within, state, exists)


@triton.jit
def _unit(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + _EPS)


@triton.jit
def _unit_lower_inverse(
    matrix: tl.tensor, lane: tl.tensor, BITS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    row, column = lane[:, None], lane[None, :]
    apart = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(apart == 1, -matrix, 0.0))
    for level in range(1, BITS):
        joined = tl.dot(
            inverse, tl.where(apart >> level == 1, matrix, 0.0), input_precision=PRECISION
        )
        inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
    return inverse
