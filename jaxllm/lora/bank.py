"""LoRA on the decoder's linear layers, with an adapter of its own for each token.

The *bank* holds all loaded adapters, with an A and a B for each of a layer's four `Linear`s.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.layers.linear import Linear
from jaxllm.layers.sharding import sharding, spec, stored_kv_heads, sum_over_devices
from jaxllm.lora.adapter import Lora
from jaxllm.models.config import ModelConfig
from jaxllm.scheduler.request import PackedLora
from pallas_kernels.lora import expand, shrink
from pallas_kernels.target import Target


class _Site(NamedTuple):
    """One `Linear`, whose output is seen as `[outer, pieces, width]`."""

    parts: tuple[str, ...]  # the modules that it fuses
    input_axis: str | None  # the logical axes that it is sharded by
    output_axes: tuple[str | None, str | None, str | None]

    def piece_parts(self, num_pieces: int) -> tuple[int, ...]:
        """Query heads are the one part that has several pieces."""
        return (0,) * (num_pieces - len(self.parts)) + tuple(range(len(self.parts)))

    @property
    def axes(self) -> tuple[tuple[str | None, ...], ...]:
        """Of A and B, which start with layers, adapters and ranks."""
        return (None, None, None, self.input_axis), (None, None, None, *self.output_axes)


_SITES = {
    "qkv": _Site(("q_proj", "k_proj", "v_proj"), None, ("heads", None, None)),
    "out": _Site(("o_proj",), "heads", (None, None, None)),
    "gate_up": _Site(("gate_proj", "up_proj"), None, (None, None, "ffn")),
    "down": _Site(("down_proj",), "ffn", (None, None, None)),
}

type Bank[Array] = dict[str, tuple[Array, ...]]


def bank_rank(max_rank: int) -> int:
    """Matrix units take powers of two from 16 up."""
    return max(16, 1 << (max_rank - 1).bit_length())


def bank_shapes(
    config: ModelConfig, count: int, rank: int, dtype: DTypeLike, mesh: Mesh
) -> Bank[jax.ShapeDtypeStruct]:
    hidden, ffn, kv_heads = config.hidden_size, config.ffn_size, stored_kv_heads(config, mesh)
    sizes = {
        "qkv": (hidden, (kv_heads, config.num_heads // kv_heads + 2, config.head_dim)),
        "out": (config.num_heads * config.head_dim, (1, 1, hidden)),
        "gate_up": (hidden, (1, 2, ffn)),
        "down": (ffn, (1, 1, hidden)),
    }
    bank = {}
    for name, site in _SITES.items():
        inputs, outputs = sizes[name]
        shapes = (len(site.parts) * rank, inputs), (rank, *outputs)
        bank[name] = tuple(
            jax.ShapeDtypeStruct(
                (config.num_layers, count, *shape), dtype, sharding=sharding(mesh, *axes)
            )
            for shape, axes in zip(shapes, site.axes, strict=True)
        )
    return bank


def pack(lora: Lora, shapes: Bank[jax.ShapeDtypeStruct]) -> PackedLora:
    """`shapes` is a bank of one adapter. Missing modules and ranks are zeros."""
    bank = {name: tuple(np.zeros(s.shape, s.dtype) for s in pair) for name, pair in shapes.items()}
    for name, site in _SITES.items():
        all_a, all_b = (array[:, 0] for array in bank[name])
        _, rank, outer, num_pieces, width = all_b.shape
        for (layer, module), (a, b) in lora.factors.items():
            if module in site.parts:
                part, piece_parts = site.parts.index(module), site.piece_parts(num_pieces)
                first, pieces = piece_parts.index(part), piece_parts.count(part)
                all_a[layer, part * rank :][: len(a)] = a
                heads = b.T.reshape(len(a), -1, pieces, width)
                repeated = heads.repeat(outer // heads.shape[1], axis=1)  # as KV heads may be
                all_b[layer, : len(a), :, first : first + pieces] = repeated
    return PackedLora(lora.digest, bank)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapters:
    bank: Bank[jax.Array]
    place: jax.Array  # [tokens] each one's adapter, or `NO_ADAPTER`
    mesh: Mesh = field(metadata={"static": True})
    target: Target = field(metadata={"static": True})

    def apply(self, name: str, linear: Linear, x: jax.Array, layer: jax.Array) -> jax.Array:
        """`linear(x)` with the updates. Each device adds its share before the layer's own sum, so
        adapters bring no collective."""
        site, (a, b), (operands, specs) = _SITES[name], self.bank[name], linear.operands()
        piece_parts = site.piece_parts(b.shape[-2])

        def on_each_device(
            x: jax.Array,
            operands: Any,
            a: jax.Array,
            b: jax.Array,
            layer: jax.Array,
            place: jax.Array,
        ) -> jax.Array:
            low = shrink(x, a, layer, place, self.target)
            y = linear.local_product(x, operands).reshape(len(x), *b.shape[3:])
            y = expand(y, low, b, layer, place, piece_parts, self.target)
            return sum_over_devices(y) if site.input_axis else y

        y = jax.shard_map(
            on_each_device,
            mesh=self.mesh,
            in_specs=(
                spec(None, site.input_axis),
                specs,
                *(spec(*axes) for axes in site.axes),
                spec(),
                spec(),
            ),
            out_specs=spec(None, *site.output_axes),
            check_vma=False,
        )(x, operands, a, b, layer, self.place)
        return linear.add_bias(y.reshape(len(x), *linear.weight.shape[:-1]))
