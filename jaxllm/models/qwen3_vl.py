"""Qwen3-VL: Qwen3 with M-RoPE and DeepStack. It shares its vision tower with Qwen3.5."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxllm.layers.activation import finished
from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.rope import rope_section, rotation_at
from jaxllm.models.config import ModelConfig
from jaxllm.models.llama import LlamaConfig
from jaxllm.models.model import Model
from jaxllm.models.moe_config import expert_names
from jaxllm.models.qwen3 import Qwen3
from jaxllm.models.qwen3_moe import Qwen3Moe, read_qwen_moe
from jaxllm.models.qwen_vision import QwenVisionConfig
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import EitherWayBuffer

_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 500000}
_EXPERTS = "model.layers.{}.mlp.experts"
_FUSED = EitherWayBuffer(f"{_EXPERTS}.gate_up_proj"), EitherWayBuffer(f"{_EXPERTS}.down_proj")
_SECTIONS = [24, 20, 20]
# By `model_type`, the checkpoints that have the tower, and whether it has DeepStack.
_HAS_DEEPSTACK = {"qwen3_vl": True, "qwen3_vl_moe": True, "qwen3_5": False, "qwen3_5_moe": False}


class Qwen3VL(Qwen3):
    architectures = ("Qwen3VLTextModel",)
    model_types = ("qwen3_vl_text",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        return read_with_mrope(
            cls, hf.with_defaults(**_DEFAULTS, num_key_value_heads=32, head_dim=128), _SECTIONS
        )

    def forward(self, x: Activation, ctx: Context) -> Activation:
        rotation = rotation_at(ctx, self.config.ropes[0], self.config.head_dim)
        features = () if ctx.deepstack is None else jnp.unstack(ctx.deepstack, axis=-2)
        for index, layer in enumerate(self.layers):
            x = ctx.run_layer(index, layer, x, rotation)
            if index < len(features):
                x = finished(x, ctx) + features[index]
        return x


class Qwen3VLMoe(Qwen3VL):
    architectures = ("Qwen3VLMoeTextModel",)
    model_types = ("qwen3_vl_moe_text",)
    weight_names = {**Qwen3Moe.weight_names, **expert_names(_EXPERTS, _FUSED)}

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        own = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        hf = hf.with_defaults(**_DEFAULTS, **own, num_key_value_heads=16)
        moe = read_qwen_moe(hf.with_values(norm_topk_prob=True))  # whatever the config says
        return read_with_mrope(cls, hf, _SECTIONS, moe=moe)


def read_with_mrope(
    family: type[Model], hf: ConfigSection, usual: list[int], **own: Any
) -> LlamaConfig:
    """Reads a config with no windows, whose RoPE has an `mrope_section` or else the `usual` one."""
    name = rope_section(hf.raw)
    rope, bias = hf.section(name), hf.flag("attention_bias")
    rope.among("mrope_interleaved", True, None)
    if not isinstance(given := rope.get("mrope_section", usual), list) or len(given) != 3:
        rope.check.refuse("mrope_section", "a list of three sizes", given)
    sections = tuple(rope.check.integer("each of mrope_section", size, 0) for size in given)
    plain = {key: value for key, value in rope.raw.items() if not key.startswith("mrope_")}
    hf = hf.with_values(layer_types=None, **{name: plain})
    config = LlamaConfig.from_hf(family, hf, qkv_bias=bias, out_bias=bias, **own)
    return replace(config, ropes=tuple(replace(each, sections=sections) for each in config.ropes))


def with_tower(decoder: ModelConfig, hf: ConfigSection, folder: Path) -> ModelConfig:
    """Adds the tower, if `hf` describes one. A folder that was saved for text alone says nothing
    of how to prepare images, and its tower is left out."""
    has_deepstack = _HAS_DEEPSTACK.get(str(hf.get("model_type")))
    if has_deepstack is None or not any(folder.glob("*processor_config.json")):
        return replace(decoder, has_unused_towers=True)
    return replace(decoder, vision=QwenVisionConfig.from_hf(hf, has_deepstack))
