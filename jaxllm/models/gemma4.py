"""Gemma 4. Its global layers have larger heads than its windowed ones. The E2B and E4B forms also
share KV between layers, and give each layer an embedding of the token. In 26B-A4B, experts run
beside each MLP."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.activation import gelu_and_mul, scaled, times
from jaxllm.layers.context import Context, QKNorm
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import (
    GateUpParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from jaxllm.layers.moe import MoE
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation, rotation_at
from jaxllm.layers.sharding import Placement
from jaxllm.models.gemma2 import DEFAULTS
from jaxllm.models.gemma3 import Gemma3
from jaxllm.models.gemma4_config import Gemma4Config
from jaxllm.models.model import Model
from jaxllm.models.moe_config import expert_names
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import Buffer
from pallas_kernels.epilogue import Norm
from pallas_kernels.paged_attention.reference import soft_capped

_DEFAULTS = DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}


class Gemma4Layer(nnx.Module):
    def __init__(self, config: Gemma4Config, index: int, placement: Placement) -> None:
        def norm(size: int) -> RMSNorm:
            return RMSNorm(size, config.norm_eps, placement)

        kv, hidden, heads = config.layer_kvs[index], config.hidden_size, config.num_heads
        has_kv, bias = kv.source is None, config.attention_bias
        ffn = config.ffn_size if has_kv else config.sharing_ffn_size
        self.attention_norm, self.post_attention_norm = norm(hidden), norm(hidden)
        self.qkv = QKVParallelLinear(
            hidden, heads, kv.num_heads, kv.head_dim, bias, placement, kv.num_projections
        )
        self.q_norm = norm(kv.head_dim)
        self.k_norm = norm(kv.head_dim) if has_kv else nnx.data(None)
        self.out = RowParallelLinear(heads * kv.head_dim, hidden, bias, placement)
        self.mlp_norm, self.post_mlp_norm = norm(hidden), norm(hidden)
        self.gate_up = GateUpParallelLinear(hidden, ffn, False, placement)
        self.down = RowParallelLinear(ffn, hidden, False, placement)
        if config.moe:
            self.moe = MoE(hidden, config.moe, config.is_expert_parallel, placement)
            self.router_norm, self.moe_norm = norm(hidden), norm(hidden)
            self.post_dense_norm, self.post_moe_norm = norm(hidden), norm(hidden)
        if config.per_layer_size:
            self.input_gate = ReplicatedLinear(hidden, config.per_layer_size, placement)
            self.input_projection = ReplicatedLinear(config.per_layer_size, hidden, placement)
            self.post_input_norm = norm(hidden)
        self.scalar = placement.param(one=1)

    def __call__(
        self, x: Activation, rotation: Rotation, k_norm: Norm, own: jax.Array | None, ctx: Context
    ) -> Activation:
        """`k_norm` is that of the layer that writes this one's KV. `own` is its embedding."""
        qkv = self.qkv(self.attention_norm(x), ctx)
        qk_norm = QKNorm(self.q_norm.operands, k_norm, norms_values=True)
        attended = ctx.attention(qkv, rotation, qk_norm=qk_norm, scale=1.0)
        x = x + self.post_attention_norm(self.out(attended, ctx))
        y = self.down(gelu_and_mul(self.gate_up(self.mlp_norm(x), ctx)), ctx)
        if hasattr(self, "moe"):
            router_input = scaled(self.router_norm(x), x.shape[-1] ** -0.5)
            routed = self.moe(self.moe_norm(x), ctx, router_input)
            y = self.post_dense_norm(y) + self.post_moe_norm(routed)
        x = x + self.post_mlp_norm(y)
        if own is not None:
            gate = jax.nn.gelu(self.input_gate(x, ctx).astype(jnp.float32)).astype(own.dtype)
            x = x + self.post_input_norm(self.input_projection(gate * own, ctx))
        return times(x, self.scalar[...])


