"""Rotary position embeddings."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.types.model_config import Rope
from pallas_kernels.kv_store import Rotation


def rotation_at(positions: jax.Array, rope: Rope, head_dim: int) -> Rotation:
    angles = positions[..., None].astype(jnp.float32) * _frequencies(rope, head_dim)
    rotation = Rotation(jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude)
    # Without the barrier, XLA computes the sines again inside every layer.
    return jax.lax.optimization_barrier(rotation)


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
