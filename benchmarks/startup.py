"""Seconds from a new process to an engine with every program compiled, cold and then warm.

Llama-3.1-8B's shape with default settings. The time to make the random weights is shown apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from huggingface_hub.constants import HF_HUB_CACHE

CHILD = """
import sys, time, jaxllm
options = {"tokenizer": sys.argv[1] or None, "max_loras": int(sys.argv[2])}
llm = jaxllm.LLM("llama-3.1-8b", load_format="dummy", **options)
llm.warmup()
print(time.time(), llm._engine.load_seconds)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="", help="hub id or folder; the shape has none")
    parser.add_argument("--max-loras", type=int, default=1)
    args = parser.parse_args()
    command = [sys.executable, "-c", CHILD, args.tokenizer, str(args.max_loras)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}
        environment["HF_HUB_CACHE"] = HF_HUB_CACHE  # or it would move too, and download again
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        for state in "cold", "warm":
            started = time.time()
            ready, weights = map(float, subprocess.check_output(command, env=environment).split())
            print(f"{state}: {ready - started - weights:.1f} s, and {weights:.1f} s for weights")


if __name__ == "__main__":
    main()
