"""The second half of a step: from hidden rows to accepted tokens and the next drafts."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxllm.decoding.drafter import DraftInputs
from jaxllm.decoding.logprobs import score
from jaxllm.decoding.sampling import sample
from jaxllm.decoding.walk import Walk, walk_tree
from jaxllm.models.sharding import sharding
from jaxllm.runtime import kv_cache
from jaxllm.runtime.state import State, StepSpec, Weights
from jaxllm.types.plan import BAD_LOGITS, Scores
from pallas_kernels.tree_path import choose_child


class Drawn(NamedTuple):
    """A `StepResult` while it is on the device."""

    token_ids: jax.Array
    scores: Scores[jax.Array] | None
    nodes: jax.Array | None


def decide(
    spec: StepSpec, weights: Weights, state: State, *, num_rows: int, drafts: bool, is_plain: bool
) -> tuple[State, Drawn]:
    """Walk each row's tree, put the accepted KV in order, and leave the next tree in the slot."""
    model, drafter, tables = weights
    packet = spec.layout.view(state.packed)
    slot, num_nodes = packet.slot[:num_rows], packet.num_nodes[:num_rows]
    first_node = packet.node_end[:num_rows] - num_nodes
    root = (packet.past(state.length) + packet.num_tokens - packet.num_nodes)[:num_rows]
    settings, wanted_logprobs = packet.sampling(num_rows)

    hidden = model.norm(state.hidden[: spec.max_logits(num_rows) if drafts else num_rows])
    raw = lax.with_sharding_constraint(model.logits(hidden), sharding(spec.mesh))

    def without_padding(logits: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(raw.shape[1])[None] < tables.num_token_ids, logits, -jnp.inf)

    def checked(token: jax.Array, logits: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(logits.max(-1)), token, BAD_LOGITS)

    # An arg-max is quickest over all nodes at once. Filters cost more, and run only on the walk.
    best = checked(lax.argmax(without_padding(raw), 1, jnp.int32), without_padding(raw))

    def draw(node: jax.Array, level: jax.Array) -> tuple[jax.Array, Scores[jax.Array] | None]:
        rows = first_node + node if drafts else slice(None)
        if is_plain:
            return best[rows], None
        logits = without_padding(raw[rows])
        token = sample(logits, root + level + 1, settings)
        return checked(token, logits), score(raw[rows], token, wanted_logprobs)

    node_tokens = state.candidates[slot[:, None], tables.depth[None], tables.rank[None]]
    on_each_device = jax.shard_map(
        partial(choose_child, target=spec.target),
        mesh=spec.mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    descend = partial(on_each_device, tables.parent, node_tokens, num_nodes)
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
    return state, Drawn(walk.tokens, walk.extras, walk.nodes if drafts else None)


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
    tokens = state.entry_tokens
    return state._replace(
        pool=kv_cache.compact(state.pool, source, destination, spec.mesh, spec.target),
        entry_tokens=None if tokens is None else tokens.at[destination].set(walk.tokens[:, :-1]),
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
