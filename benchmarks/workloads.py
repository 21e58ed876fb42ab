"""The measurements behind the table of `benchmarks.speed`. Weights and prompts are random."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm import LLM, Medusa, SamplingParams
from jaxllm.bench.timing import Workload, latency
from jaxllm.speculative.tree import usual_tree

BATCH_SIZES = 1, 8, 64, 256
OUTPUT_LEN = 256  # where a step is timed. The prompt is as long as makes the mean context right

type Figures = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class Engine:
    """An engine with default settings but for these, and what is measured on it."""

    options: dict[str, Any] = field(default_factory=dict)
    steps: tuple[tuple[int, int], ...] = ((1, 1024),)  # batch and mean context
    queues: tuple[Workload, ...] = ()
    shape: str = "llama-3.1-8b"
    heads: dict[str, Any] | None = None  # the config of four random ones, which never draft right
    tree_size: int | None = None  # nodes that every step verifies; by default the engine chooses

    def start(self, folder: Path) -> LLM:
        drafter = None
        if self.heads is not None:
            (folder / "config.json").write_text(json.dumps({"medusa_num_heads": 4} | self.heads))
            drafter = Medusa(
                folder, usual_tree().paths[1 : self.tree_size] if self.tree_size else None
            )
        return LLM(self.shape, load_format="dummy", drafter=drafter, **self.options)

    def measure(self) -> Figures:
        with tempfile.TemporaryDirectory() as folder, self.start(Path(folder)) as llm:
            if self.queues or any(batch > 1 for batch, _ in self.steps):
                llm.warmup()
            for batch, context in self.steps:
                yield f"batch {batch} at {context}", step_milliseconds(llm, batch, context)
            for queue in self.queues:
                yield f"{queue.input_len}/{queue.output_len}", tokens_per_second(llm, queue)
            if llm._engine.spec.config.moe:
                batches = [batch for batch, _ in self.steps] + [q.num_requests for q in self.queues]
                yield from ((f"experts at batch {n}", experts_touched(llm, n)) for n in batches)


_SHARED, _LOADS = {"version": "2"}, ((1, 1024), (64, 1024), (256, 1024))
ENGINES = {
    "bf16": Engine(
        steps=(*((batch, 1024) for batch in BATCH_SIZES), (1, 32768)),
        queues=(Workload(3072, 128, 128), Workload(540, 2048, 128)),
    ),
    "fp8": Engine({"quantization": "fp8"}),
    "int4": Engine({"quantization": "int4"}),
    "fp8-kv": Engine(
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
        _LOADS[1:],
        (Workload(5120, 128, 128), Workload(900, 1000, 1000), Workload(900, 2048, 128)),
    ),
    "tree": Engine(heads=_SHARED, tree_size=64),
    "useless-heads": Engine(steps=_LOADS, heads=_SHARED),
    "vicuna-tree": Engine(shape="vicuna-7b", heads={}, tree_size=64),
    "vicuna": Engine(shape="vicuna-7b"),
    "int8": Engine({"quantization": "int8"}),
    "qwen3-moe": Engine(shape="qwen3-30b-a3b"),
    "gpt-oss-20b": Engine(queues=(Workload(900, 1000, 1000),), shape="gpt-oss-20b"),
    "gpt-oss-120b": Engine(steps=((1, 1024), (32, 3872)), shape="gpt-oss-120b"),
    "qwen3.5": Engine(steps=((1, 1024), (32, 1024)), shape="qwen3.5-27b"),
    "qwen3.5-tree": Engine(shape="qwen3.5-27b", heads=_SHARED, tree_size=16),
    "qwen3.5-moe": Engine(shape="qwen3.5-35b-a3b"),
}


def step_milliseconds(llm: LLM, batch: int, context: int) -> float:
    """The median of three runs where a run is short, and else one."""
    workload = Workload(batch, context - OUTPUT_LEN // 2, OUTPUT_LEN)
    times: list[float] = []
    while len(times) < (3 if batch * context <= 8192 else 1):
        compiled = llm.stats().num_compilations
        figures = latency(llm, workload, SamplingParams(temperature=0))
        if llm.stats().num_compilations == compiled:  # or the compiler was timed too
            times.append((figures.time_per_token_ms or 0) * figures.tokens_per_step)
    return statistics.median(times)


def random_requests(llm: LLM, queue: Workload) -> tuple[list[list[int]], SamplingParams]:
    shape = queue.num_requests, queue.input_len
    prompts = np.random.default_rng().integers(llm._engine.spec.config.vocab_size, size=shape)
    params = SamplingParams(temperature=0, max_tokens=queue.output_len, ignore_eos=True)
    return prompts.tolist(), params


def tokens_per_second(llm: LLM, queue: Workload) -> float:
    """Output tokens over the whole of one call of `generate`."""
    prompts, params = random_requests(llm, queue)
    started = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - started
    return sum(len(result.outputs[0].token_ids) for result in results) / seconds


def experts_touched(llm: LLM, batch: int) -> float:
    """How many of a layer's experts a decode step reads, on average. Random weights could route
    all tokens alike, which would flatter the step."""
    prompts, params = random_requests(llm, Workload(batch, 64, 16))
    results = llm.generate(prompts, replace(params, return_routed_experts=True), use_tqdm=False)
    last = np.stack([np.asarray(result.outputs[0].routed_experts)[-1] for result in results], 1)
    return statistics.mean(len(np.unique(layer)) for layer in last)


def baseline(python: str) -> Figures:
    script = Path(__file__).with_name("baseline.py")
    for batch, ms in run(python, script, "--batch-size", *map(str, BATCH_SIZES)).items():
        yield f"batch {batch} at 1024", ms


def attention() -> Figures:
    from benchmarks.prefill_attention import measure

    for size, rates in measure().items():
        yield from ((f"{size} {kernel}", rate) for kernel, rate in rates.items())


def run(*command: str | Path) -> Any:
    """The JSON that a program prints last."""
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])
