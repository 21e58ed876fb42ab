"""The steps between two products in `jax.numpy`. Without rounding they are differentiable."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import float8
from pallas_kernels.feed.steps import SMALLEST_PEAK, Norm, Rounding, Steps
from pallas_kernels.product import Rows, Sums


def feed(sums: Sums, steps: Steps) -> tuple[Rows, jax.Array | None]:
    x, stream = sums.total(), None
    if steps.is_gated:
        gate, up = jnp.unstack(x, axis=-2)
        x = jax.nn.silu(gate) * up
    if steps.residual is not None:
        x = stream = steps.residual + x
    if steps.norm is not None:
        x = normed(x, steps.norm)
    return Rows(x) if steps.rounding is None else _rounded(x, steps.rounding), stream


def normed(x: jax.Array, norm: Norm) -> jax.Array:
    if x.shape[:-1] == (1,):
        # On a GPU, XLA norms two rows in one kernel but a single row in two.
        with_spare_row = x * (1 - jnp.arange(2)).astype(x.dtype)[:, None]
        return lax.optimization_barrier(normed(with_spare_row, norm))[:1]
    wide = x.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    return unit.astype(x.dtype) * jnp.broadcast_to(norm.gain, x.shape)


def _rounded(x: jax.Array, rounding: Rounding) -> Rows:
    wide = x.astype(jnp.float32)
    if rounding.scale is None:
        scale = jnp.maximum(jnp.abs(wide).max(1), SMALLEST_PEAK) / float8.LARGEST
    else:
        scale = jnp.broadcast_to(rounding.scale, len(x))
    # Without the barrier XLA may skip the rounding.
    return Rows(lax.optimization_barrier(float8.narrow(wide / scale[:, None])), scale)
