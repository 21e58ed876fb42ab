"""Random weights made on the devices, for benchmarks."""

import math
from collections.abc import Callable
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.scipy.special import ndtri

from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.stages import Stage
from jaxllm.quantization.linear import QuantizedLinear
from jaxllm.weights.weight_map import parameters
from pallas_kernels import float8

_STEPS = 3  # of a quantised value, in one standard deviation


def randomize[M: nnx.Module](model: M, scale: float = 0.02, stage: Stage | None = None) -> M:
    """Fills a model with random values. On zeros a GPU would draw less power, and run faster."""
    nodes = dict(nnx.iter_graph(model))
    for seed, (path, param) in enumerate(parameters(model)):
        if stage and not stage.holds(path, param):
            continue
        name = (
            "norm"
            if any(str(name).endswith(("norm", "scalar")) for name in path)
            else str(path[-1])
        )
        if (
            isinstance(linear := nodes[path[:-1]], QuantizedLinear)
            and linear.scheme.kind == "mxfp4"
        ):
            name = {"weight": "mxfp4", "scale": "exponent"}.get(name, name)
        elif name == "weight" and isinstance(linear, QuantizedLinear):
            name = (
                "fp8 bits"
                if param.dtype == jnp.uint8 and linear.zero is None
                else linear.scheme.kind
            )
        param.set_value(_maker(param.get_value(), name, scale)(np.uint32(seed)))
    return jax.block_until_ready(model)


@lru_cache
def _maker(like: jax.ShapeDtypeStruct, name: str, scale: float) -> Callable[[np.uint32], jax.Array]:
    def make(seed: jax.Array) -> jax.Array:
        return _values(name, _noise(seed, like.shape), scale).astype(like.dtype)

    return jax.jit(make, out_shardings=like.sharding, compiler_options=UNTUNED)


def _noise(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Hashes each index to a normal value. JAX's generators would hold several float32 copies."""

    def mixed(bits: jax.Array) -> jax.Array:
        for _ in range(2):
            bits = (bits ^ bits >> 15) * np.uint32(0x9E3779B1)
        return bits ^ bits >> 15

    bits = seed + 1
    for axis in range(len(shape)):
        bits = mixed(bits) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return ndtri(((mixed(bits) >> 9).astype(jnp.float32) + 0.5) / 2**23)


def _values(name: str, noise: jax.Array, scale: float) -> jax.Array:
    steps = jnp.round(jnp.clip(_STEPS * noise, -7, 7))
    match name:
        case "fp8":  # all its bits vary, as in a real weight
            return _STEPS * noise
        case "fp8 bits":
            return float8.to_bits(_STEPS * noise)
        case "int8":
            return steps
        case "int4":
            return 8 + steps + 16 * (8 + jnp.flip(steps, -1))
        case "scale" | "input_scale" | "zero":
            return jnp.full_like(noise, 8 if name == "zero" else scale / _STEPS)
        case "mxfp4":  # each nibble has a sign, and a magnitude of at most 4
            nibbles = jnp.minimum(jnp.abs(steps), 6) + 8 * (steps < 0)
            return nibbles + 16 * jnp.flip(nibbles, -1)
        case "exponent":
            return jnp.full_like(noise, 127 + round(math.log2(scale or 1)))
        case "order":
            return jnp.argsort(noise)
    return (name == "norm") + scale * noise
