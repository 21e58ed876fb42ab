"""Activation functions, and other element-wise steps that a step fuses with their neighbours."""

import jax

from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation, LazyArray
from pallas_kernels.epilogue import Gate, reference


def silu_and_mul(gate_up: Activation) -> Activation:
    """SwiGLU: maps `[..., 2, ffn_size]` to SiLU of the first half times the second."""
    return _gated(gate_up, "silu")


def gelu_and_mul(gate_up: Activation) -> Activation:
    """GeGLU, with GELU's tanh approximation."""
    return _gated(gate_up, "gelu_tanh")


def scaled(x: Activation, factor: float) -> Activation:
    """Multiplies by a constant, which is not rounded to the type of `x`."""
    return x.scaled(factor) if isinstance(x, LazyArray) else reference.scaled(x, factor)


def times(x: Activation, scalar: jax.Array) -> Activation:
    """Multiplies by a parameter of shape `[1]`."""
    return x.times(scalar) if isinstance(x, LazyArray) else x * scalar[0]


def finished(x: Activation, ctx: Context) -> jax.Array:
    """Computes `x` with the roundings that it has when the next layer takes it."""
    return LazyArray.of(x).evaluate(ctx.target).values


def _gated(x: Activation, gate: Gate) -> Activation:
    return x.gated(gate) if isinstance(x, LazyArray) else reference.gated(x, gate)
