"""The *bank* holds the adapters that are on the devices, each in a slot.

Linear layers that have the same name and shape in their decoder layers form a *stack*. For each,
the bank has an A and a B, stacked over those layers and the slots, and sharded like their weights.
So each device adds its own share, and LoRA needs no collective. The experts' stacks come last,
since a bank may leave them out.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.errors import CheckpointError
from jaxllm.layers.linear import Linear
from jaxllm.layers.sharding import Placement, sharding
from jaxllm.lora.adapter import Lora
from jaxllm.models.config import ModelConfig
from jaxllm.models.multimodal import plain_name
from jaxllm.scheduler.request import PackedLora
from jaxllm.weights.assembly import Part
from jaxllm.weights.weight_map import ModulePath, dotted
from pallas_kernels import lora as kernels

LAYER_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")

type Bank[Array] = list[tuple[Array, ...]]  # each stack's A and B


class Stack(NamedTuple):
    path: str  # within a decoder layer, or within the model
    linear: Linear  # the first one
    parts: list[Part]
    layers: list[int | None]  # None if it lies outside the decoder layers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActiveLoras:
    """The bank during a step in which some tokens have adapters."""

    bank: Bank[jax.Array]
    slot: jax.Array  # [tokens] each one's slot in the bank, or `NO_ADAPTER`
    stacks: tuple[tuple[str, tuple[int | None, ...]], ...] = field(metadata={"static": True})
    # For the running layer's linear layers, by path and stack, their index within the stack.
    rows: dict[tuple[str, int], Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, bank: Bank[jax.Array], slot: jax.Array, config: ModelConfig, placement: Placement
    ) -> Self:
        held = find_stacks(config, placement)[: len(bank)]
        stacks = tuple((stack.path, tuple(stack.layers)) for stack in held)
        return cls(bank, slot, stacks).in_layer(None)

    def in_layer(self, index: int | None) -> Self:
        rows = {
            (path, stack): jnp.int32(layers.index(index))
            for stack, (path, layers) in enumerate(self.stacks)
            if index in layers
        }
        return replace(self, rows=rows)

    def operands(self, linear: Linear, owner: nnx.Module, x: jax.Array) -> kernels.Lora | None:
        """`owner` is the running layer, or else the model."""
        paths = (path for path, node in nnx.iter_graph(owner) if node is linear)
        own = dotted(cast(ModulePath, next(paths, ())))
        for (path, stack), row in self.rows.items():
            if path == own:
                a, b = self.bank[stack]
                return kernels.Lora(x, a, b, row, self.slot)
        return None


def bank_rank(max_rank: int) -> int:
    """Rounds a rank up to what tensor cores take: a power of two, from 16 up."""
    return max(16, 1 << (max_rank - 1).bit_length())


def bank_shapes(
    config: ModelConfig, count: int, rank: int, placement: Placement, with_experts: bool
) -> Bank[jax.ShapeDtypeStruct]:
    def stacked(stack: Stack, axes: dict[str, int]) -> jax.ShapeDtypeStruct:
        layout = sharding(placement.mesh, "layers", "slots", *axes)
        shape = len(stack.layers), count, *axes.values()
        return jax.ShapeDtypeStruct(shape, placement.dtype, sharding=layout)

    def factors(stack: Stack) -> tuple[jax.ShapeDtypeStruct, ...]:
        linear = stack.linear
        outputs = dict(zip(linear.output_axes, linear.output_shape, strict=True))
        inputs = {linear.input_axis: linear.num_inputs}
        if not linear.has_experts:
            a, b = {"low": len(stack.parts) * rank} | inputs, {"low": rank} | outputs
        else:  # gate and up share one A and one B, of twice the rank
            low = {"low": outputs.get("gate_up", 1) * rank}
            a, b = {linear.output_axes[0]: linear.output_shape[0]} | low | inputs, outputs | low
        return stacked(stack, a), stacked(stack, b)

    stacks = find_stacks(config, placement)
    return [factors(stack) for stack in stacks if with_experts or not stack.linear.has_experts]


def pack(
    lora: Lora, config: ModelConfig, shapes: Bank[jax.ShapeDtypeStruct], placement: Placement
) -> PackedLora:
    """Lays an adapter out as a bank of one slot. Missing modules and ranks are zeros."""
    bank = [tuple(np.zeros(s.shape, s.dtype) for s in pair) for pair in shapes]
    places = defaultdict(list)  # several, if checkpoints fuse projections. Each gets a copy of A
    for pair, stack in zip(bank, find_stacks(config, placement), strict=False):
        for (row, layer), (index, part) in product(enumerate(stack.layers), enumerate(stack.parts)):
            places[layer, projection_name(part.name)].append((pair, row, index, part))
    for key, (a, b) in lora.factors.items():
        if key not in places:
            raise CheckpointError(
                "it adapts the experts, whose adapters are so large that the engine has room for "
                "them only on request; start it with enable_expert_lora=True"
            )
        for pair, row, index, part in places[key]:
            all_a, all_b = (array[row, 0] for array in pair)
            if a.ndim > 2:
                all_a[:, : a.shape[1]], all_b[..., : a.shape[1]] = a, b
                continue
            all_a[index * len(all_b) :][: len(a)] = a
            target = all_b[slice(len(a)), *part.place]
            outputs = part.rows_of(b).T.reshape(len(a), *part.view[:-1])
            target[...] = outputs.repeat(target.shape[1] // part.view[0], axis=1)  # for KV heads
    return PackedLora(lora.digest, bank)


def projection_name(weight: str) -> str:
    """Returns the name of a weight's module within its layer, such as `self_attn.q_proj`."""
    name = LAYER_NUMBER.split(plain_name(weight), maxsplit=1)[-1]
    return name.removesuffix(".weight").removeprefix(".")


def layer_of(path: ModulePath) -> int | None:
    return int(path[1]) if path[0] == "layers" else None


def path_in_layer(path: ModulePath) -> str:
    return dotted(path if layer_of(path) is None else path[2:])


def is_adaptable(path: ModulePath, config: ModelConfig) -> bool:
    """Outside its layers, a user's model may call a linear layer in `embed` or `logits`, which get
    no adapters."""
    return layer_of(path) is not None or config.family.is_built_in()


@lru_cache
def find_stacks(config: ModelConfig, placement: Placement) -> list[Stack]:
    sample, stacks = config.build_sample(placement), dict[object, Stack]()
    for path, (linear, parts) in sample.weight_map().linears.items():
        layer = layer_of(path)
        if not is_adaptable(path, config):
            continue
        name = path_in_layer(path)
        layout = tuple((projection_name(part.name), part.view) for part in parts)
        kind = name, layout, linear.output_axes, linear.input_axis
        stands_for_all = layer is not None and len(sample.layers) == 1
        layers = stacks.setdefault(kind, Stack(name, linear, parts, [])).layers
        layers += range(config.num_layers) if stands_for_all else [layer]
    return sorted(stacks.values(), key=lambda stack: stack.linear.has_experts)
