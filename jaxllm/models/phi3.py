"""Phi-3 and Phi-4: Llama whose checkpoints fuse their projections, with partial RoPE."""

from dataclasses import replace

from jaxllm.models.llama import Llama, LlamaConfig
from jaxllm.weights.formats.json_file import ConfigSection

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM",)
    model_types = ("phi3",)
    has_partial_rope = True
    weight_names = dict(Llama.weight_names) | {
        "layers.{}.qkv": "model.layers.{}.self_attn.qkv_proj",
        "layers.{}.gate_up": "model.layers.{}.mlp.gate_up_proj",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(**_DEFAULTS)
        rope = hf.section("rope_scaling").raw or hf.section("rope_parameters").raw
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
            hf = hf.with_values(rope_scaling=rope | {"rope_type": "longrope"})
        config = LlamaConfig.from_hf(cls, hf.with_values(layer_types=None), first_windowed=0)
        # Some give a window wider than the context, which would only rule out the fastest kernel.
        windows = (w if w and w < config.max_positions else None for w in config.windows)
        return replace(config, windows=tuple(windows))
