"""Allocates the state, and finds out whether a step's working memory still fits beside it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.sharding import sharding
from jaxllm.runner.forward import GAP_BYTES
from jaxllm.runner.state import State, StepSpec, state_shapes


def empty_state(spec: StepSpec, spare_bytes: int) -> State | None:
    pool, states, *rest = state_shapes(spec)
    made = allocate([pool, states, rest], spare_bytes, spec.mesh)
    return State(made[0], made[1], *made[2]) if made else None


def allocate(groups: list[Any], spare_bytes: int, mesh: Mesh) -> list[Any] | None:
    """Allocates zeros of these shapes, or returns None unless a contiguous block of `spare_bytes`
    fits beside them.

    When a program cannot allocate one of its results, XLA never frees the others. So each group
    has a program of its own, and a large array should be alone in its group.
    """
    spare = jax.ShapeDtypeStruct(
        (-(-spare_bytes // 2**20), 2**18), jnp.int32, sharding=sharding(mesh)
    )
    made: list[Any] = []
    try:
        for shapes in *groups, spare:
            made.append(zeros(shapes))
        return [made.pop(0) for _ in groups]
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    finally:
        for array in jax.tree.leaves(made):
            array.delete()


def zeros(shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    arrays = _program(tuple(leaves))() if leaves else []
    return jax.tree.unflatten(structure, jax.block_until_ready(arrays))


def leave_gap(device: jax.Device, free_bytes: int) -> tuple[jax.Array, jax.Array]:
    """Leaves a gap of just `GAP_BYTES` in a GPU's memory, and returns the arrays at its ends.

    XLA's allocator takes the smallest gap that fits, so plans and results come and go in this one.
    Otherwise they could lie just before `forward`'s working memory and shift it in every step,
    which makes XLA update the CUDA graph.
    """
    blocks: list[jax.Array] = []
    filling = np.zeros(GAP_BYTES, np.int8)
    # The first blocks land in holes that loading has left, where a gap could have any size.
    while len(blocks) < free_bytes // GAP_BYTES and not _are_in_a_row(blocks[-3:]):
        blocks.append(jax.device_put(filling, device).block_until_ready())
    *scattered, before, gap, after = blocks
    for block in *scattered, gap:
        block.delete()
    return before, after


def _are_in_a_row(blocks: list[jax.Array]) -> bool:
    steps = np.diff([block.unsafe_buffer_pointer() for block in blocks]).tolist()
    return steps in ([GAP_BYTES] * 2, [-GAP_BYTES] * 2)


@lru_cache  # so that waking up compiles nothing
def _program(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[[], list[jax.Array]]:
    return jax.jit(
        lambda: [jnp.zeros(shape.shape, shape.dtype) for shape in shapes],
        out_shardings=[shape.sharding for shape in shapes],
        compiler_options=UNTUNED,
    )
