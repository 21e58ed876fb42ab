"""Time per token with each kind of quantisation against bf16, in one run.

Llama-3.1-8B's shape with random weights. Other arguments go to `jaxllm bench latency`.
"""

import argparse
import sys

from benchmarks.decode import run

# Each setting's flags and batch sizes.
SETTINGS = {
    "bf16": ((), (1, 64, 256)),
    "fp8": (("--quantization=fp8",), (1,)),
    "int8": (("--quantization=int8",), (1,)),
    "int4": (("--quantization=int4",), (1,)),
    "fp8+kv": (("--quantization=fp8", "--kv-cache-dtype=fp8"), (64, 256)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="llama-3.1-8b")
    args, extra = parser.parse_known_args()
    bench = sys.executable, "-m", "jaxllm", "bench", "latency", args.model, "--load-format=dummy"
    plain: dict[int, float] = {}
    for name, (flags, sizes) in SETTINGS.items():
        batches = (f"--batch-size={size}" for size in sizes)
        report = run(*bench, "--json", f"--max-num-seqs={max(sizes)}", *flags, *batches, *extra)
        for size, each in zip(sizes, report["runs"], strict=True):
            ratio = (took := each["time_per_token_ms"]) / plain.setdefault(size, took)
            print(
                f"{report['device']}  {name:7} batch {size:3} {took:7.2f} ms {ratio:5.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
