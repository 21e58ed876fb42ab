"""The SigLIP vision encoder, for square tiles of one size."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.context import TrainingContext
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import LayerNorm
from jaxllm.layers.sharding import Placement
from jaxllm.weights.formats.json_file import ConfigSection
from pallas_kernels.matmul.reference import einsum

WEIGHT_NAMES = {
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding",
    "layers.{}.attention_norm": "encoder.layers.{}.layer_norm1",
    "layers.{}.q": "encoder.layers.{}.self_attn.q_proj",
    "layers.{}.k": "encoder.layers.{}.self_attn.k_proj",
    "layers.{}.v": "encoder.layers.{}.self_attn.v_proj",
    "layers.{}.out": "encoder.layers.{}.self_attn.out_proj",
    "layers.{}.mlp_norm": "encoder.layers.{}.layer_norm2",
    "layers.{}.up": "encoder.layers.{}.mlp.fc1",
    "layers.{}.down": "encoder.layers.{}.mlp.fc2",
    "norm": "post_layernorm",
}


@dataclass(frozen=True, kw_only=True)
class SiglipConfig:
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_layers: int
    norm_eps: float
    tile_size: int  # a tile's side, in pixels
    patch_size: int  # a patch's side, in pixels

    @classmethod
    def from_hf(cls, hf: ConfigSection, **own: Any) -> Self:
        hf.among("hidden_act", "gelu_pytorch_tanh", None)
        hf.among("num_channels", 3, None)
        hidden_size, num_heads = hf.size("hidden_size"), hf.size("num_attention_heads")
        if hidden_size % num_heads:
            hf.check.refuse("num_attention_heads", f"a divisor of {hidden_size}", num_heads)
        return cls(
            hidden_size=hidden_size,
            ffn_size=hf.size("intermediate_size"),
            num_heads=num_heads,
            num_layers=hf.size("num_hidden_layers"),
            norm_eps=hf.check.number("layer_norm_eps", hf.get("layer_norm_eps"), 0),
            tile_size=hf.size("image_size"),
            patch_size=hf.check.integer(
                "patch_size", hf.get("patch_size"), 1, hf.size("image_size")
            ),
            **own,
        )

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size


class SiglipLayer(nnx.Module):
    def __init__(self, config: SiglipConfig, placement: Placement) -> None:
        hidden, ffn = {"hidden": config.hidden_size}, {"ffn": config.ffn_size}
        heads = {"heads": config.hidden_size}
        linear = partial(Linear, bias=True, placement=placement)

        self.num_heads = config.num_heads
        self.attention_norm = LayerNorm(config.hidden_size, config.norm_eps, placement)
        self.q, self.k, self.v = (linear(heads, hidden) for _ in range(3))
        self.out = linear(hidden, heads)
        self.mlp_norm = LayerNorm(config.hidden_size, config.norm_eps, placement)
        self.up = linear(ffn, hidden)
        self.down = linear(hidden, ffn)

    def __call__(self, x: Activation, ctx: TrainingContext) -> Activation:
        """`x` is `[patches, hidden]`. Every patch sees every other."""
        normed = self.attention_norm(x)
        q, k, v = (
            linear(normed, ctx).reshape(len(x), self.num_heads, -1)
            for linear in (self.q, self.k, self.v)
        )
        scores = einsum("qhd,khd->hqk", q, k, jnp.float32) * q.shape[-1] ** -0.5
        attended = einsum("hqk,khd->qhd", jax.nn.softmax(scores).astype(v.dtype), v)
        x = x + self.out(attended.reshape(x.shape), ctx)
        activated = jax.nn.gelu(jnp.asarray(self.up(self.mlp_norm(x), ctx)), approximate=True)
        return x + self.down(activated, ctx)


class SiglipEncoder(nnx.Module):
    """A tile is never padded, so there is no mask, and patch i has position i."""

    def __init__(self, config: SiglipConfig, placement: Placement) -> None:
        hidden, pixels = config.hidden_size, {"pixels": 3 * config.patch_size**2}
        self.side, self.patch_size = config.patches_per_side, config.patch_size
        self.patches = Linear({"hidden": hidden}, pixels, True, placement)
        self.positions = placement.param(patches=self.side**2, hidden=hidden)
        self.layers = nnx.List([SiglipLayer(config, placement) for _ in range(config.num_layers)])
        self.norm = LayerNorm(hidden, config.norm_eps, placement)

    def encode(self, tile: jax.Array, ctx: TrainingContext) -> jax.Array:
        """Maps normalised pixels `[3, tile_size, tile_size]` to `[patches, hidden]`."""
        side, size, positions = self.side, self.patch_size, self.positions[...]
        # Pixels past the last whole patch are dropped, as the checkpoint's convolution drops them.
        pixels = tile[:, : side * size, : side * size].astype(positions.dtype)
        patches = pixels.reshape(3, side, size, side, size).transpose(1, 3, 0, 2, 4)
        x = self.patches(patches.reshape(side**2, -1), ctx) + positions
        for index, layer in enumerate(self.layers):
            x = ctx.run_layer(index, layer, x)
        return self.norm(x)
