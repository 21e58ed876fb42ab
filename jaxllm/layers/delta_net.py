"""Gated DeltaNet: a recurrent layer, which keeps a state of fixed size in place of KV.

Tensor parallelism shards the key heads, each with its group of value heads.
"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import Linear, Projection, RowParallelLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.sharding import Placement
from pallas_kernels.delta_rule import DeltaInputs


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
            qkv, z = jnp.split(jnp.asarray(self.qkvz(x, ctx)), [sum(self.config.widths)], axis=-1)
            gates = self.fused_gates(x, ctx)
        else:
            qkv, z = jnp.asarray(self.qkv(x, ctx)), jnp.asarray(self.z(x, ctx))
            qkv, gates = qkv.reshape(*z.shape[:-1], -1), self.gates(x, ctx)
        y = ctx.recurrent(self, qkv, jnp.asarray(gates))
        gate = jax.nn.silu(z.astype(jnp.float32)).reshape(y.shape)
        y = (jnp.asarray(self.norm(y)).astype(jnp.float32) * gate).astype(y.dtype)
        return self.out(y.reshape(*y.shape[:-3], -1), ctx)

    def inputs(self, window: list[jax.Array], gates: jax.Array, ctx: Context) -> DeltaInputs:
        """`window` has `[tokens, key heads, channels]` for each tap, the oldest first."""
        config, heads = self.config, self.config.num_key_heads
        ends = config.key_size, 2 * config.key_size
        stored = jnp.split(self.conv[...].astype(jnp.float32), [heads * end for end in ends])
        taps = ctx.shard(jnp.hstack([part.reshape(heads, -1, len(window)) for part in stored]))
        mixed = sum(x.astype(jnp.float32) * taps[None, ..., i] for i, x in enumerate(window))
        q, k, v = jnp.split(jax.nn.silu(mixed).astype(gates.dtype), ends, axis=-1)
        beta, step = jnp.unstack(gates.astype(jnp.float32), axis=2)
        log_rate, bias = (
            p[...].reshape(1, *step.shape[1:]) for p in (self.log_rate, self.step_bias)
        )
        log_decay = -jnp.exp(log_rate) * jax.nn.softplus(step + bias)
        return DeltaInputs(q, k, v.reshape(*step.shape, -1), log_decay, jax.nn.sigmoid(beta))


def _by_head(config: DeltaNetConfig, hidden: dict[str, int], placement: Placement) -> Linear:
    """Regroups a tensor of all queries, all keys and all values. Each head's are cut into pieces of
    one size, as LoRA's kernels need."""
    heads, size, projections, count = config.num_key_heads, math.gcd(*config.widths), [], 0
    for width in config.widths:
        place = slice(None), slice(count, count := count + width // size)
        projections.append(Projection((heads, width // size, size), place))
    outputs = {"heads": heads, "pieces": count, "channels": size}
    return Linear(outputs, hidden, False, placement, tuple(projections))
