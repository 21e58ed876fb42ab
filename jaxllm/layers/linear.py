"""Linear layers, and how each kind is sharded under tensor parallelism.

A transformer layer needs only two all-reduces, one after each `RowParallelLinear`. The others
shard their outputs, and fuse their parts so that splitting them never crosses devices.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.lora import LoraFactors, fused_factors
from jaxllm.layers.sharding import Placement, stored_kv_heads, tensor_parallel_size
from pallas_kernels.epilogue import Fp8Quant
from pallas_kernels.lora import Lora
from pallas_kernels.matmul import MatmulInput, MatmulWeight, SplitKOutput, matmul
from pallas_kernels.matmul.reference import einsum
from pallas_kernels.target import Target


@dataclass(frozen=True)
class Projection:
    """Says where the outputs of one of a checkpoint's projections lie in a linear layer's."""

    shape: tuple[int, ...]  # of its outputs. Each entry of the first axis may be repeated to fit
    place: tuple[slice | int, ...]


class Linear(nnx.Module):
    """Computes `x @ weight.T + bias`, with a weight of `[*outputs, inputs]`.

    `outputs` and `inputs` give each axis's logical name, which decides its sharding, and its size.
    """

    is_quantizable, is_router = True, False
    input_shards = 1  # how many shards of a token's input are quantised, each with its own scale
    lora_factors: Mapping[str, LoraFactors] | None = None  # only `add_lora` sets them

    def __init__(
        self,
        outputs: dict[str, int],
        inputs: dict[str, int],
        bias: bool,
        placement: Placement,
        projections: tuple[Projection, ...] = (),
    ) -> None:
        self.output_axes, self.output_shape = tuple(outputs), tuple(outputs.values())
        [(self.input_axis, self.num_inputs)] = inputs.items()
        self.projections = projections or (Projection(self.output_shape, (slice(None),)),)
        self.weight = placement.param(**outputs, **inputs)
        self.bias = placement.param(**outputs) if bias else nnx.data(None)

    def __call__(self, x: Activation, ctx: Context) -> Activation:
        """Maps `[..., inputs]` to `[..., *outputs]`."""
        return ctx.linear(self, x)

    @property
    def is_row_parallel(self) -> bool:
        return self.input_axis == "sharded_inputs"

    @property
    def has_experts(self) -> bool:
        """Whether its first axis holds a matrix for each expert. Only `ctx.experts` runs those."""
        return self.output_axes[0] in ("experts", "sharded_experts")

    def input_quant(self, num_tokens: int, target: Target) -> Fp8Quant | None:
        """Returns how the input of `matmul` must be quantised, if at all."""
        return None

    def matmul(
        self, x: MatmulInput, dtype: DTypeLike, target: Target, lora: Lora | None = None
    ) -> SplitKOutput:
        output = matmul(self.reordered(x), self.operands, dtype, target, lora)
        if factors := self.own_lora(dtype):
            low = einsum("ti,ri->tr", x.values.astype(dtype), factors[0])
            output = replace(output, lora=einsum("tr,r...->t...", low, factors[1]))
        return replace(output, bias=None if self.bias is None else self.bias[...])

    def own_lora(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array] | None:
        """Returns the A and the scaled B of the adapter that is being trained, if there is one."""
        if self.lora_factors is None:
            return None
        return fused_factors(self.lora_factors.values(), self, dtype)

    def reordered(self, x: MatmulInput) -> MatmulInput:
        """Puts the inputs in the order of the weight's columns."""
        return x

    @property
    def operands(self) -> MatmulWeight:
        return MatmulWeight(self.weight[...])


class ReplicatedLinear(Linear):
    """Every device computes it whole. For a small layer, that costs less than an all-reduce."""

    def __init__(
        self, num_inputs: int, num_outputs: int, placement: Placement, bias: bool = False
    ) -> None:
        super().__init__({"features": num_outputs}, {"hidden": num_inputs}, bias, placement)


class QKVParallelLinear(Linear):
    """Fuses Q, K and V by KV head. Its outputs are `[kv_heads, group + 2, head_dim]`: each KV
    head's query heads, then its key, then its value. `kv_projections` can leave out the
    value, or both."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        bias: bool,
        placement: Placement,
        kv_projections: int = 2,
    ) -> None:
        heads, head_axis, input_axis = (
            stored_kv_heads(num_kv_heads, placement.mesh),
            "heads",
            "hidden",
        )
        if heads > num_kv_heads and not placement.repeats_kv_heads:
            # The heads are too few to shard, so the weight is sharded by its inputs if they divide.
            heads, head_axis = num_kv_heads, "unsharded_heads"
            if hidden_size % tensor_parallel_size(placement.mesh) == 0:
                input_axis = "sharded_inputs"
        # Each copy of a repeated KV head serves its own share of the query heads.
        group, every = num_heads // heads, slice(None)
        projections = (
            Projection((heads, group, head_dim), (every, slice(0, group))),
            Projection((num_kv_heads, 1, head_dim), (every, slice(group, group + 1))),
            Projection((num_kv_heads, 1, head_dim), (every, slice(group + 1, group + 2))),
        )[: 1 + kv_projections]
        outputs = {
            head_axis: heads,
            "queries_key_value": group + kv_projections,
            "head_dim": head_dim,
        }
        super().__init__(outputs, {input_axis: hidden_size}, bias, placement, projections)


class ColumnParallelLinear(Linear):
    """The first layer of an MLP that has no gate. Each device computes a share of its outputs."""

    def __init__(self, hidden_size: int, ffn_size: int, bias: bool, placement: Placement) -> None:
        super().__init__({"ffn": ffn_size}, {"hidden": hidden_size}, bias, placement)


class GateUpParallelLinear(Linear):
    """Fuses an MLP's gate and up projections. Its outputs are `[2, ffn_size]`."""

    def __init__(self, hidden_size: int, ffn_size: int, bias: bool, placement: Placement) -> None:
        halves = Projection((ffn_size,), (0,)), Projection((ffn_size,), (1,))
        outputs = {"gate_up": 2, "ffn": ffn_size}
        super().__init__(outputs, {"hidden": hidden_size}, bias, placement, halves)


class RowParallelLinear(Linear):
    """Takes the sharded outputs of the layer before it, and ends in an all-reduce."""

    def __init__(self, num_inputs: int, hidden_size: int, bias: bool, placement: Placement) -> None:
        super().__init__({"hidden": hidden_size}, {"sharded_inputs": num_inputs}, bias, placement)
