"""One step, as three pure functions: `stage`, `forward` and `decide`."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.decoding.logprobs import score
from jaxllm.decoding.sampling import sample
from jaxllm.decoding.walk import Walk, walk_tree
from jaxllm.models.sharding import sharding, stored_kv_heads
from jaxllm.runtime import kv_cache
from jaxllm.runtime.packing import Packet
from jaxllm.runtime.state import State, StepSpec, Weights
from jaxllm.types.plan import BAD_LOGITS, Scores
from pallas_kernels.paged_attention import RaggedBatch, plan_attention

type Drawn = tuple[jax.Array, Scores[jax.Array] | None]


def stage(spec: StepSpec, state: State, packed: jax.Array) -> State:
    """Copy a plan to its fixed address, and apply its page edits.

    XLA replays `forward` as a CUDA graph, and has to update the graph if an input moves.
    """
    slot, index, page = spec.layout.view(packed).page_edits
    page_table = state.page_table.at[slot, index].set(page, mode="drop")
    return state._replace(packed=packed, page_table=page_table)


def forward(spec: StepSpec, weights: Weights, state: State, *, num_tokens: int) -> State:
    """Run the layers, write KV in place, and keep the hidden rows that need logits."""
    model, _, tables = weights
    packet, page_size = spec.layout.view(state.packed), spec.limits.page_size
    rows = slice(min(num_tokens, spec.limits.max_num_seqs))
    past = _past(packet, state)

    row, offset, is_real = _locate(packet.num_tokens[rows], packet.token_end[rows], num_tokens)
    slot, is_node = packet.slot[row], packet.is_decode[row] & is_real
    node = jnp.where(is_node, offset, 0)
    guess = state.candidates[slot, tables.depth[node], tables.rank[node]]
    token_ids = jnp.where(is_node, guess, packet.token_ids[:num_tokens])
    positions = past[row] + jnp.where(is_node, tables.depth[node], offset)

    batch = RaggedBatch(
        slot=packet.slot[rows],
        num_tokens=packet.num_tokens[rows],
        past=past[rows],
        is_tree=packet.is_decode[rows],
        page_table=state.page_table,
        ancestors=tables.ancestors,
        depth=tables.depth,
    )
    group = spec.config.num_heads // stored_kv_heads(spec.config, spec.mesh)
    attention = kv_cache.PagedAttention(
        state.pool,
        kv_cache.entries(state.page_table, slot, past[row] + offset, is_real, page_size),
        plan_attention(
            batch, num_tokens=num_tokens, group=group, page_size=page_size, target=spec.target
        ),
        spec.mesh,
    )
    # The barrier keeps XLA from fusing this index arithmetic into every layer.
    x, attention = lax.optimization_barrier((model.embed(token_ids), attention))
    x, attention = model.run_layers(x, positions, attention)

    num_kept = min(num_tokens, spec.num_hidden_rows)
    row, offset, _ = _locate(packet.num_nodes[rows], packet.node_end[rows], num_kept)
    kept = x[(packet.token_end - packet.num_nodes)[row] + offset]
    return state._replace(pool=attention.pool, hidden=state.hidden.at[:num_kept].set(kept))


def decide(
    spec: StepSpec, weights: Weights, state: State, *, num_rows: int, drafts: bool, is_plain: bool
) -> tuple[State, Drawn]:
    """Walk each row's tree, put the accepted KV in order, and leave the next tree in the slot."""
    model, drafter, tables = weights
    packet = spec.layout.view(state.packed)
    slot, num_nodes = packet.slot[:num_rows], packet.num_nodes[:num_rows]
    first_node = packet.node_end[:num_rows] - num_nodes
    root = (_past(packet, state) + packet.num_tokens - packet.num_nodes)[:num_rows]
    settings, wanted_logprobs = packet.sampling(num_rows)

    hidden = model.norm(state.hidden[: num_rows * (len(spec.tree) if drafts else 1)])
    all_logits = lax.with_sharding_constraint(model.logits(hidden), sharding(spec.mesh))

    def draw(node: jax.Array, level: jax.Array) -> Drawn:
        raw = all_logits[first_node + node] if drafts else all_logits
        logits = jnp.where(jnp.arange(raw.shape[1])[None] < tables.num_token_ids, raw, -jnp.inf)
        if is_plain:
            token, scores = lax.argmax(logits, 1, jnp.int32), None
        else:
            token = sample(logits, root + level + 1, settings)
            scores = score(raw, token, wanted_logprobs)
        return jnp.where(jnp.isfinite(logits.max(-1)), token, BAD_LOGITS), scores

    node_tokens = state.candidates[slot[:, None], tables.depth[None], tables.rank[None]]
    depth = spec.tree.max_depth() if drafts else 0
    walk = walk_tree(draw, tables.parent, node_tokens, num_nodes, depth)

    last = jnp.arange(num_rows), walk.num_tokens - 1
    newest, length = jnp.maximum(walk.tokens[last], 0), root + walk.num_tokens
    owner = jnp.where(num_nodes > 0, slot, spec.limits.max_num_seqs)  # unused rows are dropped
    candidates = state.candidates.at[owner, 0, 0].set(newest, mode="drop")
    if drafts and drafter is not None:
        state = _compact(spec, state, walk, slot, root)
        guesses = drafter(hidden[first_node + walk.nodes[last]], newest, length)
        candidates = candidates.at[owner, 1:].set(guesses, mode="drop")
    lengths = state.length.at[owner].set(length, mode="drop")
    return state._replace(length=lengths, candidates=candidates), (walk.tokens, walk.extras)


def _past(packet: Packet, state: State) -> jax.Array:
    """For each row, the tokens that had KV before this step."""
    return jnp.where(packet.is_decode, state.length[packet.slot], packet.start)


def _locate(counts: jax.Array, ends: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """For `size` items laid out row after row: each one's row, its offset, and if it is real."""
    index = jnp.arange(size, dtype=jnp.int32)
    is_real = index < ends[-1]
    row = jnp.where(is_real, (index[:, None] >= ends[None]).sum(1, dtype=jnp.int32), 0)
    return row, jnp.where(is_real, index - (ends - counts)[row], 0), is_real


def _compact[T](
    spec: StepSpec, state: State, walk: Walk[T], slot: jax.Array, root: jax.Array
) -> State:
    """Node i wrote its KV at index root + i. The accepted node of depth d belongs at root + d."""
    level = jnp.arange(1, walk.nodes.shape[1])[None]
    accepted = level < walk.num_tokens[:, None]
    source, target = (
        kv_cache.entries(
            state.page_table, slot[:, None], root[:, None] + at, accepted, spec.limits.page_size
        )
        for at in (walk.nodes[:, 1:], level)
    )
    return state._replace(pool=kv_cache.move(state.pool, source, target, spec.mesh))
