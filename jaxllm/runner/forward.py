"""The first half of a step: `copy_plan` takes the plan, and `forward` runs the model."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.cache.paged import PagedKVCache, slot_mapping
from jaxllm.cache.recurrent import RecurrentCache
from jaxllm.lora.bank import ActiveLoras
from jaxllm.models.model import Model
from jaxllm.runner import drafting
from jaxllm.runner.context import StepContext
from jaxllm.runner.input_batch import locate
from jaxllm.runner.slot_settings import read_records
from jaxllm.runner.state import Handoff, State, StepSpec, Weights
from jaxllm.scheduler.plan import NO_ADAPTER
from jaxllm.speculative.networks.network import NetworkDrafter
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
    batch, page_size = spec.layout.view(state.packed), spec.limits.page_size
    rows, past = slice(num_rows), batch.past(state.length)

    row, offset, is_real = locate(batch.num_tokens[rows], batch.token_end[rows], num_tokens)
    slot, is_node = batch.slot[row], batch.is_decode[row] & is_real
    node = jnp.where(is_node, offset, 0)
    trees = state.trees or constants.tree
    if not has_trees:
        trees = jax.tree.map(lambda array: array[(slice(1),) * array.ndim], constants.tree)
    token_ids = jnp.where(is_node, state.node_tokens[slot, node], batch.token_ids[:num_tokens])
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
    entries = slot_mapping(state.page_table, slot, past[row] + offset, is_real, page_size)
    plans = spec.attention_plans(ragged, num_tokens, longest_row=1 if only_decodes else None)
    cache = PagedKVCache(state.pool, entries, plans, spec.config.rope_amplitude, spec.target)
    recurrent, located = None, (row, offset, is_real)
    if state.states is not None and state.state_table is not None:
        paths = trees.paths(slot, node, spec.tree.max_depth if has_trees else 0)
        recurrent = RecurrentCache.of(
            state.states, state.state_table, ragged, located, paths, page_size, only_decodes
        )
    if state.entry_tokens is not None:
        state = state._replace(entry_tokens=state.entry_tokens.at[entries[0]].set(token_ids))

    x = model.embed(token_ids, StepContext(spec.target, positions))
    is_prompt_embedding = (token_ids >= spec.config.vocab_size) & ~is_node
    x = jnp.where(is_prompt_embedding[:, None], state.hidden[:num_tokens], x)
    lora_slot, settings = None, read_records(batch.settings)
    if has_adapters:
        lora_slot = jnp.where(is_real, settings.adapter[row], NO_ADAPTER)
    if spec.target.compute_capability:
        positions = jnp.pad(positions, (0, GAP_BYTES // positions.itemsize))
    # The barrier keeps XLA from fusing this index arithmetic into every layer, and that padding.
    has_experts = spec.config.moe or (spec.needs.config and spec.needs.config.moe)
    real = is_real.astype(jnp.int32) if has_experts or recurrent else None
    shared = lax.optimization_barrier((x, cache, recurrent, lora_slot, positions, real))
    x, cache, recurrent, lora_slot, positions, real = shared

    known_lengths = settings.known_length[row]
    ctx = step_context(spec, model, token_ids, positions[:num_tokens], cache, known_lengths)
    ctx.is_real, ctx.recurrent_cache, ctx.taps = real, recurrent, dict.fromkeys(spec.needs.taps)
    if spec.config.has_mrope:
        after_images = settings.rope_offset[row, None]
        ctx.rope_offsets = jnp.where(
            is_node[:, None], after_images, batch.rope_offsets[:num_tokens]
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
    output = jnp.asarray(model.forward(x, ctx), spec.dtype)
    assert ctx.cache is not None
    states = ctx.recurrent_cache.pool if ctx.recurrent_cache else None
    state, experts = state._replace(pool=ctx.cache.pool, states=states), routed_experts(spec, ctx)
    if state.handoff and not spec.samples:
        taps = {tap: x if (own := ctx.taps[tap]) is None else own for tap in state.handoff.taps}
        handoff = jax.tree.map(
            lambda old, new: old.at[:num_tokens].set(new.astype(old.dtype)),
            state.handoff,
            Handoff(ctx.stream, taps, experts),
        )
        return state._replace(handoff=handoff)
    state = state._replace(hidden=state.hidden.at[:num_tokens].set(output))
    if state.entry_experts is not None and experts is not None:
        experts = state.entry_experts.at[entries[0]].set(experts.astype(jnp.int16))
        state = state._replace(entry_experts=experts)
    if not isinstance(drafter, NetworkDrafter):
        return state
    # The drafter must write after the model's last layer has read, or XLA would copy the pool.
    state = state._replace(pool=lax.optimization_barrier((state.pool, output))[0])
    if spec.config.num_layers in ctx.taps:
        ctx.taps[spec.config.num_layers] = jnp.asarray(model.norm(output))
    parent = jnp.where(is_node & (offset > 0), trees.at(slot, node).parent, offset - 1)
    return drafting.extend(spec, drafter.network, state, ctx, x, ragged, located, parent)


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


def routed_experts(spec: StepSpec, ctx: StepContext) -> jax.Array | None:
    """Returns `[tokens, layers, top-k]`, as far as the layers have run."""
    if not spec.config.moe:
        return None
    num_layers, top_k = spec.config.routed_shape
    dense = jnp.full((len(ctx.positions), top_k), NO_EXPERT, jnp.int32)
    return jnp.stack([ctx.routed_experts.get(i, dense) for i in range(num_layers)], axis=1)
