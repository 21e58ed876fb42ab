"""Attention is an argument of the decoder. This is its interface, and the kind with no cache."""

import math
from dataclasses import dataclass
from typing import Protocol, Self

import jax
import jax.numpy as jnp

from jaxllm.layers.linear import einsum
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.rope_and_cache import Rotation


class Attention(Protocol):
    """A pytree, which is passed from layer to layer and may carry a cache."""

    def __call__(
        self, qkv: SplitKOutput, rotation: Rotation, layer: jax.Array, window: int | None
    ) -> tuple[jax.Array, Self]:
        """Returns `[..., tokens, kv_heads, group, head_dim]`, and the next layer's attention.

        `qkv` is `[..., tokens, kv_heads, group + 2, head_dim]`: queries, key and value.
        """
        ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CausalAttention:
    """Each token sees itself and those before it. Differentiable. Pad on the right."""

    segment: jax.Array | None = None  # [..., tokens]: numbers the texts that share a row

    def __call__(
        self, qkv: SplitKOutput, rotation: Rotation, layer: jax.Array, window: int | None
    ) -> tuple[jax.Array, Self]:
        q, k, v = jnp.split(qkv.total(), [-2, -1], axis=-2)
        q, k, v = rotation.apply(q), rotation.apply(k)[..., 0, :], v[..., 0, :]
        index = jnp.arange(q.shape[-4])
        distance = index[:, None] - index
        visible = (distance >= 0) & (distance < (window or len(index)))
        if self.segment is not None:
            is_same_text = self.segment[..., :, None] == self.segment[..., None, :]
            visible = (visible & is_same_text)[..., None, None, :, :]
        scores = einsum("...qhgd,...khd->...hgqk", q, k, jnp.float32)
        weights = jax.nn.softmax(scores / math.sqrt(q.shape[-1]), where=visible)
        return einsum("...hgqk,...khd->...qhgd", weights.astype(q.dtype), v), self
