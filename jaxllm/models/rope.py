"""Rotary position embeddings. Dimension i of a head is paired with i + head_dim / 2."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.types.model_config import Rope


class Rotation(NamedTuple):
    cos: jax.Array  # [..., head_dim / 2] float32
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, rope: Rope, head_dim: int) -> "Rotation":
        angles = positions[..., None].astype(jnp.float32) * _frequencies(rope, head_dim)
        rotation = cls(jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude)
        # Without the barrier, XLA computes the sines again inside every layer.
        return jax.lax.optimization_barrier(rotation)

    def apply(self, x: jax.Array) -> jax.Array:
        """`x` is `[..., kv_heads, any, head_dim]`."""
        cos, sin = self.cos[..., None, None, :], self.sin[..., None, None, :]
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    """Radians for each position, `[head_dim / 2]`."""
    pair = np.arange(head_dim // 2)
    base = rope.theta ** (-2 * pair / head_dim)
    if rope.kind == "llama3":
        turns = base * rope.original_length / (2 * math.pi)
        stretched = (rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)
    elif rope.kind == "yarn":
        first, last = (
            head_dim / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        stretched = (pair - first) / (last - first or 0.001)
    else:
        stretched = np.ones_like(base)
    stretched = np.clip(stretched, 0, 1)
    return (base * (1 - stretched) + base / rope.factor * stretched).astype(np.float32)
