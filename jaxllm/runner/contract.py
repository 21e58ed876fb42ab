"""Checks that a user's model can be run as the engine runs it, on a few tokens.

A step holds tokens of many requests side by side, and each device holds a share of some arrays. A
model that overlooks either would not fail there, but give wrong text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import get_opaque_trace_state
from jax.sharding import PartitionSpec

from jaxllm.errors import ConfigError
from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.context import TrainingContext
from jaxllm.layers.lazy import Activation, LazyArray
from jaxllm.layers.linear import Linear
from jaxllm.layers.sharding import Placement
from jaxllm.layers.stages import Stage
from jaxllm.models.model import Model
from jaxllm.quantization.linear import quantized_linears
from jaxllm.runner.allocation import zeros
from jaxllm.runner.context import StepContext
from jaxllm.runner.fixed_order import in_fixed_order
from jaxllm.weights.weight_map import parameters
from pallas_kernels.rope_and_cache import QKNorm, Rotation
from pallas_kernels.rope_and_cache.reference import split_and_rotate
from pallas_kernels.target import Target

_ORDER = np.array([3, 6, 0, 5, 1, 4, 2])
_NUM_TOKENS = len(_ORDER)
_IS_MIDDLE = np.arange(_NUM_TOKENS) == _NUM_TOKENS // 2
_TOLERANCE = 1e-3  # a row of a matmul may round in another way in another place
_TOLERANCE_WHEN_COARSE = 0.25  # for sums in another order, in 16 bits or in FP8


def check_contract(
    model: Model, stages: Sequence[Stage] = (), batch_invariant: bool = False
) -> None:
    name, config, index = type(model).__name__, model.config, np.arange(_NUM_TOKENS)
    ids, positions = (index * 7 + 1) % config.vocab_size, index % config.max_positions
    model = _perturbed(_completed(model) if stages else model)
    ones = np.ones(_NUM_TOKENS, np.float32)
    whole = jax.jit(lambda *arguments: _run_whole(*arguments), compiler_options=UNTUNED)
    try:
        usual = np.asarray(whole(model, ids, positions, ones))
        reordered = whole(model, ids[_ORDER], positions[_ORDER], ones)
        # A NaN spreads even through a weight of zero, and a large value through a maximum.
        disturbed = [
            np.asarray(whole(model, ids, positions, np.where(_IS_MIDDLE, np.float32(factor), ones)))
            for factor in (np.nan, 30)
        ]
        batched = whole(model, ids[None], positions[None], ones[None])[0]
        sharded = _run_sharded(model, ids, positions, batch_invariant)
    except Exception as error:
        raise ConfigError(
            f"{name} fails on {_NUM_TOKENS} tokens, given with and without a batch axis, at "
            f"tensor_parallel_size={model.num_shards}: {error}"
        ) from error

    if not np.isfinite(usual).all():
        raise ConfigError(f"{name} gives logits that are not finite in {model.embedding.dtype}")
    if not all(_is_close(each[~_IS_MIDDLE], usual[~_IS_MIDDLE], _TOLERANCE) for each in disturbed):
        raise ConfigError(
            f"{name} mixes tokens outside jaxllm's attention, so requests would affect each other"
        )
    if not _is_close(reordered, usual[_ORDER], _TOLERANCE):
        raise ConfigError(
            f"{name}'s output depends on the order of a step's tokens; use ctx.positions"
        )
    rounds_inputs = any(linear.scheme.activations for linear in quantized_linears(model))
    is_coarse = rounds_inputs or model.embedding.dtype != jnp.float32
    tolerance = _TOLERANCE_WHEN_COARSE if is_coarse else _TOLERANCE
    if not _is_close(batched, usual, tolerance):
        raise ConfigError(
            f"{name} gives other logits with a batch axis than without; count axes from the end"
        )
    if not _is_close(sharded, usual, tolerance):
        raise ConfigError(
            f"{name} gives other logits on {model.num_shards} devices. Before a RowParallelLinear, "
            "an array holds one device's share, so only element-wise code may touch it"
        )
    if stages and not _is_close(_run_staged(model, stages, ids, positions), usual, tolerance):
        raise ConfigError(
            f"{name} cannot run in {len(stages)} stages: only the stream that goes into "
            "ctx.run_layer reaches the next stage, and no other output or matrix of a layer"
        )


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _WholeProbe(TrainingContext):
    """Checks each of a model's calls, on whole arrays."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    model: Any = None
    trace: object = field(default_factory=get_opaque_trace_state)
    layers_run: list[int] = field(default_factory=list)
    layers_attended: list[int] = field(default_factory=list)
    index: int | None = None

    def run_layer(self, index: int, layer: Any, x: Activation, *shared: Any) -> Activation:
        self._refuse_transformations("ctx.run_layer")
        self.layers_run.append(index)
        x = layer(x, *shared, replace(self, index=index))
        if not isinstance(x, jax.Array):
            raise ValueError(f"layer {index} must return one array, not a {type(x).__name__}")
        return x

    def linear(self, layer: Linear, x: Activation) -> jax.Array:
        self._refuse_transformations(f"a {type(layer).__name__}")
        return super().linear(layer, x)

    def attention(self, qkv: Activation, *arguments: Any, **options: Any) -> jax.Array:
        self._refuse_transformations("attention")
        if self.index is None:
            raise ValueError("it calls attention outside ctx.run_layer")
        if self.index in self.layers_attended:
            raise ValueError(f"layer {self.index} attends twice, but has room for one KV")
        self.layers_attended.append(self.index)
        if qkv.shape[:-3] != self.positions.shape:
            raise ValueError("attention must get the tokens as they came, with no axis added")
        kv_heads, pieces, head_dim = qkv.shape[-3:]
        config, heads = self.model.config, kv_heads * (pieces - 2)
        # `QKVParallelLinear` repeats KV heads, if there are more devices.
        is_repeated = kv_heads == self.model.num_shards > config.num_kv_heads
        found = heads, config.num_kv_heads if is_repeated else kv_heads, head_dim
        if found != (wanted := (config.num_heads, config.num_kv_heads, config.head_dim)):
            raise ValueError(
                f"layer {self.index} attends with (num_heads, num_kv_heads, head_dim) = {found}, "
                f"but its config has {wanted}"
            )
        return _attend_to_itself(qkv, *arguments, **options)

    def _refuse_transformations(self, what: str) -> None:
        """A step's context would be copied there, and lose its writes to the KV cache."""
        if get_opaque_trace_state() != self.trace:
            raise ValueError(f"it calls {what} within remat, jit, vmap or scan")


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _StageProbe(_WholeProbe):
    """Skips the layers of other stages, as a step does."""

    own: range = range(0)
    streams: dict[int, Activation] = field(default_factory=dict)  # by the layer that takes each

    def run_layer(self, index: int, layer: Any, x: Activation, *shared: Any) -> Activation:
        if index in (self.own.start, self.own.stop):
            x = self.streams.setdefault(index, x)
        return super().run_layer(index, layer, x, *shared) if index in self.own else x * jnp.nan


