"""Launches the GEMV and split-K kernels, with block sizes from `pallas_kernels.tuning`.

Both return `[splits, tokens, outputs]`, of the given type if there is one split and else float32.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from triton import cdiv, next_power_of_2

from pallas_kernels.launch import launch
from pallas_kernels.lora import Lora
from pallas_kernels.matmul.gemv_kernel import gemv_kernel
from pallas_kernels.matmul.operands import MatmulWeight
from pallas_kernels.matmul.triton_kernel import accumulates_fast, matmul_kernel
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

_MAX_SPLITS, _MIN_BLOCKS_PER_SPLIT = 4, 2
_CROWDED_STAGES = 3  # if there are more programs than wanted, so that more of them fit at once
_LORA_INPUTS_PER_THREAD = 16


def gemv(
    x: jax.Array, weight: MatmulWeight, dtype: DTypeLike, target: Target, lora: Lora | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """Launches the GEMV. With `lora`, the same launch computes `lora.shrink` as second result."""
    num_inputs, num_outputs, run = x.shape[1], len(weight.values), 128 // weight.bits
    blocks = block_sizes(
        "gemv", target, weight_bits=weight.bits, outputs=num_outputs, inputs=num_inputs
    )
    rows, per_warp = math.gcd(blocks["rows"], num_outputs), 32 * run
    share = min(blocks["inputs"], next_power_of_2(max(num_inputs, per_warp)))
    warps, num_splits = min(blocks["warps"], share // per_warp), cdiv(num_inputs, share)
    lora_share = 32 * warps * _LORA_INPUTS_PER_THREAD
    low_shape = (cdiv(num_inputs, lora_share), 1, lora.a.shape[2]) if lora else None
    low = jax.ShapeDtypeStruct(low_shape, jnp.float32) if low_shape else None
    absent: dict[str, Any] = {} if lora else {"low_ptr": None}
    return launch(
        gemv_kernel,
        *(x, *weight),
        *((lora.x, lora.a, lora.layer.reshape(1), lora.slot) if lora else (None,) * 4),
        target=target,
        name="gemv",
        out_type=(_parts(num_splits, x, weight, dtype), low),
        grid=(num_outputs // rows + (low.size if low else 0), num_splits),
        num_warps=warps,
        INPUTS=num_inputs,
        GROUP=weight.group_size(num_inputs),
        RUN=run,
        THREADS=32 * warps,
        PIECES=cdiv(num_inputs, num_splits * warps * per_warp),
        BLOCK_O=rows,
        USE_PTX=True,
        LORA_SLOTS=lora.a.shape[1] if lora else 0,
        LORA_ROWS=lora.a.shape[2] if lora else 0,
        LORA_SHARE=lora_share,
        **absent,
    )


def split_k(x: jax.Array, weight: MatmulWeight, dtype: DTypeLike, target: Target) -> jax.Array:
    """Returns `[splits, tokens, outputs]`. With a leading axis on `x` and on an unquantised weight,
    that is a stack of matmuls, whose results take the place of the splits."""
    (*stack, num_tokens, num_inputs), num_outputs = x.shape, weight.values.shape[-2]
    blocks = block_sizes(
        "split_k",
        target,
        weight_bits=weight.bits,
        input_bits=8 * x.itemsize,
        tokens=num_tokens,
        outputs=num_outputs,
        inputs=num_inputs,
    )
    grid = cdiv(num_tokens, blocks["tokens"]), cdiv(num_outputs, blocks["outputs"])
    wanted = blocks["programs"] * target.num_multiprocessors // math.prod(grid)
    possible = num_inputs // (_MIN_BLOCKS_PER_SPLIT * blocks["inputs"])
    num_splits, group = max(1, min(_MAX_SPLITS, wanted, possible)), weight.group_size(num_inputs)
    is_grouped = group < num_inputs or weight.bits == 4
    is_crowded = blocks["programs"] and not wanted
    out_type = _parts(num_splits, x, weight, dtype)
    if stack:
        out_type = jax.ShapeDtypeStruct((*stack, num_tokens, num_outputs), dtype)
    return launch(
        matmul_kernel,
        *(x, *weight, num_tokens),
        target=target,
        name="split_k_matmul",
        out_type=out_type,
        grid=(*grid, out_type.shape[0]),
        num_warps=blocks["warps"],
        num_stages=min(blocks["stages"], _CROWDED_STAGES) if is_crowded else blocks["stages"],
        OUTPUTS=num_outputs,
        INPUTS=num_inputs,
        GROUP=group,
        SPAN=math.gcd(group, blocks["inputs"]) if is_grouped else 0,
        PER_BYTE=2 if weight.bits == 4 else 1,
        HAS_FP8=target.has_fp8,
        USE_PTX=x.dtype != jnp.float32,
        FAST_ACCUMULATION=accumulates_fast(blocks["tokens"], target),
        IS_STACK=bool(stack),
        BLOCK_T=blocks["tokens"],
        BLOCK_O=blocks["outputs"],
        BLOCK_K=blocks["inputs"],
    )


def _parts(
    num_splits: int, x: jax.Array, weight: MatmulWeight, dtype: DTypeLike
) -> jax.ShapeDtypeStruct:
    dtype = jnp.float32 if num_splits > 1 else dtype
    return jax.ShapeDtypeStruct((num_splits, len(x), len(weight.values)), dtype)
