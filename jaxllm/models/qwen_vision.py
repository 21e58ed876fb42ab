"""The vision tower of Qwen3-VL and Qwen3.5, which reads a whole image at its own size."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxllm.layers.context import TrainingContext
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import LayerNorm
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import WeightMap
from pallas_kernels.matmul.reference import einsum

_PREFIX, _EPS = "model.visual.", 1e-6
_MOST_SCORES = 2**26  # that are held at once; a large image has billions in each layer
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_IN_LAYER = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "out": "attn.proj",
    "mlp_norm": "norm2",
    "up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
}
_IN_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
_WEIGHT_NAMES = {
    "embedding.patches": "patch_embed.proj",
    "embedding.positions": "pos_embed",
    **{f"layers.{{}}.{own}": f"blocks.{{}}.{name}" for own, name in _IN_LAYER.items()},
    **{f"merger.{own}": f"merger.{name}" for own, name in _IN_MERGER.items()},
    **{f"deepstack.{{}}.{own}": f"deepstack_merger_list.{{}}.{n}" for own, n in _IN_MERGER.items()},
}


@dataclass(frozen=True, kw_only=True)
class QwenVisionConfig:
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_layers: int
    patch_size: int  # a patch's side, in pixels
    num_frames: int  # in a patch. An image is repeated to fill them
    merge_size: int  # the side, in patches, of the square that becomes one embedding
    table_side: int  # of the square of position embeddings, which is stretched over the image
    theta: float
    # DeepStack: features after these layers are added after the decoder's first, second and so on.
    deepstack_layers: tuple[int, ...]
    token_id: int  # holds an embedding's place in a prompt

    @classmethod
    def from_hf(cls, hf: ConfigSection, has_deepstack: bool) -> Self:
        """`hf` is the whole config."""
        own = hf.section("vision_config").with_defaults(**_DEFAULTS)
        own.among("hidden_act", "gelu_pytorch_tanh", None)
        own.among("in_channels", 3, None)
        (rope := own.section("rope_parameters")).among("rope_type", "axial", "default", None)
        hidden, heads, depth = map(own.size, ("hidden_size", "num_heads", "depth"))
        if hidden % (4 * heads):
            own.check.refuse("num_heads", f"a divisor of {hidden / 4:g}", heads)
        if (side := math.isqrt(count := own.size("num_position_embeddings"))) ** 2 != count:
            own.check.refuse("num_position_embeddings", "a square", count)
        listed = own.get("deepstack_visual_indexes", [8, 16, 24]) if has_deepstack else []
        if not isinstance(listed, list) or listed != [i for i in range(depth) if i in listed]:
            own.check.refuse("deepstack_visual_indexes", "a rising list of layers", listed)
        token_id = hf.get("image_token_id", 151655 if has_deepstack else 248056)
        return cls(
            hidden_size=hidden,
            ffn_size=own.size("intermediate_size"),
            num_heads=heads,
            num_layers=depth,
            patch_size=own.size("patch_size"),
            num_frames=own.size("temporal_patch_size"),
            merge_size=own.size("spatial_merge_size"),
            table_side=side,
            theta=rope.check.positive("rope_theta", rope.get("rope_theta", 10000)),
            deepstack_layers=tuple(listed),
            token_id=hf.check.integer("image_token_id", token_id, 0),
        )

    def owns(self, tensor: str) -> bool:
        """Whether a checkpoint's tensor of this name belongs to the tower."""
        return tensor.startswith(_PREFIX)

    def build(self, row_size: int, placement: Placement) -> "QwenVisionTower":
        return QwenVisionTower(self, row_size, placement)


class Patches(NamedTuple):
    """Where an image's patches lie. Those of one embedding are neighbours, and padding is last."""

    places: jax.Array | np.ndarray  # [patches, 2] each one's row and column
    grid: jax.Array | np.ndarray  # [2] how many rows and columns there are


