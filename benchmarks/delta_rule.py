"""Gated DeltaNet's recurrence in one layer, beside vLLM's published times on an H100.

The heads are Qwen3.5-35B-A3B's, and the inputs random. The convolution is timed apart.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.jax_settings import FOR_STEPS
from pallas_kernels.causal_conv import Conv, ConvCache, causal_conv
from pallas_kernels.delta_rule import DeltaInputs, StatePlan, Updates, delta_rule
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.target import Target

LAYERS, HEADS, GROUP, SIZE, TAPS, PAGE_SIZE = 30, 16, 2, 128, 4, 64
REPEATS = 20
# Microseconds, by rows and the tokens in each.
PUBLISHED = {(1, 1): 5, (8, 1): 10, (64, 1): 95, (256, 1): 364, (1, 2048): 105}

# One layer as a function, the cache that it takes first and returns last, and its other arguments.
type Work = tuple[Callable[..., Any], Any, tuple[Any, ...]]


def make_plan(num_rows: int, length: int) -> StatePlan:
    """Rows of one token are decodes."""
    token, row = np.arange(num_rows * length), np.arange(num_rows)
    state, num_decodes = 1 + token // length, num_rows * (length == 1)
    destinations = [state * (token % length == length - 1), 0 * state]
    paths = np.where(row < num_decodes, row, -1)[:, None]
    rows = [row * length, 0 * row + length, 0 * row]
    fields = state, destinations, paths, [num_decodes], rows, [num_decodes, num_rows]
    arguments: list[Any] = [*(jnp.array(np.array(field, np.int32)) for field in fields), PAGE_SIZE]
    return replace(StatePlan(*arguments), only_decodes=length == 1)


def recurrence(num_rows: int, length: int, target: Target) -> Work:
    """Each layer has states of its own, so that L2 does not hold them."""
    rng, count = np.random.default_rng(0), num_rows * length
    shapes = (count, HEADS, SIZE), (count, HEADS, SIZE), (count, HEADS, GROUP, SIZE)
    q, k, v = (jnp.array(rng.standard_normal(shape) / SIZE**0.5, jnp.bfloat16) for shape in shapes)
    beta = jnp.array(rng.random(v.shape[:-1]), jnp.float32)
    states = jnp.zeros((LAYERS, num_rows + 1, HEADS, GROUP, SIZE, SIZE))
    log = Updates._make(jnp.zeros((LAYERS, num_rows, *x.shape[1:])) for x in (k, v, beta))

    def layer(cache: Any, number: jax.Array, inputs: DeltaInputs, plan: StatePlan) -> Any:
        y, states, log = delta_rule(inputs, cache[0], cache[1], number, plan, target)
        return y, (states, log)

    inputs = DeltaInputs(q, k, v, -beta / 10, beta)
    return layer, (states, log), (inputs, make_plan(num_rows, length))


def convolution(num_rows: int, length: int, target: Target) -> Work:
    rng, count, channels = np.random.default_rng(0), num_rows * length, (2 + GROUP) * SIZE

    def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
        return jnp.array(rng.standard_normal(shape, np.float32), dtype)

    rates, weight = normal(HEADS * GROUP, dtype=jnp.float32), normal(HEADS * channels, 1, TAPS)
    conv = Conv(weight, jnp.zeros(1, jnp.int32), rates, rates, SIZE, SIZE, GROUP)
    shapes = (num_rows + 1, HEADS, TAPS - 1), (num_rows, HEADS)
    cache = ConvCache._make(jnp.zeros((LAYERS, *s, channels), jnp.bfloat16) for s in shapes)
    token, back = np.arange(count)[:, None], np.arange(1 - TAPS, 0)[None]
    earlier = np.where(token % length + back < 0, token % length, token) + back

    def layer(cache: ConvCache, number: jax.Array, operands: Any, places: Any) -> Any:
        (qkv, gates, conv), (plan, earlier) = operands, places
        return causal_conv(qkv, gates, conv, cache, number, plan, earlier, target)

    sums = (
        SplitKOutput.of(normal(count, HEADS, channels)),
        SplitKOutput.of(normal(count, HEADS, 2, GROUP)),
    )
    return layer, cache, ((*sums, conv), (make_plan(num_rows, length), jnp.int32(earlier)))


def compiled(work: Work) -> jax.stages.Compiled:
    layer, cache, rest = work

    def layers(cache: Any, *rest: Any) -> Any:
        """The barrier keeps XLA from doing once what is the same in every layer."""
        for number in range(LAYERS):
            result, cache = jax.jit(layer)(cache, jnp.int32(number), *rest)
            result, cache, rest = jax.lax.optimization_barrier((result, cache, rest))
        return result, cache

    return jax.jit(layers, donate_argnums=0).lower(cache, *rest).compile(FOR_STEPS)


def microseconds(work: Work) -> float:
    """The median of three runs, after one that warms up."""
    (_, cache, rest), program, times = work, compiled(work), []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(REPEATS):
            _, cache = program(cache, *rest)
        jax.block_until_ready(cache)
        times.append(1e6 * (time.perf_counter() - started) / (REPEATS * LAYERS))
    return statistics.median(times[1:])


if __name__ == "__main__":
    print("| Work | Recurrence, µs | vLLM, published | Convolution, µs |\n|---|---|---|---|")
    for (num_rows, length), theirs in PUBLISHED.items():
        name = f"Batch {num_rows}" if length == 1 else f"A prompt of {length:,} tokens"
        sizes = num_rows, length, Target.of(jax.devices()[0])
        ours, conv = (microseconds(work(*sizes)) for work in (recurrence, convolution))
        print(f"| {name} | {ours:.1f} | {theirs} | {conv:.1f} |", flush=True)
