"""Normalisation layers."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.lazy import Activation, LazyArray
from jaxllm.layers.sharding import Placement
from pallas_kernels.epilogue import Norm
from pallas_kernels.epilogue.reference import rms_norm


class RMSNorm(nnx.Module):
    adds_one = False

    def __init__(self, size: int, eps: float, placement: Placement) -> None:
        self.weight = placement.param(features=size)
        self.eps = eps

    def __call__(self, x: Activation) -> Activation:
        return x.normed(self.operands) if isinstance(x, LazyArray) else rms_norm(x, self.operands)

    @property
    def operands(self) -> Norm:
        """This norm as the kernels take it."""
        return Norm(self.weight[...], self.eps, self.adds_one)


class ZeroCenteredRMSNorm(RMSNorm):
    """Multiplies by `1 + weight`."""

    adds_one = True


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float, placement: Placement) -> None:
        self.weight = placement.param(features=size)
        self.bias = placement.param(features=size)
        self.eps = eps

    def __call__(self, x: Activation) -> jax.Array:
        """Normalises `[tokens, size]`."""
        wide = x.astype(jnp.float32)
        wide -= wide.mean(axis=-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (normed * self.weight[...][None] + self.bias[...][None]).astype(x.dtype)
