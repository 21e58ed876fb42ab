"""Reads `config.json`. A setting that would change the model's output is honoured or refused."""

from pathlib import Path
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.layers.rope import read_rope
from jaxllm.models.config import ModelConfig
from jaxllm.models.idefics3 import ARCHITECTURE, has_vision, read_vision_config, text_settings
from jaxllm.weights.formats.json_file import read_json

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
# What each family means by leaving a field out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "dual_chunk_attention_config": (),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw, check = read_json(path), Checks(CheckpointError, f"{path}: ")
    if raw.get("model_type") == "medusa" or ("medusa_num_heads" in raw and "vocab_size" not in raw):
        raise CheckpointError(
            f"{folder} holds only Medusa heads: give their base model "
            f"({raw.get('base_model_name_or_path') or 'unnamed'}) as the model, and these as "
            "drafter=Medusa(...) or --medusa"
        )
    if has_vision(raw):
        read_vision_config(folder)  # refused now rather than after the weights have been fetched
        raw, check = text_settings(raw, path), Checks(CheckpointError, f"{path}: text_config.")
    family = _family(raw, path)
    raw = _FAMILIES[family] | raw
    for name, values in _ONLY_VALUES.items():
        if raw.get(name) is not None and raw[name] not in values:
            raise CheckpointError(f"{path}: {name}={raw[name]!r:.200} is not supported")

    def size(name: str, default: int | None = None) -> int:
        return check.integer(name, default if raw.get(name) is None else raw[name], 1)

    def flag(name: str) -> bool:
        return raw.get(name) is not None and check.flag(name, raw[name])

    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
    num_kv_heads = size("num_key_value_heads", num_heads)
    head_dim = size("head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        check.refuse("num_key_value_heads", f"a divisor of {num_heads} heads", num_kv_heads)
    if head_dim % 2 or head_dim > 256:
        check.refuse("head_dim", "even and at most 256", head_dim)
    rope, max_positions = read_rope(raw, size("max_position_embeddings"), check)
    attention_bias = family in ("llama", "qwen3") and flag("attention_bias")
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        ffn_size=size("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_windows(raw, family, size("num_hidden_layers"), check),
        max_positions=max_positions,
        norm_eps=check.number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0),
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and flag("mlp_bias"),
        qk_norm=family == "qwen3",
        tied_embeddings=flag("tie_word_embeddings"),
        stored_dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "") or None,
    )


def _family(raw: dict[str, Any], path: Path) -> str:
    names = {f"{family.capitalize()}ForCausalLM": family for family in _FAMILIES}
    names["MinistralForCausalLM"] = "mistral"  # `transformers` 5 renames one with `layer_types`
    kind, listed = raw.get("model_type"), raw.get("architectures") or []
    architectures = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    # The first Llama conversions spelled it LLaMAForCausalLM.
    found = {names.get(name.replace("LLaMA", "Llama")) for name in architectures}
    found |= {"mistral" if kind == "ministral" else str(kind)} if kind else set()
    if len(found) != 1 or (family := found.pop()) not in _FAMILIES:
        raise CheckpointError(
            f"{path}: architecture {', '.join(architectures) or 'unnamed'} with "
            f"model_type={kind!r} is not supported; these are: {', '.join(names)}, {ARCHITECTURE}"
        )
    return family


def _windows(
    raw: dict[str, Any], family: str, num_layers: int, check: Checks
) -> tuple[int | None, ...]:
    enabled = family == "mistral" or (
        family != "llama"
        and check.flag("use_sliding_window", raw.get("use_sliding_window") or False)
    )
    window = raw.get("sliding_window") if enabled else None
    if window is not None:
        window = check.integer("sliding_window", window, 1, 2**30)
    kinds = raw.get("layer_types")
    if kinds is None:
        first = 0 if family == "mistral" else raw.get("max_window_layers", 28)
        first = check.integer("max_window_layers", first, 0) if window else 0
        return tuple(window if layer >= first else None for layer in range(num_layers))
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        check.refuse("layer_types", f"a list of {num_layers} entries", kinds)
    windows = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    return tuple(windows[check.choice("layer_types", kind, windows)] for kind in kinds)
