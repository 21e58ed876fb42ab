"""The *bank* holds the adapters that are on the devices, each in a slot.

It has an A and a B for each linear layer, stacked over the model's layers and the slots, and
sharded like that layer's weight. So each device adds its own share, and LoRA needs no collective.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import jax
import numpy as np
from flax import nnx

from jaxllm.layers.linear import Linear
from jaxllm.layers.sharding import Placement, shard_count, sharding
from jaxllm.lora.adapter import Lora
from jaxllm.models.config import ModelConfig
from jaxllm.scheduler.request import PackedLora
from jaxllm.weights.assembly import Part
from jaxllm.weights.weight_map import ModulePath, dotted
from pallas_kernels import lora as kernels

LAYER_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")

type Bank[Array] = dict[str, tuple[Array, ...]]  # A and B, by the linear's path within a layer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActiveLoras:
    """The bank during a step in which some tokens have adapters."""

    bank: Bank[jax.Array]
    slot: jax.Array  # [tokens] each one's slot in the bank, or `NO_ADAPTER`

    def name_of(self, linear: Linear, layer: nnx.Module | None) -> str | None:
        """Finds a linear layer in the bank, which has those of the model's first layer."""
        paths = (path for path, node in nnx.iter_graph(layer) if node is linear)
        name = dotted(cast(ModulePath, next(paths, ())))
        if name not in self.bank:
            return None
        a, b = self.bank[name]
        inputs = linear.num_inputs // (shard_count() if linear.is_row_parallel else 1)
        return name if (*b.shape[3:], a.shape[-1]) == (*linear.weight.shape[:-1], inputs) else None

    def operands(self, name: str, layer: jax.Array, x: jax.Array) -> kernels.Lora:
        a, b = self.bank[name]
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
        for name, (linear, parts) in adaptable_linears(config, placement).items()
    }


def pack(lora: Lora, config: ModelConfig, rank: int, placement: Placement) -> PackedLora:
    """Lays an adapter out as a bank of one slot. Missing modules and ranks are zeros."""
    shapes = bank_shapes(config, 1, rank, placement)
    bank = {name: tuple(np.zeros(s.shape, s.dtype) for s in pair) for name, pair in shapes.items()}
    places = defaultdict(list)  # several, if checkpoints fuse projections. Each gets a copy of A
    for name, (_, parts) in adaptable_linears(config, placement).items():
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
    """Returns the name of a weight's module within its layer, such as `self_attn.q_proj`."""
    return LAYER_NUMBER.split(weight, maxsplit=1)[-1].removesuffix(".weight").removeprefix(".")


@lru_cache
def adaptable_linears(
    config: ModelConfig, placement: Placement
) -> dict[str, tuple[Linear, list[Part]]]:
    """Returns the first layer's linear layers, by their paths within it."""
    linears = config.first_layer(placement).weight_map().linears
    return {dotted(path[2:]): found for path, found in linears.items() if path[:2] == ("layers", 0)}
