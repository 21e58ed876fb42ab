"""Joins stored tensors into one parameter, a device's shard at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx


class Part(NamedTuple):
    """A stored tensor, and where it goes: `parameter[place] = tensor.reshape(view)`, with each
    entry of the first axis repeated if the parameter's is longer."""

    name: str
    shape: tuple[int, ...]
    view: tuple[int, ...]
    place: tuple[slice | int, ...]
    # If a checkpoint fuses several parts into one tensor, this part is its rows from here on.
    first_row: int | None = None

    def rows_of(self, tensor: Any) -> Any:
        return tensor if self.first_row is None else tensor[self.first_row :][: self.shape[0]]


type Index = tuple[slice, ...]
# Gives a parameter the values of these parts, which the last argument reads by name.
type Writer = Callable[[nnx.Param[Any], list[Part], Callable[[str], Any]], None]


class Share(NamedTuple):
    """The slice of a part that one shard takes: `shard[target] = tensor.reshape(view)[source]`."""

    source: Index
    target: Index


def share_of(part: Part, shape: tuple[int, ...], shard: Index) -> Share | None:
    """Intersects a part with a shard, which is an index into a parameter of this shape."""
    source, target = list[slice](), list[slice]()
    place = part.place + (slice(None),) * (len(shape) - len(part.place))
    for size, where, index in zip(shape, place, shard, strict=True):
        if isinstance(where, int):  # such an axis is never sharded
            target.append(slice(where, where + 1))
            continue
        filled, held = range(size)[where], range(size)[index]
        start, stop = max(filled.start, held.start), min(filled.stop, held.stop)
        if start >= stop:
            return None
        repeats = 1 if source else len(filled) // part.view[0]  # a shard holds one copy
        first = (start - filled.start) // repeats
        source.append(slice(first, first + stop - start))
        target.append(slice(start - held.start, stop - held.start))
    return Share(tuple(source), tuple(target))


def local_rows(part: Part, like: Any) -> range:
    """Returns the stored rows that this process's shards of the parameter `like` need."""
    indices = like.sharding.addressable_devices_indices_map(like.shape).values()
    shares = (share_of(part, like.shape, index) for index in indices)
    firsts, rows_each = [s.source[0] for s in shares if s], part.shape[0] // part.view[0]
    start, stop = (
        min((s.start for s in firsts), default=0),
        max((s.stop for s in firsts), default=0),
    )
    return range(start * rows_each, stop * rows_each)


def read_each[T](parts: list[Part], read: Callable[[str], T]) -> dict[str, T]:
    """Reads each of the parts' tensors once."""
    return {name: read(name) for name in dict.fromkeys(part.name for part in parts)}


def load(param: nnx.Param[Any], parts: list[Part], read: Callable[[str], np.ndarray]) -> None:
    """Builds an abstract parameter's shards from its parts. What no part covers is zero."""
    like, tensors = param.get_value(), read_each(parts, read)
    views = [part.rows_of(tensors[part.name]).reshape(part.view) for part in parts]

    def shard(index: Any) -> np.ndarray:
        shape = like.sharding.shard_shape(like.shape)
        if len(views) == 1 and views[0].shape == shape == like.shape:  # this saves a copy
            return np.asarray(views[0], like.dtype)
        array = np.zeros(shape, like.dtype)
        for part, view in zip(parts, views, strict=True):
            if share := share_of(part, like.shape, index):
                array[share.target] = view[share.source]
        return array

    array = jax.make_array_from_callback(like.shape, like.sharding, shard)
    param.set_value(array.block_until_ready())


def put(param: nnx.Param[Any], name: str, array: np.ndarray, write: Writer = load) -> None:
    write(param, [Part(name, array.shape, array.shape, ())], lambda _: array)
