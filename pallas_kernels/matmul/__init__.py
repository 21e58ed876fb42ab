"""Products with a model's weights. FP8, INT8 and INT4 ones stay packed in the device's memory."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.matmul import reference
from pallas_kernels.matmul.operands import (
    RUN,
    MatmulInput,
    MatmulWeight,
    SplitKOutput,
    pack_nibbles,
)
from pallas_kernels.target import Target

__all__ = [
    "RUN",
    "MatmulInput",
    "MatmulWeight",
    "SplitKOutput",
    "matmul",
    "matmul_to_float32",
    "pack_nibbles",
]

_FP8_ROWS = 16  # with fewer, XLA may widen the weight rather than call cuBLAS
# For more tokens cuBLAS is faster, even if the weight has to be widened in memory first.
_MAX_TOKENS, _MAX_DEQUANTIZING_TOKENS = 64, 128


def matmul(
    rows: MatmulInput, weight: MatmulWeight, dtype: DTypeLike, target: Target
) -> SplitKOutput:
    """`[tokens, inputs]` to `[tokens, outputs]`, in a model of this type.

    FP8 rows need a weight that is FP8 itself, with one scale a row. On a GPU, a group is a
    multiple of `RUN`, or else a whole row of 8-bit values.
    """
    (x, scale), dtype = rows, jnp.dtype(dtype)
    is_dequantized, is_float32 = x.dtype != weight.values.dtype, dtype == jnp.float32
    if is_dequantized:
        suits_kernel = target.uses_triton and len(x) <= _MAX_DEQUANTIZING_TOKENS
    else:
        suits_kernel = target.is_hopper and len(x) <= _MAX_TOKENS and not is_float32
    if suits_kernel:
        from pallas_kernels.matmul import triton_launch

        sums = jnp.bfloat16 if x.itemsize == 1 else x.dtype  # FP8's still lack a scale
        return SplitKOutput(dtype, triton_launch.matmul(x, weight, sums, target), scale)
    if scale is not None and weight.scale is not None and target.has_fp8:
        padded = jnp.pad(x, ((0, max(0, _FP8_ROWS - len(x))), (0, 0)))
        sums = jnp.float32 if is_float32 else jnp.bfloat16  # float16 would overflow
        y = jnp.einsum("ti,oi->to", padded, weight.values, preferred_element_type=sums)
        return SplitKOutput(dtype, y[None, : len(x)], scale, weight.scale[:, 0])
    if scale is None and target.uses_triton and not is_float32:
        return SplitKOutput.of(jnp.einsum("ti,oi->to", *reference.dequantize_for(x, weight, dtype)))
    return SplitKOutput(dtype, reference.matmul(x, weight)[None], scale)


def matmul_to_float32(x: jax.Array, weight: jax.Array, target: Target) -> jax.Array:
    """16-bit `[tokens, inputs]` and `[outputs, inputs]` to `[tokens, outputs]`.

    For a few tokens on Hopper.
    """
    from pallas_kernels.matmul import triton_launch

    return triton_launch.matmul(x, MatmulWeight(weight), jnp.float32, target).sum(0)
