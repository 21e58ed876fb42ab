"""`Writer`s for parameters that are in use. They work in small blocks, since the pool has taken
nearly all free memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.checkpoint.assembly import Index, share_of
from jaxllm.checkpoint.blocks import UNTUNED, paste, take
from jaxllm.checkpoint.naming import Part

_BLOCK_SIZE = 2**26  # elements


class _Block(NamedTuple):
    name: str
    values: jax.Array  # on the device whose shard takes them
    target: Index


def overwrite(param: nnx.Param[Any], parts: list[Part], read: Callable[[str], Any]) -> None:
    """In place, so that the parameter keeps its address and shares nothing with the source."""
    old = param.get_value()
    shards = {shard.device: shard.data for shard in old.addressable_shards}
    for _, values, target in _blocks(old, parts, read):
        [device] = values.devices()
        start = np.array([where.start for where in target], np.int32)
        shape = tuple(where.stop - where.start for where in target)
        shards[device] = paste(shards[device], values, start, shape).block_until_ready()
    arrays = list(shards.values())
    param.set_value(jax.make_array_from_single_device_arrays(old.shape, old.sharding, arrays))


class Rehearsal:
    """Brings every block to where `overwrite` would, and writes none."""

    def __init__(self) -> None:
        self.not_finite: set[str] = set()

    def __call__(
        self, param: nnx.Param[Any], parts: list[Part], read: Callable[[str], Any]
    ) -> None:
        old = param.get_value()
        for name, values, _ in _blocks(old, parts, read):
            if not _is_finite(values, old.dtype):
                self.not_finite.add(name)


def are_equal(a: Any, b: Any, like: jax.Array) -> bool:
    """Once both have the type of `like`, on one of whose devices they are compared."""
    device, step = like.addressable_shards[0].device, max(1, _BLOCK_SIZE * len(a) // a.size)
    rows = ([slice(start, start + step)] for start in range(0, len(a), step))
    return all(_are_equal(take(a, at, device), take(b, at, device), like.dtype) for at in rows)


def _blocks(old: jax.Array, parts: list[Part], read: Callable[[str], Any]) -> Iterator[_Block]:
    """Parameters are sharded on their view's first axis or their last, so a block is a range of
    the tensor's rows and one of its columns."""
    for part in parts:
        tensor = read(part.name)
        rows_each = len(tensor) // part.view[0]
        for device, index in old.sharding.addressable_devices_indices_map(old.shape).items():
            if not (share := share_of(part, old.shape, index or ())):
                continue
            (first, *others), target = share.source, list(share.target)
            axis = len(target) - len(share.source)
            shift = target[axis].start - first.start
            step = max(1, _BLOCK_SIZE // math.prod(s.stop - s.start for s in others))
            for start in range(first.start, first.stop, step):
                stop = min(start + step, first.stop)
                source = [slice(start * rows_each, stop * rows_each), *others[-1:]][: tensor.ndim]
                target[axis] = slice(start + shift, stop + shift)
                yield _Block(part.name, take(tensor, source, device), tuple(target))


@jax.jit(static_argnames="dtype", compiler_options=UNTUNED)
def _is_finite(values: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.isfinite(_rounded(values, dtype)).all()


@jax.jit(static_argnames="dtype", compiler_options=UNTUNED)
def _are_equal(a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.array_equal(_rounded(a, dtype), _rounded(b, dtype))


def _rounded(values: jax.Array, dtype: np.dtype) -> jax.Array:
    return jax.lax.optimization_barrier(values.astype(dtype))  # or XLA may skip the rounding
