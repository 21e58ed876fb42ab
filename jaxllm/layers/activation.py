"""Activation functions."""

from jaxllm.layers.lazy import Activation, LazyArray
from pallas_kernels.epilogue import reference


def silu_and_mul(gate_up: Activation) -> Activation:
    """SwiGLU: maps `[..., 2, ffn_size]` to SiLU of the first half times the second."""
    return gate_up.gated() if isinstance(gate_up, LazyArray) else reference.silu_and_mul(gate_up)
