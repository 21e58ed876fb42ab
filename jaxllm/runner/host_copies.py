"""Copies KV pages and recurrent states between the devices and pinned host memory.

A copy has two legs. A short program moves a block of pages between the pool and *staging* arrays,
in order with the steps. Those arrays cross to or from the host on a stream of their own.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched, takewhile, zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxllm.errors import ConfigError
from jaxllm.jax_settings import FOR_STEPS
from jaxllm.layers.sharding import paced, replicated
from jaxllm.runner.host_memory import host_memory_bytes
from jaxllm.runner.memory import bytes_per_device
from jaxllm.runner.state import State, StepSpec, state_shapes
from jaxllm.scheduler.plan import NULL_PAGE, HostCopy, HostLimits, HostMoves, HostProgress

_BLOCK_BYTES, _LARGEST_BLOCK = 2**26, 16
_PINNED = "pinned_host"

type _Page = list[jax.Array]  # its slice of each of its pool's arrays


class _Part(NamedTuple):
    """One of the arrays that hold a pool's pages."""

    array: Any
    axis: int
    length: int  # of a page, along that axis

    @property
    def page(self) -> jax.ShapeDtypeStruct:
        shape = list(self.array.shape)
        shape[self.axis] = self.length
        return jax.ShapeDtypeStruct(tuple(shape), self.array.dtype, sharding=self.array.sharding)


def _pools(state: State, page_size: int) -> list[list[_Part]]:
    paged = [
        _Part(state.pool, 1, page_size),
        _Part(state.entry_tokens, 0, page_size),
        _Part(state.entry_experts, 0, page_size),
        _Part(state.page_features, 0, 1),
    ]
    pools = [[part for part in paged if part.array is not None]]
    if states := state.states:
        pools.append([_Part(states.matrices, 1, 1), _Part(states.conv.tails, 1, 1)])
    return pools


def _page_bytes(spec: StepSpec) -> list[int]:
    pools = _pools(state_shapes(spec), spec.limits.page_size)
    return [spec.mesh.size * bytes_per_device([part.page for part in parts]) for parts in pools]


def check_host_memory(gib: float, meshes: list[Mesh]) -> None:
    local = sum(len(mesh.local_devices) for mesh in meshes) / sum(mesh.size for mesh in meshes)
    needed, most = gib * local, host_memory_bytes() / 2**30
    if needed > most / 2:  # XLA pins ever larger regions, and so may take more than is asked for
        raise ConfigError(
            f"kv_offloading_size={gib:g} needs {needed:.1f} GiB on this machine, "
            f"over half of its {most:.1f}"
        )


