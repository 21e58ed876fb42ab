"""Qwen3 with experts."""

from jaxllm.layers.moe import MoEConfig
from jaxllm.models.llama import LlamaConfig
from jaxllm.models.moe_config import expert_names, read_moe
from jaxllm.models.qwen3 import Qwen3
from jaxllm.weights.formats.json_file import ConfigSection

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


class Qwen3Moe(Qwen3):
    architectures = ("Qwen3MoeForCausalLM",)
    model_types = ("qwen3_moe",)
    weight_names = {
        **Qwen3.weight_names,
        **expert_names("model.layers.{}.mlp.experts"),
        "layers.{}.moe.router": "model.layers.{}.mlp.gate",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf, bias = hf.with_defaults(**_DEFAULTS), hf.flag("attention_bias")
        moe = read_qwen_moe(hf)
        first_windowed = 0 if hf.flag("use_sliding_window") else None
        hf = hf.with_values(layer_types=None)
        return LlamaConfig.from_hf(cls, hf, first_windowed, qkv_bias=bias, out_bias=bias, moe=moe)


def read_qwen_moe(hf: ConfigSection) -> MoEConfig:
    if not isinstance(listed := hf.get("mlp_only_layers", []), list):
        hf.check.refuse("mlp_only_layers", "a list of layers", listed)
    step, layers = hf.size("decoder_sparse_step", 1), range(hf.size("num_hidden_layers"))
    return read_moe(
        hf,
        "num_experts",
        "moe_intermediate_size",
        {"renormalizes": hf.flag("norm_topk_prob")},
        dense_layers=tuple(i for i in layers if i in listed or (i + 1) % step),
    )
