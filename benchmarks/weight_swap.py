"""Times `update_weights` from arrays on the same device, and `sleep` with `wake_up`."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import jax

from jaxllm import LLM, SamplingParams, load_model
from jaxllm.weights.live import of_model


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report(title: str, work: Callable[[], object], repeats: int) -> None:
    first, *later = (seconds(work) for _ in range(1 + repeats))
    print(f"{title}: first {first:.3f} s; then", *(f"{each:.3f}" for each in later), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--quantization")
    parser.add_argument("--repeats", type=int, default=3)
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

        def nap() -> None:
            llm.sleep()
            llm.wake_up()

        report("Sleep and wake up", nap, args.repeats)
        report("64 tokens", generate, args.repeats)


if __name__ == "__main__":
    main()
