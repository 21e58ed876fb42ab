"""The host's own time. Nothing is launched: random tokens stand in for the device's.

The first table is for a step, as the batch and the queue grow: admitting, planning, packing,
committing and detokenizing, for streams that start and end all the time. The second is for whole
calls, from checking the prompts to the last result, in all threads together.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from jaxllm import LLM, SamplingParams
from jaxllm.runner.program_keys import Key, SampleAndDraft
from jaxllm.runner.sample_and_draft import Sampled

INPUT_LEN, LONGEST_OUTPUT, PAGE_SIZE = 128, 256, 64
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


@contextmanager
def without_device(
    tokenizer: str | None, vocab_size: int, batch: int, max_len: int
) -> Iterator[LLM]:
    rng = np.random.default_rng(1)

    def launch(key: Key, *_: Any) -> Sampled | None:
        if not isinstance(key, SampleAndDraft):
            return None
        return Sampled(
            jax.device_put(rng.integers(vocab_size, size=(key.num_rows, 1))), *[None] * 3
        )

    single_steps = patch("jaxllm.engine.startup.steps_a_launch", return_value=1)
    with tempfile.TemporaryDirectory() as folder, single_steps:
        sizes = {"vocab_size": vocab_size, "max_position_embeddings": max_len}
        Path(folder, "config.json").write_text(json.dumps(CONFIG | sizes))
        llm = LLM(
            folder,
            load_format="dummy",
            tokenizer=tokenizer,
            max_num_seqs=batch,
            max_num_batched_tokens=8 * batch,
            block_size=PAGE_SIZE,
            kv_cache_tokens=batch * (max_len + PAGE_SIZE),
        )
    with llm._engine.replicas.paused() as [loop]:
        runner = loop.runner
    with patch.object(runner, "launch", launch), llm:
        yield llm


@contextmanager
def full_load(
    tokenizer: str, vocab_size: int, batch: int, queue: int, num_steps: int
) -> Iterator[Callable[[], None]]:
    """Gives a function that runs one step, and replaces the requests that it finished."""
    rng = np.random.default_rng(0)
    count = batch + queue + 4 * num_steps * batch // LONGEST_OUTPUT + batch
    prompts = rng.integers(vocab_size, size=(count, INPUT_LEN)).tolist()
    lengths = rng.integers(1, LONGEST_OUTPUT, count).tolist()
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths]
    with (
        without_device(tokenizer, vocab_size, batch, INPUT_LEN + LONGEST_OUTPUT) as llm,
        llm._engine.replicas.paused() as [loop],
    ):
        requests = llm._engine.requests.from_prompts(prompts, params)
        loop.on_updates = lambda: None  # or the engine's thread would take the updates

        def step() -> None:
            loop.step()
            for update in loop.take_updates():
                if update.finished:
                    loop.add(requests.pop(), streaming=True)

        for _ in range(batch + queue):
            loop.add(requests.pop(), streaming=True)
        while loop.stats().num_running < 0.95 * batch:
            step()
        yield step
        stats = loop.stats()
        assert stats.num_running + stats.num_waiting == batch + queue, "the load has fallen"
        for request_id in list(loop._outputs.req_states):
            loop.abort(request_id)
        loop.step()


def time_call(llm: LLM, streaming: bool, count: int, length: int) -> tuple[float, float]:
    """CPU seconds until the first launch and until the end, for `length` tokens in and out."""
    vocab_size = llm._engine.spec.config.vocab_size
    prompts = np.random.default_rng().integers(vocab_size, size=(count, length)).tolist()
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
    with llm._engine.replicas.paused() as [loop]:
        launch, times = loop.runner.launch, []

    def timed_launch(key: Key, *arguments: Any) -> Any:
        times.append(time.process_time())
        return launch(key, *arguments)

    with patch.object(loop.runner, "launch", timed_launch):
        started = time.process_time()
        if streaming:
            deque(llm.stream(prompts, params), maxlen=0)
        else:
            llm.generate(prompts, params, use_tqdm=False)
        return times[0] - started, time.process_time() - started


def print_steps(args: argparse.Namespace) -> None:
    print("batch  queue  median ms  mean ms  slowest ms  mean us a request")
    for batch, queue in itertools.product(args.batch, args.queue):
        ms = []
        with full_load(args.tokenizer, args.vocab_size, batch, queue, args.steps) as step:
            for _ in range(args.steps):
                started = time.thread_time()
                step()
                ms.append(1e3 * (time.thread_time() - started))
        median, mean = statistics.median(ms), statistics.mean(ms)
        print(
            f"{batch:5} {queue:6} {median:10.2f} {mean:8.2f} {max(ms):11.2f} "
            f"{1e3 * mean / batch:18.1f}",
            flush=True,
        )


def print_calls(args: argparse.Namespace) -> None:
    print("tokenizer  call      prompts  in and out  ms to the first step  us a token")
    for tokenizer, length in itertools.product((None, args.tokenizer), args.lengths):
        count = args.tokens // length
        with without_device(tokenizer, args.vocab_size, max(args.batch), 2 * length) as llm:
            for call in "generate", "stream":
                first, total = time_call(llm, call == "stream", count, length)
                print(
                    f"{'yes' if tokenizer else 'no':10} {call:9} {count:7} {length:11} "
                    f"{1e3 * first:21.0f} {1e6 * total / (count * length):11.1f}",
                    flush=True,
                )


def main() -> None:
    tables = {"steps": print_steps, "calls": print_calls}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocab-size", type=int, default=49152)
    parser.add_argument(
        "--batch", type=int, nargs="+", default=[200, 2000], help="calls use the largest"
    )
    parser.add_argument("--queue", type=int, nargs="+", default=[200, 20000])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 1000])
    parser.add_argument("--tokens", type=int, default=1_280_000, help="that one call generates")
    args = parser.parse_args()
    for name in args.tables:
        tables[name](args)


if __name__ == "__main__":
    main()
