"""The `Context` of a step. It runs the kernels, and adds the paged KV cache, LoRA and collectives.

Every program of a step runs inside one `shard_map` (`programs.py`), so all arrays here are one
device's shards. A single GPU runs the same code.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.cache.paged import PagedKVCache
from jaxllm.cache.recurrent import RecurrentCache, StatePool
from jaxllm.layers import sharding
from jaxllm.layers.delta_net import GatedDeltaNet
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.layers.lazy import Activation, LazyArray
from jaxllm.layers.linear import Linear
from jaxllm.layers.moe import MoE
from jaxllm.layers.stages import Stage
from jaxllm.lora.bank import ActiveLoras
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.gated_norm import gated_norm
from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.lora import Lora
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.rope_and_cache import QKNorm, Rotation
from pallas_kernels.routing import route
from pallas_kernels.target import Target


@jax.tree_util.register_dataclass
@dataclass
class StepContext:
    """Runs layers on one shard. For logits and drafts, only the target is needed."""

    target: Target = field(metadata={"static": True})
    positions: Any = None
    cache: PagedKVCache | None = None  # replaced whenever a layer has written to it
    known_lengths: jax.Array | None = None
    recurrent_cache: RecurrentCache | None = None  # like `cache`
    loras: ActiveLoras | None = None
    dtype: Any = field(default=None, metadata={"static": True})  # the model's
    token_ids: Any = None
    rope_offsets: jax.Array | None = None
    deepstack: jax.Array | None = None
    is_real: Any = None  # [tokens] int32, which is 0 for padding; for experts and recurrent layers
    routed_experts: dict[int, jax.Array] = field(default_factory=dict)  # by layer, so far
    # [tokens, layers, top-k] experts that a trainer replays, and within a layer without that axis.
    replayed: jax.Array | None = None
    # By layer, the inputs that a drafter reads. Each is None until its layer has run.
    taps: dict[int, Any] = field(default_factory=dict)
    layer_kvs: tuple[LayerKV | None, ...] = field(default=(), metadata={"static": True})
    cache_places: tuple[tuple[int, int], ...] = field(default=(), metadata={"static": True})
    # JAX would reuse a trace of a user's layer even after its code had been edited. So each of
    # that model's programs has an object of its own here.
    trace_key: object = field(default=None, metadata={"static": True})
    # In a pipeline, the layers to run. `stream` has their input, and then their output.
    stage: Stage | None = field(default=None, metadata={"static": True})
    stream: Any = None
    # The layer that is running, where its KV lies, and what it attends to.
    layer: Any = None
    place: Any = None
    kv: Any = field(default=None, metadata={"static": True})
    chosen: jax.Array | None = None  # [tokens, top-k] its experts

    @property
    def num_shards(self) -> int:
        return sharding.shard_count()

    def embed(self, table: jax.Array, token_ids: jax.Array) -> jax.Array:
        if sharding.shard_count() == 1:
            return table[token_ids]
        rows = token_ids - sharding.shard_index() * len(table)
        is_here = (rows >= 0) & (rows < len(table))
        return self.all_reduce(jnp.where(is_here[:, None], table[rows], 0))

    def run_layer(self, index: int, layer: nnx.Module, x: Activation, *shared: Any) -> Activation:
        first = self.stage.layers.start if self.stage else 0
        if self.stage and index not in self.stage.layers:
            if index == self.stage.layers.stop:
                self.stream = LazyArray.of(x).evaluate(self.target).values
            return jnp.full(x.shape, jnp.nan, x.dtype)  # XLA drops all that reads this
        x = self.stream if index == first > 0 else x
        if index in self.taps:  # a copy is evaluated, so the layer's own sums stay as they are
            own = LazyArray.of(x)
            self.taps[index] = LazyArray(own.output, own.epilogue).evaluate(self.target).values
        if index == first:
            # Later layers get a sum with a residual. Given one too, the first shares their trace.
            x = LazyArray(SplitKOutput.of(jnp.asarray(x)), Epilogue(residual=jnp.zeros_like(x)))
        x = LazyArray.of(x)
        place = CacheLayer._make(map(np.int32, self.cache_places[index]))
        loras = self.loras and self.loras.in_layer(index)
        ctx = replace(self, layer=layer, place=place, kv=self.layer_kvs[index], loras=loras)
        ctx.routed_experts, ctx.taps, ctx.stage, ctx.stream = {}, {}, None, None
        ctx.replayed = None if self.replayed is None else self.replayed[:, index]
        output, epilogue, pool, states, chosen = _run_layer(ctx, x.output, x.epilogue, *shared)
        if chosen is not None:
            self.routed_experts[index] = chosen
        assert self.cache is not None
        self.cache = replace(self.cache, pool=pool)
        if self.recurrent_cache:
            self.recurrent_cache = replace(self.recurrent_cache, pool=states)
        return LazyArray(output, epilogue)

    def linear(self, layer: Linear, x: Activation) -> LazyArray:
        output = self._matmul(layer, x)
        return self._summed_over_devices(output) if layer.is_row_parallel else LazyArray(output)

    def lora(self, layer: Linear, x: jax.Array) -> Lora | None:
        return self.loras.operands(layer, self.layer, x) if self.loras else None

    def attention(
        self,
        qkv: Activation,
        rotation: Rotation | None = None,
        *,
        qk_norm: QKNorm | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        assert self.cache is not None
        kv_scale = self.layer.kv_scale[...] if hasattr(self.layer, "kv_scale") else None
        rotation = rotation or Rotation.none(qkv.shape)
        attended, pool = self.cache.attend(
            self._in_model_type(qkv).as_output(),
            rotation,
            self.place,
            qk_norm,
            kv_scale,
            sinks,
            kv=self.kv,
            scale=scale,
            softcap=softcap,
        )
        self.cache = replace(self.cache, pool=pool)
        return attended.reshape(len(attended), -1)

    def latent_attention(self, q: jax.Array, key: jax.Array, scale: float) -> jax.Array:
        assert self.cache is not None
        attended, pool = self.cache.attend_to_latents(q, key, self.place, kv=self.kv, scale=scale)
        self.cache = replace(self.cache, pool=pool)
        return attended

    def recurrent(
        self, layer: GatedDeltaNet, qkv: Activation, gates: Activation, z: Activation
    ) -> jax.Array:
        assert self.recurrent_cache is not None
        qkv_sums, gate_sums, z_sums = (LazyArray.of(x).as_output() for x in (qkv, gates, z))
        y, self.recurrent_cache = self.recurrent_cache.run(
            qkv_sums, gate_sums, layer.conv_operands(self), self.place.number, self.target
        )
        return gated_norm(y, z_sums, layer.norm.operands, self.is_real, self.target)

    def experts(
        self, layer: MoE, x: Activation, logits: Activation, shared: Activation | None
    ) -> LazyArray:
        scores = LazyArray.of(logits).as_output()
        choice = route(scores, layer.routing, self.is_real, self.target, self.replayed)
        shard = sharding.shard_index() if self.num_shards > 1 else None
        output = layer.run(LazyArray.of(x).evaluate(self.target).values, choice, self, shard)
        if shared is not None:
            own = LazyArray(self._matmul(layer.shared_down, shared)).evaluate(self.target)
            output = replace(output, lora=own.values)
        self.chosen = choice.experts
        return self._summed_over_devices(output)

    def shard(self, x: jax.Array, axis: int = 0) -> jax.Array:
        size = x.shape[axis] // self.num_shards
        return jax.lax.dynamic_slice_in_dim(x, sharding.shard_index() * size, size, axis)

    def all_reduce(self, x: jax.Array) -> jax.Array:
        return sharding.all_reduce(x)

    def all_gather(self, x: jax.Array) -> jax.Array:
        return sharding.all_gather(x)

    def _matmul(self, layer: Linear, x: Activation) -> SplitKOutput:
        x, lora = self._in_model_type(x), None
        if self.loras:  # an adapter takes the input before it is quantised
            lora = self.lora(layer, x.evaluate(self.target).values)
        inputs = x.evaluate(self.target, layer.input_quant(len(x), self.target))
        return layer.matmul(inputs, x.dtype, self.target, lora)

    def _summed_over_devices(self, output: SplitKOutput) -> LazyArray:
        if self.num_shards == 1:
            return LazyArray(output)
        share = LazyArray(replace(output, bias=None)).evaluate(self.target).values
        return LazyArray(replace(SplitKOutput.of(self.all_reduce(share)), bias=output.bias))

    def _in_model_type(self, x: Activation) -> LazyArray:
        """A user's own code between the layers may have promoted `x` to float32."""
        is_right = self.dtype is None or x.dtype == self.dtype
        return LazyArray.of(x if is_right else x.astype(self.dtype))


@jax.jit
def _run_layer(
    ctx: StepContext, output: SplitKOutput, epilogue: Epilogue, *shared: Any
) -> tuple[SplitKOutput, Epilogue, jax.Array, StatePool | None, jax.Array | None]:
    """Takes and returns a `LazyArray` as its fields, since `jit` would evaluate the array."""
    x = LazyArray.of(ctx.layer(LazyArray(output, epilogue), *shared, ctx))
    assert ctx.cache is not None
    states = ctx.recurrent_cache.pool if ctx.recurrent_cache else None
    return x.output, x.epilogue, ctx.cache.pool, states, ctx.chosen
