"""Qwen2 and Qwen2.5: Llama with a bias on Q, K and V, and an optional window in later layers."""

from jaxllm.models.llama import Llama, LlamaConfig
from jaxllm.weights.formats.json_file import ConfigSection

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}


class Qwen2(Llama):
    architectures = ("Qwen2ForCausalLM",)
    model_types = ("qwen2",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(**DEFAULTS)
        return LlamaConfig.from_hf(cls, hf, first_windowed_layer(hf), qkv_bias=True)


def first_windowed_layer(hf: ConfigSection) -> int | None:
    if not hf.flag("use_sliding_window"):
        return None
    return hf.check.integer("max_window_layers", hf.raw.get("max_window_layers", 28), 0)
