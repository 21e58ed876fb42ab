"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, with routed and shared experts."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxllm.layers.context import Context
from jaxllm.layers.latent_attention import LatentAttention, LatentConfig
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import RowParallelLinear
from jaxllm.layers.rope import Rotation, rope_section
from jaxllm.layers.sharding import Placement
from jaxllm.models.deepseek_moe import MOE_NAMES, read_experts
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.weights.formats.json_file import ConfigSection

_LATENT_NAMES = {
    "q": "q_proj",
    "q_down": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "q_up": "q_b_proj",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "kv_up": "kv_b_proj",
}
_DEFAULTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
}


@dataclass(frozen=True, kw_only=True)
class DeepseekConfig(LlamaConfig):
    """Its `head_dim` is the part of a head that RoPE rotates."""

    latent: LatentConfig

    @property
    def layer_kvs(self) -> tuple[LayerKV, ...]:
        sizes = self.latent.latent_size, self.latent.rope_dim
        return tuple(LayerKV.of_latent(window, *sizes) for window in self.windows)


class DeepseekLayer(LlamaLayer):
    def build_attention(self, config: DeepseekConfig, placement: Placement) -> None:
        hidden, heads, latent = config.hidden_size, config.num_heads, config.latent
        self.latent = LatentAttention(hidden, heads, latent, config.qkv_bias, placement)
        self.out = RowParallelLinear(heads * latent.value_dim, hidden, config.out_bias, placement)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        return self.out(self.latent(x, rotation, ctx), ctx)


class DeepseekV2(Llama):
    architectures = ("DeepseekV2ForCausalLM",)
    model_types = ("deepseek_v2",)
    layer_class = DeepseekLayer
    weight_names = {**Llama.weight_names, **MOE_NAMES} | {
        f"layers.{{}}.latent.{own}": f"model.layers.{{}}.self_attn.{stored}"
        for own, stored in _LATENT_NAMES.items()
    }
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 2048,
        "n_shared_experts": 2,
        "topk_method": "greedy",
    }
    has_sigmoid_router: ClassVar[bool] = False

    @classmethod
    def read_config(cls, hf: ConfigSection) -> DeepseekConfig:
        hf, bias = hf.with_defaults(**_DEFAULTS | cls.defaults), hf.flag("attention_bias")
        hf.forbid("mlp_bias")
        latent, experts = _read_latent(hf), read_experts(hf, cls.has_sigmoid_router)
        hf = hf.with_values(head_dim=latent.rope_dim, num_key_value_heads=None, layer_types=None)
        return DeepseekConfig.from_hf(
            cls, hf, qkv_bias=bias, out_bias=bias, latent=latent, **experts
        )


class DeepseekV3(DeepseekV2):
    architectures = ("DeepseekV3ForCausalLM",)
    model_types = ("deepseek_v3",)
    has_sigmoid_router = True
    defaults = {
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    }


class Glm4MoeLite(DeepseekV3):
    architectures = ("Glm4MoeLiteForCausalLM",)
    model_types = ("glm4_moe_lite",)
    defaults = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.8,
    }


def _read_latent(hf: ConfigSection) -> LatentConfig:
    for name, most in ("kv_lora_rank", 512), ("qk_rope_head_dim", 128):
        if hf.size(name) % 2 or hf.size(name) > most:
            hf.check.refuse(name, f"even and at most {most}", hf.get(name))
    plain_dim, rope_dim = hf.size("qk_nope_head_dim"), hf.size("qk_rope_head_dim")
    scale = (plain_dim + rope_dim) ** -0.5
    rope = hf.section(rope_section(hf.raw))
    if rope.get("mscale_all_dim"):  # YaRN here scales the scores of the plain part too
        growth = 0.1 * math.log(max(rope.positive("factor"), 1))
        scale *= (1 + growth * rope.positive("mscale_all_dim")) ** 2
    return LatentConfig(
        query_rank=None if hf.get("q_lora_rank") is None else hf.size("q_lora_rank"),
        latent_size=hf.size("kv_lora_rank"),
        plain_dim=plain_dim,
        rope_dim=rope_dim,
        value_dim=hf.size("v_head_dim"),
        has_adjacent_pairs=hf.flag("rope_interleave"),
        scale=scale,
    )
