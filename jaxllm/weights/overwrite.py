"""`Writer`s for live weight updates. They work in small blocks, since the KV pool has taken nearly
all free memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.jax_settings import UNTUNED
from jaxllm.weights.assembly import Index, Part, share_of
from jaxllm.weights.transfer import paste, take

_BLOCK_SIZE = 2**26  # elements
_MOST_BYTES_AHEAD = 2**28


class _Block(NamedTuple):
    name: str
    device: jax.Device  # whose shard takes the values, and which holds them
    values: jax.Array
    target: Index


class _Pace:
    """Lets the host run some way ahead of the devices, since a wait costs more than a copy."""

    def __init__(self) -> None:
        self._newest: dict[jax.Device, jax.Array] = {}
        self._bytes_ahead = 0

    def queued(self, result: jax.Array, block: _Block) -> jax.Array:
        self._newest[block.device] = result
        self._bytes_ahead += block.values.nbytes
        if self._bytes_ahead >= _MOST_BYTES_AHEAD:
            jax.block_until_ready(list(self._newest.values()))
            self._bytes_ahead = 0
        return result


class Overwrite:
    """Writes in place, so a parameter keeps its address and shares nothing with the source."""

    def __init__(self) -> None:
        self._pace = _Pace()

    def __call__(
        self, param: nnx.Param[Any], parts: list[Part], read: Callable[[str], Any]
    ) -> None:
        old = param.get_value()
        shards = {shard.device: shard.data for shard in old.addressable_shards}
        for block in _blocks(old, parts, read):
            start = np.array([where.start for where in block.target], np.int32)
            shape = tuple(where.stop - where.start for where in block.target)
            pasted = paste(shards[block.device], block.values, start, shape)
            shards[block.device] = self._pace.queued(pasted, block)
        arrays = list(shards.values())
        param.set_value(jax.make_array_from_single_device_arrays(old.shape, old.sharding, arrays))


class DryRun:
    """Brings every block to where `Overwrite` would, and writes none."""

    def __init__(self) -> None:
        self._pace = _Pace()
        # For each device, how many blocks so far were not finite, after each block.
        self._counts: dict[jax.Device, list[tuple[str, jax.Array]]] = defaultdict(list)

    def __call__(
        self, param: nnx.Param[Any], parts: list[Part], read: Callable[[str], Any]
    ) -> None:
        old = param.get_value()
        for block in _blocks(old, parts, read):
            counts = self._counts[block.device]
            before = counts[-1][1] if counts else jax.device_put(np.int32(0), block.device)
            after = _count_not_finite(before, block.values, old.dtype)
            counts.append((block.name, self._pace.queued(after, block)))

    def not_finite(self) -> set[str]:
        """Waits for the devices, and names the tensors that had values that are not finite."""
        names: set[str] = set()
        for counts in self._counts.values():
            if counts[-1][1]:
                rises = np.diff(jax.device_get([count for _, count in counts]), prepend=0)
                names |= {name for (name, _), rise in zip(counts, rises, strict=True) if rise}
        return names


def are_equal(a: Any, b: Any, like: jax.Array) -> bool:
    """Compares two arrays after casting to the type of `like`, on one of its devices."""
    device, step = like.addressable_shards[0].device, max(1, _BLOCK_SIZE * len(a) // a.size)
    rows = ([slice(start, start + step)] for start in range(0, len(a), step))
    return all(_are_equal(take(a, at, device), take(b, at, device), like.dtype) for at in rows)


def _blocks(old: jax.Array, parts: list[Part], read: Callable[[str], Any]) -> Iterator[_Block]:
    """Yields each part in blocks, on the devices that need them. A block is a range of rows, and
    of a matrix also one of columns. Any other axis is cut on the device."""
    read = lru_cache(1)(read)  # neighbouring parts may be rows of one tensor
    for part in parts:
        tensor, offset = read(part.name), part.first_row or 0
        if not part.shape:  # a scalar
            for device in old.sharding.addressable_devices:
                yield _Block(part.name, device, take(tensor, (), device), ())
            continue
        rows_each = part.shape[0] // part.view[0]  # `tensor` may have rows of padding
        for device, index in old.sharding.addressable_devices_indices_map(old.shape).items():
            if not (share := share_of(part, old.shape, index or ())):
                continue
            (first, *others), target = share.source, list(share.target)
            axis = len(target) - len(share.source)
            shift = target[axis].start - first.start
            step = max(1, _BLOCK_SIZE // (rows_each * math.prod(tensor.shape[1:])))
            columns = others[-1:] if tensor.shape[1:] == old.shape[-1:] else []
            for start in range(first.start, first.stop, step):
                stop = min(start + step, first.stop)
                rows = slice(offset + start * rows_each, offset + stop * rows_each)
                values = take(tensor, [rows, *columns], device)
                if values.size > (stop - start) * math.prod(s.stop - s.start for s in others):
                    values = _cut(values, (stop - start, *part.view[1:]), (slice(None), *others))
                target[axis] = slice(start + shift, stop + shift)
                yield _Block(part.name, device, values, tuple(target))


@jax.jit(static_argnames=("view", "index"), compiler_options=UNTUNED)
def _cut(values: jax.Array, view: tuple[int, ...], index: Index) -> jax.Array:
    return values.reshape(view)[index]


@jax.jit(static_argnames="dtype", compiler_options=UNTUNED)
def _count_not_finite(count: jax.Array, values: jax.Array, dtype: np.dtype) -> jax.Array:
    return count + ~jnp.isfinite(_cast(values, dtype)).all()


@jax.jit(static_argnames="dtype", compiler_options=UNTUNED)
def _are_equal(a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.array_equal(_cast(a, dtype), _cast(b, dtype))


def _cast(values: jax.Array, dtype: np.dtype) -> jax.Array:
    return jax.lax.optimization_barrier(values.astype(dtype))  # or XLA may skip the rounding
