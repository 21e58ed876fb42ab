"""Seconds from a new process to an engine with every program compiled, cold and then warm.

The settings are the defaults. The time to make the random weights is shown apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator

from huggingface_hub.constants import HF_HUB_CACHE

CHILD = """
import sys, time, jaxllm
options = {"tokenizer": sys.argv[2] or None, "max_loras": int(sys.argv[3])}
llm = jaxllm.LLM(sys.argv[1], load_format="dummy", **options)
llm.warmup()
print(time.time(), llm._engine.load_seconds)
"""


def starts(model: str, tokenizer: str = "", max_loras: int = 1) -> Generator[tuple[float, float]]:
    """Starts one process after another, with a compile cache that is empty at first.

    Yields the seconds that each took without the weights, and those for the weights.
    """
    command = [sys.executable, "-c", CHILD, model, tokenizer, str(max_loras)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}
        environment["HF_HUB_CACHE"] = HF_HUB_CACHE  # or it would move too, and download again
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        while True:
            started = time.time()
            ready, weights = map(float, subprocess.check_output(command, env=environment).split())
            yield ready - started - weights, weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b", help="a shape's name or a folder")
    parser.add_argument("--tokenizer", default="", help="hub id or folder; a shape has none")
    parser.add_argument("--max-loras", type=int, default=1)
    args = parser.parse_args()
    times = starts(args.model, args.tokenizer, args.max_loras)
    for state, (seconds, weights) in zip(("cold", "warm"), times, strict=False):
        print(f"{state}: {seconds:.1f} s, and {weights:.1f} s for weights")


if __name__ == "__main__":
    main()
