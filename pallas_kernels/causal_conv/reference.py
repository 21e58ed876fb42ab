"""The causal convolution in `jax.numpy`. `convolve` is differentiable."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.causal_conv.operands import EPS, Conv, ConvCache
from pallas_kernels.delta_rule import NO_STATE, DeltaInputs, StatePlan
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.target import Target


def causal_conv(
    qkv: SplitKOutput,
    gates: SplitKOutput,
    conv: Conv,
    cache: ConvCache,
    layer: jax.Array,
    plan: StatePlan,
    earlier: jax.Array,
    target: Target,
) -> tuple[DeltaInputs, ConvCache]:
    x, tails = channels_of(qkv.total(), conv), cache.tails
    stored = tails[layer, plan.source[:, None], :, jnp.minimum(earlier, -1)]
    stored = jnp.where((plan.source == NO_STATE)[:, None, None, None], 0, stored)
    before = jnp.where((earlier >= 0)[..., None, None], x[earlier], stored)
    # The barrier ends all reading of the tails, so that they can be written in place.
    window = [*jnp.unstack(lax.optimization_barrier(before), axis=1), x]
    new_tails = jnp.stack(window[1:], axis=2)
    for places in plan.destinations:
        tails = tails.at[layer, cache.or_nowhere(places)].set(new_tails, mode="drop")
    logged = cache.logged.at[layer, : len(plan.paths)].set(x[: len(plan.paths)])
    return convolve(window, gates.total(), conv), ConvCache(tails, logged)


def channels_of(qkv: jax.Array, conv: Conv) -> jax.Array:
    """Returns `[tokens, key heads, channels]`."""
    return qkv.reshape(len(qkv), conv.num_heads, -1)[..., : conv.num_channels]


def convolve(window: list[jax.Array], gates: jax.Array, conv: Conv) -> DeltaInputs:
    """`window` has `[tokens, key heads, channels]` for each tap, the oldest first."""
    all_heads, ends = len(conv.weight) // conv.num_channels, (conv.key_size, 2 * conv.key_size)
    stored = jnp.split(conv.weight.astype(jnp.float32), [all_heads * end for end in ends])
    taps = jnp.hstack([part.reshape(all_heads, -1, len(window)) for part in stored])
    taps = lax.dynamic_slice_in_dim(taps, conv.first_head[0], conv.num_heads)
    mixed = sum(x.astype(jnp.float32) * taps[None, ..., i] for i, x in enumerate(window))
    q, k, v = jnp.split(jax.nn.silu(mixed), ends, axis=-1)
    q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + EPS) for x in (q, k))
    beta, step = jnp.unstack(gates.astype(jnp.float32), axis=2)
    log_rate, bias = (p.reshape(1, *step.shape[1:]) for p in (conv.log_rate, conv.step_bias))
    q, k, v = (x.astype(gates.dtype) for x in (q * conv.key_size**-0.5, k, v))
    log_decay = -jnp.exp(log_rate) * jax.nn.softplus(step + bias)
    return DeltaInputs(q, k, v.reshape(*step.shape, -1), log_decay, jax.nn.sigmoid(beta))
