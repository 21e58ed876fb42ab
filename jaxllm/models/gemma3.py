"""Gemma 3: Gemma 2 with QK norms, and five windowed layers in six, which have their own RoPE."""

from jaxllm.layers.context import QKNorm
from jaxllm.layers.sharding import Placement
from jaxllm.models.config import split_ropes, with_full_attention_every
from jaxllm.models.gemma2 import DEFAULTS, Gemma2, Gemma2Layer, GemmaConfig
from jaxllm.weights.formats.json_file import ConfigSection

_DEFAULTS = DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1_000_000,
}


class Gemma3Layer(Gemma2Layer):
    def __init__(self, config: GemmaConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        self.q_norm = self.norm_class(config.head_dim, config.norm_eps, placement)
        self.k_norm = self.norm_class(config.head_dim, config.norm_eps, placement)

    @property
    def qk_norm(self) -> QKNorm:
        return QKNorm(self.q_norm.operands, self.k_norm.operands)


class Gemma3(Gemma2):
    architectures = ("Gemma3ForCausalLM",)
    model_types = ("gemma3_text",)
    layer_class = Gemma3Layer
    weight_names = Gemma2.weight_names | {
        "layers.{}.q_norm": "model.layers.{}.self_attn.q_norm",
        "layers.{}.k_norm": "model.layers.{}.self_attn.k_norm",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> GemmaConfig:
        hf = hf.with_defaults(**_DEFAULTS)
        hf.forbid("attn_logit_softcapping")  # `transformers` ignores it, and other engines do not
        hf = with_full_attention_every(hf, hf.size("sliding_window_pattern", 6))
        full, local = split_ropes(hf, hf.get("rope_local_base_freq", 10_000))
        return GemmaConfig.read(cls, full).with_local_rope(local)
