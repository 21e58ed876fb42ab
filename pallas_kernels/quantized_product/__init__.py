"""Products with FP8, INT8 and INT4 weights, which stay packed in the device's memory."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import float8
from pallas_kernels.quantized_product import reference
from pallas_kernels.quantized_product.packed import RUN, Packed, pack_nibbles
from pallas_kernels.target import Target

__all__ = ["RUN", "Packed", "fp8_product", "pack_nibbles", "weight_only_product"]

_FP8_ROWS = 16  # with fewer, XLA may widen the weight rather than call cuBLAS
_MAX_KERNEL_TOKENS = 128  # for more, widening the weight once for cuBLAS is faster


def weight_only_product(x: jax.Array, weight: Packed, target: Target) -> jax.Array:
    """`[tokens, inputs]` to `[tokens, outputs]`.

    On a GPU, a group is a multiple of `RUN`, or else a whole row of 8-bit values.
    """
    is_many = len(x) > _MAX_KERNEL_TOKENS
    if not target.uses_triton or (is_many and x.dtype == jnp.float32):
        return reference.product(x, weight).astype(x.dtype)
    if is_many:
        return jnp.einsum("ti,oi->to", *reference.widened_for(x, weight, x.dtype))
    from pallas_kernels.quantized_product import triton_launch

    return triton_launch.product(x, weight, target)


def fp8_product(
    x: jax.Array, weight: Packed, input_scale: jax.Array | None, target: Target
) -> jax.Array:
    """The same with `x` rounded to FP8 too, over `input_scale` `[1]` or a scale for each token.

    No token's result depends on another's. The weight is FP8 itself, with one scale a row.
    """
    wide = x.astype(jnp.float32)
    if input_scale is None:
        scale = jnp.maximum(jnp.abs(wide).max(1, keepdims=True), 1e-20) / float8.LARGEST
    else:
        scale = input_scale[None]
    narrow = jnp.pad(float8.narrow(wide / scale), ((0, max(0, _FP8_ROWS - len(x))), (0, 0)))
    narrow = lax.optimization_barrier(narrow)  # or XLA may skip the rounding
    if not target.has_fp8:
        return (reference.product(narrow[: len(x)], weight) * scale).astype(x.dtype)
    sums = jnp.float32 if x.dtype == jnp.float32 else jnp.bfloat16  # float16 would overflow
    y = jnp.einsum("ti,oi->to", narrow, weight.values, preferred_element_type=sums)
    return (y[: len(x)].astype(jnp.float32) * scale * weight.scale.T).astype(x.dtype)
