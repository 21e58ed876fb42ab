"""Reads a `config.json` for the baseline, and refuses a model that it would not time faithfully.

This imports neither PyTorch nor jaxllm, so that both environments can use it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The families whose layer the baseline builds, with the settings that their configs may leave out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "phi3": {"rms_norm_eps": 1e-5},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}
# What it cannot build, with the settings that ask for each.
_FEATURES = {
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "recurrent layers": ("linear_num_value_heads",),
    "latent attention": ("kv_lora_rank",),
    "quantised weights": ("quantization_config",),
}
_HEAD_DIMS = 64, 128, 256  # that FlashInfer has kernels for


class Unsupported(ValueError):
    pass


@dataclass(frozen=True, kw_only=True)
class Shape:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, path: Path, context: int) -> "Shape":
        """A sliding window is accepted if it spans all of `context`."""
        config = json.loads(path.read_text())
        architecture, *_ = config.get("architectures") or [""]
        family = config.get("model_type") or architecture.removesuffix("ForCausalLM").lower()
        config = _FAMILIES.get(family, {}) | config | (config.get("text_config") or {})
        if lacking := _lacking(family, config, context):
            raise Unsupported(f"the baseline does not model {', '.join(lacking)}")
        hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or hidden_size // num_heads
        if head_dim not in _HEAD_DIMS:
            raise Unsupported(f"the baseline does not model heads of size {head_dim}")
        has_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=hidden_size,
            ffn_size=config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_dim=head_dim,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            qk_norm=family == "qwen3",
            qkv_bias=has_bias or family == "qwen2",
            out_bias=has_bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        )


def _lacking(family: str, config: dict[str, Any], context: int) -> list[str]:
    """Names what the model has and the baseline does not."""
    lacking = [name for name, keys in _FEATURES.items() if any(map(config.get, keys))]
    uses_window = config.get("use_sliding_window", not family.startswith("qwen"))
    if uses_window and (config.get("sliding_window") or context) < context:
        lacking.append("sliding windows")
    ropes = config, config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if any((rope.get("partial_rotary_factor") or 1) != 1 for rope in ropes):
        lacking.append("partial RoPE")
    if family not in _FAMILIES:
        lacking.append(f"the layers of model_type={family!r}")
    return lacking
