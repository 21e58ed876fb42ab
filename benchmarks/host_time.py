"""The host's own time for a step, as the batch and the queue grow. It needs no GPU.

That is admitting, planning, packing, committing and detokenizing, for streams that start and end
all the time. Nothing is launched: random tokens stand in for the device's.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from jaxllm import LLM, SamplingParams
from jaxllm.runtime.decide import Drawn
from jaxllm.runtime.programs import Decide, Key

INPUT_LEN, LONGEST_OUTPUT, PAGE_SIZE = 128, 256, 64
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": INPUT_LEN + LONGEST_OUTPUT,
}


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

    def launch(key: Key, *_: Any) -> Drawn | None:
        if not isinstance(key, Decide):
            return None
        return Drawn(jax.device_put(rng.integers(vocab_size, size=(key.num_rows, 1))), *[None] * 3)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"vocab_size": vocab_size}))
        llm = LLM(
            folder,
            load_format="dummy",
            tokenizer=tokenizer,
            max_num_seqs=batch,
            max_num_batched_tokens=8 * batch,
            block_size=PAGE_SIZE,
            kv_cache_tokens=batch * (INPUT_LEN + LONGEST_OUTPUT),
        )
    requests = llm._engine.requests.from_prompts(prompts, params)
    with llm, llm._engine.replicas.paused() as [loop], patch.object(loop.runner, "launch", launch):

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
        for request_id in list(loop._ledger.jobs):
            loop.abort(request_id)
        loop.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocab-size", type=int, default=49152)
    parser.add_argument("--batch", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--queue", type=int, nargs="+", default=[200, 20000])
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    print("batch  queue  median ms  mean ms  slowest ms  mean us a request")
    for batch in args.batch:
        for queue in args.queue:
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


if __name__ == "__main__":
    main()
