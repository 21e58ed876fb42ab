"""The gated norm in `jax.numpy`, which is differentiable."""

import jax
import jax.numpy as jnp

from pallas_kernels.epilogue import Norm
from pallas_kernels.epilogue.reference import rms_norm


def gated_norm(y: jax.Array, z: jax.Array, norm: Norm) -> jax.Array:
    num_tokens, heads, group, size = y.shape
    gate = z.reshape(num_tokens, heads, -1)[..., -group * size :].reshape(y.shape)
    gated = rms_norm(y, norm).astype(jnp.float32) * jax.nn.silu(gate.astype(jnp.float32))
    return gated.astype(y.dtype).reshape(num_tokens, -1)
