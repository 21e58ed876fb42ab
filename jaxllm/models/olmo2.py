"""OLMo 2: a norm after each sublayer and none before it, and QK norms that span all heads."""

import jax
import jax.numpy as jnp

from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.weights.formats.json_file import ConfigSection

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


class Olmo2Layer(LlamaLayer):
    def __init__(self, config: LlamaConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        self.q_norm = RMSNorm(config.num_heads * config.head_dim, config.norm_eps, placement)
        self.k_norm = RMSNorm(config.num_kv_heads * config.head_dim, config.norm_eps, placement)

    def __call__(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        x = x + self.attention_norm(self.attention(x, rotation, ctx))
        return x + self.mlp_norm(self.mlp(x, ctx))

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        qkv = self.norm_across_heads(jnp.asarray(self.qkv(x, ctx)), ctx)
        return self.out(ctx.attention(qkv, rotation), ctx)

    def norm_across_heads(self, qkv: jax.Array, ctx: Context) -> jax.Array:
        """`qkv` is `[..., kv_heads, group + 2, head_dim]`, with only this device's KV heads."""
        heads, pieces, head_dim = self.qkv.output_shape
        q_gain = self.q_norm.weight[...].reshape(heads, pieces - 2, head_dim)
        k_gain = self.k_norm.weight[...].reshape(-1, 1, head_dim)
        k_gain = k_gain.repeat(heads // len(k_gain), axis=0)  # as KV heads may be

        q, k, v = jnp.split(qkv.astype(jnp.float32), [pieces - 2, pieces - 1], axis=-2)
        squares = jnp.stack([(x * x).mean((-3, -2, -1), keepdims=True) for x in (q, k)])
        factors = jax.lax.rsqrt(ctx.all_reduce(squares) * qkv.shape[-3] / heads + self.q_norm.eps)
        q *= factors[0] * jnp.broadcast_to(ctx.shard(q_gain), q.shape)
        k *= factors[1] * jnp.broadcast_to(ctx.shard(k_gain), k.shape)
        return jnp.concatenate([q, k, v], axis=-2).astype(qkv.dtype)


class Olmo2(Llama):
    architectures = ("Olmo2ForCausalLM",)
    model_types = ("olmo2",)
    layer_class = Olmo2Layer
    weight_names = dict(Llama.weight_names) | {
        "layers.{}.attention_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.mlp_norm": "model.layers.{}.post_feedforward_layernorm",
        "layers.{}.q_norm": "model.layers.{}.self_attn.q_norm",
        "layers.{}.k_norm": "model.layers.{}.self_attn.k_norm",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf, bias = hf.with_defaults(**DEFAULTS), hf.flag("attention_bias")
        return LlamaConfig.from_hf(cls, hf, qkv_bias=bias, out_bias=bias)
