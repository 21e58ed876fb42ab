"""Wide experts with many tokens each, such as Mixtral's in prefill, on Hopper's Mosaic GPU matmul.

That kernel cannot gather, so the tokens are copied into the order of their experts and back. The
copies pay only beside this much arithmetic.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.epilogue import Epilogue, fused_epilogue
from pallas_kernels.experts.operands import ExpertMatmul, Glu
from pallas_kernels.experts.reference import cut_into_tiles
from pallas_kernels.float8 import FP8
from pallas_kernels.matmul import MatmulInput, SplitKOutput, mosaic_kernel
from pallas_kernels.routing import Choice
from pallas_kernels.target import Target

# On an H100 the Triton kernel is faster below these. The bytes are those of a row of `down`.
_FEWEST_ROW_BYTES, _FEWEST_PAIRS_AN_EXPERT = 7168, 256


def suits(
    x: jax.Array, choice: Choice, gate_up: ExpertMatmul, glu: Glu, down: ExpertMatmul
) -> bool:
    """Whether the experts are large and busy enough, and have 16 bits or FP8 with a scale a row."""

    def is_plain(matmul: ExpertMatmul) -> bool:
        values, num_inputs = matmul.weight.values, matmul.weight.values.shape[-1]
        return (
            values.dtype == (FP8 if matmul.quant else x.dtype)
            and matmul.weight.group_size(num_inputs) == num_inputs
            and mosaic_kernel.covers(matmul.shape[-1], num_inputs, values.dtype)
            and matmul.bias is None
            and matmul.lora is None
        )

    return (
        gate_up.shape[-1] * down.weight.values.itemsize >= _FEWEST_ROW_BYTES
        and choice.experts.size >= _FEWEST_PAIRS_AN_EXPERT * down.shape[0]
        and x.itemsize == 2
        and not (glu.is_interleaved or glu.limit)
        and is_plain(gate_up)
        and is_plain(down)
    )


def run_experts(
    x: jax.Array,
    choice: Choice,
    gate_up: ExpertMatmul,
    glu: Glu,
    down: ExpertMatmul,
    target: Target,
) -> SplitKOutput:
    tiles = cut_into_tiles(choice.experts, down.shape[0], mosaic_kernel.TILE_TOKENS)
    pair = tiles.pair.ravel()  # of each sorted row

    def multiply(rows: MatmulInput, matmul: ExpertMatmul) -> SplitKOutput:
        values, scale, _ = matmul.weight
        scale = None if scale is None else scale.ravel()
        groups = mosaic_kernel.Groups(tiles.expert, tiles.num_used[None], scale)
        # FP8's sums still lack a scale, and could overflow in float16.
        dtype = x.dtype if rows.scale is None else jnp.bfloat16
        weight = values.reshape(len(values), -1, values.shape[-1])
        sums = mosaic_kernel.matmul(rows.values, weight, dtype, target, groups)
        return SplitKOutput(x.dtype, sums[None], rows.scale).with_outputs(matmul.shape[1:])

    rows = jax.tree.map(lambda array: array[pair % len(x)], gate_up.inputs(x, target))
    gate = Epilogue(gate=glu.activation, quant=down.quant)
    y = multiply(fused_epilogue(multiply(rows, gate_up), gate, target)[0], down)
    # A pair whose expert is not here keeps a place past the end, and so gets zeros.
    place = jnp.full(choice.experts.size, len(pair))
    place = place.at[pair].set(jnp.arange(len(pair)), mode="drop").reshape(-1, len(x))
    weighted = y.total().at[place].get(mode="clip") * choice.weights.T[..., None]
    weighted = jnp.where(place[..., None] < len(pair), weighted, 0)
    return SplitKOutput(x.dtype, weighted.astype(x.dtype))
