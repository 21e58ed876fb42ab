"""Where the GPU's time goes in a step of one of the engines of `benchmarks.speed`.

A kernel is started while the one before still runs, and waits for it. So each is charged only for
the time by which it outlasts all earlier ones.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks.suite import ENGINES
from benchmarks.workloads import greedy, random_prompts
from jaxllm import LLM
from jaxllm.bench.timing import Workload

IDLE = "(idle)"


class Kernel(NamedTuple):
    name: str
    start: float
    end: float


def trace(llm: LLM, workload: Workload, skipped: int, steps: int) -> list[Kernel]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    prompts = random_prompts(llm, workload.num_requests, workload.input_len)
    with tempfile.TemporaryDirectory() as folder:
        with closing(llm.stream(prompts, greedy(workload.output_len))) as deltas:

            def run(count: int) -> None:
                last = llm.stats().num_steps + count
                if not any(llm.stats().num_steps >= last for _ in deltas):
                    raise SystemExit("the requests ended too soon; lower --skip or --steps")

            run(skipped)
            with jax.profiler.trace(folder, profiler_options=options):
                run(steps)
        [file] = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        lines = [line for plane in planes if "GPU" in plane.name for line in plane.lines]
        events = [event for line in lines if "Stream" in line.name for event in line.events]
        events = [e for e in events if e.name != "MemcpyD2H"]  # results leave beside the next step
        return [Kernel(e.name, e.start_ns, e.start_ns + e.duration_ns) for e in events]


def shares(kernels: Iterable[Kernel]) -> dict[str, float]:
    """Returns each kernel's share of the time from first start to last end, largest first."""
    ordered = sorted(kernels, key=lambda kernel: kernel.end)
    times: dict[str, float] = defaultdict(float)
    now = min(kernel.start for kernel in ordered)
    for name, start, end in ordered:
        times[IDLE] += max(0, start - now)
        times[name] += end - max(start, now)
        now = end
    total = sum(times.values())
    return {name: times[name] / total for name in sorted(times, key=lambda name: -times[name])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    for size in ("num_requests", "input_len", "output_len"):
        parser.add_argument(size, type=int)
    parser.add_argument("--model", help="a shape's name or a folder, in place of the engine's")
    parser.add_argument("--skip", type=int, default=128, help="steps before the profile")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    workload = Workload(args.num_requests, args.input_len, args.output_len)
    with_graphs = "--xla_enable_command_buffers_during_profiling=true"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {with_graphs}"
    engine = ENGINES[args.engine]
    with replace(engine, model=args.model or engine.model).start() as llm:
        llm.warmup()
        kernels = trace(llm, workload, args.skip, args.steps)
    if not kernels:
        raise SystemExit("the profile has no GPU kernels")
    for name, share in list(shares(kernels).items())[:16]:
        print(f"{share:6.1%}  {name[:80]}")


if __name__ == "__main__":
    main()
