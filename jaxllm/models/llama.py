"""Llama 1 to 3, and the models that share its architecture, such as SmolLM2 and Vicuna."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from flax import nnx

from jaxllm.layers.activation import silu_and_mul
from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import GateUpParallelLinear, QKVParallelLinear, RowParallelLinear
from jaxllm.layers.moe import MoE
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation, rotation_at
from jaxllm.layers.sharding import Placement
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import WeightNames


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def from_hf(
        cls, family: type[Model], hf: ConfigSection, first_windowed: int | None = None, **own: Any
    ) -> Self:
        hf.among("hidden_act", "silu", "swish", None)
        return super().from_hf(family, hf, first_windowed, **own)


class LlamaLayer(nnx.Module):
    norm_class: ClassVar[type[RMSNorm]] = RMSNorm

    def __init__(self, config: LlamaConfig, placement: Placement) -> None:
        hidden, ffn = config.hidden_size, config.ffn_size
        self.attention_norm = self.norm_class(hidden, config.norm_eps, placement)
        self.build_attention(config, placement)
        self.mlp_norm = self.norm_class(hidden, config.norm_eps, placement)
        if config.moe:
            self.moe = MoE(hidden, config.moe, config.is_expert_parallel, placement)
        else:
            self.gate_up = GateUpParallelLinear(hidden, ffn, config.mlp_bias, placement)
            self.down = RowParallelLinear(ffn, hidden, config.mlp_bias, placement)

    def build_attention(self, config: Any, placement: Placement) -> None:
        hidden, heads = config.hidden_size, config.num_heads
        self.qkv = QKVParallelLinear(
            hidden, heads, config.num_kv_heads, config.head_dim, config.qkv_bias, placement
        )
        self.out = RowParallelLinear(heads * config.head_dim, hidden, config.out_bias, placement)

    def __call__(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        x = x + self.attention(self.attention_norm(x), rotation, ctx)
        return x + self.mlp(self.mlp_norm(x), ctx)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        return self.out(ctx.attention(self.qkv(x, ctx), rotation), ctx)

    def mlp(self, x: Activation, ctx: Context) -> Activation:
        if hasattr(self, "moe"):
            return self.moe(x, ctx)
        return self.down(silu_and_mul(self.gate_up(x, ctx)), ctx)


class Llama(Model):
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    layer_class: ClassVar[type[LlamaLayer]] = LlamaLayer
    weight_names: ClassVar[WeightNames] = {
        "embedding": "model.embed_tokens",
        "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
        "layers.{}.qkv": (
            "model.layers.{}.self_attn.q_proj",
            "model.layers.{}.self_attn.k_proj",
            "model.layers.{}.self_attn.v_proj",
        ),
        "layers.{}.out": "model.layers.{}.self_attn.o_proj",
        "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
        "layers.{}.down": "model.layers.{}.mlp.down_proj",
        "norm": "model.norm",
        "lm_head": "lm_head",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf, bias = hf.with_defaults(max_position_embeddings=2048), hf.flag("attention_bias")
        return LlamaConfig.from_hf(
            cls, hf, qkv_bias=bias, out_bias=bias, mlp_bias=hf.flag("mlp_bias")
        )

    def __init__(self, config: LlamaConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        layers = [self.layer_class(config.of_layer(i), placement) for i in range(config.num_layers)]
        self.layers = nnx.List(layers)
        self.norm = self.layer_class.norm_class(config.hidden_size, config.norm_eps, placement)

    def forward(self, x: Activation, ctx: Context) -> Activation:
        ropes, head_dim = self.config.ropes, self.config.head_dim
        rotations = {rope: rotation_at(ctx, rope, head_dim) for rope in dict.fromkeys(ropes)}
        for index, layer in enumerate(self.layers):
            x = ctx.run_layer(index, layer, x, rotations[ropes[index]])
        return x
