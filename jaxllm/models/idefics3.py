"""Idefics3 and SmolVLM: a SigLIP encoder, whose patches become embeddings for a text decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax

from jaxllm.layers.context import TrainingContext
from jaxllm.layers.linear import Linear
from jaxllm.layers.sharding import Placement
from jaxllm.models import siglip
from jaxllm.models.config import ModelConfig
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import WeightMap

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
_WEIGHT_NAMES = {
    **{path: f"model.vision_model.{name}" for path, name in siglip.WEIGHT_NAMES.items()},
    "connector": "model.connector.modality_projection.proj",
}


@dataclass(frozen=True, kw_only=True)
class VisionConfig(siglip.SiglipConfig):
    merge_size: int  # the side, in patches, of the square that becomes one embedding
    token_id: int  # holds an embedding's place in a prompt
    deepstack_layers = ()

    @property
    def rows_per_side(self) -> int:
        return self.patches_per_side // self.merge_size

    def owns(self, tensor: str) -> bool:
        """Whether a checkpoint's tensor of this name belongs to the tower."""
        return tensor.startswith(("model.vision_model.", "model.connector."))

    def build(self, row_size: int, placement: Placement) -> "VisionTower":
        return VisionTower(self, row_size, placement)


class VisionTower(siglip.SiglipEncoder):
    """The encoder, and the connector that merges squares of patches into the decoder's width."""

    def __init__(self, config: VisionConfig, row_size: int, placement: Placement) -> None:
        super().__init__(config, placement)
        self.config = config
        merged = {"merged": config.hidden_size * config.merge_size**2}
        self.connector = Linear({"hidden": row_size}, merged, False, placement)

    def __call__(self, tile: jax.Array) -> jax.Array:
        """Maps normalised pixels `[3, tile_size, tile_size]` to `[rows_per_side**2, row_size]`."""
        ctx, rows, merge = TrainingContext(), self.config.rows_per_side, self.config.merge_size
        squares = self.encode(tile, ctx).reshape(rows, merge, rows, merge, -1).swapaxes(1, 2)
        return ctx.linear(self.connector, squares.reshape(rows**2, -1))

    def weight_map(self) -> WeightMap:
        convolution = self.config.hidden_size, 3, self.patch_size, self.patch_size
        return WeightMap.of(self, _WEIGHT_NAMES, {"patches.weight": convolution})


def matches(hf: ConfigSection) -> bool:
    listed = hf.get("architectures") or [ARCHITECTURE]
    return hf.get("model_type") == "idefics3" and listed == [ARCHITECTURE]


def read_config(
    hf: ConfigSection, read_decoder: Callable[[ConfigSection], ModelConfig]
) -> ModelConfig:
    """Returns the config of the decoder, which may be of any family, with the tower's in it."""
    vision = VisionConfig.from_hf(
        hf.section("vision_config").with_defaults(**_VISION_DEFAULTS),
        merge_size=hf.size("scale_factor", 2),
        token_id=hf.check.integer("image_token_id", hf.get("image_token_id", 128257), 0),
    )
    if (side := vision.patches_per_side) % vision.merge_size:
        hf.check.refuse("scale_factor", f"a divisor of {side} patches a side", vision.merge_size)

    text = hf.section("text_config")
    family = text.get("model_type", "llama")
    settings = (
        (_LLAMA_DEFAULTS if family == "llama" else {})
        | (text.raw or {"rms_norm_eps": 1e-5})
        | {name: hf.raw[name] for name in ("dtype", "torch_dtype") if hf.get(name)}
        # The outer model holds `lm_head`, and the inner one's class name is never used.
        | {"tie_word_embeddings": hf.get("tie_word_embeddings"), "architectures": None}
        | {"model_type": family}
    )
    decoder = read_decoder(replace(text, raw=settings))
    return replace(decoder, vision=vision)
