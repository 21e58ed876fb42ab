"""The delta rule's Triton kernel for decodes of one token."""

import triton
import triton.language as tl

from pallas_kernels.delta_rule.triton_state import load_state, state_share, store_state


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
        at = token * HEADS + head
        q = tl.load(q_ptr + at // GROUP * KEY + key, key < KEY, 0.0).to(tl.float32)
        k = tl.load(k_ptr + at // GROUP * KEY + key, key < KEY, 0.0).to(tl.float32)
        v = tl.load(v_ptr + at * VALUE + value, value < VALUE, 0.0).to(tl.float32)
        decay, beta = tl.exp(tl.load(log_decay_ptr + at)), tl.load(beta_ptr + at)
        places = tl.load(destinations_ptr + token), tl.load(destinations_ptr + num_tokens + token)

        state *= decay
        delta = beta * (v - tl.sum(state * k[None, :], 1))
        state = tl.fma(delta[:, None], k[None, :], state)
        for i in tl.static_range(2):
            store_state(pool_ptr, places[i], state, block, HEADS * KEY * VALUE)
        tl.store(out_ptr + at * VALUE + value, tl.sum(state * q[None, :], 1), value < VALUE)
        logged = layer * num_logged * HEADS + at
        tl.store(logged_delta_ptr + logged * VALUE + value, delta, value < VALUE)
        if tl.program_id(0) % tl.cdiv(VALUE, BLOCK_V) == 0:
            tl.store(logged_decay_ptr + logged, decay)
            if head % GROUP == 0:
                tl.store(logged_k_ptr + logged // GROUP * KEY + key, k, key < KEY)
