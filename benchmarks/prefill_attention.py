"""Paged causal attention over whole prompts beside cuDNN's unpaged kernel, on one GPU in one run.

Llama-3.1-8B's heads, random bf16 inputs and shuffled pages of 64. Prints TFLOP/s as JSON.
"""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.paged_attention import RaggedBatch, paged_attention, plan_attention
from pallas_kernels.target import Target

KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, LAYERS = 8, 4, 128, 64, 8
SIZES = (4, 2048), (1, 8192)  # prompts, and tokens in each


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16)


def seconds_a_layer(attend: Callable[..., jax.Array], queries: jax.Array, *rest: Any) -> float:
    """The median of five runs. Each layer has inputs of its own, so none finds them in a cache."""
    layers = jax.jit(lambda qs, *rest: [attend(i, q, *rest) for i, q in enumerate(qs)])
    run, times = partial(layers, list(queries), *rest), []
    for _ in range(6):
        started = time.perf_counter()
        for _ in range(10):
            results = run()
        jax.block_until_ready(results)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) / (10 * LAYERS)


def paged(count: int, length: int, target: Target) -> float:
    rows, num_tokens = np.ones(count, np.int32), count * length
    pages = np.random.default_rng(0).permutation(num_tokens // PAGE_SIZE).reshape(count, -1)
    fields = np.arange(count), length * rows, 0 * rows, 0 * rows, [pages], [[1]], [0]
    arrays: list[Any] = [jnp.array(field, jnp.int32) for field in fields]
    batch = RaggedBatch(*arrays)
    plan = partial(
        plan_attention, group=GROUP, head_dim=HEAD_DIM, page_size=PAGE_SIZE, target=target
    )
    one_layer = jax.jit(paged_attention)
    return seconds_a_layer(
        lambda layer, q, pool, plan: one_layer(
            q, pool, CacheLayer(jnp.int32(0), jnp.int32(layer)), plan
        ),
        normal(0, LAYERS, num_tokens, KV_HEADS, GROUP, HEAD_DIM),
        normal(1, LAYERS, num_tokens, KV_HEADS, 2, HEAD_DIM),
        jax.jit(lambda: plan(batch, num_tokens=num_tokens))(),
    )


def paged_in_triton(count: int, length: int, target: Target) -> float:
    jax.clear_caches()
    with patch.object(Target, "uses_mosaic_attention", False):
        seconds = paged(count, length, target)
    jax.clear_caches()
    return seconds


def cudnn(count: int, length: int) -> float:
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    return seconds_a_layer(
        lambda layer, q, keys, values: attend(q, keys[layer], values[layer]),
        normal(0, LAYERS, count, length, KV_HEADS * GROUP, HEAD_DIM),
        *(list(normal(seed, LAYERS, count, length, KV_HEADS, HEAD_DIM)) for seed in (1, 2)),
    )


def teraflops(count: int, length: int, seconds: float) -> float:
    return 2 * count * length**2 * KV_HEADS * GROUP * HEAD_DIM / seconds / 1e12


def measure() -> dict[str, dict[str, float]]:
    target = Target.of(jax.devices()[0])
    return {
        f"{count}x{length}": {
            "jaxllm": teraflops(count, length, paged(count, length, target)),
            "triton": teraflops(count, length, paged_in_triton(count, length, target)),
            "cudnn": teraflops(count, length, cudnn(count, length)),
        }
        for count, length in SIZES
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
