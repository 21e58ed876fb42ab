"""Gemma 2: norms before and after each sublayer, GeGLU, soft caps, and a window on every other
layer."""

from dataclasses import dataclass
from typing import Self

import jax

from jaxllm.layers.activation import gelu_and_mul
from jaxllm.layers.context import Context, QKNorm
from jaxllm.layers.lazy import Activation
from jaxllm.layers.norm import ZeroCenteredRMSNorm
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.models.config import with_full_attention_every
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.models.model import Model
from jaxllm.weights.formats.json_file import ConfigSection
from pallas_kernels.paged_attention.reference import soft_capped

# A nested config is saved without the fields that have their default values, even its sizes.
DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(LlamaConfig):
    attention_scale: float
    attention_cap: float | None
    logit_cap: float | None

    @classmethod
    def read(cls, family: type[Model], hf: ConfigSection) -> Self:
        def cap(name: str) -> float | None:
            return None if hf.get(name) is None else hf.positive(name)

        hf.among("hidden_activation", "gelu_pytorch_tanh", "gelu_new", None)
        hf.forbid("use_bidirectional_attention")
        return cls.from_hf(
            family,
            hf.with_values(hidden_act=None),  # some files have it, but it is not read
            first_windowed=0,
            qkv_bias=hf.flag("attention_bias"),
            out_bias=hf.flag("attention_bias"),
            attention_scale=hf.positive("query_pre_attn_scalar") ** -0.5,
            attention_cap=cap("attn_logit_softcapping"),
            logit_cap=cap("final_logit_softcapping"),
        )


class Gemma2Layer(LlamaLayer):
    norm_class = ZeroCenteredRMSNorm

    def __init__(self, config: GemmaConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        self.scale, self.cap = config.attention_scale, config.attention_cap
        self.post_attention_norm = self.norm_class(config.hidden_size, config.norm_eps, placement)
        self.post_mlp_norm = self.norm_class(config.hidden_size, config.norm_eps, placement)

    @property
    def qk_norm(self) -> QKNorm | None:
        return None

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        attended = ctx.attention(
            self.qkv(x, ctx),
            rotation,
            qk_norm=self.qk_norm,
            scale=self.scale,
            softcap=self.cap,
        )
        return self.post_attention_norm(self.out(attended, ctx))

    def mlp(self, x: Activation, ctx: Context) -> Activation:
        return self.post_mlp_norm(self.down(gelu_and_mul(self.gate_up(x, ctx)), ctx))


class Gemma2(Llama):
    architectures = ("Gemma2ForCausalLM",)
    model_types = ("gemma2",)
    overflows_float16 = True
    layer_class = Gemma2Layer
    weight_names = dict(Llama.weight_names) | {
        "layers.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
        "layers.{}.post_mlp_norm": "model.layers.{}.post_feedforward_layernorm",
    }
    config: GemmaConfig

    @classmethod
    def read_config(cls, hf: ConfigSection) -> GemmaConfig:
        hf = hf.with_defaults(**DEFAULTS, attn_logit_softcapping=50, final_logit_softcapping=30)
        return GemmaConfig.read(cls, with_full_attention_every(hf, 2))

    def embed(self, token_ids: jax.Array, ctx: Context) -> jax.Array:
        # The factor is rounded to the model's type, as it was in training.
        return super().embed(token_ids, ctx) * self.config.hidden_size**0.5

    def logits(self, hidden: jax.Array, ctx: Context) -> jax.Array:
        return soft_capped(super().logits(hidden, ctx), self.config.logit_cap)