class Gemma4(Model):
    architectures = ("Gemma4ForCausalLM",)
    model_types = ("gemma4_text",)
    overflows_float16 = True
    has_equal_layers = False
    vocab_tables = (*Model.vocab_tables, "per_layer_embedding")
    weight_names = Gemma3.weight_names | {
        "per_layer_embedding": "model.embed_tokens_per_layer",
        "per_layer_projection": "model.per_layer_model_projection",
        "per_layer_norm": "model.per_layer_projection_norm",
        "layers.{}.input_gate": "model.layers.{}.per_layer_input_gate",
        "layers.{}.input_projection": "model.layers.{}.per_layer_projection",
        "layers.{}.post_input_norm": "model.layers.{}.post_per_layer_input_norm",
        "layers.{}.scalar": Buffer("model.layers.{}.layer_scalar"),
        **expert_names("model.layers.{}.experts"),
        "layers.{}.moe.router": "model.layers.{}.router.proj",
        "layers.{}.moe.expert_scalar": Buffer("model.layers.{}.router.per_expert_scale"),
        "layers.{}.router_norm": Buffer("model.layers.{}.router.scale"),
        "layers.{}.moe_norm": "model.layers.{}.pre_feedforward_layernorm_2",
        "layers.{}.post_dense_norm": "model.layers.{}.post_feedforward_layernorm_1",
        "layers.{}.post_moe_norm": "model.layers.{}.post_feedforward_layernorm_2",
    }
    config: Gemma4Config

    @classmethod
    def read_config(cls, hf: ConfigSection) -> Gemma4Config:
        return Gemma4Config.read(cls, hf.with_defaults(**_DEFAULTS))

    def __init__(self, config: Gemma4Config, placement: Placement) -> None:
        super().__init__(config, placement)
        layers = [Gemma4Layer(config, index, placement) for index in range(config.num_layers)]
        self.layers = nnx.List(layers)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, placement)
        if width := config.num_layers * config.per_layer_size:
            self.per_layer_embedding = placement.param(vocab=self.embedding.shape[0], hidden=width)
            self.per_layer_projection = ReplicatedLinear(config.hidden_size, width, placement)
            self.per_layer_norm = RMSNorm(config.per_layer_size, config.norm_eps, placement)

    def embed(self, token_ids: jax.Array, ctx: Context) -> jax.Array:
        return super().embed(token_ids, ctx) * self.config.hidden_size**0.5

    def forward(self, x: Activation, ctx: Context) -> Activation:
        config, kvs = self.config, self.config.layer_kvs
        ropes = [(rope, kv.head_dim) for rope, kv in zip(config.ropes, kvs, strict=True)]
        rotations = {rope: rotation_at(ctx, *rope) for rope in dict.fromkeys(ropes)}
        inputs = self._per_layer_inputs(x, ctx) if config.per_layer_size else [None] * len(kvs)
        for index, (layer, kv) in enumerate(zip(self.layers, kvs, strict=True)):
            k_norm = (layer if kv.source is None else self.layers[kv.source]).k_norm.operands
            x = ctx.run_layer(index, layer, x, rotations[ropes[index]], k_norm, inputs[index])
        return x

    def logits(self, hidden: jax.Array, ctx: Context) -> jax.Array:
        return soft_capped(super().logits(hidden, ctx), self.config.logit_cap)

    def _per_layer_inputs(self, x: Activation, ctx: Context) -> Any:
        """A prompt's own embeddings have no token, so they take that of padding, as images do."""
        config, size = self.config, self.config.per_layer_size
        ids = jnp.where(ctx.token_ids < config.vocab_size, ctx.token_ids, config.pad_token_id)
        shape = *ids.shape, config.num_layers, size
        embedded = ctx.embed(self.per_layer_embedding[...], ids).reshape(shape) * size**0.5
        projected = scaled(self.per_layer_projection(x, ctx), config.hidden_size**-0.5)
        mixed = scaled(self.per_layer_norm(projected.reshape(shape)) + embedded, 0.5**0.5)
        return jnp.unstack(jnp.asarray(mixed), axis=-2)


class Gemma4Unified(Gemma4):
    """Gemma 4 12B, which has no embeddings for its layers."""

    architectures = ("Gemma4UnifiedForCausalLM",)
    model_types = ("gemma4_unified_text",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> Gemma4Config:
        hf.forbid("enable_moe_block")
        hf = hf.with_defaults(max_position_embeddings=262144, sliding_window=1024)
        return super().read_config(hf.with_values(hidden_size_per_layer_input=0))
