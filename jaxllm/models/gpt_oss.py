"""gpt-oss: experts with biases and a clamped activation, attention sinks, and a window on every
other layer."""

from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.models.config import with_full_attention_every
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.models.moe_config import expert_names, read_moe
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import Buffer, InputsFirstBuffer
from pallas_kernels.experts import Glu

_EXPERTS = "model.layers.{}.mlp.experts"
_FUSED = InputsFirstBuffer(f"{_EXPERTS}.gate_up_proj"), InputsFirstBuffer(f"{_EXPERTS}.down_proj")
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7,
    "swiglu_alpha": 1.702,
}


class GptOssLayer(LlamaLayer):
    def __init__(self, config: LlamaConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        self.sinks = placement.param(heads=config.num_heads)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        return self.out(ctx.attention(self.qkv(x, ctx), rotation, sinks=self.sinks[...]), ctx)


class GptOss(Llama):
    architectures = ("GptOssForCausalLM",)
    model_types = ("gpt_oss",)
    overflows_float16 = True
    layer_class = GptOssLayer
    weight_names = {
        **Llama.weight_names,
        **expert_names(_EXPERTS, _FUSED),
        "layers.{}.moe.router": "model.layers.{}.mlp.router",
        "layers.{}.sinks": Buffer("model.layers.{}.self_attn.sinks"),
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = with_full_attention_every(hf.with_defaults(**_DEFAULTS), 2)
        hf, bias = (
            hf.with_values(rope_parameters=hf.get("rope_parameters", _YARN)),
            hf.flag("attention_bias"),
        )
        glu = Glu("silu", True, hf.positive("swiglu_limit"), hf.positive("swiglu_alpha"))
        moe = read_moe(hf, "num_local_experts", "intermediate_size", glu=glu, has_bias=True)
        return LlamaConfig.from_hf(cls, hf, first_windowed=0, qkv_bias=bias, out_bias=bias, moe=moe)
