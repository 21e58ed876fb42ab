"""Fills an abstract vision tower with the tensors that the decoder leaves."""

from typing import Any

from jaxllm.models.idefics3 import VisionConfig, VisionTower
from jaxllm.weights.load import Recipes, check_parts, fill, parameters
from jaxllm.weights.source import Source
from jaxllm.weights.weight_map import Part, is_of_vision

_WHOLE_TOWER = {
    "patches": "vision_model.embeddings.patch_embedding",
    "positions": "vision_model.embeddings.position_embedding",
    "norm": "vision_model.post_layernorm",
    "connector": "connector.modality_projection.proj",
}
_LAYER = {
    "attention_norm": "layer_norm1",
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


def load_tower(source: Source, tower: VisionTower) -> VisionTower:
    fill(*plan_tower(source, tower))
    return tower


def plan_tower(source: Source, tower: VisionTower) -> tuple[Recipes, dict[str, Any]]:
    """Accounts for every tensor, and reads none."""
    tensors = {name: tensor for name, tensor in source.tensors.items() if is_of_vision(name)}
    recipes = tower_recipes(tower)
    check_parts((parts for _, parts in recipes), tensors, source)
    return recipes, tensors


def tower_recipes(tower: VisionTower) -> Recipes:
    return [(param, [_part(path, param.shape, tower.config)]) for path, param in parameters(tower)]


def _part(path: tuple[str | int, ...], shape: tuple[int, ...], config: VisionConfig) -> Part:
    if path[0] == "layers":
        module = f"vision_model.encoder.layers.{path[1]}.{_LAYER[str(path[2])]}"
    else:
        module = _WHOLE_TOWER[str(path[0])]
    kind = "bias" if path[-1] == "bias" else "weight"
    is_convolution = path == ("patches", "weight")
    stored = (shape[0], 3, config.patch_size, config.patch_size) if is_convolution else shape
    return Part(f"model.{module}.{kind}", stored, shape, (slice(None),))
