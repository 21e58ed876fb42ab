"""Reads the `config.json` of an Idefics3 model, which nests a text and a vision model's."""

from pathlib import Path
from typing import Any

from jaxllm.checkpoint.json_file import read_json
from jaxllm.models.vision import VisionConfig
from jaxllm.types.checks import Checks
from jaxllm.types.errors import CheckpointError

ARCHITECTURE = "Idefics3ForConditionalGeneration"
# A nested config is saved without the fields that have their default values, even its sizes.
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}
_ONLY_VALUES = {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3}


def has_vision(raw: dict[str, Any]) -> bool:
    listed = raw.get("architectures") or [ARCHITECTURE]
    return raw.get("model_type") == "idefics3" and listed == [ARCHITECTURE]


def text_settings(raw: dict[str, Any], path: Path) -> dict[str, Any]:
    """The `config.json` that the text model would have alone."""
    text = _section(raw, "text_config", path) or {"rms_norm_eps": 1e-5}
    family = text.get("model_type", "llama")
    whole_model = ("dtype", "torch_dtype", "quantization_config")
    return (
        (_LLAMA_DEFAULTS if family == "llama" else {})
        | text
        | {name: raw[name] for name in whole_model if raw.get(name) is not None}
        # The outer model holds `lm_head`, and the inner one's class name is never used.
        | {"tie_word_embeddings": raw.get("tie_word_embeddings"), "architectures": None}
        | {"model_type": family}
    )


def read_vision_config(folder: Path) -> VisionConfig | None:
    """`None` if the model reads only text."""
    path = folder / "config.json"
    if not has_vision(raw := read_json(path)):
        return None
    vision = _VISION_DEFAULTS | _section(raw, "vision_config", path)
    outer = Checks(CheckpointError, f"{path}: ")
    check = Checks(CheckpointError, f"{path}: vision_config.")
    for name, value in _ONLY_VALUES.items():
        if vision.get(name, value) != value:
            check.refuse(name, str(value), vision[name])

    def size(name: str, high: int | None = None) -> int:
        return check.integer(name, vision[name], 1, high)

    config = VisionConfig(
        hidden_size=size("hidden_size"),
        ffn_size=size("intermediate_size"),
        num_heads=size("num_attention_heads"),
        num_layers=size("num_hidden_layers"),
        norm_eps=check.number("layer_norm_eps", vision["layer_norm_eps"], 0),
        tile_size=size("image_size"),
        patch_size=size("patch_size", size("image_size")),
        merge_size=outer.integer("scale_factor", raw.get("scale_factor", 2), 1),
        token_id=outer.integer("image_token_id", raw.get("image_token_id", 128257), 0),
    )
    if config.hidden_size % config.num_heads:
        check.refuse("num_attention_heads", f"a divisor of {config.hidden_size}", config.num_heads)
    if (side := config.tile_size // config.patch_size) % config.merge_size:
        outer.refuse("scale_factor", f"a divisor of {side} patches a side", config.merge_size)
    return config


def _section(raw: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    if not isinstance(section := raw.get(name), dict | None):
        Checks(CheckpointError, f"{path}: ").refuse(name, "an object", section)
    return section or {}
