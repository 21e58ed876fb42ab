"""The second half of a step: from hidden rows to accepted tokens and the next drafts."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.decoding.drafter import DraftInputs
from jaxllm.decoding.logprobs import processed, score
from jaxllm.decoding.rules import (
    Drafted,
    Rules,
    RuleTables,
    count,
    decayed_top_p,
    latest_decay_start,
)
from jaxllm.decoding.sampling import sample
from jaxllm.decoding.walk import Walk, walk_tree
from jaxllm.models.sharding import on_each_device
from jaxllm.runtime import kv_cache
from jaxllm.runtime.logits import checked, raw_logits, ruled, without_padding
from jaxllm.runtime.packing import locate
from jaxllm.runtime.slot_settings import read_records
from jaxllm.runtime.state import State, StepSpec, Weights
from jaxllm.types.plan import Scores
from pallas_kernels.cutoff import find_cutoff
from pallas_kernels.tree_mask import sees
from pallas_kernels.tree_path import choose_child

_NO_ID = 2**30  # past any vocabulary


class Drawn(NamedTuple):
    """A `StepResult` while it is on the device."""

    token_ids: jax.Array
    scores: Scores[jax.Array] | None
    nodes: jax.Array | None
    guesses: jax.Array | None


def decide(
    spec: StepSpec, weights: Weights, state: State, *, num_rows: int, drafts: bool, is_plain: bool
) -> tuple[State, Drawn]:
    """Walk each row's tree, put the accepted KV in order, and leave the next tree in the slot."""
    model, drafter, tables = weights
    packet = spec.layout.view(state.packed)
    slot, num_nodes = packet.slot[:num_rows], packet.num_nodes[:num_rows]
    first_node, first_token = (
        end[:num_rows] - num_nodes for end in (packet.node_end, packet.token_end)
    )
    root = (packet.past(state.length) + packet.num_tokens - packet.num_nodes)[:num_rows]
    settings, rules, scoring, _ = read_records(packet.settings[:num_rows])

    tokens = first_token
    if drafts:
        row, offset, _ = locate(num_nodes, packet.node_end[:num_rows], spec.max_logits(num_rows))
        tokens = first_token[row] + offset
    hidden = model.norm(state.hidden[tokens])
    raw = raw_logits(spec, model, hidden)
    # An arg-max is quickest over all nodes at once. Filters cost more, and run only on the walk.
    real = without_padding(raw, tables)
    best = checked(lax.argmax(real, 1, jnp.int32), real)
    node_tokens = state.candidates[slot[:, None], tables.depth[None], tables.rank[None]]
    cutoff, child = (
        on_each_device(partial(kernel, target=spec.target), spec.mesh)
        for kernel in (find_cutoff, choose_child)
    )

    def draw(node: jax.Array, level: jax.Array) -> tuple[jax.Array, Scores[jax.Array] | None]:
        rows = first_node + node if drafts else slice(None)
        if is_plain:
            return best[rows], None
        position, decay_start = root + level + 1, state.rules.decay_start[slot]
        drafted, mask_index = None, slot
        if drafts:
            nodes = jnp.arange(1, len(spec.tree))[None]
            passed = jnp.where(
                sees(tables.ancestors, node[:, None], nodes), node_tokens[:, 1:], _NO_ID
            )
            drafted = Drafted(passed, root[:, None] + tables.depth[nodes])
            decay_start = latest_decay_start(decay_start, drafted, rules)
            mask_index = jnp.where(node > 0, spec.limits.max_num_seqs + first_node + node, slot)
        logits = without_padding(raw[rows], tables)
        allowed = ruled(logits, state, slot, mask_index, position, rules, drafted)
        top_p = decayed_top_p(settings.top_p, position - decay_start, rules)
        token = sample(allowed, position, settings._replace(top_p=top_p), cutoff)
        scores = score(
            raw[rows],
            token,
            scoring.logprobs,
            lambda raw: processed(raw, allowed, token, scoring, cutoff),
        )
        return checked(token, logits, allowed), scores

    descend = partial(child, tables.parent, node_tokens, num_nodes)
    walk = walk_tree(draw, descend, num_rows, spec.tree.max_depth if drafts else 0, is_plain)

    last = jnp.arange(num_rows), walk.num_tokens - 1
    newest, length = jnp.maximum(walk.tokens[last], 0), root + walk.num_tokens
    owner = jnp.where(num_nodes > 0, slot, spec.limits.max_num_seqs)  # unused rows are dropped
    candidates = state.candidates.at[owner, 0, 0].set(newest, mode="drop")
    if drafts and drafter is not None:
        state = _compact(spec, state, walk, slot, root)
        history = _history(spec, state, slot, newest, length)
        source = hidden[first_node + walk.nodes[last]]
        guesses = drafter(DraftInputs(model, source, newest, length, history, tables.num_token_ids))
        candidates = candidates.at[owner, 1:].set(guesses, mode="drop")
    state = state._replace(
        length=state.length.at[owner].set(length, mode="drop"), candidates=candidates
    )
    next_trees = None
    if not is_plain:
        state = state._replace(rules=_with_tokens(state.rules, walk.tokens, owner, root, rules))
    if drafts and not is_plain:
        next_trees = candidates[slot[:, None], tables.depth[None], tables.rank[None]]
        state = state._replace(hidden=_with_paths_first(state.hidden, walk, first_token, num_nodes))
    return state, Drawn(walk.tokens, walk.extras, walk.nodes if drafts else None, next_trees)


