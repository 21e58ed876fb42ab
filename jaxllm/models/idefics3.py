"""Idefics3's vision tower (SigLIP) and its connector: one square tile to the decoder's rows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.layers.linear import Linear, Placement, einsum
from jaxllm.weights.formats.json_file import read_json


@dataclass(frozen=True)
class VisionConfig:
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_layers: int
    norm_eps: float
    tile_size: int  # a tile's side, in pixels
    patch_size: int  # a patch's side, in pixels
    merge_size: int  # the side, in patches, of the square that becomes one row
    token_id: int  # holds a row's place in a prompt

    @property
    def rows_per_side(self) -> int:
        return self.tile_size // self.patch_size // self.merge_size


class LayerNorm(nnx.Module):
    def __init__(self, config: VisionConfig, placement: Placement) -> None:
        self.weight = placement.param(features=config.hidden_size)
        self.bias = placement.param(features=config.hidden_size)
        self.eps = config.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide -= wide.mean(axis=-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (normed * self.weight[...][None] + self.bias[...][None]).astype(x.dtype)


class VisionLayer(nnx.Module):
    def __init__(self, config: VisionConfig, placement: Placement) -> None:
        hidden, ffn = {"hidden": config.hidden_size}, {"ffn": config.ffn_size}
        heads = {"heads": config.hidden_size}
        linear = partial(Linear, bias=True, placement=placement)

        self.num_heads = config.num_heads
        self.attention_norm = LayerNorm(config, placement)
        self.q, self.k, self.v = (linear(heads, hidden) for _ in range(3))
        self.out = linear(hidden, heads)
        self.mlp_norm = LayerNorm(config, placement)
        self.up = linear(ffn, hidden)
        self.down = linear(hidden, ffn)

    def __call__(self, x: jax.Array) -> jax.Array:
        """`[patches, hidden]`. Every patch sees every other."""
        normed = self.attention_norm(x)
        q, k, v = (
            linear(normed).reshape(len(x), self.num_heads, -1)
            for linear in (self.q, self.k, self.v)
        )
        scores = einsum("qhd,khd->hqk", q, k, jnp.float32) * q.shape[-1] ** -0.5
        attended = einsum("hqk,khd->qhd", jax.nn.softmax(scores).astype(v.dtype), v)
        x = x + self.out(attended.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=True))


# Every layer has the same shape, so under `jit` this is traced and lowered once.
_run_layer = jax.jit(VisionLayer.__call__)


class VisionTower(nnx.Module):
    """Idefics3 can mask a padded tile and stretch its positions. Its processor resizes every tile
    to the full square, though, so here there is no mask and patch i has position i."""

    def __init__(self, config: VisionConfig, row_size: int, placement: Placement) -> None:
        self.config = config
        hidden, side = config.hidden_size, config.tile_size // config.patch_size
        pixels = {"pixels": 3 * config.patch_size**2}
        self.patches = Linear({"hidden": hidden}, pixels, True, placement)
        self.positions = placement.param(patches=side**2, hidden=hidden)
        self.layers = nnx.List([VisionLayer(config, placement) for _ in range(config.num_layers)])
        self.norm = LayerNorm(config, placement)
        merged = {"merged": hidden * config.merge_size**2}
        self.connector = Linear({"hidden": row_size}, merged, False, placement)

    def __call__(self, tile: jax.Array) -> jax.Array:
        """Normalised pixels `[3, tile_size, tile_size]` to `[rows_per_side**2, row_size]`."""
        config, positions = self.config, self.positions[...]
        side, size = config.tile_size // config.patch_size, config.patch_size
        # Pixels past the last whole patch are dropped, as the checkpoint's convolution drops them.
        pixels = tile[:, : side * size, : side * size].astype(positions.dtype)
        patches = pixels.reshape(3, side, size, side, size).transpose(1, 3, 0, 2, 4)
        x = self.patches(patches.reshape(side**2, -1)) + positions
        for layer in self.layers:
            x = _run_layer(layer, x)

        rows, merge = config.rows_per_side, config.merge_size
        squares = self.norm(x).reshape(rows, merge, rows, merge, -1).swapaxes(1, 2)
        return self.connector(squares.reshape(rows**2, -1))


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
