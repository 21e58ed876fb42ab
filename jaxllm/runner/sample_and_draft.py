"""The second half of a step: from hidden rows to accepted tokens and the next drafts."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.cache import paged
from jaxllm.runner.context import StepContext
from jaxllm.runner.drafting import Passes, keep_page_features
from jaxllm.runner.input_batch import locate
from jaxllm.runner.logits import apply_logits_processors, checked, without_padding
from jaxllm.runner.slot_settings import read_records
from jaxllm.runner.state import State, StepSpec, Weights
from jaxllm.sampling.logprobs import pack_logprobs, processed, score
from jaxllm.sampling.penalties import Drafted, PenaltyTables, count
from jaxllm.sampling.sampler import sample
from jaxllm.sampling.top_p_decay import TopPDecay, decayed_top_p, latest_decay_start
from jaxllm.sampling.verify_tree import AcceptedPath, verify_tree
from jaxllm.scheduler.plan import MOST_PROPOSING_ROWS, Logprobs
from jaxllm.speculative.drafter import Drafter, DraftInputs
from jaxllm.speculative.tree_arrays import TreeArrays
from pallas_kernels.kv_compaction import compact_kv
from pallas_kernels.topk_topp import topk_topp_threshold
from pallas_kernels.tree_mask import sees
from pallas_kernels.tree_path import choose_child

_NO_ID = 2**30  # past any vocabulary


class Sampled(NamedTuple):
    """A `StepResult` while it is on the device."""

    token_ids: jax.Array
    scores: jax.Array | None  # see `pack_logprobs`
    nodes: jax.Array | None
    next_trees: jax.Array | None


def sample_and_draft(
    spec: StepSpec,
    weights: Weights,
    state: State,
    *,
    num_rows: int,
    drafts: bool,
    is_plain: bool,
    has_processors: bool,
) -> tuple[State, Sampled]:
    """Samples along each row's tree, compacts the accepted KV, and drafts the next tree."""
    model, drafter, constants = weights
    batch = spec.layout.view(state.packed)
    slot, num_nodes = batch.slot[:num_rows], batch.num_nodes[:num_rows]
    first_node, first_token = (
        end[:num_rows] - num_nodes for end in (batch.node_end, batch.token_end)
    )
    root = (batch.past(state.length) + batch.num_tokens - batch.num_nodes)[:num_rows]
    settings, penalties, logprob_settings, decay, *_ = read_records(batch.settings[:num_rows])

    scored = first_token  # like it, indices into the batch
    if drafts:
        row, offset, _ = locate(num_nodes, batch.node_end[:num_rows], spec.max_logits(num_rows))
        scored = first_token[row] + offset
    ctx, hidden = StepContext(spec.target), jnp.asarray(model.norm(state.hidden[scored]))
    raw = model.logits(hidden, ctx)
    # An arg-max is quickest over all nodes at once. Filters cost more, so they run only on the
    # accepted path.
    real = without_padding(raw, constants)
    best = checked(lax.argmax(real, 1, jnp.int32), real)
    node_tokens, trees = state.node_tokens[slot], _trees_of(state, constants.tree, slot)
    threshold = partial(topk_topp_threshold, target=spec.target) if has_processors else None

    def sample_at(
        node: jax.Array, level: jax.Array
    ) -> tuple[jax.Array, Logprobs[jax.Array] | None]:
        rows = first_node + node if drafts else slice(None)
        if is_plain:
            return best[rows], None
        position, decay_start = root + level + 1, state.penalties.decay_start[slot]
        drafted, mask_index = None, slot
        if drafts:
            nodes = jnp.arange(1, len(spec.tree))[None]
            each = jnp.arange(num_rows)
            is_passed = sees(trees.at(each, node).ancestors, each[:, None], nodes)
            passed = jnp.where(is_passed, node_tokens[:, 1:], _NO_ID)
            drafted = Drafted(passed, root[:, None] + trees.at(each[:, None], nodes).depth)
            decay_start = latest_decay_start(decay_start, drafted, decay)
            mask_index = jnp.where(node > 0, spec.limits.max_num_seqs + first_node + node, slot)
        allowed = real[rows]
        if has_processors:
            allowed = apply_logits_processors(
                raw[rows], constants, state, slot, mask_index, position, penalties, drafted
            )
        top_p = decayed_top_p(settings.top_p, position - decay_start, decay)
        token = sample(allowed, position, settings._replace(top_p=top_p), threshold)
        process = threshold and (
            lambda raw: processed(raw, allowed, token, logprob_settings, threshold)
        )
        scores = score(raw[rows], token, logprob_settings.logprobs, spec.target, process)
        return checked(token, without_padding(raw[rows], constants), allowed), scores

    descend = partial(choose_child, trees.parent, node_tokens, num_nodes, target=spec.target)
    path = verify_tree(sample_at, descend, num_rows, spec.tree.max_depth if drafts else 0, is_plain)

    last = jnp.arange(num_rows), path.num_tokens - 1
    newest, length = jnp.maximum(path.tokens[last], 0), root + path.num_tokens
    owner = jnp.where(num_nodes > 0, slot, spec.limits.max_num_seqs)  # unused rows are dropped
    state = state._replace(
        length=state.length.at[owner].set(length, mode="drop"),
        node_tokens=state.node_tokens.at[owner, 0].set(newest, mode="drop"),
    )
    if drafts and drafter is not None:
        state = compact_accepted(spec, state, path, slot, root)
        history = _history(spec, state, slot, newest, length)
        source = hidden[first_node + path.nodes[last]]
        inputs = DraftInputs(model, ctx, source, newest, length, history, constants.num_token_ids)
        inputs = inputs._replace(sampling=None if is_plain else settings)
        if state.features is not None:
            features = state.features[first_token[:, None] + path.nodes]
            level, last_level = jnp.arange(path.nodes.shape[1])[None], path.num_tokens[:, None] - 1
            is_kept = (level <= last_level) & (num_nodes > 0)[:, None]
            where = slot[:, None], root[:, None] + level
            state = keep_page_features(spec, state, features, *where, is_kept, level == last_level)
            inputs = inputs._replace(features=features[last])
        state = _draft(spec, drafter, state, inputs, owner)
    if state.accepted is not None:
        level = jnp.arange(state.accepted.shape[1])[None]
        nodes = jnp.where(level < path.num_tokens[:, None], path.nodes, -1)
        state = state._replace(accepted=state.accepted.at[:num_rows].set(nodes))
    next_trees = None
    if not is_plain:
        state = state._replace(
            penalties=_with_tokens(state.penalties, path.tokens, owner, root, decay)
        )
    if drafts and (spec.stage or not is_plain):  # earlier stages need them, as do masks
        parent = jnp.broadcast_to(_trees_of(state, constants.tree, slot).parent, node_tokens.shape)
        next_trees = jnp.stack([state.node_tokens[slot], parent], axis=1)
    if drafts and not is_plain:
        state = state._replace(hidden=_with_paths_first(state.hidden, path, first_token, num_nodes))
    scores = path.extras and pack_logprobs(path.extras)
    return state, Sampled(path.tokens, scores, path.nodes if drafts else None, next_trees)