def host_limits(stages: list[StepSpec], gib: float, num_replicas: int) -> HostLimits:
    """Sizes one replica's share of the tier. Every device counts, also for what they all hold."""
    spec = stages[0]
    limits, num_bytes = spec.limits, int(gib * 2**30)
    sizes = list(map(sum, zip_longest(*map(_page_bytes, stages), fillvalue=0)))
    if num_bytes < (least := num_replicas * sum(sizes)):
        raise ConfigError(f"kv_offloading_size={gib:g} holds no page, which takes {least} bytes")
    blocks = [max(1, min(_LARGEST_BLOCK, _BLOCK_BYTES * spec.mesh.size // size)) for size in sizes]
    # A step's copies are still under way when the next step is planned.
    step_bytes = limits.pages_to_hold(limits.max_num_batched_tokens) * sizes[0]
    staging = 2 * max(step_bytes, *(2 * b * size for b, size in zip(blocks, sizes, strict=True)))
    return HostLimits(num_bytes // num_replicas, staging, tuple(sizes), tuple(blocks))


def staging_bytes(spec: StepSpec, limits: HostLimits) -> int:
    """Returns the share of the staging memory that each of a stage's devices needs."""
    share = max(
        own / whole for own, whole in zip(_page_bytes(spec), limits.page_bytes, strict=False)
    )
    return int(share * limits.staging_bytes) // spec.mesh.size


class HostCopies:
    def __init__(self, spec: StepSpec, limits: HostLimits) -> None:
        self._spec, self.limits = spec, limits
        self._on_host: dict[int, _Page] = {}  # by handle
        self._fetched: dict[int, _Page] = {}
        self._storing: deque[tuple[int, list[_Page]]] = deque()  # blocks, with their bytes
        pools = _pools(state_shapes(spec), spec.limits.page_size)  # a stage may have no states
        self._gathers, self._scatters = zip(
            *map(partial(_compile, spec), pools, limits.block_sizes), strict=True
        )
        self._pin_memory(pools[0][0].page, _page_bytes(spec)[0])

    def progress(self) -> HostProgress:
        while self._storing and _is_ready(self._storing[0][1]):
            self._storing.popleft()
        num_arrived = sum(1 for _ in takewhile(_is_ready, self._fetched.values()))
        return HostProgress(sum(size for size, _ in self._storing), num_arrived)

    def wait(self) -> None:
        """Waits for the oldest block under way. Call it only when no step could run instead."""
        if self._fetched:
            jax.block_until_ready(list(self._fetched.values())[: self.limits.block_sizes[0]])
        elif self._storing:
            jax.block_until_ready(self._storing[0][1])

    def run(self, moves: HostMoves, state: State) -> State:
        for handle in moves.drops:
            self._on_host.pop(handle, None)
        for number, copies in self._blocks(moves.landings):
            state = self._land(number, copies, state)
        for copy in moves.landings:
            del self._fetched[copy.handle]
        for number, copies in self._blocks(moves.stores.values()):
            self._store(number, copies, state)
        pages = [self._on_host.pop(copy.handle, []) for copy in moves.fetches]
        handles = (copy.handle for copy in moves.fetches)
        self._fetched.update(zip(handles, _moved(pages, "device"), strict=True))
        return state

    def clear(self) -> None:
        jax.block_until_ready((self._fetched, list(self._storing)))
        for table in self._on_host, self._fetched, self._storing:
            table.clear()

    def _pin_memory(self, page: jax.ShapeDtypeStruct, own_bytes: int) -> None:
        """Pinning is slow, and XLA keeps what it has pinned. So no step has to wait for it."""
        if self._spec.on_gpu:
            zeros = jax.numpy.zeros(page.shape, page.dtype, device=page.sharding)
            share = self.limits.num_bytes * own_bytes // self.limits.page_bytes[0]
            count = share // (self._spec.mesh.size * bytes_per_device(page))
            try:
                jax.block_until_ready(_moved([zeros] * count, _PINNED))
            except jax.errors.JaxRuntimeError as error:
                raise ConfigError(
                    "JAX cannot pin kv_offloading_size of host memory; lower it, or raise "
                    f"$XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB: {error!s:.200}"
                ) from error

    def _blocks(self, copies: Iterable[HostCopy]) -> Iterator[tuple[int, tuple[HostCopy, ...]]]:
        listed = list(copies)
        for number, size in enumerate(self.limits.block_sizes[: len(self._gathers)]):
            for block in batched((copy for copy in listed if copy.pool == number), size):
                yield number, block

    def _arguments(
        self, number: int, copies: tuple[HostCopy, ...], state: State
    ) -> tuple[Any, ...]:
        """A block that is not full repeats its last page."""
        index = np.full(self.limits.block_sizes[number], copies[-1].page, np.int32)
        index[: len(copies)] = [copy.page for copy in copies]
        parts = _pools(state, self._spec.limits.page_size)[number]
        return [part.array for part in parts], replicated(index, self._spec.mesh)

    def _store(self, number: int, copies: tuple[HostCopy, ...], state: State) -> None:
        size = len(copies) * self.limits.page_bytes[number]
        room = self.limits.staging_bytes // (2 if self._fetched else 1)  # fetches take up to half
        while self.progress().storing_bytes + size > room and self._storing:
            jax.block_until_ready(self._storing[0][1])
        staged = self._gathers[number](*self._arguments(number, copies, state))
        pages = _moved(staged[: len(copies)], _PINNED)
        self._on_host.update(zip((copy.handle for copy in copies), pages, strict=True))
        self._storing.append((size, paced(pages, self._spec.mesh)))

    def _land(self, number: int, copies: tuple[HostCopy, ...], state: State) -> State:
        pages = [self._fetched[copy.handle] for copy in copies]
        pages += pages[-1:] * (self.limits.block_sizes[number] - len(pages))
        old, index = self._arguments(number, copies, state)
        new = paced(self._scatters[number](old, index, pages), self._spec.mesh)
        written = dict(zip(map(id, old), new, strict=True))
        return jax.tree.map(lambda array: written.get(id(array), array), state)


def _compile(spec: StepSpec, parts: list[_Part], block_size: int) -> tuple[Any, Any]:
    def gather(arrays: list[jax.Array], index: jax.Array) -> list[_Page]:
        return [
            [
                lax.dynamic_slice_in_dim(array, page * length, length, axis)
                for array, (_, axis, length) in zip(arrays, parts, strict=True)
            ]
            for page in index
        ]

    def scatter(arrays: list[jax.Array], index: jax.Array, pages: list[_Page]) -> list[jax.Array]:
        for page, values in zip(index, pages, strict=True):
            arrays = [
                lax.dynamic_update_slice_in_dim(array, value, page * length, axis)
                for array, value, (_, axis, length) in zip(arrays, values, parts, strict=True)
            ]
        return arrays

    arrays, pages = [part.array for part in parts], [[part.page for part in parts]] * block_size
    index = replicated(np.full(block_size, NULL_PAGE, np.int32), spec.mesh)
    layout, options = [array.sharding for array in arrays], FOR_STEPS if spec.on_gpu else {}
    gathering = jax.jit(gather, out_shardings=[layout] * block_size).lower(arrays, index)
    scattering = jax.jit(scatter, out_shardings=layout, donate_argnums=0).lower(
        arrays, index, pages
    )
    return gathering.compile(options), scattering.compile(options)


def _moved[T](arrays: T, memory_kind: str) -> T:
    layouts = jax.tree.map(lambda array: array.sharding.with_memory_kind(memory_kind), arrays)
    return jax.device_put(arrays, layouts)


def _is_ready(arrays: Any) -> bool:
    return all(array.is_ready() for array in jax.tree.leaves(arrays))
