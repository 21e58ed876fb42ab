"""The epilogue in `jax.numpy`. Unless it quantises, it is differentiable."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import float8
from pallas_kernels.epilogue.operands import SMALLEST_PEAK, Epilogue, Fp8Quant, Gate, Norm
from pallas_kernels.matmul import MatmulInput, SplitKOutput


def fused_epilogue(sums: SplitKOutput, epilogue: Epilogue) -> tuple[MatmulInput, jax.Array | None]:
    x, stream = sums.total(), None
    if epilogue.gate:
        x = gated(x, epilogue.gate)
    if epilogue.post_norm is not None:
        x = rms_norm(x, epilogue.post_norm)
    if epilogue.factor != 1:
        x = scaled(x, epilogue.factor)
    if epilogue.residual is not None:
        x = stream = epilogue.residual + x
    if epilogue.stream_scale is not None:
        x = stream = x * epilogue.stream_scale[0]
    if epilogue.norm is not None:
        x = rms_norm(x, epilogue.norm)
    return MatmulInput(x) if epilogue.quant is None else quantized(x, epilogue.quant), stream


def gated(x: jax.Array, activation: Gate) -> jax.Array:
    gate, up = jnp.unstack(x, axis=-2)
    if activation == "silu":
        return jax.nn.silu(gate) * up
    return jax.nn.gelu(gate.astype(jnp.float32), approximate=True).astype(x.dtype) * up


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """Multiplies in float32, since `x * factor` would round the factor to the type of `x`."""
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


def rms_norm(x: jax.Array, norm: Norm) -> jax.Array:
    if x.shape[:-1] == (1,):
        # On a GPU, XLA norms two rows in one kernel but a single row in two.
        with_spare_row = x * (1 - jnp.arange(2)).astype(x.dtype)[:, None]
        return lax.optimization_barrier(rms_norm(with_spare_row, norm))[:1]
    wide = x.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    if norm.adds_one:
        return (unit * (1 + jnp.broadcast_to(norm.gain, x.shape).astype(wide.dtype))).astype(
            x.dtype
        )
    return unit.astype(x.dtype) * jnp.broadcast_to(norm.gain, x.shape)


def quantized(x: jax.Array, quant: Fp8Quant) -> MatmulInput:
    wide = x.astype(jnp.float32)
    if quant.scale is None:
        scale = jnp.maximum(jnp.abs(wide).max(1), SMALLEST_PEAK) / float8.LARGEST
    else:
        scale = jnp.broadcast_to(quant.scale, len(x))
    # Without the barrier XLA may skip the rounding.
    return MatmulInput(lax.optimization_barrier(float8.quantize(wide / scale[:, None])), scale)
