"""The experts in `jax.numpy`, with derivatives: the path for CPUs and trainers, and the oracle.

Each loop visits only the tiles in use, so the cost follows top-k and not the number of experts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.epilogue.reference import gated
from pallas_kernels.experts.operands import ExpertMatmul, Finish, Glu, most_tiles
from pallas_kernels.matmul import MatmulWeight
from pallas_kernels.matmul.reference import dense, dequantize, einsum
from pallas_kernels.target import Target

_SMALLEST_TILE, _LARGEST_TILE = 4, 256


class Tiles(NamedTuple):
    expert: jax.Array  # [tiles]
    num_used: jax.Array  # those come first
    pair: jax.Array  # [tiles, size]; past the last pair in an empty row


def sort(experts: jax.Array, num_experts: int, target: Target) -> tuple[Tiles, int]:
    """Returns the tiles and the number of pairs. A tile holds about an average expert's pairs."""
    size = min(max(experts.size // num_experts, _SMALLEST_TILE), _LARGEST_TILE, len(experts))
    return cut_into_tiles(experts, num_experts, size), experts.size


def cut_into_tiles(experts: jax.Array, num_experts: int, size: int) -> Tiles:
    flat = jnp.where(experts < 0, num_experts, experts).T.ravel()
    counts = jnp.zeros(num_experts, jnp.int32).at[flat].add(1, mode="drop")
    tile_counts = -(-counts // size)
    tile_ends, index = jnp.cumsum(tile_counts), jnp.arange(most_tiles(len(flat), num_experts, size))
    expert = jnp.minimum((index[:, None] >= tile_ends[None]).sum(1), num_experts - 1)
    rank = (index - (tile_ends - tile_counts)[expert])[:, None] * size + jnp.arange(size)[None]
    first = (jnp.cumsum(counts) - counts)[expert, None]
    pair = jnp.argsort(flat, stable=True).at[first + rank].get(mode="clip")
    pair = jnp.where(rank < counts[expert, None], pair, len(flat))
    return Tiles(expert, tile_ends[-1], pair)


def grouped_matmul(
    x: jax.Array, matmul: ExpertMatmul, pairs: tuple[Tiles, int], finish: Finish, target: Target
) -> jax.Array:
    (tiles, num_pairs), weight = pairs, matmul.weight
    values, scale = matmul.inputs(x, target)
    if scale is not None:
        x = (values.astype(jnp.float32) * scale[:, None]).astype(x.dtype)
    if matmul.layer is not None:
        weight = MatmulWeight(lax.collapse(weight.values, 0, 2))
        tiles = tiles._replace(expert=tiles.expert + matmul.layer * matmul.shape[0])
    source = jnp.where(tiles.pair < num_pairs, tiles.pair % len(x), len(x))
    rows = x.at[source].get(mode="fill", fill_value=0)
    y = _multiply(*_varying_alike((rows, weight, tiles)))
    y = y if matmul.bias is None else y + matmul.bias[tiles.expert, None]
    y = jnp.zeros((num_pairs, *y.shape[2:]), y.dtype).at[tiles.pair].add(y, mode="drop")
    if finish.addend is not None:
        y += finish.addend.reshape(y.shape)
    if finish.glu is not None:
        y = _activated(y, finish.glu)
    if finish.weights is not None:
        y = (y.astype(jnp.float32) * finish.weights.T.reshape(-1, 1)).astype(y.dtype)
    return y.reshape(num_pairs, -1)


def _activated(gate_up: jax.Array, glu: Glu) -> jax.Array:
    gate_up = gate_up.swapaxes(-1, -2) if glu.is_interleaved else gate_up
    if not glu.limit:
        return gated(gate_up, glu.activation)
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=-2)
    gate, up = jnp.minimum(gate, glu.limit), jnp.clip(up, -glu.limit, glu.limit)
    return ((up + 1) * gate * jax.nn.sigmoid(glu.alpha * gate)).astype(gate_up.dtype)


def _varying_alike[T](arrays: T) -> T:
    """Within a trainer's `shard_map`, makes all vary over the mesh axes that any does. JAX then
    adds up the weight's gradient over those, which it does not do for a `custom_vjp` by itself."""
    axes = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(arrays)))
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(axes - jax.typeof(x).mat.varying), to="varying"), arrays
    )


@jax.custom_vjp
def _multiply(rows: jax.Array, weight: MatmulWeight, tiles: Tiles) -> jax.Array:
    """Multiplies each tile of `[tiles, size, inputs]` by its expert. Unused tiles get zeros."""

    def visit(tile: jax.Array, y: jax.Array) -> jax.Array:
        return y.at[tile].set(dense(rows[tile], _matrix(weight, tiles.expert[tile], rows)))

    zeros = jnp.zeros_like(rows, shape=(*rows.shape[:2], *weight.values.shape[1:-1]))
    return lax.fori_loop(0, tiles.num_used, visit, zeros)


def _backward(operands: tuple[jax.Array, MatmulWeight, Tiles], dy: jax.Array) -> tuple[Any, ...]:
    """JAX cannot reverse a loop whose length is data. Reversing a `scan`, it would add up a
    gradient of all experts for each tile. A quantised weight gets no gradient."""
    rows, weight, tiles = operands
    outputs = "abc"[: dy.ndim - 2]

    def visit(tile: jax.Array, gradients: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        (d_rows, d_weight), expert = gradients, tiles.expert[tile]
        own = einsum(f"t{outputs},{outputs}i->ti", dy[tile], _matrix(weight, expert, rows))
        if d_weight is not None:
            update = einsum(f"t{outputs},ti->{outputs}i", dy[tile], rows[tile], jnp.float32)
            d_weight = d_weight.at[expert].set(d_weight[expert] + update)
        return d_rows.at[tile].set(own), d_weight

    zeros = jnp.zeros_like(weight.values, jnp.float32) if weight.scale is None else None
    d_rows, d_weight = lax.fori_loop(0, tiles.num_used, visit, (jnp.zeros_like(rows), zeros))
    if d_weight is None:
        return d_rows, None, None
    return d_rows, MatmulWeight(d_weight.astype(weight.values.dtype)), None


_multiply.defvjp(lambda *operands: (_multiply(*operands), operands), _backward)


def _matrix(weight: MatmulWeight, expert: jax.Array, rows: jax.Array) -> jax.Array:
    own = jax.tree.map(lambda array: array[expert], weight)
    return own.values if own.scale is None else dequantize(own, rows.shape[-1], rows.dtype)
