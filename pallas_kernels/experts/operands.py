"""What the experts' grouped matmuls take."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from pallas_kernels.epilogue import Epilogue, Fp8Quant, Gate, fused_epilogue
from pallas_kernels.lora import Lora
from pallas_kernels.matmul import MatmulInput, MatmulWeight, SplitKOutput
from pallas_kernels.target import Target


@dataclass(frozen=True)
class Glu:
    """The gated activation between the two matmuls."""

    activation: Gate = "silu"
    is_interleaved: bool = False  # outputs are `[width, 2]`, and not `[2, width]`
    # With a limit it is gpt-oss's: `(u + 1) * g * sigmoid(alpha * g)`, where the gate `g` is at
    # most the limit, and `u` is at most that far from zero.
    limit: float = 0.0
    alpha: float = 1.0


class ExpertMatmul(NamedTuple):
    weight: MatmulWeight  # [experts, *outputs, inputs]
    bias: jax.Array | None = None  # [experts, *outputs]
    quant: Fp8Quant | None = None  # of the inputs, each row as a whole
    # A is [layers, slots, experts, rank, inputs], and B [layers, slots, experts, *outputs, rank].
    lora: Lora | None = None
    layer: jax.Array | None = None  # if given, the weight has one more axis in front, for this

    @property
    def shape(self) -> tuple[int, ...]:
        """`[experts, *outputs]`."""
        return self.weight.values.shape[self.layer is not None : -1]

    def inputs(self, x: jax.Array, target: Target) -> MatmulInput:
        return fused_epilogue(SplitKOutput.of(x), Epilogue(quant=self.quant), target)[0]


class Finish(NamedTuple):
    """The steps after a grouped matmul and its bias, in order."""

    addend: jax.Array | None = None  # [pairs, outputs]
    glu: Glu | None = None
    weights: jax.Array | None = None  # [tokens, top_k]


def most_tiles(num_pairs: int, num_groups: int, tile_size: int) -> int:
    """Bounds the tiles of pairs that fall into this many groups."""
    return min(num_pairs, (num_pairs + num_groups * (tile_size - 1)) // tile_size)
