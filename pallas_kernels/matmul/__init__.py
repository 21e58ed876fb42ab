"""Matmuls with a model's weights. FP8, INT8 and INT4 weights stay packed in the device's memory.

`choose_kernel` decides which kernel a matmul takes.
"""

from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.lora import Lora, expand, shrink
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
    "choose_kernel",
    "matmul",
    "matmul_stack",
    "matmul_to_float32",
    "pack_nibbles",
]

# For more tokens cuBLAS is faster, even if the weight must first be dequantised in memory.
_MAX_TOKENS, _MAX_DEQUANTIZING_TOKENS, _MAX_LOGITS_TOKENS = 64, 128, 32
_MIN_FP8_TOKENS = 16  # with fewer, XLA may dequantise the weight rather than call cuBLAS
_MAX_STACK = 65535  # CUDA's limit for a grid's last axis
_LOAD_BITS = 128  # what a thread of the GEMV kernel loads at once


def choose_kernel(
    x: jax.Array, weight: MatmulWeight, dtype: DTypeLike, target: Target
) -> Literal["gemv", "split_k", "mosaic", "cublas_fp8", "xla"]:
    """Returns the kernel for `x`, `[tokens, inputs]`, in a model of this type.

    Whether `x` is FP8 was decided before, by `QuantizedLinear.input_quant`.

    "gemv": one token on Hopper, with no tensor cores (`gemv_kernel.py`).
    "split_k": a few tokens, or any number under batch invariance. It dequantises in registers
        (`triton_kernel.py`).
    "mosaic": many tokens and 16-bit weights, under batch invariance (`mosaic_kernel.py`).
    "cublas_fp8": FP8 inputs and weights, on the FP8 tensor cores.
    "xla": all else (`reference.py`). XLA dequantises the weight, and on a GPU calls cuBLAS.
    """
    num_tokens, num_inputs = x.shape
    if target.uses_triton and target.is_batch_invariant:
        from pallas_kernels.matmul import mosaic_kernel

        return "mosaic" if mosaic_kernel.suits(x, weight.values, target) else "split_k"
    if target.is_hopper and (num_tokens, x.itemsize) == (1, 2):
        is_int8 = weight.bits == 8 and weight.values.dtype == jnp.int8  # slow to convert to float32
        if not is_int8 and weight.group_size(num_inputs) * weight.bits % _LOAD_BITS == 0:
            return "gemv"
    if x.dtype != weight.values.dtype:  # only the weight is quantised
        if target.uses_triton and num_tokens <= _MAX_DEQUANTIZING_TOKENS:
            return "split_k"
    elif target.is_hopper and num_tokens <= _MAX_TOKENS and jnp.dtype(dtype) != jnp.float32:
        return "split_k"
    return "cublas_fp8" if x.itemsize == 1 and target.has_fp8 else "xla"


def matmul(
    x: MatmulInput, weight: MatmulWeight, dtype: DTypeLike, target: Target, lora: Lora | None = None
) -> SplitKOutput:
    """Multiplies `[tokens, inputs]` by `[*outputs, inputs]`, in a model of this type.

    FP8 inputs need a weight that is FP8 itself, with one scale a row. On a GPU, a group is a
    multiple of `RUN`, or else a whole row of 8-bit values.
    """
    dtype, outputs = jnp.dtype(dtype), weight.values.shape[:-1]
    low = None  # LoRA's low-rank product of the input and A
    kernel = choose_kernel(x.values, weight, dtype, target)
    if target.compute_capability:  # the trainer's weights keep their axes, which XLA shards by
        weight = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), weight)
    if kernel == "xla":
        output = reference.matmul(x, weight, dtype)
    elif kernel == "cublas_fp8":
        output = _cublas_fp8(x, weight, dtype)
    else:  # FP8's sums still lack a scale, and could overflow in float16
        sums = dtype if x.scale is None else jnp.bfloat16
        parts, low = _launch(kernel, x.values, weight, sums, target, lora)
        output = SplitKOutput(dtype, parts, x.scale)
    output = output.with_outputs(outputs)
    if lora is None:
        return output
    return replace(output, lora=expand(shrink(lora, target) if low is None else low, lora, target))


def matmul_to_float32(x: jax.Array, weight: jax.Array, target: Target) -> SplitKOutput:
    """Multiplies `[tokens, hidden]` by `[outputs, hidden]`, and gives float32 logits."""
    are_few = x.itemsize == 2 and len(x) <= _MAX_LOGITS_TOKENS
    if not (target.is_hopper and (are_few or target.is_batch_invariant)):
        return SplitKOutput.of(reference.matmul_to_float32(x, weight))
    kernel = choose_kernel(x, plain := MatmulWeight(weight), x.dtype, target)
    parts, _ = _launch(kernel, x, plain, jnp.float32, target)
    return SplitKOutput(parts.dtype, parts)


def matmul_stack(left: jax.Array, right: jax.Array, target: Target) -> jax.Array:
    """Multiplies `[count, rows, inputs]` by `[count, columns, inputs]`, and gives float32. The bits
    of a result depend only on its own row and column."""
    if not target.uses_triton:
        return reference.matmul_stack(left, right)
    from pallas_kernels.matmul import triton_launch

    edges = list(range(_MAX_STACK, len(left), _MAX_STACK))
    pairs = zip(jnp.split(left, edges), jnp.split(right, edges), strict=True)
    return jnp.concatenate(
        [triton_launch.split_k(a, MatmulWeight(b), jnp.float32, target) for a, b in pairs]
    )


def _launch(
    kernel: str,
    x: jax.Array,
    weight: MatmulWeight,
    dtype: DTypeLike,
    target: Target,
    lora: Lora | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Runs one of our own kernels. Returns its splits, and `shrink(lora)` if it computed that."""
    if kernel == "mosaic":
        from pallas_kernels.matmul import mosaic_kernel

        return mosaic_kernel.matmul(x, weight.values, dtype, target)[None], None
    from pallas_kernels.matmul import triton_launch

    if kernel == "gemv":
        return triton_launch.gemv(x, weight, dtype, target, lora)
    return triton_launch.split_k(x, weight, dtype, target), None


def _cublas_fp8(x: MatmulInput, weight: MatmulWeight, dtype: DTypeLike) -> SplitKOutput:
    assert weight.scale is not None
    num_tokens = len(x.values)
    padded = jnp.pad(x.values, ((0, max(0, _MIN_FP8_TOKENS - num_tokens)), (0, 0)))
    sums = jnp.float32 if dtype == jnp.float32 else jnp.bfloat16  # float16 would overflow
    y = jnp.einsum("ti,oi->to", padded, weight.values, preferred_element_type=sums)
    return SplitKOutput(dtype, y[None, :num_tokens], x.scale, weight.scale[:, 0])
