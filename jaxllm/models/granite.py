"""Granite: Llama with factors for the embeddings, the sublayers, attention and the logits."""

from dataclasses import dataclass

import jax

from jaxllm.layers.activation import scaled
from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.weights.formats.json_file import ConfigSection


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaConfig):
    embedding_multiplier: float
    residual_multiplier: float
    attention_multiplier: float  # replaces `head_dim**-0.5`
    logits_scaling: float  # divides


class GraniteLayer(LlamaLayer):
    def __init__(self, config: GraniteConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        self.scale, self.multiplier = config.attention_multiplier, config.residual_multiplier

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        attended = ctx.attention(self.qkv(x, ctx), rotation, scale=self.scale)
        return scaled(self.out(attended, ctx), self.multiplier)

    def mlp(self, x: Activation, ctx: Context) -> Activation:
        return scaled(super().mlp(x, ctx), self.multiplier)


class Granite(Llama):
    architectures = ("GraniteForCausalLM",)
    model_types = ("granite",)
    layer_class = GraniteLayer
    config: GraniteConfig

    @classmethod
    def read_config(cls, hf: ConfigSection) -> GraniteConfig:
        names = (
            "embedding_multiplier",
            "residual_multiplier",
            "attention_multiplier",
            "logits_scaling",
        )
        hf = hf.with_defaults(max_position_embeddings=2048, **dict.fromkeys(names, 1))
        bias, factors = hf.flag("attention_bias"), {name: hf.positive(name) for name in names}
        biases = {"qkv_bias": bias, "out_bias": bias, "mlp_bias": hf.flag("mlp_bias")}
        return GraniteConfig.from_hf(cls, hf, None, **biases, **factors)

    def forward(self, x: Activation, ctx: Context) -> Activation:
        # This is not in `embed`, since it applies to a prompt's own embeddings too.
        return super().forward(scaled(x, self.config.embedding_multiplier), ctx)

    def logits(self, hidden: jax.Array, ctx: Context) -> jax.Array:
        return super().logits(hidden, ctx) / self.config.logits_scaling
