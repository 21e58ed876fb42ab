"""Cuts a prompt's embeddings into blocks, and hashes each row for the prefix cache.

This runs on the caller's thread. A table on a device stays there: only the digests are read.
"""

import secrets
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.errors import RequestError
from jaxllm.jax_settings import UNTUNED, own_settings
from jaxllm.scheduler.request import BLOCK_ROWS, RowBlock
from jaxllm.weights.transfer import take

# A digest's word is a random linear form of the row's 16-bit halves. Two rows that differ agree in
# it with a probability of at most 2**-17, whatever they are, since the coefficients are secret.
_DIGEST_WORDS = 8


class RowCutter:
    def __init__(self, hidden_size: int, dtype: DTypeLike, mesh: Mesh) -> None:
        self._dtype, self._device = jnp.dtype(dtype), mesh.local_devices[0]
        size = hidden_size * self._dtype.itemsize // 2
        secret = secrets.token_bytes(4 * _DIGEST_WORDS * size)
        self._key = np.frombuffer(secret, np.uint32).reshape(_DIGEST_WORDS, size)

    @own_settings()
    def cut(self, name: str, table: Any, rows: np.ndarray, positions: np.ndarray) -> list[RowBlock]:
        """Copies rows into blocks. Row `rows[i]` of `table` goes to `positions[i]`."""
        on_device = isinstance(table, jax.Array)
        table = take(table, (), self._device) if on_device and len(rows) else table
        starts, taken = range(0, len(rows), BLOCK_ROWS), []
        for start in starts:
            index = np.resize(rows[start : start + BLOCK_ROWS], BLOCK_ROWS).astype(np.int32)
            taken.append((self._take_on_device if on_device else self._take)(table, index))
        blocks = []
        for start, (block, digests, is_finite) in zip(starts, taken, strict=True):
            digests, is_finite = jax.device_get((digests, is_finite))
            if not is_finite.all():
                row = rows[start + is_finite.argmin()]
                raise RequestError.about(
                    f"{name}:", f"row {row} is not finite as {self._dtype.name}"
                )
            blocks.append(RowBlock(positions[start : start + BLOCK_ROWS], block, digests))
        return blocks

    def _take(self, table: np.ndarray, index: np.ndarray) -> tuple[Any, ...]:
        with np.errstate(over="ignore"):
            block = np.ascontiguousarray(table[index], self._dtype)
        return (
            block,
            block.view(np.uint16).astype(np.uint32) @ self._key.T,
            np.isfinite(block).all(1),
        )

    def _take_on_device(self, table: jax.Array, index: np.ndarray) -> tuple[Any, ...]:
        return _take_rows(table, index, self._device_key, self._dtype)

    @cached_property
    def _device_key(self) -> jax.Array:
        return jax.device_put(self._key, self._device)


@jax.jit(static_argnames="dtype", compiler_options=UNTUNED)
def _take_rows(
    table: jax.Array, index: jax.Array, key: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, ...]:
    block = jax.lax.optimization_barrier(table[index].astype(dtype))  # or XLA may skip the rounding
    halves = jax.lax.bitcast_convert_type(block, jnp.uint16).reshape(len(block), 1, -1)
    return block, (halves * key).sum(-1, dtype=jnp.uint32), jnp.isfinite(block).all(1)
