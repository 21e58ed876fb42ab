"""Random weights made on the devices, for benchmarks."""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.checkpoint.weights import parameters


def randomize[M: nnx.Module](model: M, scale: float = 0.02) -> M:
    """Not zeros: a GPU draws less power on those, and runs faster than it would on a model."""

    @cache
    def maker(like: jax.ShapeDtypeStruct, mean: float) -> Callable[[np.uint32], jax.Array]:
        def make(seed: jax.Array) -> jax.Array:
            noise = jax.random.normal(jax.random.key(seed, impl="rbg"), like.shape, jnp.float32)
            return (mean + scale * noise).astype(like.dtype)

        untuned = {"xla_gpu_autotune_level": 0}  # tuning would take longer than the work
        return jax.jit(make, out_shardings=like.sharding, compiler_options=untuned)

    for seed, (path, param) in enumerate(parameters(model)):
        mean = 1.0 if any(str(name).endswith("norm") for name in path) else 0.0
        param.set_value(maker(param.get_value(), mean)(np.uint32(seed)))
    return model
