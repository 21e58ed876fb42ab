"""Times `update_weights` from arrays on the same device, idle and amid requests, and sleeping."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np

from benchmarks.workloads import random_prompts
from jaxllm import LLM, SamplingParams, load_model
from jaxllm.weights.live import of_model


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report(title: str, work: Callable[[], object], repeats: int) -> None:
    first, *later = (seconds(work) for _ in range(1 + repeats))
    print(f"{title}: first {first:.3f} s; then", *(f"{each:.3f}" for each in later), flush=True)


def pause_amid_requests(llm: LLM, swap: Callable[[], None], count: int, length: int) -> float:
    """Swaps while all requests decode. Returns the longest wait for a token after that began."""
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
    versions, times, swapping = defaultdict[str, list[int]](list), [], None
    with ThreadPoolExecutor(1) as thread:
        for delta in llm.stream(random_prompts(llm, count, length), params):
            versions[delta.request_id] += delta.outputs[0].weight_versions
            if len(versions) == count:
                times.append(time.perf_counter())
                swapping = swapping or thread.submit(swap)
    if swapping:
        swapping.result()
    if any(len(each) != length or len(set(each)) != 2 for each in versions.values()):
        raise RuntimeError("not every request ran to its end across the swap")
    return float(np.diff(times).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--quantization")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=256, help="that run during a swap")
    parser.add_argument("--length", type=int, default=256, help="of their prompts and outputs")
    args = parser.parse_args()
    model = load_model(args.model, load_format="dummy")
    arrays = jax.block_until_ready(
        {name: tensor.read() for name, tensor in of_model(model).items()}
    )
    print(jax.devices()[0].device_kind)
    with LLM(args.model, load_format="dummy", quantization=args.quantization) as llm:
        params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
        generate = partial(llm.generate, [1, 2, 3], params, use_tqdm=False)
        report("64 tokens", generate, args.repeats)
        report("Swap from a mapping", partial(llm.update_weights, arrays), args.repeats)
        report("Swap from a Flax model", partial(llm.update_weights, model), args.repeats)

        swap = partial(llm.update_weights, model, mode="keep")
        runs = range(1 + args.repeats)  # the first compiles
        pauses = [pause_amid_requests(llm, swap, args.requests, args.length) for _ in runs][1:]
        print(f"Pause of {args.requests} requests in mode keep:", *(f"{s:.3f}" for s in pauses))

        def nap() -> None:
            llm.sleep()
            llm.wake_up()

        report("Sleep and wake up", nap, args.repeats)
        report("64 tokens", generate, args.repeats)


if __name__ == "__main__":
    main()
