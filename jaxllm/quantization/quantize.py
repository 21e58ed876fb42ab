"""Round-to-nearest weight quantisation, which needs no calibration data."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.errors import ConfigError
from jaxllm.jax_settings import UNTUNED
from jaxllm.quantization.config import KINDS, Scheme
from jaxllm.quantization.weight import QuantizedWeight
from jaxllm.weights.transfer import take
from jaxllm.weights.weight_map import WeightMap
from pallas_kernels import float8

_INT4_GROUP = 64
_ROWS = 1024  # at a time, so that all of a model's weights share a few small programs
# Shares of a group's range to try: clipping an outlier can cost less than coarser steps.
_RANGES = np.linspace(1, 0.7, 7, dtype=np.float32)


def own_scheme(kind: str, weight_map: WeightMap) -> Scheme:
    if kind not in KINDS:
        raise ConfigError(
            f"this model is not stored as {kind}, so quantization must be one of {', '.join(KINDS)}"
        )
    if kind != "int4":
        return Scheme(kind, activations="dynamic" if kind == "fp8" else None)
    inputs = (linear.num_inputs for linear, _ in weight_map.quantizable.values())
    return Scheme(kind, math.gcd(_INT4_GROUP, *inputs))


def can_quantize(scheme: Scheme, num_inputs: int) -> bool:
    """Whether `quantize` gives weights of this scheme, which may be a published one."""
    if scheme.is_reordered or scheme.activations == "static" or scheme.kind == "mxfp4":
        return False
    if scheme.kind == "int4":
        return scheme.group_size > 0 and num_inputs % scheme.group_size == 0
    return scheme.group_size in (0, num_inputs)


def quantize(weight: Any, scheme: Scheme) -> QuantizedWeight:
    """Quantises each row on its own. A JAX array's result stays on one of its devices."""
    if isinstance(weight, jax.Array):
        whole = take(weight, (), weight.addressable_shards[0].device)
        return QuantizedWeight(*_quantize(whole, scheme))
    weight = weight.reshape(-1, weight.shape[-1])
    starts = range(0, len(weight), _ROWS)
    blocks = jax.device_get([_quantize(weight[start : start + _ROWS], scheme) for start in starts])
    values, scale, *zero = map(np.concatenate, zip(*blocks, strict=True))
    return QuantizedWeight(values, scale, zero[0] if zero else None)


@partial(jax.jit, static_argnames="scheme", compiler_options=UNTUNED)
def _quantize(weight: jax.Array, scheme: Scheme) -> tuple[jax.Array, ...]:
    if weight.ndim > 2:  # one expert at a time, since the float32 copies of all might not fit
        experts = weight.reshape(len(weight), -1, weight.shape[-1])
        arrays = jax.lax.map(partial(_quantize_matrix, scheme=scheme), experts)
        return tuple(array.reshape(-1, array.shape[-1]) for array in arrays)
    return _quantize_matrix(weight, scheme)


def _quantize_matrix(weight: jax.Array, scheme: Scheme) -> tuple[jax.Array, ...]:
    weight = weight.astype(jnp.float32)
    weight = jnp.where(jnp.isnan(weight), jnp.inf, weight)  # a CPU's `max` may skip NaN
    if scheme.kind == "int4":
        return _quantize_groups(weight.reshape(len(weight), -1, scheme.group_size))
    largest = float8.LARGEST if scheme.kind == "fp8" else 127
    scale = _nonzero(jnp.abs(weight).max(1, keepdims=True) / largest)
    scaled = weight / scale
    values = float8.quantize(scaled) if scheme.kind == "fp8" else jnp.round(scaled).astype("int8")
    return values, scale


def _quantize_groups(groups: jax.Array) -> tuple[jax.Array, ...]:
    low, high = (end(groups, -1, keepdims=True, initial=0) for end in (jnp.min, jnp.max))

    def quantized(share: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scale = _nonzero(share * (high - low) / 15)
        zero = jnp.clip(jnp.round(-share * low / scale), 0, 15)
        return jnp.clip(jnp.round(groups / scale) + zero, 0, 15), scale, zero

    def error(share: jax.Array) -> jax.Array:
        values, scale, zero = quantized(share)
        return (((values - zero) * scale - groups) ** 2).sum(-1, keepdims=True)

    shares = jnp.asarray(_RANGES)
    values, scale, zero = quantized(shares[jax.lax.map(error, shares).argmin(0)])
    flat = values.reshape(len(values), -1)
    return flat.astype(jnp.uint8), scale[..., 0], zero[..., 0].astype(jnp.uint8)


def _nonzero(scale: jax.Array) -> jax.Array:
    return jnp.where(scale == 0, 1, scale)
