"""Gated DeltaNet: a recurrent layer, which keeps a state of fixed size in place of KV.

Tensor parallelism shards the key heads, each with its group of value heads.
"""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import Linear, Projection, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.sharding import Placement
from pallas_kernels.causal_conv import Conv


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    layers: tuple[int, ...]  # which have it in place of attention
    num_key_heads: int
    group: int  # value heads for each of those
    key_size: int
    value_size: int
    conv_size: int  # tokens that the convolution sees
    is_fused_by_head: bool = False  # a checkpoint's projections, as in Qwen3-Next

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of one key head's query, key and values. The convolution covers these."""
        return self.key_size, self.key_size, self.group * self.value_size


class _GateLinear(Linear):
    """Gives each value head's beta and decay. It is tiny, and its errors would add up over time."""

    is_quantizable = False


class GatedDeltaNet(nnx.Module):
    """Maps `[..., tokens, hidden]` to the same."""

    def __init__(
        self, hidden_size: int, config: DeltaNetConfig, eps: float, placement: Placement
    ) -> None:
        self.config, heads, group = config, config.num_key_heads, config.group
        hidden, every, values = {"hidden": hidden_size}, slice(None), config.widths[2]
        gates = {"heads": heads, "beta_decay": 2, "group": group}
        if config.is_fused_by_head:
            outputs = {"heads": heads, "channels": sum(config.widths) + values}
            self.qkvz = Linear(outputs, hidden, False, placement)
            self.fused_gates = _GateLinear(gates, hidden, False, placement)
        else:
            self.qkv = _by_head(config, hidden, placement)
            self.z = Linear({"heads": heads, "channels": values}, hidden, False, placement)
            halves = tuple(
                Projection((heads, 1, group), (every, slice(i, i + 1))) for i in range(2)
            )
            self.gates = _GateLinear(gates, hidden, False, placement, halves)
        self.conv = placement.param(
            channels=heads * sum(config.widths), one=1, taps=config.conv_size
        )
        exact = replace(placement, dtype=jnp.float32)
        self.log_rate, self.step_bias = (exact.param(heads=heads * group) for _ in range(2))
        self.norm = RMSNorm(config.value_size, eps, placement)
        self.out = RowParallelLinear(heads * values, hidden_size, False, placement)

    def __call__(self, x: Activation, ctx: Context) -> Activation:
        if self.config.is_fused_by_head:
            qkv = z = self.qkvz(x, ctx)
            gates = self.fused_gates(x, ctx)
        else:
            qkv, z, gates = self.qkv(x, ctx), self.z(x, ctx), self.gates(x, ctx)
        return self.out(ctx.recurrent(self, qkv, gates, z), ctx)

    def conv_operands(self, ctx: Context) -> Conv:
        heads = self.config.num_key_heads
        return Conv(
            weight=self.conv[...],
            first_head=ctx.shard(jnp.arange(0, heads, heads // ctx.num_shards)),
            log_rate=self.log_rate[...],
            step_bias=self.step_bias[...],
            key_size=self.config.key_size,
            value_size=self.config.value_size,
            group=self.config.group,
        )


def _by_head(config: DeltaNetConfig, hidden: dict[str, int], placement: Placement) -> Linear:
    """Regroups a tensor of all queries, all keys and all values. Each head's are cut into pieces of
    one size, as LoRA's kernels need."""
    heads, size, projections, count = config.num_key_heads, math.gcd(*config.widths), [], 0
    for width in config.widths:
        place = slice(None), slice(count, count := count + width // size)
        projections.append(Projection((heads, width // size, size), place))
    outputs = {"heads": heads, "pieces": count, "channels": size}
    return Linear(outputs, hidden, False, placement, tuple(projections))
