"""The delta rule's Triton kernels for draft trees: their outputs, and the commit of a path."""

import triton
import triton.language as tl

from pallas_kernels.delta_rule.triton_solve import dot, inverse_below_diagonal
from pallas_kernels.delta_rule.triton_state import load_state, state_share, store_state


@triton.jit
def tree_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    source_ptr: tl.tensor,
    num_states: tl.tensor,
    states_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    num_logged: tl.tensor,
    logged_k_ptr: tl.tensor,
    logged_delta_ptr: tl.tensor,
    logged_decay_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    chunk_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_ptr: tl.tensor,
    LEVELS: tl.constexpr,
    NODE_BITS: tl.constexpr,
    HEADS: tl.constexpr,  # of values
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes one tree, and reads its state once. It solves for a block of nodes as for a
    prompt's tile, except that each sees only its ancestors. Those of earlier blocks are in the log.
    """
    NODES: tl.constexpr = 1 << NODE_BITS
    row, layer, lane = tl.program_id(1), tl.load(layer_ptr).to(tl.int64), tl.arange(0, NODES)
    head, key, value, block = state_share(KEY, VALUE, BLOCK_K, BLOCK_V)
    key, value = key[None, :], value[None, :]
    first, count = tl.load(rows_ptr + row), tl.load(rows_ptr + num_rows + row)
    if (row < tl.load(chunk_rows_ptr)) & (count > 1):
        pool_ptr = states_ptr + layer * num_states * (HEADS * KEY * VALUE)
        state = load_state(pool_ptr, tl.load(source_ptr + first), block, HEADS * KEY * VALUE)
        state, logged = tl.trans(state.to(k_ptr.dtype.element_ty)), layer * num_logged * HEADS
        for start in range(first, first + count, NODES):
            node = (start + lane)[:, None]
            live, at = node < first + count, node * HEADS + head
            is_key, is_value = live & (key < KEY), live & (value < VALUE)
            levels, kept = _ancestry(
                paths_ptr + node * LEVELS, live, log_decay_ptr + head, LEVELS, HEADS
            )
            q = tl.load(q_ptr + at // GROUP * KEY + key, is_key, 0.0)
            k = tl.load(k_ptr + at // GROUP * KEY + key, is_key, 0.0)
            v = tl.load(v_ptr + at * VALUE + value, is_value, 0.0).to(tl.float32)
            beta, own_log_decay = (
                tl.load(beta_ptr + at, live, 0.0),
                tl.load(log_decay_ptr + at, live, 0.0),
            )
            # Zero times infinity is NaN, so a node that overflowed would spoil all others.
            has_key = tl.min(_is_finite(k).to(tl.int32), 1, keep_dims=True) > 0
            is_sound = has_key & _is_finite(v) & _is_finite(beta) & (own_log_decay <= 0)
            k, v, beta = _or_zero(k), _or_zero(v), _or_zero(beta)

            missing, out = v - kept * dot(k, state), kept * dot(q, state)
            for before in range(first, start, NODES):
                other = (before + lane)[:, None] * HEADS + head
                keys = tl.load(k_ptr + other // GROUP * KEY + key, key < KEY, 0.0)
                deltas = tl.load(
                    logged_delta_ptr + (logged + other) * VALUE + value, value < VALUE, 0.0
                )
                keys, deltas = tl.trans(_or_zero(keys)), _or_zero(deltas).to(k.dtype)
                since = _decay_since(levels, before + lane)
                missing = dot(-since * dot(k, keys), deltas, missing)
                out = dot(since * dot(q, keys), deltas, out)
            decay = _decay_since(levels, start + lane)
            inverse = inverse_below_diagonal(beta * decay * dot(k, tl.trans(k)), k.dtype, NODE_BITS)
            delta = dot(inverse, (beta * missing).to(k.dtype), beta * missing)
            out = dot(decay * dot(q, tl.trans(k)), delta.to(k.dtype), out)
            out, delta = (
                tl.where(is_sound, out, float("nan")),
                tl.where(is_sound, delta, float("nan")),
            )

            tl.store(out_ptr + at * VALUE + value, out, is_value)
            tl.store(logged_delta_ptr + (logged + at) * VALUE + value, delta, is_value)
            if tl.program_id(0) % tl.cdiv(VALUE, BLOCK_V) == 0:
                tl.store(logged_decay_ptr + logged + at, tl.exp(own_log_decay), live)
                if head % GROUP == 0:
                    tl.store(logged_k_ptr + (logged + at) // GROUP * KEY + key, k, is_key)
            tl.debug_barrier()  # other threads read these deltas next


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
    head, key, value, block = state_share(KEY, VALUE, BLOCK_K, BLOCK_V)
    pool_ptr, own = states_ptr + layer * num_states * (HEADS * KEY * VALUE), tl.load(own_ptr + row)
    state = load_state(pool_ptr, own, block, HEADS * KEY * VALUE)
    for level in range(LEVELS):
        token = tl.load(tokens_ptr + row * LEVELS + level)
        if token >= 0:
            logged = (layer * num_logged + token) * HEADS + head
            k = tl.load(logged_k_ptr + logged // GROUP * KEY + key, key < KEY, 0.0)
            delta = tl.load(logged_delta_ptr + logged * VALUE + value, value < VALUE, 0.0)
            state = tl.fma(delta[:, None], k[None, :], state * tl.load(logged_decay_ptr + logged))
            snapshot = tl.load(snapshots_ptr + row * LEVELS + level)
            store_state(pool_ptr, snapshot, state, block, HEADS * KEY * VALUE)
    store_state(pool_ptr, own, state, block, HEADS * KEY * VALUE)


@triton.jit
def _ancestry(
    path_ptr: tl.tensor,
    live: tl.tensor,
    log_decay_ptr: tl.tensor,
    LEVELS: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tuple:
    """Returns each level of the nodes' paths with the decay after it, and the whole decay."""
    levels: tl.tuple = ()
    total = tl.zeros(live.shape, tl.float32)
    for level in tl.static_range(LEVELS - 1, -1, -1):
        ancestor = tl.load(path_ptr + level, live, -1)
        levels += ((ancestor, tl.exp(total)),)
        log_decay = tl.load(log_decay_ptr + ancestor * HEADS, ancestor >= 0, 0.0)
        total += tl.where(log_decay <= 0, log_decay, 0.0)  # not NaN
    return levels, tl.exp(total)


@triton.jit
def _decay_since(levels: tl.tuple, others: tl.tensor) -> tl.tensor:
    """Returns `[nodes, others]`: how much of the other's update is left at a node. That is nothing
    unless it is on the node's path."""
    decay = tl.zeros([others.shape[0], others.shape[0]], tl.float32)
    for i in tl.static_range(len(levels)):
        decay = tl.where(levels[i][0] == others[None, :], levels[i][1], decay)
    return decay


@triton.jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def _or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(_is_finite(x), x, tl.zeros_like(x))
