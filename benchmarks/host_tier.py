"""Times the first token of a prompt that was evicted to the host, and what the tier costs."""

import argparse
import time

import jax

from benchmarks.workloads import random_prompts
from jaxllm import LLM, SamplingParams


def greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def first_token(llm: LLM, title: str, prompt: list[int]) -> list[int]:
    """Prints the time to the first token, and returns all 32."""
    pages, started = llm.stats().num_restored_pages, time.perf_counter()
    first = next(stream := llm.stream(prompt, greedy(32)))
    seconds, deltas = time.perf_counter() - started, [first, *stream]
    pages = llm.stats().num_restored_pages - pages
    print(f"{title}: {seconds:.3f} s, {first.num_cached_tokens} cached, {pages} pages restored")
    return [token for delta in deltas for token in delta.outputs[0].token_ids]


def throughput(llm: LLM, prompts: list[list[int]], num_tokens: int) -> float:
    started = time.perf_counter()
    llm.generate(prompts, greedy(num_tokens), use_tqdm=False)
    return len(prompts) * num_tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--gib", type=float, default=32, help="of host memory")
    parser.add_argument("--length", type=int, default=30000, help="of the evicted prompt")
    parser.add_argument("--kv-cache-tokens", type=int, help="by default what the card holds")
    parser.add_argument("--filler", type=int, default=2048, help="the other prompts' length")
    args = parser.parse_args()
    print(jax.devices()[0].device_kind)
    for gib in None, args.gib:
        options = {"kv_offloading_size": gib, "kv_cache_tokens": args.kv_cache_tokens}
        with LLM(args.model, load_format="dummy", max_loras=0, **options) as llm:
            llm.warmup()
            limits = llm._engine.spec.limits
            count = limits.num_pages // limits.pages_to_hold(args.filler) + 1  # evicts all else
            fillers = random_prompts(llm, 2 * count, args.filler)
            [prompt] = random_prompts(llm, 1, args.length)
            print(f"kv_offloading_size={gib}")
            first_token(llm, "Computed", prompt)
            hit = first_token(llm, "Hit on the device", prompt)
            throughput(llm, fillers[:count], 1)
            same = first_token(llm, "Evicted", prompt) == hit
            rate = throughput(llm, fillers[count:], 128)
            print(f"Same tokens as the hit: {same}. With no reuse: {rate:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
