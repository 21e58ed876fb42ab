"""The first half of a step: `copy_plan` takes the plan, and `forward` runs the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.cache.paged import PagedKVCache, slot_mapping
from jaxllm.cache.recurrent import RecurrentCache
from jaxllm.lora.bank import ActiveLoras
from jaxllm.models.model import Model
from jaxllm.runner import drafting
from jaxllm.runner.context import StepContext
from jaxllm.runner.input_batch import ForwardBatch, locate
from jaxllm.runner.slot_settings import read_records
from jaxllm.runner.state import Handoff, State, StepSpec, Weights
from jaxllm.scheduler.plan import NO_ADAPTER, NO_TOKEN
from jaxllm.speculative.networks.network import NetworkDrafter
from jaxllm.speculative.tree_arrays import TreeArrays
from pallas_kernels.paged_attention import RaggedBatch
from pallas_kernels.routing import NO_EXPERT

# Plans and results come and go in a gap of this size (`allocation.leave_gap`). On a GPU, `forward`
# pads its working memory to more than that, or it would land among them and move in every step.
GAP_BYTES = 2**21


def copy_plan(spec: StepSpec, state: State, packed: jax.Array, *, is_short: bool) -> State:
    """Copies a plan to its fixed address, applies its page edits, and clears the last masks.

    XLA replays `forward` as a CUDA graph, and has to update the graph if an input moves.
    """
    packed = packed[spec.layout.short.source_index] if is_short else packed
    table, slot, index, page = spec.layout.view(packed).page_edits
    page_table = state.page_table.at[table, slot, index].set(page, mode="drop")
    no_masks = jnp.full_like(state.node_masks, -1)
    if state.state_table is not None:  # it is numbered after the page tables
        slot = jnp.where(table == len(page_table), slot, len(state.state_table))
        state = state._replace(state_table=state.state_table.at[slot, index].set(page, mode="drop"))
    return state._replace(packed=packed, page_table=page_table, node_masks=no_masks)


class _Tokens(NamedTuple):
    """A step's tokens, laid out row after row. Each array is `[tokens]`."""

    ids: jax.Array
    positions: jax.Array
    cache_index: jax.Array  # of its KV in the sequence. Siblings in a tree share only a position
    row: jax.Array
    offset: jax.Array  # within the row
    is_real: jax.Array  # false for padding
    slot: jax.Array
    is_node: jax.Array  # of a draft tree, as every decode is; false in prefill
    node: jax.Array

    @property
    def located(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.row, self.offset, self.is_real


def forward(
    spec: StepSpec,
    weights: Weights,
    state: State,
    *,
    num_tokens: int,
    num_rows: int,
    has_adapters: bool,
    has_trees: bool,
    shares_prefixes: bool,
    only_decodes: bool,
) -> State:
    """Runs the model on prefill and decode tokens, writes their KV, and keeps hidden states."""
    model, drafter, constants = weights
    batch, trees = spec.layout.view(state.packed), state.trees or constants.tree
    if not has_trees:
        trees = jax.tree.map(lambda array: array[(slice(1),) * array.ndim], constants.tree)
    tokens, ragged = _read_plan(batch, state, trees, num_tokens, num_rows, shares_prefixes)
    depth = spec.tree.max_depth if has_trees else 0
    cache, recurrent = _open_caches(spec, state, tokens, ragged, trees, depth, only_decodes)
    entries = cache.slot_mapping[0]
    if state.entry_tokens is not None:
        state = state._replace(entry_tokens=state.entry_tokens.at[entries].set(tokens.ids))

    x, ctx = _model_inputs(spec, model, state, batch, tokens, cache, recurrent, has_adapters)
    output = jnp.asarray(model.forward(x, ctx), spec.dtype)
    assert ctx.cache is not None
    states = ctx.recurrent_cache.pool if ctx.recurrent_cache else None
    state, experts = state._replace(pool=ctx.cache.pool, states=states), routed_experts(spec, ctx)
    if state.handoff and not spec.samples:
        return state._replace(handoff=_hand_over(state.handoff, ctx, x, experts))
    state = state._replace(hidden=state.hidden.at[:num_tokens].set(output))
    if state.entry_experts is not None and experts is not None:
        experts = state.entry_experts.at[entries].set(experts.astype(jnp.int16))
        state = state._replace(entry_experts=experts)
    if not isinstance(drafter, NetworkDrafter):
        return state

    # The drafter must write after the model's last layer has read, or XLA would copy the pool.
    state = state._replace(pool=lax.optimization_barrier((state.pool, output))[0])
    if spec.config.num_layers in ctx.taps:
        ctx.taps[spec.config.num_layers] = jnp.asarray(model.norm(output))
    is_draft = tokens.is_node & (tokens.offset > 0)
    parent = jnp.where(is_draft, trees.at(tokens.slot, tokens.node).parent, tokens.offset - 1)
    return drafting.extend(spec, drafter.network, state, ctx, x, ragged, tokens.located, parent)


def _read_plan(
    batch: ForwardBatch,
    state: State,
    trees: TreeArrays,
    num_tokens: int,
    num_rows: int,
    shares_prefixes: bool,
) -> tuple[_Tokens, RaggedBatch]:
    """Returns the step by token and by row. Only the device knows a decode's tokens and length."""
    rows, past = slice(num_rows), batch.past(state.length)
    row, offset, is_real = locate(batch.num_tokens[rows], batch.token_end[rows], num_tokens)
    slot, is_node = batch.slot[row], batch.is_decode[row] & is_real
    node = jnp.where(is_node, offset, 0)
    sent = batch.token_ids[:num_tokens]
    ids = jnp.where(is_node | (sent == NO_TOKEN), state.node_tokens[slot, node], sent)
    positions = past[row] + jnp.where(is_node, trees.at(slot, node).depth, offset)
    ragged = RaggedBatch(
        slot=batch.slot[rows],
        num_tokens=batch.num_tokens[rows],
        past=past[rows],
        is_tree=batch.is_decode[rows],
        page_table=state.page_table,
        ancestors=trees.ancestors,
        depth=trees.depth,
        shared=jax.tree.map(lambda x: x[0], state.shared_prefixes) if shares_prefixes else None,
    )
    cache_index = past[row] + offset
    return _Tokens(ids, positions, cache_index, row, offset, is_real, slot, is_node, node), ragged


def _open_caches(
    spec: StepSpec,
    state: State,
    tokens: _Tokens,
    ragged: RaggedBatch,
    trees: TreeArrays,
    tree_depth: int,
    only_decodes: bool,
) -> tuple[PagedKVCache, RecurrentCache | None]:
    """Returns the pools, with the places that this step reads and writes."""
    slot, page_size = tokens.slot, spec.limits.page_size
    entries = slot_mapping(state.page_table, slot, tokens.cache_index, tokens.is_real, page_size)
    plans = spec.attention_plans(ragged, len(tokens.ids), longest_row=1 if only_decodes else None)
    cache = PagedKVCache(state.pool, entries, plans, spec.config.rope_amplitude, spec.target)
    if state.states is None or state.state_table is None:
        return cache, None
    paths = trees.paths(slot, tokens.node, tree_depth)
    return cache, RecurrentCache.of(
        state.states, state.state_table, ragged, tokens.located, paths, page_size, only_decodes
    )


def _model_inputs(
    spec: StepSpec,
    model: Model,
    state: State,
    batch: ForwardBatch,
    tokens: _Tokens,
    cache: PagedKVCache,
    recurrent: RecurrentCache | None,
    has_adapters: bool,
) -> tuple[jax.Array, StepContext]:
    """Returns the embeddings, and the context that the layers read."""
    num_tokens, row, positions = len(tokens.ids), tokens.row, tokens.positions
    x = model.embed(tokens.ids, StepContext(spec.target, positions))
    is_prompt_embedding = (tokens.ids >= spec.config.vocab_size) & ~tokens.is_node
    x = jnp.where(is_prompt_embedding[:, None], state.hidden[:num_tokens], x)
    lora_slot, settings = None, read_records(batch.settings)
    if has_adapters:
        lora_slot = jnp.where(tokens.is_real, settings.adapter[row], NO_ADAPTER)
    if spec.target.compute_capability:
        positions = jnp.pad(positions, (0, GAP_BYTES // positions.itemsize))
    # The barrier keeps XLA from fusing this index arithmetic into every layer, and that padding.
    has_experts = spec.config.moe or (spec.needs.config and spec.needs.config.moe)
    real = tokens.is_real.astype(jnp.int32) if has_experts or recurrent else None
    shared = lax.optimization_barrier((x, cache, recurrent, lora_slot, positions, real))
    x, cache, recurrent, lora_slot, positions, real = shared

    known_lengths = settings.known_length[row]
    ctx = step_context(spec, model, tokens.ids, positions[:num_tokens], cache, known_lengths)
    ctx.is_real, ctx.recurrent_cache, ctx.taps = real, recurrent, dict.fromkeys(spec.needs.taps)
    if spec.config.has_mrope:
        after_images = settings.rope_offset[row, None]
        ctx.rope_offsets = jnp.where(
            tokens.is_node[:, None], after_images, batch.rope_offsets[:num_tokens]
        )
    if state.deepstack is not None:
        features = jnp.where(is_prompt_embedding[:, None], state.deepstack[:num_tokens], 0)
        ctx.deepstack = features.reshape(num_tokens, -1, spec.config.hidden_size)
    if lora_slot is not None and state.adapters is not None:
        ctx.layer = model  # for linear layers that lie outside its layers
        ctx.loras = ActiveLoras.of(state.adapters, lora_slot, spec.config, spec.placement)
    ctx.stage = spec.stage
    if state.handoff:
        _take_over(ctx, jax.tree.map(lambda array: array[:num_tokens], state.handoff))
    return x, ctx


def step_context(
    spec: StepSpec,
    model: Model,
    token_ids: jax.Array,
    positions: jax.Array,
    cache: PagedKVCache,
    known_lengths: jax.Array,
) -> StepContext:
    """Returns a context with what every model needs."""
    ctx = StepContext(spec.target, positions, cache, known_lengths)
    ctx.dtype, ctx.token_ids = jnp.dtype(spec.dtype), token_ids
    ctx.layer_kvs, ctx.cache_places = spec.config.layer_kvs, spec.cache_layout.places
    ctx.trace_key = None if model.is_built_in() else object()
    return ctx


def _take_over(ctx: StepContext, handoff: Handoff) -> None:
    """Gives the context what the earlier stages of a pipeline have left."""
    assert ctx.stage is not None
    earlier, ctx.stream = range(ctx.stage.layers.start), handoff.stream
    ctx.taps |= {tap: value for tap, value in handoff.taps.items() if tap in earlier}
    if handoff.experts is not None:
        ctx.routed_experts = {index: handoff.experts[:, index] for index in earlier}


def _hand_over(
    buffers: Handoff, ctx: StepContext, x: jax.Array, experts: jax.Array | None
) -> Handoff:
    """Stores what the later stages need. `x` fills the taps of layers that have not run yet."""
    taps = {tap: x if (own := ctx.taps[tap]) is None else own for tap in buffers.taps}
    return jax.tree.map(
        lambda old, new: old.at[: len(x)].set(new.astype(old.dtype)),
        buffers,
        Handoff(ctx.stream, taps, experts),
    )


def routed_experts(spec: StepSpec, ctx: StepContext) -> jax.Array | None:
    """Returns `[tokens, layers, top-k]`, as far as the layers have run."""
    if not spec.config.moe:
        return None
    num_layers, top_k = spec.config.routed_shape
    dense = jnp.full((len(ctx.positions), top_k), NO_EXPERT, jnp.int32)
    return jnp.stack([ctx.routed_experts.get(i, dense) for i in range(num_layers)], axis=1)