class QwenVisionLayer(nnx.Module):
    def __init__(self, config: QwenVisionConfig, placement: Placement) -> None:
        hidden, ffn = {"hidden": config.hidden_size}, {"ffn": config.ffn_size}
        heads = {"heads": config.num_heads, "head_dim": config.hidden_size // config.num_heads}
        linear, self.theta = partial(Linear, bias=True, placement=placement), config.theta
        self.attention_norm = LayerNorm(config.hidden_size, _EPS, placement)
        self.qkv, self.out = (
            linear({"qkv": 3} | heads, hidden),
            linear({"out": config.hidden_size}, hidden),
        )
        self.mlp_norm = LayerNorm(config.hidden_size, _EPS, placement)
        self.up, self.down = linear(ffn, hidden), linear(hidden, ffn)

    def __call__(self, x: jax.Array, patches: Patches) -> jax.Array:
        """`x` is `[patches, hidden]`. Every patch sees every other."""
        ctx = TrainingContext()
        qkv = ctx.linear(self.qkv, self.attention_norm(x))
        _, _, heads, size = qkv.shape
        frequencies = np.float32(self.theta ** -(np.arange(size // 4) / (size // 4)))
        angles = (jnp.asarray(patches.places)[..., None] * frequencies).reshape(len(x), -1)
        rotation = Rotation(jnp.cos(angles), jnp.sin(angles))
        q, k = jnp.unstack(rotation.apply(qkv[:, :2]).astype(x.dtype), axis=1)
        is_real = jnp.arange(len(x)) < patches.grid.prod()

        def finish(block: tuple[jax.Array, jax.Array]) -> jax.Array:
            x, q = block
            scores = einsum("qhd,khd->hqk", q, k, jnp.float32) * size**-0.5
            weights = jax.nn.softmax(scores, where=is_real).astype(x.dtype)
            x += ctx.linear(self.out, einsum("hqk,khd->qhd", weights, qkv[:, 2]).reshape(x.shape))
            return x + ctx.linear(self.down, jax.nn.gelu(ctx.linear(self.up, self.mlp_norm(x))))

        fitting = range(max(1, min(len(x), _MOST_SCORES // (heads * len(x)))), 0, -1)
        block = next(count for count in fitting if len(x) % count == 0)
        blocks = jax.tree.map(lambda y: y.reshape(-1, block, *y.shape[1:]), (x, q))
        return lax.map(finish, blocks).reshape(x.shape)


class PatchMerger(nnx.Module):
    """Maps each square of patches to one row of the decoder's width."""

    def __init__(
        self, config: QwenVisionConfig, row_size: int, norms_squares: bool, placement: Placement
    ) -> None:
        merged = config.hidden_size * config.merge_size**2
        self.norm = LayerNorm(merged if norms_squares else config.hidden_size, _EPS, placement)
        self.up = Linear({"ffn": merged}, {"merged": merged}, True, placement)
        self.down = Linear({"hidden": row_size}, {"ffn": merged}, True, placement)

    def __call__(self, x: jax.Array) -> jax.Array:
        ctx, normed = TrainingContext(), self.norm(x.reshape(-1, len(self.norm.weight[...])))
        wide = ctx.linear(self.up, normed.reshape(-1, self.up.num_inputs))
        return ctx.linear(self.down, jax.nn.gelu(wide, approximate=False))


class PatchEmbedding(nnx.Module):
    def __init__(self, config: QwenVisionConfig, placement: Placement) -> None:
        self.num_frames, self.side = config.num_frames, config.table_side
        pixels = {"pixels": 3 * config.num_frames * config.patch_size**2}
        self.patches = Linear({"hidden": config.hidden_size}, pixels, True, placement)
        self.positions = placement.param(patches=self.side**2, hidden=config.hidden_size)

    def __call__(self, pixels: jax.Array, patches: Patches) -> jax.Array:
        """`pixels` are normalised, `[patches, 3, pixels of a patch]`."""
        table = self.positions[...]
        frames = pixels.astype(table.dtype)[:, :, None].repeat(self.num_frames, axis=2)
        x = TrainingContext().linear(self.patches, frames.reshape(len(pixels), -1))
        # Bilinear interpolation, in which the image's corners get the table's.
        at = patches.places * (self.side - 1) / jnp.maximum(patches.grid - 1, 1)
        rows, columns = jnp.unstack(
            jnp.maximum(1 - abs(at[..., None] - jnp.arange(self.side)), 0), axis=1
        )
        weights = (rows[:, :, None] * columns[:, None]).reshape(len(x), -1)
        stretched = einsum("pt,th->ph", weights, table.astype(jnp.float32))
        return x + stretched.astype(x.dtype)


class QwenVisionTower(nnx.Module):
    """Its parts are compiled one by one, so that a new size of image costs one layer's time."""

    def __init__(self, config: QwenVisionConfig, row_size: int, placement: Placement) -> None:
        self.config, self.embedding = config, PatchEmbedding(config, placement)
        self.layers = nnx.List(
            [QwenVisionLayer(config, placement) for _ in range(config.num_layers)]
        )
        self.merger = PatchMerger(config, row_size, False, placement)
        self.deepstack = nnx.List(
            [PatchMerger(config, row_size, True, placement) for _ in config.deepstack_layers]
        )

    def weight_map(self) -> WeightMap:
        config = self.config
        convolution = config.hidden_size, 3, config.num_frames, config.patch_size, config.patch_size
        names = {path: _PREFIX + name for path, name in _WEIGHT_NAMES.items()}
        return WeightMap.of(self, names, {"embedding.patches.weight": convolution})
