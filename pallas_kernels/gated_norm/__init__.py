"""What follows Gated DeltaNet's recurrence: an RMS norm of each head, times SiLU of a gate."""

import jax
import jax.numpy as jnp

from pallas_kernels.epilogue import Norm
from pallas_kernels.gated_norm import reference
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.target import Target


def gated_norm(
    y: jax.Array, z: SplitKOutput, norm: Norm, is_real: jax.Array, target: Target
) -> jax.Array:
    """Maps `[tokens, key heads, group, size]` to `[tokens, all of those]`.

    Each key head's outputs in `z` end with its gates. Tokens whose int32 `is_real` is 0 get zeros,
    whatever `y` holds for them.
    """
    if not target.uses_triton:
        return jnp.where(is_real[:, None] != 0, reference.gated_norm(y, z.total(), norm), 0)
    from pallas_kernels.gated_norm import triton_kernel

    return triton_kernel.gated_norm(y, z, norm, is_real, target)
