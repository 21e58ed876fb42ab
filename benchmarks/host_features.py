"""The host's time for a token with log-probabilities, and under a JSON schema.

Nothing is launched. A stand-in for the device replays random walks through the schema, so all cases
get the same tokens. Times are CPU time, so they do not depend on how many cores there are.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from llguidance import LLMatcher

from benchmarks.host_time import without_device
from benchmarks.workloads import RECORD
from jaxllm import LLM, SamplingParams
from jaxllm.runner.program_keys import Key, SampleAndDraft
from jaxllm.runner.runner import HalfStep, Runner
from jaxllm.runner.sample_and_draft import Sampled
from jaxllm.sampling_params import MAX_LOGPROBS
from jaxllm.scheduler.plan import StepPlan

INPUT_LEN = 32


def random_walks(llm: LLM, params: SamplingParams, count: int, length: int) -> np.ndarray:
    """Returns `[count, length]` tokens, each chosen evenly among those that the grammar allows."""
    [request] = llm._engine.requests.from_prompts([[0]], [params])
    assert request.grammar is not None
    start = LLMatcher(request.grammar.vocabulary, request.grammar.matcher.job.source)
    rng, walks = np.random.default_rng(0), np.zeros((count, length), np.int32)
    for walk in walks:
        matcher = start.deep_copy()
        for index in range(length):
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool))
            walk[index] = allowed[rng.integers(len(allowed))]
            matcher.consume_token(int(walk[index]))
    return walks


class StandIn:
    """Answers the prompt that starts with token i with walk i, and counts what is launched."""

    def __init__(self, runner: Runner, walks: np.ndarray) -> None:
        self.num_launches = self.num_bytes = 0
        self._forward, self._walks = runner.forward, walks
        self._walk, self._position = np.zeros((2, len(walks)), np.int32)  # by slot
        self._slots: list[int] = []

    def forward(self, plan: StepPlan) -> HalfStep:
        for setup in plan.setups:
            self._walk[setup.slot] = setup.token_ids[0]
            self._position[setup.slot] = len(setup.token_ids) - INPUT_LEN
        self._slots = [*plan.decodes, *(chunk.slot for chunk in plan.chunks if chunk.samples)]
        return self._forward(plan)

    def launch(self, key: Key, *arguments: Any) -> Sampled | None:
        self.num_launches += 1
        self.num_bytes += sum(array.nbytes for array in jax.tree.leaves(arguments))
        if not isinstance(key, SampleAndDraft):
            return None
        slots, tokens = np.array(self._slots, int), np.zeros((key.num_rows, 1), np.int32)
        tokens[: len(slots), 0] = self._walks[self._walk[slots], self._position[slots]]
        self._position[slots] += 1
        scores = np.zeros((key.num_rows, 1, 2 + 2 * MAX_LOGPROBS), np.int32)
        return Sampled(jax.device_put(tokens), jax.device_put(scores), None, None)


def grammar_seconds(llm: LLM) -> float:
    """Returns the CPU time of the grammar processes so far, as Linux reports it."""
    pool = llm._engine.requests.grammars._pool
    pids = [worker.process.pid for worker in pool.workers if worker.process] if pool else []
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def table(llm: LLM, batch: int, length: int, num_runs: int) -> Iterator[str]:
    free = SamplingParams(max_tokens=length, ignore_eos=True)
    schema = {"type": "array", "items": RECORD, "minItems": length}
    cases = {
        "Sampled": free,
        "With `logprobs=0`": replace(free, logprobs=0),
        "Under a JSON schema": replace(free, json_schema=schema),
    }
    walks = random_walks(llm, cases["Under a JSON schema"], batch, length + 1)
    prompts = [[index] * INPUT_LEN for index in range(batch)]
    with llm._engine.replicas.paused() as [loop]:
        runner = loop.runner
    yield "| Requests | Engine, µs a token | Grammar processes | Launches a step | KiB a step |"
    yield "|---|---|---|---|---|"
    for name, params in cases.items():
        runs = []
        for _ in range(num_runs):
            device, steps = StandIn(runner, walks), llm.stats().num_steps
            own, theirs = time.process_time(), grammar_seconds(llm)
            with patch.multiple(runner, forward=device.forward, launch=device.launch):
                results = llm.generate(prompts, params, use_tqdm=False)
            own, theirs = time.process_time() - own, grammar_seconds(llm) - theirs
            assert [result.outputs[0].token_ids for result in results] == walks[:, :-1].tolist()
            per_token, steps = 1e6 / (batch * length), llm.stats().num_steps - steps
            per_step = device.num_launches / steps, device.num_bytes / 1024 / steps
            runs.append((own * per_token, theirs * per_token, *per_step))
        figures = (f"{statistics.median(column):.1f}" for column in zip(*runs, strict=True))
        yield f"| {name} | {' | '.join(figures)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocab-size", type=int, default=49152)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    max_len = INPUT_LEN + args.length + 1
    with without_device(args.tokenizer, args.vocab_size, args.batch, max_len) as llm:
        for line in table(llm, args.batch, args.length, args.runs):
            print(line, flush=True)


if __name__ == "__main__":
    main()
