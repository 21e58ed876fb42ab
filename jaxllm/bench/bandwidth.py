"""The bytes that a step must read, and how fast the device can read at all."""

import time
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.layers.layer_kv import LayerKV
from jaxllm.llm import LLM
from jaxllm.runner.costs import WeightBytes
from jaxllm.runner.memory import bytes_per_device
from jaxllm.runner.state import state_shapes


@dataclass(frozen=True)
class Traffic:
    """The bytes that each device reads in a step. A pipeline's stages count together."""

    weight_bytes: WeightBytes
    layers: tuple[LayerKV, ...]
    num_shards: int
    bytes_per_value: int  # of the KV cache
    state_bytes: int  # of a sequence's recurrent state, which a step reads and then writes

    @classmethod
    def of(cls, llm: LLM) -> "Traffic":
        spec = llm._engine.spec
        itemsize = spec.pool_shape(1).dtype.itemsize
        layers, states = (
            tuple(filter(None, spec.config.layer_kvs)),
            state_shapes(replace(spec, stage=None)).states,
        )
        state_bytes = bytes_per_device(states and states[:2]) // (spec.limits.num_states + 1)
        return cls(llm._engine.weight_bytes, layers, spec.mesh.size, itemsize, state_bytes)

    def kv_bytes(self, contexts: np.ndarray) -> np.ndarray:
        """Returns the bytes of KV and state that a token moves at each of these context lengths."""
        values = [contexts.clip(0, kv.window) * kv.width(self.num_shards) for kv in self.layers]
        return np.sum(values, axis=0) * self.bytes_per_value + 2 * self.state_bytes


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
