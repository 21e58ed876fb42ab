"""Mistral: Llama with a sliding window and no biases."""

from jaxllm.models.llama import Llama, LlamaConfig
from jaxllm.weights.formats.json_file import ConfigSection


class Mistral(Llama):
    # `transformers` 5 saves one that has `layer_types` under the second names.
    architectures = ("MistralForCausalLM", "MinistralForCausalLM")
    model_types = ("mistral", "ministral")

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(
            max_position_embeddings=131072, sliding_window=4096, num_key_value_heads=8
        )
        return LlamaConfig.from_hf(cls, hf, first_windowed=0)
