"""The *bank* holds the adapters that are on the devices, each in a slot.

It has an A and a B for each linear layer, stacked over the model's layers and the slots, and
sharded like that layer's weight. So each device adds its own share, and LoRA needs no collective.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import jax
import numpy as np

from jaxllm.layers.linear import Linear
from jaxllm.layers.sharding import Placement, sharding
from jaxllm.lora.adapter import Lora
from jaxllm.models.config import ModelConfig
from jaxllm.scheduler.request import PackedLora
from jaxllm.weights.assembly import Part
from jaxllm.weights.weight_map import ModulePath, dotted
from pallas_kernels import lora as kernels

type Bank[Array] = dict[str, tuple[Array, ...]]  # A and B, by the linear's path within a layer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActiveLoras:
    """The bank during a step in which some tokens have adapters."""

    bank: Bank[jax.Array]
    slot: jax.Array  # [tokens] each one's slot in the bank, or `NO_ADAPTER`

    def operands(self, linear: ModulePath, layer: jax.Array, x: jax.Array) -> kernels.Lora:
        a, b = self.bank[dotted(linear)]
        return kernels.Lora(x, a, b, layer, self.slot)


def bank_rank(max_rank: int) -> int:
    """Rounds a rank up to what tensor cores take: a power of two, from 16 up."""
    return max(16, 1 << (max_rank - 1).bit_length())


def bank_shapes(
    config: ModelConfig, count: int, rank: int, placement: Placement
) -> Bank[jax.ShapeDtypeStruct]:
    def stacked(shape: tuple[int, ...], axes: tuple[str, ...]) -> jax.ShapeDtypeStruct:
        layout = sharding(placement.mesh, "layers", "slots", "rank", *axes)
        full = config.num_layers, count, *shape
        return jax.ShapeDtypeStruct(full, placement.dtype, sharding=layout)

    return {
        name: (
            stacked((len(parts) * rank, linear.num_inputs), (linear.input_axis,)),
            stacked((rank, *linear.output_shape), linear.output_axes),
        )
        for name, (linear, parts) in _linears(config, placement).items()
    }


def pack(lora: Lora, config: ModelConfig, rank: int, placement: Placement) -> PackedLora:
    """Lays an adapter out as a bank of one slot. Missing modules and ranks are zeros."""
    shapes = bank_shapes(config, 1, rank, placement)
    bank = {name: tuple(np.zeros(s.shape, s.dtype) for s in pair) for name, pair in shapes.items()}
    places = defaultdict(list)  # several, if checkpoints fuse projections. Each gets a copy of A
    for name, (_, parts) in _linears(config, placement).items():
        for index, part in enumerate(parts):
            places[projection_name(part.name)].append((name, index, part))
    for (layer, projection), (a, b) in lora.factors.items():
        for name, index, part in places[projection]:
            all_a, all_b = (array[layer, 0] for array in bank[name])
            all_a[index * rank :][: len(a)] = a
            target = all_b[slice(len(a)), *part.place]
            outputs = part.rows_of(b).T.reshape(len(a), *part.view[:-1])
            target[...] = outputs.repeat(target.shape[1] // part.view[0], axis=1)  # for KV heads
    return PackedLora(lora.digest, bank)


def projection_name(weight: str) -> str:
    """Returns the last name of a weight's module, such as `q_proj`."""
    return weight.split(".")[-2]


@lru_cache
def _linears(config: ModelConfig, placement: Placement) -> dict[str, tuple[Linear, list[Part]]]:
    linears = config.first_layer(placement).weight_map().linears
    return {dotted(path[2:]): found for path, found in linears.items()}
