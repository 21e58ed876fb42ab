"""Checkpoints that hold a decoder beside towers for images or sound."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxllm.models.model import LM_HEAD, PREFIX
from jaxllm.weights.formats.json_file import ConfigSection

# What such a checkpoint has for `model`: in its files, or in `transformers` once it is loaded.
_PREFIXES = ("language_model.model", "model.language_model", "model.text_model")
_NESTED_LM_HEAD = f"language_model.{LM_HEAD}"
_TOWER = re.compile(
    r"(base_model\.model\.)?(model\.)?"
    r"((vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|visual)\."
)


class Wrapper(NamedTuple):
    """An architecture that holds a decoder. Only Qwen's towers are loaded with it."""

    architecture: str
    decoder: str  # the `model_type` of a `text_config` that names none
    is_tied: bool = True  # unless the config says


WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text", False),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text", False),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", False),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", False),
}


def wrapped_text_config(hf: ConfigSection) -> ConfigSection | None:
    """Returns the decoder's config, if this is one of `WRAPPERS`."""
    wrapper = WRAPPERS.get(str(hf.get("model_type")))
    if not wrapper or hf.get("architectures") not in (None, [], [wrapper.architecture]):
        return None
    text = hf.section("text_config")
    is_tied = hf.get("tie_word_embeddings", text.get("tie_word_embeddings", wrapper.is_tied))
    return text.with_values(
        model_type=text.get("model_type", wrapper.decoder),
        architectures=None,
        tie_word_embeddings=is_tied,
        **{name: hf.raw[name] for name in ("dtype", "torch_dtype") if hf.get(name)},
    )


def decoder_prefix(names: Iterable[str]) -> str:
    """Finds how the names of a decoder's tensors begin."""
    starts = {".".join(name.split(".")[:2]) for name in names}
    return next((prefix for prefix in _PREFIXES if prefix in starts), PREFIX)


def prefix_in_transformers(prefix: str) -> str:
    """Returns what a checkpoint's prefix becomes once it is loaded, which is what PEFT sees."""
    return _PREFIXES[1] if prefix == _PREFIXES[0] else prefix


def plain_name(name: str) -> str:
    """Names a decoder's tensor as a checkpoint of text alone would."""
    return with_plain_lm_head(name).replace(decoder_prefix([name]), PREFIX, 1)


def with_plain_lm_head(name: str) -> str:
    return LM_HEAD if name == _NESTED_LM_HEAD else name


def is_of_unused_tower(name: str) -> bool:
    """Whether a tensor of one of `WRAPPERS`, or of its adapter, serves only images or sound."""
    return bool(_TOWER.match(name))
