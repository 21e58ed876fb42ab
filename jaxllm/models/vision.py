"""Idefics3's vision tower (SigLIP) and its connector: one square tile to the decoder's rows."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.models.layers import Linear, Placement, product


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
        scores = product("qhd,khd->hqk", q, k, jnp.float32) * q.shape[-1] ** -0.5
        attended = product("hqk,khd->qhd", jax.nn.softmax(scores).astype(v.dtype), v)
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