def _with_tokens(
    tables: RuleTables[jax.Array], tokens: jax.Array, slot: jax.Array, root: jax.Array, rules: Rules
) -> RuleTables[jax.Array]:
    positions = root[:, None] + 1 + jnp.arange(tokens.shape[1])
    drawn = Drafted(jnp.where(tokens >= 0, tokens, _NO_ID), positions)
    start = latest_decay_start(tables.decay_start[slot], drawn, rules)
    return tables._replace(
        marks=count(tables.marks, slot, drawn.token_ids),
        decay_start=tables.decay_start.at[slot].set(start, mode="drop"),
    )


def _with_paths_first[T](
    hidden: jax.Array, walk: Walk[T], first_token: jax.Array, num_nodes: jax.Array
) -> jax.Array:
    """Puts each accepted path's rows in order, where a reading of their logits finds them."""
    level = jnp.arange(walk.nodes.shape[1])[None]
    accepted = (level < walk.num_tokens[:, None]) & (num_nodes[:, None] > 0)
    destination = jnp.where(accepted, first_token[:, None] + level, len(hidden))
    return hidden.at[destination].set(hidden[first_token[:, None] + walk.nodes], mode="drop")


def _compact[T](
    spec: StepSpec, state: State, walk: Walk[T], slot: jax.Array, root: jax.Array
) -> State:
    """Node i wrote its KV at index root + i. The accepted node of depth d belongs at root + d."""
    level = jnp.arange(1, walk.nodes.shape[1])[None]
    accepted = level < walk.num_tokens[:, None]
    source, destination = (
        kv_cache.entries(
            state.page_table, slot[:, None], root[:, None] + at, accepted, spec.limits.page_size
        )
        for at in (jnp.where(accepted, walk.nodes[:, 1:], level), level)
    )
    tokens, drawn = state.entry_tokens, jnp.maximum(walk.tokens[:, :-1], 0)
    return state._replace(
        pool=kv_cache.compact(state.pool, source, destination, spec.mesh, spec.target),
        entry_tokens=None if tokens is None else tokens.at[destination].set(drawn),
    )


def _history(
    spec: StepSpec, state: State, slot: jax.Array, newest: jax.Array, position: jax.Array
) -> jax.Array | None:
    if state.entry_tokens is None:
        return None
    pages = state.entry_tokens.reshape(-1, spec.limits.page_size)[state.page_table[slot]]
    tokens = pages.reshape(len(slot), -1)
    # The newest token has no entry yet.
    return jnp.where(jnp.arange(tokens.shape[1]) == position[:, None], newest[:, None], tokens)
