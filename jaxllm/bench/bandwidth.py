"""The bytes that a step must read, and how fast the device can read at all."""

import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.llm import LLM
from jaxllm.runner.memory import bytes_per_device


@dataclass(frozen=True)
class Traffic:
    """The bytes that each device reads in a step."""

    weight_bytes: int
    entry_bytes: int  # one token's KV in one layer
    windows: tuple[int | None, ...]

    @classmethod
    def of(cls, llm: LLM) -> "Traffic":
        spec = llm._engine.spec
        entry_bytes = bytes_per_device(spec.pool_shape(1)) // spec.config.num_layers
        return cls(llm._engine.weight_bytes, entry_bytes, spec.config.windows)

    def kv_bytes(self, contexts: np.ndarray) -> np.ndarray:
        """Returns the KV bytes that one token reads at each of these context lengths."""
        entries = [np.minimum(contexts, window) if window else contexts for window in self.windows]
        return np.sum(entries, axis=0) * self.entry_bytes


def peak_gigabytes_per_second(device: jax.Device) -> float:
    """Measures the bandwidth of a GEMV with a matrix far larger than any cache."""
    rows = 2**17 if device.platform == "gpu" else 2**15
    with jax.default_device(device):
        matrix, vector = jnp.ones((rows, 4096), jnp.float32), jnp.ones(4096, jnp.float32)
    read, best = jax.jit(jnp.matmul), float("inf")
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready([read(matrix, vector) for _ in range(20)])
        best = min(best, (time.perf_counter() - started) / 20)
    return matrix.nbytes / best / 1e9
