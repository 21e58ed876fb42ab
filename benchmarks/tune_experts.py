"""Times other block sizes for the experts' grouped matmul, over the work of `benchmarks.experts`.

Prints each size's time, for whoever writes the rules in pallas_kernels/tuning/default.toml.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import jax
import numpy as np

from benchmarks.expert_work import TOKENS, WORK, Work
from benchmarks.experts import Arguments, lower, make_arguments, make_layers, microseconds
from jaxllm.jax_settings import FOR_STEPS
from pallas_kernels.experts import triton_launch
from pallas_kernels.target import Target

NAMES = "tokens", "outputs", "inputs", "stages", "warps"

type Sizes = tuple[int, ...]


def candidates(work: Work, num_tokens: int) -> list[Sizes]:
    """The sizes below are for 16 bits. Narrower weights take more inputs a block."""
    mean = num_tokens * work.top_k / work.num_experts
    if num_tokens <= 8:
        sizes = [(8, 32, 128, 4, 2), (16, 64, 128, 4, 4), (8, 16, 256, 4, 1), (8, 64, 64, 6, 4)]
        sizes += [(16, 64, 64, 8, 4), (8, 32, 64, 8, 2), (8, 16, 128, 6, 1), (8, 32, 256, 3, 2)]
    elif mean <= 64:
        small = 16 if mean <= 8 else 32 if mean <= 16 else 64
        sizes = [
            (tile, *rest)
            for tile in (small, 2 * small)
            for rest in [(64, 64, 4, 4), (128, 64, 3, 4), (128, 64, 4, 8), (64, 128, 3, 4)]
        ]
    else:
        sizes = [(128, 128, 64, 3, 8), (128, 256, 64, 4, 8), (256, 128, 64, 4, 8)]
        sizes += [
            (64, 128, 64, 4, 4),
            (128, 64, 64, 4, 4),
            (128, 128, 64, 5, 8),
            (128, 128, 64, 3, 4),
            (64, 256, 64, 4, 8),
        ]
    is_narrow = work.weights != "bf16" and (work.weights != "mxfp4" or mean <= 64)
    return [(t, o, k * (2 if is_narrow else 1), *rest) for t, o, k, *rest in sizes]


def lower_with(sizes: Sizes, arguments: Arguments, target: Target) -> jax.stages.Lowered:
    with patch.object(
        triton_launch, "block_sizes", return_value=dict(zip(NAMES, sizes, strict=True))
    ):
        return lower(arguments, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=WORK, metavar="LAYER")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    args, target = parser.parse_args(), Target.of(jax.devices()[0])
    for name in args.only:
        layers = make_layers(work := WORK[name])
        for num_tokens in args.tokens:
            arguments = make_arguments(work, layers, num_tokens)
            lowered = {"default": lower(arguments, target)}
            for sizes in candidates(work, num_tokens):
                lowered[str(sizes)] = lower_with(sizes, arguments, target)
            with ThreadPoolExecutor() as threads:
                jobs = {
                    key: threads.submit(each.compile, FOR_STEPS) for key, each in lowered.items()
                }
            expected = np.asarray(jobs["default"].result()(*arguments), float)
            print(f"{name}, {num_tokens} tokens; {', '.join(NAMES)}")
            for key, job in jobs.items():
                if "Shared memory size" not in str(job.exception()):
                    found = np.asarray(job.result()(*arguments), float)
                    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
                    time = microseconds(job.result(), arguments)
                    print(f"  {key:24}{time:8.1f} us, differs by {error:.4f}", flush=True)


if __name__ == "__main__":
    main()
