"""Checks that a model's biases suit an FP8 KV cache, and provides the cache's scales."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.layers.layer_kv import LayerKV, kv_owners
from jaxllm.layers.sharding import Placement
from jaxllm.weights.assembly import Writer, load, put
from jaxllm.weights.tensors import Tensor
from pallas_kernels import float8

# FP8 rounds numbers above this to steps of 2 or more, which is as large as the part of a key or
# value that depends on the token. No scale helps, since it changes both parts alike.
_LARGEST_BIAS = 16


def fp8_kv_obstacle(tensors: Mapping[str, Tensor]) -> str | None:
    """Says why an FP8 cache does not suit a decoder with these tensors, if it does not."""
    for name in sorted(tensors):  # processes that share the arrays must read them in one order
        if name.endswith(("k_proj.bias", "v_proj.bias")):
            size = np.abs(np.asarray(tensors[name].read(), np.float32)).max()
            if size > _LARGEST_BIAS:
                return (
                    f"{name} has a value of size {size:.4g}, and an FP8 KV cache has too few "
                    f"digits for a bias above {_LARGEST_BIAS}"
                )
    return None


def take_kv_scales(
    where: object, tensors: dict[str, Tensor], prefix: str, layers: tuple[LayerKV | None, ...]
) -> np.ndarray:
    """Removes the scales of keys and values from `tensors`, and returns them as `[layers, 2]`."""
    scales = np.ones((len(layers), 2), np.float32)
    for layer, half in np.ndindex(scales.shape):
        if (name := f"{prefix}.layers.{layer}.self_attn.{'kv'[half]}_scale") in tensors:
            values = tensors.pop(name).read()
            scales[layer, half] = values.item() if values.size == 1 else 0
            if not 0 < scales[layer, half] < np.inf:
                raise CheckpointError(f"{where}: {name} is not one positive number")
    return scales[kv_owners(layers)]


def add_kv_scales(layers: Any, placement: Placement) -> None:
    """Gives each layer an abstract `kv_scale`, which the step's context looks for."""
    for layer in layers:
        layer.kv_scale = placement.param(key_value=2)


def has_kv_scales(layers: Any) -> bool:
    return hasattr(layers[0], "kv_scale")


def fill_kv_scales(layers: Any, scales: np.ndarray, write: Writer = load) -> None:
    if has_kv_scales(layers):
        for layer, own in zip(layers, scales, strict=True):
            put(layer.kv_scale, "k_scale or v_scale", own, write)


def scale_for_normed_keys(norm_weight: jax.Array, rope_amplitude: float) -> jax.Array:
    """Returns a `kv_scale` under which no key that has passed this norm and RoPE saturates.

    It is a power of two, which changes no digit. It follows the weight through every update.
    """
    bound = len(norm_weight) ** 0.5 * rope_amplitude
    largest = bound * jnp.abs(norm_weight).max().astype(jnp.float32)
    exponent = jnp.maximum(jnp.frexp(largest / float8.LARGEST)[1], 0)
    return (1 << exponent * jnp.array([1, 0])).astype(norm_weight.dtype)
