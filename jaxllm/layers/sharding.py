"""Tensor parallelism: how logical axes map to the mesh. One device is the mesh of size one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels.target import Target

_TENSOR = "tensor"
_SHARDED_AXES = (
    "heads",
    "ffn",
    "vocab",
    "sharded_inputs",
    "sharded_experts",
)  # all others are replicated


@dataclass(frozen=True)
class Placement:
    """The type of a model's parameters, and the devices that hold them."""

    dtype: DTypeLike
    mesh: Mesh
    # With fewer KV heads than devices, the engine gives each device a copy of the head it needs.
    # A model that is trained holds each head once, since an optimiser would count every copy.
    repeats_kv_heads: bool = True
    seed: int = 0  # for the parameters that a user's model initialises itself

    @classmethod
    def of(cls, param: nnx.Param[Any]) -> "Placement":
        return cls(param.dtype, param.get_value().sharding.mesh)

    @property
    def target(self) -> Target:
        return Target.of(self.mesh.local_devices[0])

    def param(self, **axes: int) -> nnx.Param[Any]:
        """Returns an abstract parameter with these logical axes and sizes."""
        shape, layout = tuple(axes.values()), sharding(self.mesh, *axes)
        return nnx.Param(jax.ShapeDtypeStruct(shape, self.dtype, sharding=layout))


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (_TENSOR,))


def abstract_mesh(size: int) -> Any:
    """Stands for a `Mesh` where only shapes matter."""
    return AbstractMesh((size,), (_TENSOR,))


SHAPES_ONLY = Placement(np.float32, abstract_mesh(1))


def tensor_parallel_size(mesh: Mesh | AbstractMesh) -> int:
    return mesh.shape.get(_TENSOR, 1)


def stored_kv_heads(num_kv_heads: int, mesh: Mesh) -> int:
    """KV heads are repeated when there are fewer of them than devices."""
    return max(num_kv_heads, tensor_parallel_size(mesh))


def padded_vocab_size(size: int, mesh: Mesh) -> int:
    """Pads so that each device has an equal number of rows, which tensor cores can take."""
    return size + -size % (8 * tensor_parallel_size(mesh))


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """Returns the sharding of an array with these logical axes. With none, it is replicated."""
    spec = PartitionSpec(*(_TENSOR if axis in _SHARDED_AXES else None for axis in axes))
    return NamedSharding(mesh, spec)


def replicated(array: np.ndarray, mesh: Mesh) -> jax.Array:
    """Across processes, `device_put` would spend a collective on comparing their arrays."""
    return jax.make_array_from_callback(array.shape, sharding(mesh), lambda _: array)


def paced[T](result: T, mesh: Mesh) -> T:
    """Waits for a launch, on several CPU devices only. Use it where launches can pile up.

    Past 32 queued launches, XLA's CPU client blocks the threads that a queued collective needs.
    """
    is_simulated = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
    return jax.block_until_ready(result) if is_simulated else result


def by_compiler[M](
    function: Callable[..., jax.Array], model: M, x: jax.Array, *others: Any
) -> jax.Array:
    """Calls `function(model, x, *others)`, and leaves the sharding of all its work to XLA.

    A trainer's mesh may have explicit axes, on which every gather and matmul would otherwise have
    to name its result's sharding. The result's batch is sharded like that of `x`.
    """
    layouts = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves((x, model)))
    mesh = next((layout.mesh for layout in layouts if layout.mesh.explicit_axes), None)
    if mesh is None:
        return function(model, x, *others)
    result = NamedSharding(mesh, PartitionSpec(*jax.typeof(x).sharding.spec[:-1]))
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=result)
    return automatic(model, x, *others)


def data_axes(mesh: AbstractMesh, count: int) -> tuple[str, ...]:
    """Returns a trainer's own mesh axes, or none if `count` items do not divide among them."""
    axes = tuple(axis for axis in mesh.auto_axes if axis != _TENSOR and mesh.shape[axis] > 1)
    return () if count % math.prod(mesh.shape[axis] for axis in axes) else axes


def by_tokens[M](
    function: Callable[..., jax.Array], module: M, x: jax.Array, *others: Any
) -> jax.Array:
    """Calls `function(module, x, *others)`, with a share of the tokens for each device along a
    trainer's own mesh axes. XLA cannot split a sort or a loop over all tokens by itself."""
    mesh = jax.typeof(x).sharding.mesh
    if not (axes := data_axes(mesh, len(x))):
        return function(module, x, *others)
    tokens = PartitionSpec(axes)
    specs = PartitionSpec(), *[tokens] * (1 + len(others))
    sharded = jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=tokens, axis_names=set(axes)
    )
    return sharded(module, x, *others)


# The rest is for use within a step's `shard_map`.


def shard_count() -> int:
    return tensor_parallel_size(jax.sharding.get_abstract_mesh())


def shard_index() -> jax.Array:
    return jax.lax.axis_index(_TENSOR) if shard_count() > 1 else jax.numpy.int32(0)


def all_reduce(x: jax.Array) -> jax.Array:
    return jax.lax.psum(x, _TENSOR) if shard_count() > 1 else x


def all_gather(x: jax.Array) -> jax.Array:
    """Joins the devices' shards along the last axis."""
    return jax.lax.all_gather(x, _TENSOR, axis=x.ndim - 1, tiled=True) if shard_count() > 1 else x
