"""LoRA with an adapter of its own for each token: `shrink` applies A, and `expand` then B."""

import jax

from pallas_kernels.lora import reference
from pallas_kernels.lora.reference import Lora
from pallas_kernels.target import Target

__all__ = ["Lora", "expand", "shrink"]


def shrink(lora: Lora, target: Target) -> jax.Array:
    """Multiplies each token's input by its adapter's A. A token with no adapter gets zeros.

    Returns float32 partial sums `[splits, tokens, parts * rank]`, which `expand` adds up.
    """
    if target.uses_triton:
        from pallas_kernels.lora import triton_launch

        return triton_launch.shrink(lora, target)
    return reference.shrink(lora)


def expand(low: jax.Array, lora: Lora, target: Target) -> jax.Array:
    """Multiplies the result of `shrink` by each token's B, which gives `[tokens, *outputs]`."""
    outputs = lora.b.shape[3:]
    lora = lora._replace(b=lora.b.reshape(*lora.b.shape[:3], *(1, 1, *outputs)[-3:]))
    if target.uses_triton:
        from pallas_kernels.lora import triton_launch

        return triton_launch.expand(low, lora, target).reshape(-1, *outputs)
    return reference.expand(low, lora).reshape(-1, *outputs)
