"""Gated DeltaNet's recurrence in one layer, beside vLLM's published times on an H100.

The heads are Qwen3.5-35B-A3B's, and the inputs random. The convolution is left out of both.
"""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.jax_settings import FOR_STEPS
from pallas_kernels.delta_rule import DeltaInputs, StatePlan, Updates, delta_rule
from pallas_kernels.target import Target

LAYERS, HEADS, GROUP, SIZE, PAGE_SIZE = 30, 16, 2, 128, 64
# Microseconds, by rows and the tokens in each.
PUBLISHED = {(1, 1): 5, (8, 1): 10, (64, 1): 95, (256, 1): 364, (1, 2048): 105}


def make_plan(num_rows: int, length: int) -> StatePlan:
    """Rows of one token are decodes."""
    token, row = np.arange(num_rows * length), np.arange(num_rows)
    state, num_decodes = 1 + token // length, num_rows * (length == 1)
    destinations = [state * (token % length == length - 1), 0 * state]
    paths = np.where(row < num_decodes, row, -1)[:, None]
    rows = [row * length, 0 * row + length, 0 * row]
    fields = state, destinations, paths, [num_decodes], rows, [num_decodes, num_rows]
    arguments: list[Any] = [*(jnp.array(np.array(field, np.int32)) for field in fields), PAGE_SIZE]
    return StatePlan(*arguments)


def microseconds(num_rows: int, length: int, target: Target) -> float:
    """The median of three runs, after one that warms up. Each layer has states of its own."""
    rng, count = np.random.default_rng(0), num_rows * length
    shapes = (count, HEADS, SIZE), (count, HEADS, SIZE), (count, HEADS, GROUP, SIZE)
    q, k, v = (jnp.array(rng.standard_normal(shape), jnp.bfloat16) for shape in shapes)
    beta = jnp.array(rng.random(v.shape[:-1]), jnp.float32)
    states = jnp.zeros((LAYERS, num_rows + 1, HEADS, GROUP, SIZE, SIZE))
    log = Updates._make(jnp.zeros((LAYERS, num_rows, *x.shape[1:])) for x in (k, v, beta))

    def layers(cache: Any, inputs: DeltaInputs, plan: StatePlan) -> Any:
        outputs = []
        for layer in range(LAYERS):
            y, *cache = delta_rule(inputs, cache[0], cache[1], jnp.int32(layer), plan, target)
            outputs.append(y)
        return cache, outputs

    cache, rest = (
        [states, log],
        (DeltaInputs(q, k, v, -beta / 10, beta), make_plan(num_rows, length)),
    )
    program, times = jax.jit(layers, donate_argnums=0).lower(cache, *rest).compile(FOR_STEPS), []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(10):
            cache, _ = program(cache, *rest)
        jax.block_until_ready(cache)
        times.append(1e6 * (time.perf_counter() - started) / (10 * LAYERS))
    return statistics.median(times[1:])


if __name__ == "__main__":
    print("| Work | jaxllm, µs | vLLM, published |\n|---|---|---|")
    for (num_rows, length), theirs in PUBLISHED.items():
        work = f"Batch {num_rows}" if length == 1 else f"A prompt of {length:,} tokens"
        ours = microseconds(num_rows, length, Target.of(jax.devices()[0]))
        print(f"| {work} | {ours:.1f} | {theirs} |", flush=True)
