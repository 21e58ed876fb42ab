"""The delta rule's Triton kernels that take one token at a time."""

import triton
import triton.language as tl

from pallas_kernels.delta_rule.triton_state import load_state, state_share, store_state
from pallas_kernels.triton_sums import row_sums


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
    states_ptr: tl.tensor,
    num_logged: tl.tensor,
    logged_k_ptr: tl.tensor,
    logged_delta_ptr: tl.tensor,
    logged_decay_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_ptr: tl.tensor,
    HAS_TREES: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    HEADS: tl.constexpr,  # of values
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes one row, if that is a decode of one token.

    A step's only token counts as one even if it is a prompt's, so that step needs no other kernel.
    """
    row, layer = tl.program_id(1), tl.load(layer_ptr).to(tl.int64)
    head, key, value, block = state_share(KEY, VALUE, BLOCK_K, BLOCK_V)
    pool_ptr = states_ptr + layer * num_states * (HEADS * KEY * VALUE)
    token, is_mine = row, (row < tl.load(chunk_rows_ptr)) | (num_tokens == 1)
    if HAS_TREES:
        token = tl.minimum(tl.load(rows_ptr + row), num_tokens - 1)
        is_mine &= tl.load(rows_ptr + num_rows + row) == 1
    source = tl.load(source_ptr + token)
    if is_mine:
        state = load_state(pool_ptr, source, block, HEADS * KEY * VALUE)
        inputs, share = (q_ptr, k_ptr, v_ptr, log_decay_ptr, beta_ptr), (head, key, value)
        own = _load_token(inputs, token, share, HEADS, GROUP, KEY, VALUE)
        places = tl.load(destinations_ptr + token), tl.load(destinations_ptr + num_tokens + token)
        state, delta = _advance(state, own, IS_INVARIANT)
        for i in tl.static_range(2):
            store_state(pool_ptr, places[i], state, block, HEADS * KEY * VALUE)
        out_at = out_ptr + (token * HEADS + head) * VALUE + value
        tl.store(out_at, _read(state, own[0], IS_INVARIANT), value < VALUE)
        log = logged_k_ptr, logged_delta_ptr, logged_decay_ptr
        _log(log, layer * num_logged + token, share, own, delta, HEADS, GROUP, KEY, VALUE)


@triton.jit
def token_by_token_kernel(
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
    states_ptr: tl.tensor,
    num_logged: tl.tensor,
    logged_k_ptr: tl.tensor,
    logged_delta_ptr: tl.tensor,
    logged_decay_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    paths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    LEVELS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Runs trees and chunks with the arithmetic of decodes, for batch invariance. A program takes
    one row at a time. Each node of a tree runs its whole path, from the row's state."""
    layer, first_chunk = tl.load(layer_ptr).to(tl.int64), tl.load(chunk_rows_ptr)
    head, key, value, block = state_share(KEY, VALUE, BLOCK_K, BLOCK_V)
    pool_ptr = states_ptr + layer * num_states * (HEADS * KEY * VALUE)
    inputs, share = (q_ptr, k_ptr, v_ptr, log_decay_ptr, beta_ptr), (head, key, value)
    log, head_ptr = (
        (logged_k_ptr, logged_delta_ptr, logged_decay_ptr),
        out_ptr + head * VALUE + value,
    )
    for row in range(tl.program_id(1), tl.load(chunk_rows_ptr + 1), tl.num_programs(1)):
        first, count = tl.load(rows_ptr + row), tl.load(rows_ptr + num_rows + row)
        if row >= first_chunk:
            state = load_state(pool_ptr, tl.load(source_ptr + first), block, HEADS * KEY * VALUE)
            own = _load_token(inputs, first, share, HEADS, GROUP, KEY, VALUE)
            for token in range(first, first + count):
                after = tl.minimum(token + 1, num_tokens - 1)  # it loads while this token runs
                upcoming = _load_token(inputs, after, share, HEADS, GROUP, KEY, VALUE)
                places = (
                    tl.load(destinations_ptr + token),
                    tl.load(destinations_ptr + num_tokens + token),
                )
                state = _advance(state, own, True)[0]
                tl.store(
                    head_ptr + token * HEADS * VALUE, _read(state, own[0], True), value < VALUE
                )
                for i in tl.static_range(2):
                    store_state(pool_ptr, places[i], state, block, HEADS * KEY * VALUE)
                own = upcoming
        elif count > 1:
            root = load_state(pool_ptr, tl.load(source_ptr + first), block, HEADS * KEY * VALUE)
            for node in range(first, first + count):
                before, level, on_path = root, 0, first
                while on_path != node:
                    ancestor = _load_token(inputs, on_path, share, HEADS, GROUP, KEY, VALUE)
                    before = _advance(before, ancestor, True)[0]
                    level += 1
                    on_path = tl.load(paths_ptr + node * LEVELS + level)
                leaf = _load_token(inputs, node, share, HEADS, GROUP, KEY, VALUE)
                at_node, delta = _advance(before, leaf, True)
                tl.store(
                    head_ptr + node * HEADS * VALUE, _read(at_node, leaf[0], True), value < VALUE
                )
                _log(log, layer * num_logged + node, share, leaf, delta, HEADS, GROUP, KEY, VALUE)


@triton.jit
def _load_token(
    inputs: tl.tuple,  # the addresses of `DeltaInputs`
    token: tl.tensor,
    share: tl.tuple,  # the program's head, keys and values
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tuple:
    """Returns a token's query, key, value, decay and beta."""
    at, key, value = token * HEADS + share[0], share[1], share[2]
    q = tl.load(inputs[0] + at // GROUP * KEY + key, key < KEY, 0.0).to(tl.float32)
    k = tl.load(inputs[1] + at // GROUP * KEY + key, key < KEY, 0.0).to(tl.float32)
    v = tl.load(inputs[2] + at * VALUE + value, value < VALUE, 0.0).to(tl.float32)
    return q, k, v, tl.exp(tl.load(inputs[3] + at)), tl.load(inputs[4] + at)


@triton.jit
def _advance(state: tl.tensor, token: tl.tuple, IS_INVARIANT: tl.constexpr) -> tl.tuple:
    """Returns the state after a token, and its delta."""
    _, k, v, decay, beta = token
    state *= decay
    delta = beta * (v - _read(state, k, IS_INVARIANT))
    return tl.fma(delta[:, None], k[None, :], state), delta


@triton.jit
def _read(state: tl.tensor, key: tl.tensor, IS_INVARIANT: tl.constexpr) -> tl.tensor:
    products = state * key[None, :]
    return tl.sum(row_sums(products, True) if IS_INVARIANT else products, 1)


@triton.jit
def _log(
    log: tl.tuple,  # the addresses of `Updates`
    entry: tl.tensor,
    share: tl.tuple,
    token: tl.tuple,
    delta: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    head, key, value = share
    logged = entry * HEADS + head
    tl.store(log[1] + logged * VALUE + value, delta, value < VALUE)
    if tl.program_id(0) % tl.cdiv(VALUE, value.shape[0]) == 0:
        tl.store(log[2] + logged, token[3])
        if head % GROUP == 0:
            tl.store(log[0] + logged // GROUP * KEY + key, token[1], key < KEY)
