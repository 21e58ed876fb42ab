"""Products with quantised weights in `jax.numpy`. The widened weight lives for one product."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import float8
from pallas_kernels.matmul.operands import MatmulWeight, run_length


def matmul(x: jax.Array, weight: MatmulWeight) -> jax.Array:
    """The result is float32."""
    x, wide = dequantize_for(x, weight, jnp.float32)
    # Given the weight second, XLA's CPU back end would transpose all of it.
    return jnp.einsum("oi,ti->ot", wide, x.astype(jnp.float32), precision=lax.Precision.HIGHEST).T


def dequantize_for(
    x: jax.Array, weight: MatmulWeight, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """`x` again, and the weight as `[outputs, inputs]`, which is not made before `x` is."""
    if weight.scale is None:
        return x, weight.values.astype(dtype)
    # Or XLA could widen every layer's weight at the start of the step.
    x, (values, scale, zero) = lax.optimization_barrier((x, weight))
    (num_outputs, num_groups), num_inputs = scale.shape, x.shape[1]
    if zero is not None:
        runs = values.reshape(num_outputs, -1, 1, run_length(num_inputs // num_groups) // 2)
        values = runs >> 4 * jnp.arange(2, dtype=jnp.uint8).reshape(1, 1, 2, 1) & 15
    elif values.dtype == jnp.uint8:
        values = float8.from_bits(values)
    wide = values.reshape(num_outputs, num_groups, -1).astype(jnp.float32)
    wide = (wide if zero is None else wide - zero[..., None].astype(jnp.float32)) * scale[..., None]
    return x, wide.reshape(num_outputs, num_inputs).astype(dtype)
