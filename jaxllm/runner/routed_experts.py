"""Answers a plan's `ExpertsRequest`s.

The devices keep each token's experts beside its KV, so a page from the prefix cache brings them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.cache.paged import slot_mapping
from jaxllm.runner.state import State, StepSpec
from jaxllm.scheduler.plan import ExpertsRequest

BLOCK_SIZE = 512  # tokens
_MAX_PENDING = 16  # blocks of a step that may wait on the device


def read_experts(spec: StepSpec, state: State, block: jax.Array) -> jax.Array:
    """`block` has a slot and a position for each token."""
    assert state.entry_experts is not None
    slot, position = block
    is_real = jnp.ones(len(slot), bool)
    entries = slot_mapping(state.page_table, slot, position, is_real, spec.limits.page_size)
    return state.entry_experts[entries[0]]


def blank_block() -> np.ndarray:
    return np.zeros((2, BLOCK_SIZE), np.int32)


class PendingExperts:
    """Launches the blocks, and later splits their rows among the requests."""

    def __init__(
        self, requests: list[ExpertsRequest], launch: Callable[[np.ndarray], jax.Array]
    ) -> None:
        self._lengths = [len(request.positions) for request in requests]
        self._blocks: list[Any] = []
        if not requests:
            return
        slots = np.repeat([request.slot for request in requests], self._lengths)
        positions = np.concatenate([np.arange(r.start, r.stop) for _, r in requests])
        tokens = np.pad(
            np.array([slots, positions], np.int32), ((0, 0), (0, -len(slots) % BLOCK_SIZE))
        )
        for block in np.split(tokens, tokens.shape[1] // BLOCK_SIZE, axis=1):
            self._blocks.append(launch(block))
            self._blocks[-1].copy_to_host_async()
            if len(self._blocks) > _MAX_PENDING:
                self._blocks[-1 - _MAX_PENDING] = np.array(self._blocks[-1 - _MAX_PENDING])

    def read(self) -> list[np.ndarray]:
        if not self._blocks:
            return []
        pieces = np.split(np.concatenate(jax.device_get(self._blocks)), np.cumsum(self._lengths))
        return [piece.copy() for piece in pieces[:-1]]
