"""EAGLE-3: one layer that reads a token together with three of the model's states before it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.context import Context, QKNorm
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation, rotation_at
from jaxllm.layers.sharding import Placement
from jaxllm.models.llama import LlamaLayer
from jaxllm.models.qwen3 import Qwen3
from jaxllm.speculative.networks.autoregressive import Autoregressive, AutoregressiveConfig
from jaxllm.weights.weight_map import WeightNames, with_prefix


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(AutoregressiveConfig):
    title = "EAGLE-3"

    depth: int = 5
    has_qk_norm: bool
    norms_all_taps: bool  # together, before `fc`
    norms_each_tap: bool
    norms_residual: bool  # whether the layer's residual is its features after their norm
    norms_output: bool  # whether a child gets its parent's features after the final norm

    def build(self, placement: Placement) -> "Eagle3":
        return Eagle3(self, placement)


class Eagle3Layer(LlamaLayer):
    def __init__(self, config: Eagle3Config, placement: Placement) -> None:
        sizes: Any = config.layers
        super().__init__(sizes, placement)
        self.feature_norm = RMSNorm(sizes.hidden_size, sizes.norm_eps, placement)
        self.norms_residual, self.has_qk_norm = config.norms_residual, config.has_qk_norm
        if config.has_qk_norm:
            self.q_norm = RMSNorm(sizes.head_dim, sizes.norm_eps, placement)
            self.k_norm = RMSNorm(sizes.head_dim, sizes.norm_eps, placement)

    def build_attention(self, config: Any, placement: Placement) -> None:
        hidden, heads = config.hidden_size, config.num_heads
        self.qkv = QKVParallelLinear(
            2 * hidden, heads, config.num_kv_heads, config.head_dim, config.qkv_bias, placement
        )
        self.out = RowParallelLinear(heads * config.head_dim, hidden, config.out_bias, placement)

    def __call__(self, x: Activation, given: Any, ctx: Context) -> Activation:
        embedded, rotation = given
        x = jnp.asarray(x)
        normed = jnp.asarray(self.feature_norm(x))
        both = jnp.concatenate([jnp.asarray(self.attention_norm(embedded)), normed], axis=-1)
        x = self.attention(both, rotation, ctx) + (normed if self.norms_residual else x)
        return x + self.mlp(self.mlp_norm(x), ctx)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        qk_norm = QKNorm(self.q_norm.operands, self.k_norm.operands) if self.has_qk_norm else None
        return self.out(ctx.attention(self.qkv(x, ctx), rotation, qk_norm=qk_norm), ctx)


class Eagle3(Autoregressive):
    def __init__(self, config: Eagle3Config, placement: Placement) -> None:
        super().__init__(config, placement)
        hidden, eps = config.layers.hidden_size, config.layers.norm_eps
        size, count = config.tap_size, len(config.taps)
        if config.norms_all_taps:
            self.input_norm = RMSNorm(count * size, eps, placement)
        if config.norms_each_tap:
            self.fc_norm = nnx.List([RMSNorm(size, eps, placement) for _ in range(count)])
        self.fc = ReplicatedLinear(count * size, hidden, placement)
        self.layers = nnx.List([Eagle3Layer(config, placement)])
        self.norm = RMSNorm(hidden, eps, placement)

    def features(self, taps: list[jax.Array], ctx: Context) -> jax.Array:
        x = jnp.concatenate(taps, axis=-1)
        if self.config.norms_all_taps:
            x = jnp.asarray(self.input_norm(x))
        if self.config.norms_each_tap:
            pairs = zip(self.fc_norm, jnp.split(x, len(taps), axis=-1), strict=True)
            x = jnp.concatenate([jnp.asarray(norm(tap)) for norm, tap in pairs], axis=-1)
        return jnp.asarray(self.fc(x, ctx))

    def forward(self, embedded: jax.Array, features: Any, ctx: Context) -> tuple[Any, jax.Array]:
        sizes = self.config.layers
        rotation = rotation_at(ctx, sizes.ropes[0], sizes.head_dim)
        x = jnp.asarray(ctx.run_layer(0, self.layers[0], features, (embedded, rotation)))
        normed = jnp.asarray(self.norm(x))
        return normed if self.config.norms_output else x, normed

    def weight_names(self) -> WeightNames:
        own = {"layers.{}.feature_norm": "layers.{}.hidden_norm"}
        return {**with_prefix(Qwen3.weight_names, "model.", ""), **own}
