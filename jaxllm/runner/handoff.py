"""Sends a batch from one stage of a pipeline to the next.

Each device sends to its twin in the next stage, by a collective over both stages' devices. So it
is NCCL's send and receive on GPUs, whether or not one process has them both.
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.sharding import paced, sharding
from jaxllm.runner.executor import Executor

_STAGE = "stage"


class Link:
    """Joins a stage to the next. `executors` has those that are in this process."""

    def __init__(self, meshes: tuple[Mesh, Mesh], executors: list[Executor]) -> None:
        # The receiver has the lower device ids, and XLA wants a GPU program's in rising order.
        devices = np.stack([mesh.devices for mesh in reversed(meshes)])
        self._mesh = Mesh(devices, (_STAGE, *meshes[0].axis_names))
        self._layout = NamedSharding(self._mesh, PartitionSpec(_STAGE))
        self._executors = [each for each in executors if each.spec.mesh in meshes]
        self._send = jax.jit(
            self._program, static_argnums=1, donate_argnums=0, compiler_options=UNTUNED
        )

    def send(self, num_tokens: int) -> None:
        """Launches the copy. The receiver's buffers keep their addresses."""
        if self._executors:
            both = jax.tree.map(self._stacked, *(each.state.handoff for each in self._executors))
            both = paced(self._send(both, num_tokens), self._mesh)
            for each in self._executors:
                own = jax.tree.map(lambda array, e=each: _share_of(array, e.spec.mesh), both)
                each.state = each.state._replace(handoff=own)

    def _program(self, both: Any, num_tokens: int) -> Any:
        def shifted(rows: jax.Array) -> jax.Array:
            received = lax.ppermute(rows[:num_tokens], _STAGE, [(1, 0)])
            return lax.dynamic_update_slice_in_dim(rows, received, 0, 0)

        spec = self._layout.spec
        sharded = jax.shard_map(shifted, mesh=self._mesh, in_specs=spec, out_specs=spec)
        return jax.tree.map(sharded, both)

    def _stacked(self, *arrays: jax.Array) -> jax.Array:
        """Views the two stages' arrays as one, with no copy."""
        (num_rows, *rest), shards = arrays[0].shape, (a.addressable_shards for a in arrays)
        buffers = [shard.data for own in shards for shard in own]
        return jax.make_array_from_single_device_arrays(
            (2 * num_rows, *rest), self._layout, buffers
        )


def _share_of(both: jax.Array, mesh: Mesh) -> jax.Array:
    buffers = [shard.data for shard in both.addressable_shards if shard.device in mesh.devices]
    return jax.make_array_from_single_device_arrays(buffers[0].shape, sharding(mesh), buffers)
