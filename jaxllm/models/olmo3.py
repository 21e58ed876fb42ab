"""OLMo 3: OLMo 2 with a window on three layers of four, which never scale their RoPE."""

from jaxllm.models.config import split_ropes, with_full_attention_every
from jaxllm.models.llama import LlamaConfig
from jaxllm.models.olmo2 import DEFAULTS, Olmo2
from jaxllm.weights.formats.json_file import ConfigSection


class Olmo3(Olmo2):
    architectures = ("Olmo3ForCausalLM",)
    model_types = ("olmo3",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(**DEFAULTS, sliding_window=4096, rope_theta=500_000)
        full, local = split_ropes(with_full_attention_every(hf, 4), hf.get("rope_theta"))
        bias = hf.flag("attention_bias")
        config = LlamaConfig.from_hf(cls, full, 0, qkv_bias=bias, out_bias=bias)
        return config.with_local_rope(local)
