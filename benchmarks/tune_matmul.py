"""Measures block sizes for a model's 16-bit matmuls, and adds them to this GPU's tuning table.

A shape gets a rule only if its best sizes beat the default ones by 3%, twice in a row.
"""

import argparse
import itertools
import math
import time
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.jax_settings import FOR_STEPS
from jaxllm.layers.sharding import Placement, abstract_mesh
from jaxllm.models.registry import read_config
from jaxllm.weights.source import Source
from pallas_kernels import tuning
from pallas_kernels.epilogue import Epilogue, fused_epilogue
from pallas_kernels.matmul import MatmulInput, MatmulWeight, matmul, triton_launch
from pallas_kernels.target import Target

CALLS = 32  # in one program
CYCLED_BYTES = 2**28  # of weights, so that none is still in the L2 cache
LEAST_GAIN = 1.03

type Sizes = dict[str, int]


def shard_shapes(model: str, size: int) -> Iterator[tuple[int, int]]:
    """Yields the outputs and inputs of one device's share of each linear layer."""
    config = read_config(Source.find(model, dummy=True))
    sample = config.build_sample(Placement("bfloat16", abstract_mesh(size)))
    for linear, _ in sample.weight_map().linears.values():
        if linear.has_experts:  # see `tune_experts.py`
            continue
        weight = linear.weight.get_value()
        *outputs, inputs = weight.sharding.shard_shape(weight.shape)
        yield math.prod(outputs), inputs


def candidates(tokens: int, inputs: int) -> list[Sizes]:
    if tokens == 1:
        warps = [n for n in (1, 2, 4, 8, 16) if 1 <= -(-inputs // (256 * n)) <= 7]
        choices = {"rows": [1, 2, 4], "warps": warps, "inputs": [1 << (inputs - 1).bit_length()]}
    else:
        is_small = tokens <= 16
        choices = {
            "tokens": [tokens],
            "outputs": [16, 32] if is_small else [64, 128],
            "inputs": [128, 256] if is_small else [64, 128],
            "stages": [4 if is_small else 6],
            "programs": [2, 4, 8] if is_small else [1, 2],
            "warps": [2 if is_small else 4],
        }
    return [
        dict(zip(choices, sizes, strict=True)) for sizes in itertools.product(*choices.values())
    ]


def lower(sizes: Sizes, arguments: tuple[Any, ...], target: Target) -> jax.stages.Lowered:
    """Each matmul is followed by an epilogue, since more splits make that slower."""

    @jax.jit
    def one(x: jax.Array, weight: jax.Array, total: jax.Array) -> jax.Array:
        output = matmul(MatmulInput(x), MatmulWeight(weight), x.dtype, target)
        return fused_epilogue(output, Epilogue(residual=total), target)[0].values

    def chain(xs: list[jax.Array], weights: list[jax.Array], total: jax.Array) -> jax.Array:
        for x, weight in zip(xs, itertools.cycle(weights)):
            total = one(x, weight, total)
        return total

    with patch.object(triton_launch, "block_sizes", return_value=sizes):
        return jax.jit(chain).lower(*arguments)


def microseconds(program: Callable[..., jax.Array], arguments: tuple[Any, ...]) -> float:
    times = []
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready([program(*arguments) for _ in range(8)])
        times.append((time.perf_counter() - started) / (8 * CALLS) * 1e6)
    return min(times)


def random_arguments(tokens: int, outputs: int, inputs: int) -> tuple[Any, ...]:
    def normal(seed: int, *size: int) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), size, jnp.bfloat16)

    count = min(CALLS, max(2, CYCLED_BYTES // (2 * outputs * inputs)))
    xs = [normal(seed, tokens, inputs) for seed in range(CALLS)]
    weights = [normal(CALLS + seed, outputs, inputs) for seed in range(count)]
    return xs, weights, normal(0, tokens, outputs)


def compile_all(
    tried: list[Sizes], arguments: tuple[Any, ...], target: Target
) -> tuple[list[Sizes], list[Any]]:
    """Leaves out the sizes that need more shared memory than the GPU has."""
    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(lower(s, arguments, target).compile, FOR_STEPS) for s in tried]
    fits = ["Shared memory size" not in str(job.exception()) for job in jobs]
    programs = [job.result() for job in itertools.compress(jobs, fits)]
    return list(itertools.compress(tried, fits)), programs


def tune(operation: str, shape: Sizes, tokens: int, target: Target) -> Sizes | None:
    outputs, inputs = shape["outputs"], shape["inputs"]
    arguments = random_arguments(tokens, outputs, inputs)
    tried = [tuning.block_sizes(operation, Target(), **shape), *candidates(tokens, inputs)]
    tried, programs = compile_all(tried, arguments, target)
    times = [microseconds(program, arguments) for program in programs]
    best = int(np.argmin(times))
    again = [microseconds(programs[index], arguments) for index in (0, best)]
    expected, found = (np.asarray(programs[index](*arguments), float) for index in (0, best))
    if np.linalg.norm(found - expected) > 0.02 * np.linalg.norm(expected):
        raise SystemExit(f"{tried[best]} gives a wrong result for {shape}")
    print(
        f"{tokens:2} x {inputs:5} x {outputs:5}: {again[0]:6.1f} to {again[1]:6.1f} us", flush=True
    )
    return tried[best] if min(times[0] / times[best], again[0] / again[1]) > LEAST_GAIN else None


def as_toml(table: dict[str, list[dict[str, Sizes]]], device: str) -> str:
    def inline(values: Sizes) -> str:
        return "{ " + ", ".join(f"{name} = {value}" for name, value in values.items()) + " }"

    lines = [f"# Written by benchmarks/tune_matmul.py, on an {device}."]
    for operation, rules in filter(lambda item: item[1], table.items()):
        rows = (f"  {{ when = {inline(r['when'])}, use = {inline(r['use'])} }}," for r in rules)
        lines += ["", f"{operation} = [", *rows, "]"]
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, a folder or a shape; no weight is read")
    parser.add_argument("--tensor-parallel-size", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 16, 32, 64])
    args = parser.parse_args()
    device = jax.devices()[0]
    if not (target := Target.of(device)).is_hopper:
        raise SystemExit("16-bit matmuls take our kernels only on Hopper")
    path = tuning.FOLDER / f"sm{target.compute_capability}.toml"
    table = tomllib.loads(path.read_text()) if path.exists() else {}
    shapes = {s for size in args.tensor_parallel_size for s in shard_shapes(args.model, size)}
    for (outputs, inputs), tokens in itertools.product(sorted(shapes), args.tokens):
        operation, shape = "gemv", {"weight_bits": 16, "outputs": outputs, "inputs": inputs}
        if tokens > 1:
            operation, shape = "split_k", shape | {"input_bits": 16, "tokens": tokens}
        table[operation] = [rule for rule in table.get(operation, []) if rule["when"] != shape]
        if sizes := tune(operation, shape, tokens, target):
            table[operation].append({"when": shape, "use": sizes})
        path.write_text(as_toml(table, device.device_kind))


if __name__ == "__main__":
    main()
