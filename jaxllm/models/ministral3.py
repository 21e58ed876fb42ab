"""Ministral 3: Mistral whose queries grow with their position."""

from dataclasses import replace

from jaxllm.models.llama import Llama, LlamaConfig
from jaxllm.weights.formats.json_file import ConfigSection

_GROWTH, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_DEFAULTS = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000,
    "factor": 16,
    "attention_factor": 1,
    _ORIGINAL: 16384,
    _GROWTH: 0.1,
}


class Ministral3(Llama):
    architectures = ("Ministral3ForCausalLM",)
    model_types = ("ministral3",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(**_DEFAULTS)
        given = hf.section("rope_scaling").raw or hf.section("rope_parameters").raw or _DEFAULT_ROPE
        usual = {k: v for k, v in given.items() if k not in (_GROWTH, "max_position_embeddings")}
        # In this family `transformers` ignores `layer_types`.
        hf = hf.with_values(rope_scaling=None, rope_parameters=usual, layer_types=None)
        config = LlamaConfig.from_hf(cls, hf, first_windowed=0)
        rope = replace(
            config.ropes[0],
            query_growth=hf.check.number(_GROWTH, given.get(_GROWTH), 0),
            original_length=hf.check.integer(_ORIGINAL, given.get(_ORIGINAL), 1),
        )
        return replace(config, ropes=(rope,) * config.num_layers)
