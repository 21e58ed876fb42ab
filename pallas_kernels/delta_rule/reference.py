"""The gated delta rule in `jax.numpy`. `whole_sequences` is differentiable."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_rule.operands import (
    NO_STATE,
    TILE,
    Commits,
    DeltaInputs,
    StatePlan,
    Updates,
)
from pallas_kernels.target import Target

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def delta_rule(
    inputs: DeltaInputs,
    states: jax.Array,
    log: Updates,
    layer: jax.Array,
    plan: StatePlan,
    target: Target,
) -> tuple[jax.Array, jax.Array, Updates]:
    dtype, inputs = inputs.v.dtype, _in_float32(inputs)
    num_tokens, size = len(inputs.v), min(TILE, plan.page_size, len(inputs.v))
    size = 1 if target.is_batch_invariant else size  # a prompt then runs as decodes do

    def load(states: jax.Array, token: jax.Array) -> jax.Array:
        return jnp.where(plan.source[token] == NO_STATE, 0, states[layer, plan.source[token]])

    def store(states: jax.Array, state: jax.Array, token: jax.Array) -> jax.Array:
        return _stored(states, layer, plan.destinations[:, token], state)

    def decode(token: jax.Array, carry: Any) -> Any:
        """Its ancestors have come before, so their updates are in the log."""
        out, states, log = carry
        path, own = plan.paths[token], jax.tree.map(lambda x: x[token], inputs)

        def replay(level: jax.Array, state: jax.Array) -> jax.Array:
            return _updated(state, jax.tree.map(lambda x: x[layer, path[level]], log))

        state = load(states, token)
        if len(path) > 1:
            state = lax.fori_loop(0, (path >= 0).sum() - 1, replay, state)
        state, output, update = _advance(state, own)
        log = jax.tree.map(lambda all_, x: all_.at[layer, token].set(x), log, update)
        return out.at[token].set(output), store(states, state, token), log

    def chunk(row: jax.Array, carry: Any) -> Any:
        first, count, position = plan.rows[:, row]

        def tile(carry: Any) -> Any:
            done, state, out, states = carry
            to_page_end = plan.page_size - (position + done) % plan.page_size
            length = jnp.minimum(jnp.minimum(size, count - done), to_page_end)
            lane = jnp.arange(size)
            tokens = jnp.where(lane < length, first + done + lane, num_tokens)
            own = jax.tree.map(lambda x: x.at[tokens].get(mode="fill", fill_value=0), inputs)
            if target.is_batch_invariant:
                state, outputs, _ = _advance(state, jax.tree.map(lambda x: x[0], own))
                outputs = outputs[None]
            else:
                state, outputs = _solve_tile(state, own)
            states = store(states, state, first + done + length - 1)
            return done + length, state, out.at[tokens].set(outputs, mode="drop"), states

        return lax.while_loop(lambda c: c[0] < count, tile, (0, load(carry[1], first), *carry))[2:]

    carry = jnp.zeros_like(inputs.v), states, log
    out, states, log = lax.fori_loop(0, plan.num_decode_tokens[0], decode, carry)
    out, states = lax.fori_loop(plan.chunk_rows[0], plan.chunk_rows[1], chunk, (out, states))
    return out.astype(dtype), states, log


def commit(states: jax.Array, log: Updates, commits: Commits, target: Target) -> jax.Array:
    def visit(index: jax.Array, states: jax.Array) -> jax.Array:
        row, layer = divmod(index, len(states))
        own, tokens, snapshots = (array[row] for array in commits)

        def apply(level: jax.Array, states: jax.Array) -> jax.Array:
            update = jax.tree.map(lambda x: x[layer, tokens[level]], log)
            state = _updated(states[layer, own], update)
            return _stored(states, layer, jnp.stack([own, snapshots[level]]), state)

        return lax.fori_loop(0, (tokens >= 0).sum(), apply, states)

    return lax.fori_loop(0, len(commits.state) * len(states), visit, states)


def whole_sequences(inputs: DeltaInputs, is_start: jax.Array) -> jax.Array:
    """Runs one row of tokens from an empty state, which is emptied again where `is_start`.

    The backward pass keeps one state for each tile, so memory grows linearly with the length.
    """
    dtype, (length, *heads, value_size) = inputs.v.dtype, inputs.v.shape
    size = min(TILE, length)

    def tiled(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, size, *x.shape[1:])

    @jax.checkpoint
    def visit(state: jax.Array, tile: tuple[DeltaInputs, jax.Array]) -> Any:
        return _solve_tile(state, _in_float32(tile[0]), jnp.cumsum(tile[1]))

    empty = jnp.zeros_like(inputs.v, jnp.float32, shape=(*heads, value_size, inputs.k.shape[-1]))
    _, outputs = lax.scan(visit, empty, jax.tree.map(tiled, (inputs, is_start)))
    return outputs.reshape(-1, *outputs.shape[2:])[:length].astype(dtype)


def _in_float32(inputs: DeltaInputs) -> DeltaInputs:
    return DeltaInputs._make(x.astype(jnp.float32) for x in inputs)


def _advance(state: jax.Array, token: DeltaInputs) -> tuple[jax.Array, jax.Array, Updates]:
    """Returns the state after one token, its output, and its update."""
    decay = jnp.exp(token.log_decay)
    known = decay[..., None] * (token.k[:, None, None] * state).sum(-1)
    update = Updates(token.k, token.beta[..., None] * (token.v - known), decay)
    state = _updated(state, update)
    return state, (token.q[:, None, None] * state).sum(-1), update


def _updated(state: jax.Array, update: Updates) -> jax.Array:
    written = update.k[:, None, None] * update.delta[..., None]
    return state * update.decay[..., None, None] + written


def _stored(states: jax.Array, layer: jax.Array, places: jax.Array, state: jax.Array) -> jax.Array:
    """A loop skips `NO_STATE`, and unlike a `cond` it leaves the pool in place."""
    used = jnp.sort(places, descending=True)
    count = (used != NO_STATE).sum()
    return lax.fori_loop(0, count, lambda i, pool: pool.at[layer, used[i]].set(state), states)


def _solve_tile(
    state: jax.Array, tile: DeltaInputs, text: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the state after a tile, and its outputs. Tokens that are all zeros change nothing.

    Each token's delta depends on the earlier ones, which makes a triangular system. `text` numbers
    texts that share the tile, from 0 for the one that `state` belongs to.
    """
    q, k, v, log_decay, beta = tile
    lane = jnp.arange(len(q))
    text = jnp.zeros_like(lane) if text is None else text
    total, beta = (jnp.moveaxis(x, 0, -1) for x in (jnp.cumsum(log_decay, 0), beta))
    sees = ((lane[:, None] >= lane[None]) & (text[:, None] == text[None]))[None, None]
    decay = jnp.exp(jnp.where(sees, total[..., :, None] - total[..., None, :], -jnp.inf))
    kept = jnp.where((text == 0)[None, None], jnp.exp(total), 0)[..., None]  # of the old state

    overlap = beta[..., None] * decay * _einsum("ihk,jhk->hij", k, k)[:, None]
    missing = beta[..., None] * (jnp.moveaxis(v, 0, 2) - kept * _einsum("ihk,hgvk->hgiv", k, state))
    delta = _einsum("hgij,hgjv->hgiv", _unit_lower_inverse(overlap), missing)
    scores = decay * _einsum("ihk,jhk->hij", q, k)[:, None]
    outputs = kept * _einsum("ihk,hgvk->hgiv", q, state) + _einsum("hgij,hgjv->hgiv", scores, delta)
    written = _einsum("jhk,hgjv->hgvk", k, decay[:, :, -1, :, None] * delta)
    return state * kept[:, :, -1:] + written, jnp.moveaxis(outputs, 2, 0)


def _unit_lower_inverse(matrix: jax.Array) -> jax.Array:
    """Inverts the identity plus the part of `[heads, group, n, n]` below the diagonal.

    It joins the inverses of blocks of 1, 2, 4 and so on. A power series would take as many
    matmuls, but its terms grow huge when keys repeat.
    """
    lane = jnp.arange(matrix.shape[-1])[None, None]
    row, column = lane[..., :, None], lane[..., None, :]
    inverse = jnp.broadcast_to(row == column, matrix.shape).astype(matrix.dtype)
    product = partial(_einsum, "hgij,hgjk->hgik")
    for level in range((matrix.shape[-1] - 1).bit_length()):
        joining = jnp.where(((row ^ column) >> level == 1) & (row > column), matrix, 0)
        inverse -= product(product(inverse, joining), inverse) if level else joining
    return inverse
