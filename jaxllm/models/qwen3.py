"""Qwen3: Llama with an RMS norm on each query and key head, and Qwen2's windows."""

from jaxllm.layers.context import Context, QKNorm
from jaxllm.layers.lazy import Activation
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.models.qwen2 import DEFAULTS, first_windowed_layer
from jaxllm.weights.formats.json_file import ConfigSection


class Qwen3Layer(LlamaLayer):
    def __init__(self, config: LlamaConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps, placement)
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps, placement)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        qk_norm = QKNorm(self.q_norm.operands, self.k_norm.operands)
        attended = ctx.attention(self.qkv(x, ctx), rotation, qk_norm=qk_norm)
        return self.out(attended, ctx)


class Qwen3(Llama):
    architectures = ("Qwen3ForCausalLM",)
    model_types = ("qwen3",)
    layer_class = Qwen3Layer
    weight_names = dict(Llama.weight_names) | {
        "layers.{}.q_norm": "model.layers.{}.self_attn.q_norm",
        "layers.{}.k_norm": "model.layers.{}.self_attn.k_norm",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf, bias = hf.with_defaults(**DEFAULTS, head_dim=128), hf.flag("attention_bias")
        return LlamaConfig.from_hf(cls, hf, first_windowed_layer(hf), qkv_bias=bias, out_bias=bias)
