"""Presents a running program's arrays as a checkpoint's tensors. Nothing is read until asked."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.lora import factors_of
from jaxllm.layers.sharding import Placement, abstract_mesh, paced
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.models.user_model import plain_attributes
from jaxllm.quantization.linear import quantized_linears
from jaxllm.weights.assembly import Part
from jaxllm.weights.tensors import ArrayTensor, check_complete, some
from jaxllm.weights.transfer import is_all_on, take
from jaxllm.weights.weight_map import WeightMap, dotted, parameters, stored_shapes

_UPDATE = "the update"
_check = Checks(CheckpointError, f"{_UPDATE}: ")


def of_mapping(arrays: Mapping[Any, Any]) -> dict[str, ArrayTensor]:
    if isinstance(arrays, nnx.State):
        raise CheckpointError("the update is a Flax state; give nnx.merge(graphdef, state)")
    tensors = {}
    for name, given in arrays.items():
        array = checked_array(_UPDATE, _check.text("a tensor's name", name), given)
        tensors[name] = ArrayTensor(array.shape, array.dtype, partial(_in_this_process, array))
    return tensors


def of_model(model: Model) -> dict[str, ArrayTensor]:
    if quantized_linears(model):
        raise CheckpointError(
            "the update is a quantised model; give it unquantised, or as a folder"
        )
    if factors_of(model):
        raise CheckpointError(
            "the update has a LoRA adapter; give the model as a prompt's adapter, or update with "
            "merge_lora(model)"
        )
    given, tensors = checked_parameters(model, _UPDATE), {}
    for mapped in _as_loaded(model.config, model.num_shards)[0]:
        array, parts = given[dotted(mapped.path)], mapped.parts
        for name, shape in stored_shapes(parts).items():
            own = [part for part in parts if part.name == name]
            # Experts stay in their parameter's shape, since a reshaped copy of them may not fit.
            is_as_stored = mapped.separate or (len(parts) == 1 and array.ndim == len(shape))
            read = _in_this_process if is_as_stored else partial(_as_stored, own)
            tensors[name] = ArrayTensor(shape, array.dtype, partial(read, array))
    return tensors


def checked_parameters(model: Model, where: str) -> dict[str, Any]:
    """Returns the arrays by dotted path, if they and the config say all about the model."""
    given = {
        dotted(path): checked_array(where, dotted(path), param.get_value())
        for path, param in parameters(model)
    }
    as_loaded, attributes = _as_loaded(model.config, model.num_shards)
    if attributes is not None:
        found = plain_attributes(model)
        if changed := {name for name, _ in found.items() ^ attributes.items()}:
            raise CheckpointError(
                f"{type(model).__name__} has attributes that its constructor would not give it, "
                f"and jaxllm copies only parameters: {some(changed)}"
            )
    shapes = {dotted(mapped.path): mapped.param.shape for mapped in as_loaded}
    check_complete(where, given, shapes, "its config")
    return given


def is_traced(model: Model) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))


def to_host(array: Any) -> np.ndarray:
    """Copies an array to the host. This is collective if it spans processes."""
    if isinstance(array := _in_this_process(array), jax.Array):
        # An array keeps its host copy for life, so a second one over the same buffers is read.
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return np.asarray(array)


@lru_cache  # building a model, even an abstract one, would be most of a weight update
def _as_loaded(config: ModelConfig, num_shards: int) -> tuple[WeightMap, dict[str, object] | None]:
    """Returns the weight map, and the attributes of a user's model."""
    model = config.build(Placement(np.float32, abstract_mesh(num_shards), repeats_kv_heads=False))
    return model.weight_map(), None if model.is_built_in() else plain_attributes(model)


def checked_array(where: str, name: str, array: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise CheckpointError(f"{where}: {name} is being traced; call the engine outside jit")
    if isinstance(array, jax.Array):
        if array.is_deleted():
            raise CheckpointError(f"{where}: {name} is deleted; a training step may donate it")
        return array
    if not hasattr(array, "__array__"):
        Checks(CheckpointError, f"{where}: ").refuse(name, "a JAX or NumPy array", array)
    try:
        return np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"{where}: {name} is not an array: {error!s:.200}") from error


def _in_this_process(array: Any) -> Any:
    """Gathers an array that spans processes. This is collective: all of them must call it."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    assert isinstance(array.sharding, NamedSharding)
    mesh = array.sharding.mesh
    assert isinstance(mesh, Mesh)
    whole = paced(jax.device_put(array, NamedSharding(mesh, PartitionSpec())), mesh)
    return whole.addressable_data(0)


def _as_stored(parts: list[Part], fused: Any) -> Any:
    """Returns the checkpoint's tensor that holds these parts of a fused parameter."""
    fused = _in_this_process(fused)
    rows = [_unfused(part, fused) for part in parts]
    if len(rows) == 1:
        return rows[0]
    return (_joined_on_device if isinstance(fused, jax.Array) else np.concatenate)(rows)


def _unfused(part: Part, fused: Any) -> Any:
    index = tuple(slice(at, at + 1) if isinstance(at, int) else at for at in part.place)
    if not isinstance(fused, jax.Array):
        return _part_of(fused, index, part.shape)
    if not is_all_on(fused, device := fused.addressable_shards[0].device):
        fused, index = take(fused, index, device), ()
    return _part_on_device(fused, index, part.shape)


def _part_of(fused: Any, index: tuple[slice, ...], shape: tuple[int, ...]) -> Any:
    return fused[index].reshape(shape)


_part_on_device = jax.jit(_part_of, static_argnums=(1, 2), compiler_options=UNTUNED)
_joined_on_device = jax.jit(jnp.concatenate, compiler_options=UNTUNED)
