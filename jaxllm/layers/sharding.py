"""How the model's logical axes map to the device mesh. One device is the mesh of size one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxllm.models.config import ModelConfig

_TENSOR = "tensor"
# An axis that is not listed is replicated.
_MESH_AXES = {"heads": _TENSOR, "ffn": _TENSOR, "vocab": _TENSOR, "sharded_hidden": _TENSOR}


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (_TENSOR,))


def abstract_mesh(size: int) -> Any:
    """Stands for a `Mesh` where only shapes matter."""
    return AbstractMesh((size,), (_TENSOR,))


def spec(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(_MESH_AXES.get(axis or "") for axis in axes))


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, spec(*axes))


def replicated(array: np.ndarray, mesh: Mesh) -> jax.Array:
    """Across processes, `device_put` would spend a collective on comparing their arrays."""
    return jax.make_array_from_callback(array.shape, sharding(mesh), lambda _: array)


def paced[T](result: T, mesh: Mesh) -> T:
    """For launches that can come in any number. Waits for one, on several CPU devices only.

    Past 32 queued launches, XLA's CPU client blocks the threads that a queued collective needs.
    """
    is_simulated = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
    return jax.block_until_ready(result) if is_simulated else result


def num_shards(axis: str, mesh: Mesh) -> int:
    return mesh.shape[_MESH_AXES[axis]] if axis in _MESH_AXES else 1


def sum_over_devices(x: jax.Array) -> jax.Array:
    """Within `shard_map`."""
    return jax.lax.psum(x, _TENSOR)


def on_each_device[F: Callable[..., jax.Array]](function: F, mesh: Mesh) -> F:
    """For a kernel whose arguments are whole on every device."""
    return jax.shard_map(function, mesh=mesh, in_specs=spec(), out_specs=spec(), check_vma=False)


def by_compiler[M](
    function: Callable[[M, jax.Array], jax.Array], model: M, x: jax.Array
) -> jax.Array:
    """A trainer's mesh may have explicit axes, on which every gather and product would have to
    name its result's sharding. XLA chooses those, and the result's batch is sharded like `x`'s."""
    layouts = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves((x, model)))
    mesh = next((layout.mesh for layout in layouts if layout.mesh.explicit_axes), None)
    if mesh is None:
        return function(model, x)
    result = NamedSharding(mesh, PartitionSpec(*jax.typeof(x).sharding.spec[:-1]))
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=result)(model, x)


def stored_kv_heads(config: ModelConfig, mesh: Mesh) -> int:
    """KV heads are repeated when there are fewer of them than devices."""
    return max(config.num_kv_heads, mesh.shape[_TENSOR])


def padded_vocab_size(size: int, mesh: Mesh) -> int:
    """Padded so that each device has an equal number of rows, which matrix units can take."""
    return size + -size % (8 * mesh.shape[_TENSOR])