def _trees_of(state: State, fixed: TreeArrays, slot: jax.Array) -> TreeArrays:
    return jax.tree.map(lambda array: array[slot], state.trees) if state.trees else fixed


def _draft(
    spec: StepSpec, drafter: Drafter, state: State, inputs: DraftInputs, slot: jax.Array
) -> State:
    """Stores the next tree of each row in its slot."""
    if spec.needs.lookahead:
        rows, batch = slice(min(len(slot), MOST_PROPOSING_ROWS)), spec.layout.view(state.packed)
        by_row = "hidden", "token", "position", "sampling", "features"
        first = jax.tree.map(lambda x: x[rows], {name: getattr(inputs, name) for name in by_row})
        slot, settings = slot[rows], read_records(batch.settings[rows])
        pages, proposes = state.page_table[:, slot], batch.proposes[rows] != 0
        passes = Passes(spec, pages, first["position"], proposes, settings)
        inputs = inputs._replace(**first, pool=state.pool, run_pass=passes)
    tokens, parent, pool = drafter(inputs)
    state = state._replace(node_tokens=state.node_tokens.at[slot, 1:].set(tokens, mode="drop"))
    state = state if parent is None else with_trees(spec, state, slot, parent)
    return state if pool is None else state._replace(pool=pool)


def with_trees(spec: StepSpec, state: State, slot: jax.Array, parent: jax.Array) -> State:
    grown = TreeArrays.of_parents(parent, spec.tree.max_depth)
    trees = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), state.trees, grown)
    return state._replace(trees=trees)


