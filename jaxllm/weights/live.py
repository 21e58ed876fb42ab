"""Presents a running program's arrays as a checkpoint's tensors. Nothing is read until asked."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.linear import Placement
from jaxllm.layers.sharding import abstract_mesh, paced
from jaxllm.models.config import ModelConfig
from jaxllm.models.llama import Decoder
from jaxllm.weights.load import parameters
from jaxllm.weights.tensors import check_complete
from jaxllm.weights.transfer import is_all_on, take
from jaxllm.weights.weight_map import Part, parts_of

_check = Checks(CheckpointError, "the update: ")


class LiveTensor(NamedTuple):
    """Stands where a `StoredTensor` would."""

    shape: tuple[int, ...]
    dtype: np.dtype
    map: Callable[[], Any]  # a NumPy or a JAX array, which may have more rows


def of_mapping(arrays: Mapping[Any, Any]) -> dict[str, LiveTensor]:
    if isinstance(arrays, nnx.State):
        raise CheckpointError("the update is a Flax state; give nnx.merge(graphdef, state)")
    tensors = {}
    for name, given in arrays.items():
        array = _checked(_check.text("a tensor's name", name), given)
        tensors[name] = LiveTensor(array.shape, array.dtype, partial(_in_this_process, array))
    return tensors


def of_model(model: Decoder) -> dict[str, LiveTensor]:
    if model.config.schemes:
        raise CheckpointError(
            "the update is a quantised model; give it unquantised, or as a folder"
        )
    given = {path: _checked(_dotted(path), p.get_value()) for path, p in parameters(model)}
    by_name = {_dotted(path): array for path, array in given.items()}
    check_complete("the update", by_name, _as_loaded(model.config, model.num_shards), "its config")
    tensors = {}
    for path, array in given.items():
        parts = parts_of(path, array.shape, model.config)
        for part in parts:
            read = partial(_unfused, part) if len(parts) > 1 else _in_this_process
            tensors[part.name] = LiveTensor(part.shape, array.dtype, partial(read, array))
    return tensors


@lru_cache
def _as_loaded(config: ModelConfig, num_shards: int) -> dict[str, tuple[int, ...]]:
    model = Decoder(
        config, Placement(np.float32, abstract_mesh(num_shards), repeats_kv_heads=False)
    )
    return {_dotted(path): param.shape for path, param in parameters(model)}


def _dotted(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, path))


def _checked(name: str, array: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise CheckpointError(f"the update: {name} is being traced; call the engine outside jit")
    if isinstance(array, jax.Array):
        if array.is_deleted():
            raise CheckpointError(f"the update: {name} is deleted; a training step may donate it")
        return array
    if not hasattr(array, "__array__"):
        _check.refuse(name, "a JAX or NumPy array", array)
    try:
        return np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"the update: {name} is not an array: {error!s:.200}") from error


def _in_this_process(array: Any) -> Any:
    """For an array that spans processes, all of them must call this together."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    assert isinstance(array.sharding, NamedSharding)
    mesh = array.sharding.mesh
    assert isinstance(mesh, Mesh)
    whole = paced(jax.device_put(array, NamedSharding(mesh, PartitionSpec())), mesh)
    return whole.addressable_data(0)


def _unfused(part: Part, fused: Any) -> Any:
    fused = _in_this_process(fused)
    index = tuple(slice(at, at + 1) if isinstance(at, int) else at for at in part.place)
    if not isinstance(fused, jax.Array):
        return _part_of(fused, index, part.shape)
    if not is_all_on(fused, device := fused.addressable_shards[0].device):
        fused, index = take(fused, index, device), ()
    return _part_on_device(fused, index, part.shape)


def _part_of(fused: Any, index: tuple[slice, ...], shape: tuple[int, ...]) -> Any:
    return fused[index].reshape(shape)


_part_on_device = jax.jit(_part_of, static_argnums=(1, 2), compiler_options=UNTUNED)
