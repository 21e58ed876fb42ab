"""Holds one stage's programs and state on this process's devices. Most models are one stage."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxllm.cache.recurrent import StatePool
from jaxllm.errors import EngineError
from jaxllm.layers.sharding import paced
from jaxllm.runner.allocation import allocate, leave_gap
from jaxllm.runner.host_copies import HostCopies
from jaxllm.runner.memory import bytes_per_device
from jaxllm.runner.program_keys import (
    ComputeLogits,
    Follow,
    Forward,
    Key,
    MultiStep,
    SampleAndDraft,
    Write,
    split_state,
)
from jaxllm.runner.programs import Programs
from jaxllm.runner.state import State, StepSpec, Weights, state_shapes
from jaxllm.scheduler.plan import HostLimits


class Executor:
    def __init__(
        self,
        spec: StepSpec,
        weights: Weights,
        state: State,
        step_bytes: int,
        host: HostLimits | None,
    ) -> None:
        self.spec, self.state, self.step_bytes = spec, state, step_bytes
        self.programs = Programs(spec, weights)
        self.host_copies = host and HostCopies(spec, host)
        self._has_restored_weights = False  # since it last had a pool
        # Holding these arrays keeps each gap in place.
        self._fences = [leave_gap(d, step_bytes) for d in spec.mesh.local_devices if spec.on_gpu]

    def launch(self, key: Key, *arguments: Any) -> Any:
        if isinstance(key, Forward | SampleAndDraft | MultiStep | ComputeLogits):
            arguments = self.programs.leaves_for(key), *arguments
        elif isinstance(key, Write) and self.spec.stage:  # they may lie on another stage's devices
            arguments = jax.tree.map(self._on_own_devices, arguments)
        if isinstance(key, Forward):
            self._turn_logs(1)
        elif isinstance(key, Follow):
            self._turn_logs(-(age := arguments[0]))
            arguments = arguments[1:]
        written, result = self.programs[key](*split_state(key, self.state), *arguments)
        self.state = self.state._replace(**written)
        if isinstance(key, Follow):
            self._turn_logs(age)
        if self.spec.stage or not isinstance(key, Forward | SampleAndDraft | MultiStep):
            paced((written, result), self.spec.mesh)
        return result

    def free_pool(self) -> None:
        """Frees the KV pool and any recurrent states."""
        for array in jax.tree.leaves((self.state.pool, self.state.states)):
            if not array.is_deleted():
                array.block_until_ready().delete()

    def restore_pool(self) -> None:
        shapes = list(state_shapes(self.spec)[:2])
        made = allocate(shapes, self.step_bytes, self.spec.mesh)
        if not made and self._has_restored_weights:
            made = self._allocate_before_weights(shapes)
        if not made:
            raise EngineError(
                "the engine stays asleep, since no piece of free memory holds its KV pool of "
                f"{bytes_per_device(shapes) / 2**30:.2f} GiB beside a step; delete the arrays that "
                "were made since sleep(), or make them before the engine, which then takes only "
                "what they leave"
            )
        self.state = self.state._replace(pool=made[0], states=made[1])
        self._has_restored_weights = False

    def free_weights(self) -> None:
        """Frees the parameters that an update fills. A drafter's and the constants stay."""
        self._has_restored_weights = False
        for param in self._parameters():
            if not (array := param.get_value()).is_deleted():
                array.block_until_ready().delete()

    def restore_weights(self) -> None:
        """Allocates zeros in the place of the parameters that were freed."""
        if not (freed := [param for param in self._parameters() if param.get_value().is_deleted()]):
            return
        shapes = [_shape_of(param.get_value()) for param in freed]
        if not (made := allocate(shapes, self.step_bytes, self.spec.mesh)):
            raise EngineError(
                f"free memory does not hold the {bytes_per_device(shapes) / 2**30:.2f} GiB of "
                "weights that sleep(level=2) gave up; delete arrays that were made since"
            )
        self._put_back(freed, made)

    def _put_back(self, params: list[Any], arrays: Iterable[jax.Array]) -> None:
        for param, array in zip(params, arrays, strict=True):
            param.set_value(array)
        self.programs.refresh_leaves()
        self._has_restored_weights = True

    def _allocate_before_weights(self, groups: list[Any]) -> list[Any] | None:
        """Allocates while the weights wait in host memory. Restored beside a trainer's temporary
        arrays, they may lie in the middle of the gap that the KV pool has left."""
        params = self._parameters()
        shapes = [_shape_of(param.get_value()) for param in params]
        saved = [
            [(np.array(shard.data), shard.device) for shard in param.get_value().addressable_shards]
            for param in params
        ]
        self.free_weights()
        # Zeros show that the weights still fit, and then make way for them.
        made = allocate([*groups, *shapes], self.step_bytes, self.spec.mesh) or []
        for zeros in made[len(groups) :]:
            zeros.delete()
        self._put_back(params, map(_uploaded, shapes, saved))
        return made[: len(groups)]

    def _parameters(self) -> list[Any]:
        weight_map = self.programs.weights.model.weight_map()
        return [mapped.param for mapped in weight_map.in_stage(self.spec.stage)]

    def _on_own_devices(self, array: Any) -> Any:
        if not isinstance(array, jax.Array):
            return array
        return jax.device_put(array, array.sharding.update(mesh=self.spec.mesh))  # type: ignore[attr-defined]

    def _turn_logs(self, count: int) -> None:
        """Turns the ring of the recurrent layers' logs, which has one for each batch in flight."""
        states: StatePool | None = self.state.states
        if states and self.state.other_logs:
            ring = deque([(states.log, states.conv.logged), *self.state.other_logs])
            ring.rotate(count)
            (log, logged), *others = ring
            states = states._replace(log=log, conv=states.conv._replace(logged=logged))
            self.state = self.state._replace(states=states, other_logs=others)


def _uploaded(like: jax.ShapeDtypeStruct, shards: list[tuple[np.ndarray, jax.Device]]) -> jax.Array:
    arrays = [jax.device_put(*shard).block_until_ready() for shard in shards]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, arrays)


def _shape_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
