"""Gives a trainer the very log-probabilities that a batch invariant engine samples with.

Its texts run as the prefill of one step, through a KV pool that lasts for the call. So they take
the engine's kernels, and nothing here knows the order of any sum.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec

from jaxllm.cache.paged import PagedKVCache
from jaxllm.cache.recurrent import RecurrentCache, StatePool
from jaxllm.layers.packing import text_lengths
from jaxllm.layers.sharding import Placement, abstract_mesh, data_axes, tensor_parallel_size
from jaxllm.lora.bank import ActiveLoras
from jaxllm.lora.live import own_bank
from jaxllm.models.logprobs import CHUNK_TOKENS, Texts, tempered
from jaxllm.models.model import Model
from jaxllm.runner.context import StepContext
from jaxllm.runner.fixed_order import in_fixed_order
from jaxllm.runner.forward import routed_experts, step_context
from jaxllm.runner.state import StepSpec
from jaxllm.sampling.logprobs import score
from jaxllm.scheduler.plan import Limits, StateColumn
from jaxllm.speculative.tree import Tree
from jaxllm.speculative.tree_arrays import TreeArrays
from jaxllm.weights.weight_map import dotted, parameters
from pallas_kernels.paged_attention import RaggedBatch
from pallas_kernels.routing import NO_EXPERT
from pallas_kernels.target import Target

_STEP_TOKENS = 8192  # whole rows run together, up to this many tokens on a device


@dataclass(frozen=True)
class SamplerLogprobs:
    """The `Scorer` of a model that was loaded with `batch_invariant=True`."""

    target: Target
    num_token_ids: int

    def __call__(self, model: Model, texts: Texts) -> tuple[jax.Array, jax.Array | None]:
        *leading, length = texts.token_ids.shape
        if length > (model.config.short_context or length):
            raise ValueError(
                f"batch_invariant takes rows of at most {model.config.short_context} tokens with "
                f"LongRoPE, not {length}: in longer ones, the sampler's factors change on the way"
            )
        texts = texts._replace(positions=texts.positions.astype(jnp.int32))  # even in 64-bit mode
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(leading) :]), texts)
        # JAX would reuse a trace of a user's model even after its code had been edited.
        run = jax.jit(_score if model.is_built_in() else partial(_score), static_argnums=0)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            results = run(self, *jax.tree.map(lax.stop_gradient, (model, rows)))
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), results)


def _score(scorer: SamplerLogprobs, model: Model, texts: Texts) -> Any:
    """Lays the model out as an engine has it, and gives each device its rows."""
    placement = Placement(model.embedding.dtype, abstract_mesh(model.num_shards))
    engines, trained = model.config.build(placement), dict(parameters(model))
    specs = nnx.clone(engines)
    for (path, param), (_, layout) in zip(parameters(engines), parameters(specs), strict=True):
        layout.set_value(param.get_value().sharding.spec)
        if trained[path].dtype.itemsize < param.dtype.itemsize:
            raise ValueError(
                f"batch_invariant: the engine keeps {dotted(path)} in {param.dtype}, not in "
                f"{trained[path].dtype}; cast the model with model.astype(dtype)"
            )
        param.set_value(trained[path][...].astype(param.dtype))
    engines = lax.optimization_barrier(engines)  # or XLA may undo a trainer's cast to 16 bits
    bank, bank_specs = own_bank(model, placement)
    limits = Limits(1, 1, 1, 1, page_size=1, num_pages=1)
    spec = StepSpec(model.config, placement.dtype, placement.mesh, scorer.target, limits, Tree())

    def on_device(weights: Any, texts: Texts) -> Any:
        num_rows, length = texts.token_ids.shape
        most = max(1, min(num_rows, _STEP_TOKENS // length))
        size = next(size for size in range(most, 0, -1) if num_rows % size == 0)
        steps = jax.tree.map(lambda x: x.reshape(-1, size * length, *x.shape[2:]), texts)
        results = lax.map(partial(_step, scorer, spec, weights, size), steps)
        return jax.tree.map(lambda x: x.reshape(num_rows, length, *x.shape[2:]), results)

    run: Any = in_fixed_order(on_device, scorer.target)
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((model, texts)))
    mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
    if (size := tensor_parallel_size(mesh)) != model.num_shards:
        raise ValueError(
            f"batch_invariant: the model was loaded for tensor_parallel_size={model.num_shards}, "
            f"but the 'tensor' axis of its mesh has {size} devices"
        )
    if mesh.size > 1:
        rows = PartitionSpec(data_axes(mesh, len(texts.token_ids)) or None)
        weights = (specs, bank_specs) if size > 1 else PartitionSpec()
        run = jax.shard_map(
            run, mesh=mesh, in_specs=(weights, rows), out_specs=rows, check_vma=False
        )
    # A `vmap` would change the shapes that keep the order fixed.
    if scorer.target.uses_triton and jax.__version_info__ < (0, 11, 2):
        return run(*_refusing_vmap(((engines, bank), texts)))
    return jax.custom_batching.sequential_vmap(run)((engines, bank), texts)


def _refusing_vmap(arrays: Any) -> Any:
    """Older JAX cannot lower a `sequential_vmap` around kernels that write in place."""

    def refuse(*_: Any) -> Any:
        raise ValueError(
            "batch_invariant: logprobs under vmap needs JAX 0.11.2 on a GPU; pass a batch of rows"
        )

    identity = jax.custom_batching.custom_vmap(lambda arrays: arrays)
    identity.def_vmap(refuse)
    return identity(arrays)


def _step(
    scorer: SamplerLogprobs, spec: StepSpec, weights: Any, num_rows: int, texts: Texts
) -> tuple[jax.Array, jax.Array | None]:
    """Runs rows that lie end to end. Each page has one token, and lies at that token's index."""
    (model, bank), ids, positions, config = weights, texts.token_ids, texts.positions, spec.config
    index, num_tables = jnp.arange(len(ids), dtype=jnp.int32), len(spec.cache_layout.windows)
    entries = index + len(ids) * jnp.arange(num_tables, dtype=jnp.int32)[:, None]
    most_texts = num_rows if texts.segment_ids is None else len(ids)
    starts = jnp.flatnonzero(positions == 0, size=most_texts, fill_value=len(ids)).astype(jnp.int32)
    none, root = jnp.zeros_like(starts), TreeArrays.of_fixed(Tree())
    counts = jnp.diff(starts, append=jnp.int32(len(ids)))
    batch = RaggedBatch(starts, counts, none, none, entries[..., None], root.ancestors, root.depth)

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(like.sharding.shard_shape(like.shape), like.dtype)

    pool, plans = zeros(spec.pool_shape(entries.size)), spec.attention_plans(batch, len(ids))
    cache = PagedKVCache(pool, entries, plans, config.rope_amplitude, spec.target)
    ctx = step_context(spec, model, ids, positions, cache, text_lengths(index - positions))
    ctx.is_real = jnp.ones_like(index)
    if config.recurrent:
        states = jax.tree.map(zeros, StatePool.shapes(config.recurrent, 1, 1, spec.placement))
        located = jnp.cumsum(positions == 0, dtype=jnp.int32) - 1, positions, ctx.is_real > 0
        no_states = jnp.zeros((1, StateColumn.SNAPSHOTS + 1), jnp.int32)
        ctx.recurrent_cache = RecurrentCache.of(
            states, no_states, batch._replace(slot=none), located, 0 * index[:, None], 1, False
        )
    if bank:
        ctx.layer, ctx.loras = model, ActiveLoras.of(bank, 0 * index, config, spec.placement)
    is_valid = (ids >= 0) & (ids < config.vocab_size)
    if config.moe and (given := texts.experts) is not None:
        is_valid &= (given < config.moe.num_experts).all((1, 2))
        ordered = jnp.sort(given)
        are_distinct = (ordered[..., 1:] != ordered[..., :-1]).all(-1, keepdims=True)
        ctx.replayed = jnp.where(are_distinct & is_valid[:, None, None], given, NO_EXPERT)
    x = jnp.where(is_valid[:, None], model.embed(ids, ctx), jnp.nan)
    hidden = jnp.roll(jnp.asarray(model.forward(x, ctx), spec.dtype), 1, axis=0)

    def score_chunk(chunk: tuple[jax.Array, ...]) -> jax.Array:
        hidden, token, temperature = chunk
        logits = model.logits(jnp.asarray(model.norm(hidden)), StepContext(spec.target))
        logits = tempered(logits, temperature, scorer.num_token_ids)
        return score(logits, token, jnp.zeros_like(token), spec.target).logprob

    size = math.ceil(len(ids) / math.ceil(len(ids) / CHUNK_TOKENS))
    padded = jnp.minimum(jnp.arange(len(ids) + -len(ids) % size), len(ids) - 1).reshape(-1, size)
    scores = lax.map(score_chunk, (hidden[padded], ids[padded], texts.temperature[padded]))
    return scores.ravel()[: len(ids)], routed_experts(spec, ctx)
