"""Runs the layers of a drafter that has KV: after the model in `forward`, and to draft a tree.

Its KV lies in the model's own pages, so prefix hits, preemption, beams and the compaction of
accepted nodes carry it along.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.cache.paged import PagedKVCache, slot_mapping
from jaxllm.layers.context import Context
from jaxllm.runner.context import StepContext
from jaxllm.runner.slot_settings import RowSettings
from jaxllm.runner.state import State, StepSpec
from jaxllm.scheduler.plan import NULL_PAGE
from jaxllm.speculative.drafter import DraftPass
from jaxllm.speculative.networks.network import Network
from pallas_kernels.paged_attention import AttentionPlan, RaggedBatch
from pallas_kernels.paged_attention.tiles import LONG_TILE


def extend(
    spec: StepSpec,
    network: Network,
    state: State,
    ctx: StepContext,
    embedded: jax.Array,
    batch: RaggedBatch,
    located: tuple[jax.Array, ...],
    parent: jax.Array,
) -> State:
    """Writes the drafter's KV for the tokens that the model has run in `ctx`, tree nodes included.

    `located` has each token's row, its offset in that, and whether it is real. `parent` is the
    offset of the token before it, which is negative for a row's first.
    """
    assert ctx.cache is not None
    needs, plans = spec.needs, {}
    if needs.extends_by_attention:
        plans = spec.attention_plans(batch._replace(shared=None), len(embedded), of_drafter=True)
    own = _context(spec, ctx, state.pool, ctx.cache.slot_mapping, plans)
    features = network.features([ctx.taps[tap].astype(spec.dtype) for tap in needs.taps], own)
    if state.features is not None:
        state, features = _of_previous_tokens(spec, state, features, batch, located, parent)
    network.extend(embedded, features, own)
    assert own.cache is not None
    return state._replace(pool=own.cache.pool)


def keep_page_features(
    spec: StepSpec,
    state: State,
    features: jax.Array,
    slot: jax.Array,
    position: jax.Array,
    is_kept: jax.Array,
    is_last: jax.Array,
) -> State:
    """Of these tokens, stores the features of each page's latest."""
    assert state.page_features is not None
    page_size = spec.limits.page_size
    is_kept &= is_last | ((position + 1) % page_size == 0)
    page = state.page_table[0, slot, position // page_size]
    page = jnp.where(is_kept, page, len(state.page_features))
    return state._replace(page_features=state.page_features.at[page].set(features, mode="drop"))


def _of_previous_tokens(
    spec: StepSpec,
    state: State,
    features: jax.Array,
    batch: RaggedBatch,
    located: tuple[jax.Array, ...],
    parent: jax.Array,
) -> tuple[State, jax.Array]:
    """Keeps this step's features, and returns for each token those of the one before it.

    If a late grammar makes a token run twice, its first run has overwritten the features that the
    second needs. The drafter's KV for that one token is then off, which can only cost drafts.
    """
    assert state.page_features is not None
    (row, offset, is_real), page_size = located, spec.limits.page_size
    page = state.page_table[0, batch.slot, jnp.maximum(batch.past - 1, 0) // page_size]
    # Without the barrier, XLA copies all pages' features so that it can read these later.
    within_page, table = lax.optimization_barrier((state.page_features[page], state.page_features))
    state = state._replace(page_features=table)
    is_tree = batch.is_tree[row]  # of a tree, only the root is sure to stay
    is_kept = is_real & (~is_tree | (offset == 0))
    is_last = is_tree | (offset == batch.num_tokens[row] - 1)
    where = batch.slot[row], batch.past[row] + offset
    state = keep_page_features(spec, state, features, *where, is_kept, is_last)
    assert state.features is not None and state.page_features is not None
    # A page that a row starts after may have been filled by another row of this very step.
    starts_page = (batch.past % page_size == 0)[:, None]
    before_row = jnp.where(starts_page, state.page_features[page], within_page)
    before_row = jnp.where((batch.past > 0)[:, None], before_row, 0)
    in_row = features[jnp.arange(len(row)) - offset + jnp.maximum(parent, 0)]
    state = state._replace(features=state.features.at[: len(row)].set(features))
    return state, jnp.where((parent < 0)[:, None], before_row[row], in_row)


@dataclass(frozen=True)
class Passes:
    """Runs a drafter's passes in a step. Rows that do not propose run in the null page."""

    spec: StepSpec
    page_table: jax.Array  # [tables, rows, pages]
    position: jax.Array  # [rows] of the newest token
    proposes: jax.Array  # [rows]
    settings: RowSettings

    def __call__[T](
        self, pool: jax.Array, tokens: DraftPass, run: Callable[[Context], T]
    ) -> tuple[jax.Array, T]:
        """Calls `run` with a context for the drafter's layers and these tokens, row after row.
        Returns the KV pool after that, and the result."""
        spec, (rows, count) = self.spec, tokens.token_ids.shape
        is_level = tokens.ancestors is not None
        row, node = jnp.divmod(jnp.arange(rows * count, dtype=jnp.int32), count)
        node += tokens.first_node
        depth = jnp.zeros(1, jnp.int32) if tokens.depth is None else jnp.asarray(tokens.depth)
        batch = RaggedBatch(
            slot=jnp.arange(rows, dtype=jnp.int32),
            num_tokens=jnp.full(rows, count, jnp.int32),
            past=jnp.where(self.proposes, self.position, 0) + is_level,  # a level follows the root
            is_tree=jnp.full(rows, is_level),
            page_table=jnp.where(self.proposes[None, :, None], self.page_table, NULL_PAGE),
            ancestors=depth[None] if tokens.ancestors is None else tokens.ancestors,
            depth=jnp.broadcast_to(depth, (rows, len(depth))) if is_level else depth,
            first_node=tokens.first_node,
            is_causal=all(kv.mask.is_causal for kv in spec.needs.layer_kvs if kv),
        )
        assert count < LONG_TILE or is_level, "the kernel for long rows has no drafter's masks"
        plans = spec.attention_plans(batch, rows * count, of_drafter=True, longest_row=count)
        past, is_real = batch.past[row], self.proposes[row]
        entries = slot_mapping(batch.page_table, row, past + node, is_real, spec.limits.page_size)
        ctx = StepContext(
            spec.target,
            past + (depth[node] if is_level else node),
            known_lengths=self.settings.known_length[row],
            token_ids=tokens.token_ids.reshape(-1),
            is_real=is_real.astype(jnp.int32),
        )
        if spec.config.has_mrope:
            ctx.rope_offsets = self.settings.rope_offset[row, None].repeat(3, axis=1)
        ctx = _context(spec, ctx, pool, entries, plans)
        result = run(ctx)
        assert ctx.cache is not None
        return ctx.cache.pool, result


def _context(
    spec: StepSpec,
    tokens: StepContext,
    pool: jax.Array,
    entries: jax.Array,
    plans: dict[tuple[int, int], AttentionPlan],
) -> StepContext:
    """Returns a context for the drafter's layers, with the tokens and positions of another."""
    assert spec.needs.config is not None
    return StepContext(
        spec.target,
        tokens.positions,
        known_lengths=tokens.known_lengths,
        cache=PagedKVCache(pool, entries, plans, spec.needs.config.rope_amplitude, spec.target),
        dtype=jnp.dtype(spec.dtype),
        token_ids=tokens.token_ids,
        rope_offsets=tokens.rope_offsets,
        is_real=tokens.is_real,
        layer_kvs=spec.needs.layer_kvs,
        cache_places=spec.cache_layout.places[spec.config.num_layers :],
    )
