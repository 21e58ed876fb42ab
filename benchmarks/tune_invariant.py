"""Prints the times of other tiles for a model's 16-bit matmuls under batch invariance.

A tile whose result differs in any bit from that of the table's own is marked, and must not be used.
The last row is the kernel that the engine takes, which for many tokens is the Mosaic one.
"""

import argparse
import itertools
from dataclasses import replace
from unittest.mock import patch

import jax
import numpy as np

from benchmarks.tune_matmul import Sizes, compile_all, microseconds, random_arguments, shard_shapes
from pallas_kernels.matmul import mosaic_kernel
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

# By the most tokens that they are tried for: tokens, outputs, inputs, stages and warps.
TILES = {
    16: [(8, 32, 128, 8, 2), (8, 16, 256, 6, 1), (16, 64, 128, 4, 4), (16, 64, 128, 10, 4)],
    64: [(64, 32, 128, 8, 4), (32, 64, 128, 8, 4), (64, 64, 128, 3, 4), (64, 64, 128, 6, 4)],
    512: [(64, 128, 64, 8, 4), (128, 64, 64, 8, 4), (128, 128, 64, 3, 4), (256, 128, 64, 4, 8)],
    2**20: [(128, 256, 64, 3, 8), (128, 256, 64, 4, 8), (256, 128, 64, 3, 8), (128, 128, 64, 3, 4)],
}


def candidates(tokens: int) -> list[Sizes]:
    tiles = next(tiles for most, tiles in TILES.items() if tokens <= most)
    names = "tokens", "outputs", "inputs", "stages", "warps"
    return [dict(zip(names, tile, strict=True), programs=0) for tile in tiles]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, a folder or a shape; no weight is read")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 256, 4096])
    args = parser.parse_args()
    if not (target := replace(Target.of(jax.devices()[0]), is_batch_invariant=True)).is_hopper:
        raise SystemExit("batch invariance takes our kernels only on Hopper")
    shapes = sorted(set(shard_shapes(args.model, 1)))
    for tokens, (outputs, inputs) in itertools.product(args.tokens, shapes):
        shape = {"weight_bits": 16, "input_bits": 16, "tokens": tokens, "outputs": outputs}
        own = block_sizes("split_k", target, **shape, inputs=inputs)
        arguments = random_arguments(tokens, outputs, inputs)
        with patch.object(mosaic_kernel, "suits", return_value=False):
            tried, programs = compile_all([own, *candidates(tokens)], arguments, target)
        names = [*map(str, tried), "the engine's"]
        programs += compile_all([own], arguments, target)[1]
        expected = np.asarray(programs[0](*arguments))
        print(f"{tokens} x {inputs} x {outputs}")
        for name, program in zip(names, programs, strict=True):
            mark = "" if np.array_equal(program(*arguments), expected) else ", other bits"
            print(f"  {microseconds(program, arguments):8.1f} us {name}{mark}", flush=True)


if __name__ == "__main__":
    main()
