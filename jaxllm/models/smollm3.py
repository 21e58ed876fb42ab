"""SmolLM3: Llama in which some layers have no RoPE."""

from dataclasses import replace

from jaxllm.layers.rope import Rope
from jaxllm.models.llama import Llama, LlamaConfig
from jaxllm.weights.formats.json_file import ConfigSection

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000,
    "tie_word_embeddings": True,
}


class SmolLM3(Llama):
    architectures = ("SmolLM3ForCausalLM",)
    model_types = ("smollm3",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(**_DEFAULTS)
        has_rope, has_window = _layers_with_rope(hf), hf.flag("use_sliding_window")
        if has_window and hf.get("sliding_window"):
            kinds = ["full_attention" if has else "sliding_attention" for has in has_rope]
            hf = hf.with_values(layer_types=hf.get("layer_types", kinds))
        bias = hf.flag("attention_bias")
        biases = {"qkv_bias": bias, "out_bias": bias, "mlp_bias": hf.flag("mlp_bias")}
        config = LlamaConfig.from_hf(cls, hf, 0 if has_window else None, **biases)
        ropes = tuple(config.ropes[0] if has else Rope(kind="none") for has in has_rope)
        return replace(config, ropes=ropes)


def _layers_with_rope(hf: ConfigSection) -> list[bool]:
    """In `no_rope_layers`, 1 means that the layer does have RoPE."""
    count, interval = hf.size("num_hidden_layers"), hf.size("no_rope_layer_interval", 4)
    flags = hf.get("no_rope_layers", [n % interval != 0 for n in range(1, count + 1)])
    if not isinstance(flags, list) or len(flags) < count or any(f not in (0, 1) for f in flags):
        hf.check.refuse("no_rope_layers", f"a 0 or 1 for each of {count} layers", flags)
    return [bool(flag) for flag in flags[:count]]