def _with_tokens(
    tables: PenaltyTables[jax.Array],
    tokens: jax.Array,
    slot: jax.Array,
    root: jax.Array,
    decay: TopPDecay,
) -> PenaltyTables[jax.Array]:
    positions = root[:, None] + 1 + jnp.arange(tokens.shape[1])
    sampled = Drafted(jnp.where(tokens >= 0, tokens, _NO_ID), positions)
    start = latest_decay_start(tables.decay_start[slot], sampled, decay)
    return tables._replace(
        marks=count(tables.marks, slot, sampled.token_ids),
        decay_start=tables.decay_start.at[slot].set(start, mode="drop"),
    )


def _with_paths_first[T](
    hidden: jax.Array, path: AcceptedPath[T], first_token: jax.Array, num_nodes: jax.Array
) -> jax.Array:
    """Moves each accepted path's hidden states to the start of its tree, for `compute_logits`."""
    level = jnp.arange(path.nodes.shape[1])[None]
    accepted = (level < path.num_tokens[:, None]) & (num_nodes[:, None] > 0)
    destination = jnp.where(accepted, first_token[:, None] + level, len(hidden))
    return hidden.at[destination].set(hidden[first_token[:, None] + path.nodes], mode="drop")


def compact_accepted[T](
    spec: StepSpec, state: State, path: AcceptedPath[T], slot: jax.Array, root: jax.Array
) -> State:
    """Compacts the accepted KV. Node i wrote at index root + i, and the accepted node of depth d
    belongs at root + d."""
    level = jnp.arange(1, path.nodes.shape[1])[None]
    accepted = level < path.num_tokens[:, None]
    source, destination = (
        paged.slot_mapping(
            state.page_table, slot[:, None], root[:, None] + at, accepted, spec.limits.page_size
        )
        for at in (jnp.where(accepted, path.nodes[:, 1:], level), level)
    )
    moves = -1, level.shape[1]  # a row for each table and sequence
    experts = state.entry_experts
    tokens, sampled = state.entry_tokens, jnp.maximum(path.tokens[:, :-1], 0)
    return state._replace(
        pool=compact_kv(state.pool, source.reshape(moves), destination.reshape(moves), spec.target),
        entry_tokens=None if tokens is None else tokens.at[destination[0]].set(sampled),
        entry_experts=None
        if experts is None
        else experts.at[destination[0]].set(experts[source[0]]),
    )


def _history(
    spec: StepSpec, state: State, slot: jax.Array, newest: jax.Array, position: jax.Array
) -> jax.Array | None:
    if state.entry_tokens is None:
        return None
    pages = state.entry_tokens.reshape(-1, spec.limits.page_size)[state.page_table[0, slot]]
    tokens = pages.reshape(len(slot), -1)
    # The newest token has no entry yet.
    return jnp.where(jnp.arange(tokens.shape[1]) == position[:, None], newest[:, None], tokens)
