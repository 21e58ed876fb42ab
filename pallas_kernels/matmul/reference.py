"""Matmuls in `jax.numpy`. A quantised weight is dequantised in memory, for one matmul at a time."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import float8
from pallas_kernels.matmul.operands import (
    FP4_VALUES,
    MatmulInput,
    MatmulWeight,
    SplitKOutput,
    run_length,
)

_TILE = 32  # rows and columns


def matmul(x: MatmulInput, weight: MatmulWeight, dtype: DTypeLike) -> SplitKOutput:
    if weight.scale is None:
        return SplitKOutput.of(dense(x.values, weight.values))
    # Without the barrier, XLA could dequantise every layer's weight at the start of the step.
    x, weight = lax.optimization_barrier((x, weight))
    if x.scale is None:
        return SplitKOutput.of(dense(x.values, dequantize(weight, x.values.shape[1], dtype)))
    y = dense(x.values.astype(dtype), weight.values.astype(dtype), jnp.float32)
    assert weight.scale is not None
    return SplitKOutput(dtype, y[None], x.scale, weight.scale[..., 0])


def matmul_to_float32(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiplies `[..., tokens, hidden]` by `[..., vocab, hidden]`, with equal leading axes."""
    num_tokens = x.shape[-2]
    if num_tokens == 1 and x.dtype != jnp.float32:
        # For a single row with a float32 result, XLA would convert the whole weight.
        x = lax.optimization_barrier(jnp.repeat(x, 8, axis=-2))
    return einsum("...th,...vh->...tv", x, weight, jnp.float32)[..., :num_tokens, :]


@jax.jit
def matmul_stack(left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA chooses a matmul's kernel by its shape, so this runs tiles of one shape in a loop."""
    (count, rows, _), columns = left.shape, right.shape[1]
    left, right = (
        jnp.pad(x, ((0, 0), (0, -x.shape[1] % _TILE), (0, 0))).reshape(count, -1, _TILE, x.shape[2])
        for x in (left, right)
    )
    grid = count, right.shape[1], left.shape[1]

    def visit(index: jax.Array, tiles: jax.Array) -> jax.Array:
        which, column, row = jnp.unravel_index(index, grid)
        a, b = left[which, row].astype(jnp.float32), right[which, column].astype(jnp.float32)
        return lax.dynamic_update_index_in_dim(tiles, einsum("ri,ci->rc", a, b), index, 0)

    tiles = jnp.zeros((math.prod(grid), _TILE, _TILE), jnp.float32)
    # Without the barrier, XLA would take a lone tile out of its loop and reshape it.
    tiles = lax.fori_loop(0, lax.optimization_barrier(jnp.int32(len(tiles))), visit, tiles)
    whole = tiles.reshape(*grid, _TILE, _TILE).transpose(0, 2, 3, 1, 4)
    return whole.reshape(count, -1, grid[1] * _TILE)[:, :rows, :columns]


def dequantize(weight: MatmulWeight, num_inputs: int, dtype: DTypeLike) -> jax.Array:
    """Returns the `[*outputs, inputs]` that a quantised weight stands for."""
    values, scale, zero = weight
    assert scale is not None
    outputs = values.shape[:-1]
    if scale.dtype == jnp.uint8:
        nibbles = jnp.stack([values & 15, values >> 4], axis=-1).reshape(*scale.shape, 8, 4)
        values = jnp.asarray(FP4_VALUES, jnp.float32)[nibbles.swapaxes(-1, -2)]  # see `pack_mxfp4`
        scale = lax.bitcast_convert_type(scale.astype(jnp.uint32) << 23, jnp.float32)
    elif weight.bits == 4:
        runs = values.reshape(*outputs, -1, 1, run_length(weight.group_size(num_inputs)) // 2)
        shifts = 4 * lax.broadcasted_iota(jnp.uint8, (1,) * (runs.ndim - 2) + (2, 1), runs.ndim - 2)
        values = runs >> shifts & 15
    elif values.dtype == jnp.uint8:
        values = float8.from_bits(values)
    groups = values.reshape(*scale.shape, -1).astype(jnp.float32)
    groups = groups if zero is None else groups - zero[..., None].astype(jnp.float32)
    return (groups * scale[..., None]).reshape(*outputs, num_inputs).astype(dtype)


def einsum(subscripts: str, a: jax.Array, b: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    """`jnp.einsum` in which float32 means float32. By default a GPU would round it to TF32."""
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=out)


def dense(x: jax.Array, weight: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    outputs = "abc"[: weight.ndim - 1]
    # Given the weight second, XLA's CPU back end transposes all of it on every call.
    return lax.platform_dependent(
        cpu=lambda: jnp.moveaxis(einsum(f"{outputs}i,ti->{outputs}t", weight, x, out), -1, 0),
        default=lambda: einsum(f"ti,{outputs}i->t{outputs}", x, weight, out),
    )
