"""Time per token of the whole engine beside the baseline's step, on one GPU in one run.

Llama-3.1-8B's shape with random bf16 weights, at a mean context of 1,024. Other arguments go to
`jaxllm bench latency`.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

BATCH_SIZES = ("1", "8", "64", "256")


def run(*command: str | Path) -> Any:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def time_baseline(python: str, batch_sizes: Sequence[str]) -> dict[str, float]:
    script = Path(__file__).with_name("baseline.py")
    milliseconds = run(python, script, "--context=1024", "--batch-size", *batch_sizes)
    print(f"baseline, ms: {milliseconds}", file=sys.stderr)
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline-python", default=sys.executable, help="a Python with PyTorch and FlashInfer"
    )
    args, extra = parser.parse_known_args()
    baseline = time_baseline(args.baseline_python, BATCH_SIZES)
    report = run(
        *(sys.executable, "-m", "jaxllm", "bench", "latency", "llama-3.1-8b", "--json"),
        *("--load-format=dummy", "--input-len=896", "--output-len=256", *extra),
        *(f"--batch-size={size}" for size in BATCH_SIZES),
    )
    print(f"{report['device']}, {report['peak_gigabytes_per_second']:.0f} GB/s measured")
    print("batch  context  baseline ms  jaxllm ms  ratio  bandwidth  first token ms")
    for size, figures in zip(BATCH_SIZES, report["runs"], strict=True):
        ours = figures["time_per_token_ms"]
        print(
            f"{size:>5} {figures['mean_context']:8.0f} {baseline[size]:12.2f} {ours:10.2f} "
            f"{ours / baseline[size]:6.3f} {figures['bandwidth_share']:10.0%} "
            f"{figures['time_to_first_token_ms']:15.0f}"
        )


if __name__ == "__main__":
    main()
