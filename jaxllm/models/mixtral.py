"""Mixtral: Mistral with experts."""

from jaxllm.models.llama import Llama, LlamaConfig
from jaxllm.models.moe_config import expert_names, read_moe
from jaxllm.weights.formats.json_file import ConfigSection

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


class Mixtral(Llama):
    architectures = ("MixtralForCausalLM",)
    model_types = ("mixtral",)
    weight_names = {
        **Llama.weight_names,
        **expert_names("model.layers.{}.block_sparse_moe.experts", separate=("w1", "w3", "w2")),
        "layers.{}.moe.router": "model.layers.{}.block_sparse_moe.gate",
    }
    other_names = {
        r"\.mlp\.": ".block_sparse_moe.",  # in `transformers`, once it is loaded
        r"(?<=[0-9]\.)gate_proj": "w1",
        r"(?<=[0-9]\.)down_proj": "w2",
        r"(?<=[0-9]\.)up_proj": "w3",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(**_DEFAULTS).with_values(layer_types=None)
        moe = read_moe(hf, "num_local_experts", "intermediate_size")
        return LlamaConfig.from_hf(cls, hf, first_windowed=0, moe=moe)
