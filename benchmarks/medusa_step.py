"""What Medusa costs on one GPU: a step with the usual tree, and the default with useless heads.

Weights are random bf16, the heads' too, so no draft is accepted and a token's time is a step's.
The mean context is 1,024.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

from benchmarks.decode import time_baseline
from jaxllm import LLM, Medusa, SamplingParams
from jaxllm.bench.timing import Workload, latency
from jaxllm.types.tree import usual_tree

GREEDY, SAMPLED = SamplingParams(temperature=0), SamplingParams(temperature=0.7, top_p=0.9)
USUAL = usual_tree().paths[1:]


def write_heads(folder: Path, **config: Any) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"medusa_num_heads": 4} | config))
    return folder


def step_ms(
    title: str, shape: str, drafter: Medusa | None, runs: list[tuple[int, SamplingParams]]
) -> list[float]:
    """For each batch size and setting. At batch 1 it is the median of three runs."""
    times = []
    is_alone = all(batch == 1 for batch, _ in runs)  # then far fewer programs are needed
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 64} if is_alone else {}
    with LLM(shape, load_format="dummy", drafter=drafter, **limits) as llm:
        llm.warmup()
        for batch, params in runs:
            workload = Workload(batch, 896, 256)
            repeats = [latency(llm, workload, params) for _ in range(3 if batch == 1 else 1)]
            steps = sorted((f.time_per_token_ms or 0) * f.tokens_per_step for f in repeats)
            times.append(steps[len(steps) // 2])
            print(
                f"{title:38} batch {batch:3} {'greedy' if params is GREEDY else 'top-p':6} "
                f"{times[-1]:6.2f} ms a step, {repeats[0].tokens_per_step:.3f} tokens a step",
                flush=True,
            )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline-python", default=sys.executable, help="a Python with PyTorch and FlashInfer"
    )
    baseline = time_baseline(parser.parse_args().baseline_python, ["1"])["1"]
    loads, alone = [(1, GREEDY), (64, GREEDY), (256, GREEDY)], [(1, GREEDY), (1, SAMPLED)]
    with tempfile.TemporaryDirectory() as folder:
        shared = write_heads(Path(folder, "shared"), version="2")
        own = write_heads(Path(folder, "own"))
        tree, _ = step_ms("Llama, 63 paths, shared", "llama-3.1-8b", Medusa(shared, USUAL), alone)
        plain = step_ms("Llama, plain", "llama-3.1-8b", None, [*loads, alone[1]])
        default = step_ms("Llama, default, useless heads", "llama-3.1-8b", Medusa(shared), loads)
        step_ms("Vicuna, 63 paths, own projections", "vicuna-7b", Medusa(own, USUAL), alone[:1])
        step_ms("Vicuna, plain", "vicuna-7b", None, alone[:1])
    print(f"{jax.devices()[0].device_kind}: a tree's step is {tree / baseline:.3f} baseline steps")
    for (batch, _), without, with_heads in zip(loads, plain, default, strict=False):
        print(f"batch {batch}: useless heads keep {without / with_heads:.1%} of plain throughput")


if __name__ == "__main__":
    main()
