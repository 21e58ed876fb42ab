"""Joins stored tensors into one parameter."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxllm.checkpoint.naming import Part


def assemble(
    abstract: jax.ShapeDtypeStruct, parts: list[Part], read: Callable[[str], np.ndarray]
) -> np.ndarray:
    array = np.zeros(abstract.shape, abstract.dtype)
    for part in parts:
        target, values = array[part.place], read(part.name).reshape(part.view)
        repeats = len(target) // len(values)
        for copy in range(repeats):
            target[copy::repeats] = values
    return array


def put(param: nnx.Param[Any], array: np.ndarray) -> None:
    param.set_value(jax.device_put(array, param.get_value().sharding).block_until_ready())
