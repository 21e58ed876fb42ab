"""Moves blocks of arrays from device to device.

Between different shardings, `device_put` would join an array on the host, and a collective could
interlock with those of the engine's thread.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import SingleDeviceSharding

from jaxllm.jax_settings import UNTUNED


def take(array: Any, index: Sequence[slice], device: jax.Device) -> jax.Array:
    """Returns `array[index]` on `device`, perhaps in `array`'s buffer. Slices have no step."""
    if not isinstance(array, jax.Array):
        return jax.device_put(array[tuple(index)], device)
    wanted, nearest = _ranges(array.shape, index), dict[tuple[range, ...], jax.Array]()
    if is_all_on(array, device) and tuple(map(len, wanted)) == array.shape:
        return array
    for shard in array.addressable_shards:
        if (held := _ranges(array.shape, shard.index)) not in nearest or shard.device == device:
            nearest[held] = shard.data
    block = None
    for held, data in nearest.items():
        pairs = zip(wanted, held, strict=True)
        common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if not all(common):
            continue
        if data.sharding.memory_kind != "device":  # a trainer has offloaded it
            data = jax.device_put(data, SingleDeviceSharding(device, memory_kind="device"))
        if common != held:
            data = _cut(data, _offsets(common, held), tuple(map(len, common)))
        data = jax.device_put(data, device)
        if common == wanted:
            return data
        if block is None:
            block = jnp.zeros(tuple(map(len, wanted)), array.dtype, device=device)
        block = paste(block, data, _offsets(common, wanted), data.shape)
    assert block is not None
    return block


def is_all_on(array: jax.Array, device: jax.Device) -> bool:
    return array.sharding.device_set == {device} and array.sharding.memory_kind == "device"


@jax.jit(donate_argnums=0, static_argnames="shape", compiler_options=UNTUNED)
def paste(
    array: jax.Array, block: jax.Array, start: np.ndarray, shape: tuple[int, ...]
) -> jax.Array:
    return lax.dynamic_update_slice(array, block.astype(array.dtype).reshape(shape), list(start))


@jax.jit(static_argnames="shape", compiler_options=UNTUNED)
def _cut(array: jax.Array, start: np.ndarray, shape: tuple[int, ...]) -> jax.Array:
    return lax.dynamic_slice(array, list(start), shape)


def _ranges(shape: tuple[int, ...], index: Sequence[slice]) -> tuple[range, ...]:
    """Axes past the end of `index` are whole."""
    return tuple(range(n)[index[i]] if i < len(index) else range(n) for i, n in enumerate(shape))


def _offsets(inner: Sequence[range], outer: Sequence[range]) -> np.ndarray:
    return np.array([a.start - b.start for a, b in zip(inner, outer, strict=True)], np.int32)