class _ShardProbe(StepContext):
    """Runs a model on one device's shards and on lazy arrays, as a step does."""

    def run_layer(self, index: int, layer: Any, x: Activation, *shared: Any) -> Activation:
        return LazyArray.of(layer(LazyArray.of(x), *shared, self))

    def attention(self, qkv: Activation, *arguments: Any, **options: Any) -> jax.Array:
        return _attend_to_itself(qkv, *arguments, **options)


def _attend_to_itself(
    qkv: Activation,
    rotation: Rotation | None = None,
    *,
    qk_norm: QKNorm | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> jax.Array:
    """Stands in for attention. It uses all its inputs, and reads no other token."""
    rotation = rotation or Rotation.none(qkv.shape)
    q, k, v = split_and_rotate(jnp.asarray(qkv), rotation, qk_norm, 1.0)
    return (jnp.tanh(q + k) + v).reshape(*q.shape[:-3], -1)


def _run_whole(model: Model, ids: jax.Array, positions: jax.Array, factor: jax.Array) -> jax.Array:
    ctx, config = _WholeProbe(positions, token_ids=ids, model=model), model.config
    x = model.embed(ids, ctx)
    stream = model.forward(x * factor[..., None].astype(x.dtype), ctx)
    if ctx.layers_run != list(range(config.num_layers)):
        raise ValueError(
            "forward must call ctx.run_layer once for each layer, in order; it did so for "
            f"{ctx.layers_run}"
        )
    if not ctx.layers_attended:
        raise ValueError("no layer calls jaxllm's attention")
    if (shape := np.shape(stream)) != (*ids.shape, config.hidden_size):
        raise ValueError(f"forward must return [..., hidden_size], not {shape}")
    logits = model.logits(jnp.asarray(model.norm(stream)), ctx)
    if logits.shape != (*ids.shape, config.vocab_size) or logits.dtype != jnp.float32:
        raise ValueError(f"logits must return float32 [..., vocab_size], not {logits.aval}")
    return logits


def _run_sharded(
    model: Model, ids: np.ndarray, positions: np.ndarray, batch_invariant: bool
) -> jax.Array:
    leaves, structure = jax.tree.flatten(model)
    dtype, mesh = model.embedding.dtype, Placement.of(model.embedding).mesh

    def run(leaves: list[jax.Array]) -> jax.Array:
        shard = jax.tree.unflatten(structure, leaves)
        ctx = _ShardProbe(Target(), jnp.array(positions), known_lengths=jnp.array([_NUM_TOKENS]))
        ctx.dtype = dtype
        stream = jnp.asarray(shard.forward(shard.embed(jnp.array(ids), ctx), ctx), dtype)
        return shard.logits(jnp.asarray(shard.norm(stream)), StepContext(Target()))

    specs = ([leaf.sharding.spec for leaf in leaves],)
    ordered = in_fixed_order(run, Target(is_batch_invariant=batch_invariant))
    sharded = jax.shard_map(
        jax.jit(ordered), mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    return jax.jit(sharded, compiler_options=UNTUNED)(leaves)


def _run_staged(
    model: Model, stages: Sequence[Stage], ids: np.ndarray, positions: np.ndarray
) -> jax.Array:
    def run(model: Model, ids: jax.Array, positions: jax.Array) -> jax.Array:
        streams: dict[int, Activation] = {}
        for stage in stages:
            part = nnx.clone(model)
            for path, param in parameters(part):
                if not stage.holds(path, param) and jnp.issubdtype(param.dtype, jnp.floating):
                    param.set_value(jnp.full_like(param.get_value(), jnp.nan))
            ctx = _StageProbe(
                positions, token_ids=ids, model=part, own=stage.layers, streams=streams
            )
            stream = part.forward(part.embed(ids, ctx), ctx)
        return part.logits(jnp.asarray(part.norm(stream)), ctx)

    return jax.jit(run, compiler_options=UNTUNED)(model, ids, positions)


def _completed(model: Model) -> Model:
    """Fills in the layers that lie in a pipeline's other stages, with this stage's arrays where
    those have the same name and shape, and else with zeros."""
    copy, alike = nnx.clone(model), dict[object, jax.Array]()
    held_first = sorted(parameters(copy), key=lambda p: not isinstance(p[1].get_value(), jax.Array))
    for path, param in held_first:
        value = param.get_value()
        if (kind := (path[2:], value.shape, value.dtype, value.sharding)) not in alike:
            alike[kind] = value if isinstance(value, jax.Array) else zeros(value)
        if not isinstance(value, jax.Array):
            param.set_value(alike[kind])
    return copy


def _perturbed(model: Model) -> Model:
    """Replaces a model's own parameters that are all zeros, since they would hide what they gate
    only until the first update."""
    copy, rng = nnx.clone(model), np.random.default_rng(0)
    nodes: dict[Any, Any] = dict(nnx.iter_graph(copy))
    for path, param in parameters(copy):
        if not isinstance(nodes[path[:-1]], Linear) and not _has_nonzero(old := param.get_value()):
            noise = rng.normal(0, 0.1, old.shape).astype(old.dtype)
            param.set_value(
                jax.make_array_from_callback(old.shape, old.sharding, noise.__getitem__)
            )
    return copy


_has_nonzero = jax.jit(jnp.any, compiler_options=UNTUNED)


def _is_close(found: Any, expected: np.ndarray, tolerance: float) -> bool:
    return bool(
        np.linalg.norm(np.asarray(found) - expected) <= tolerance * np.linalg.norm(expected)
    )
