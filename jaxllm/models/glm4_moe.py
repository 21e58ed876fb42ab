"""GLM-4.5 to 4.7: DeepSeek V3's experts, with grouped-query attention and RoPE on half a head."""

from dataclasses import dataclass

from jaxllm.layers.context import Context, QKNorm
from jaxllm.layers.lazy import Activation
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.models.deepseek_moe import MOE_NAMES, read_experts
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.models.qwen3 import Qwen3
from jaxllm.weights.formats.json_file import ConfigSection

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
}


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(LlamaConfig):
    has_qk_norm: bool


class Glm4MoeLayer(LlamaLayer):
    def __init__(self, config: Glm4MoeConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        self.has_qk_norm = config.has_qk_norm
        if config.has_qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.norm_eps, placement)
            self.k_norm = RMSNorm(config.head_dim, config.norm_eps, placement)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        qk_norm = QKNorm(self.q_norm.operands, self.k_norm.operands) if self.has_qk_norm else None
        return self.out(ctx.attention(self.qkv(x, ctx), rotation, qk_norm=qk_norm), ctx)


class Glm4Moe(Llama):
    architectures = ("Glm4MoeForCausalLM",)
    model_types = ("glm4_moe",)
    has_partial_rope = True
    layer_class = Glm4MoeLayer
    weight_names = {**Qwen3.weight_names, **MOE_NAMES}

    @classmethod
    def read_config(cls, hf: ConfigSection) -> Glm4MoeConfig:
        hf = hf.with_defaults(**_DEFAULTS)
        own = {"qkv_bias": hf.flag("attention_bias"), "has_qk_norm": hf.flag("use_qk_norm")}
        return Glm4MoeConfig.from_hf(cls, hf, None, **own, **read_experts(hf, is_sigmoid=True))
