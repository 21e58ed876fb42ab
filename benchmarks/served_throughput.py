"""Throughput of `jaxllm serve` with streaming clients beside the offline engine's, in one run.

By default Llama-3.1-8B's shape with random weights. Other arguments are engine flags, and go to
both `jaxllm bench throughput` and `jaxllm serve`.
"""

import argparse
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks.subjects import run

JAXLLM = sys.executable, "-m", "jaxllm"
HEADER = """{model} on {num_devices} x {device}, {clients} clients
                          output tokens/s            first token ms        ms/token
input  output  requests  offline   served  ratio          p50 / p99       p50 / p99  client CPU"""


class Workload(NamedTuple):
    input_len: int
    output_len: int
    num_prompts: int

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={size}" for name, size in self._asdict().items()]


WORKLOADS = Workload(128, 128, 2048), Workload(896, 256, 1024)


@contextmanager
def serving(model: str, engine: list[str]) -> Iterator[str]:
    """Yields the URL of a server that is ready."""
    command = *JAXLLM, "serve", model, "--port=0", *engine
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace")
    assert server.stderr
    try:
        for line in server.stderr:
            sys.stderr.write(line)
            if ready := re.search(r"Serving .* on (http://127\.0\.0\.1:\d+)", line):
                break
        else:
            sys.exit(f"the server ended with status {server.wait()} before it was ready")
        # The server would stall on a full pipe.
        log_reader = threading.Thread(
            target=sys.stderr.writelines, args=[server.stderr], daemon=True
        )
        log_reader.start()
        yield ready[1]
    finally:
        server.terminate()
        try:
            server.wait(60)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
    log_reader.join(5)
    if server.returncode:
        sys.exit(f"the server ended with status {server.returncode}")


def show(workload: Workload, offline: dict[str, Any], served: dict[str, Any]) -> None:
    ceiling, rate = offline["runs"][0]["tokens_per_second"], served["output_tokens_per_second"]
    first, per_token = (
        "{p50:.1f} / {p99:.1f}".format(**spread) if spread else "-"
        for spread in (served["time_to_first_token_ms"], served["time_per_token_ms"])
    )
    print(
        f"{workload.input_len:5} {workload.output_len:7} {workload.num_prompts:9} {ceiling:8.0f} "
        f"{rate:8.0f} {rate / ceiling:6.3f} {first:>18} {per_token:>15} "
        f"{served['client_cpu_share']:11.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--load-format", default="dummy")
    parser.add_argument("--concurrency", type=int, default=256, help="clients, and max_num_seqs")
    parser.add_argument("--vocab-size", type=int, default=30_000, help="at most the model's")
    parser.add_argument(
        "--workload",
        action="append",
        nargs=3,
        type=int,
        metavar=("INPUT_LEN", "OUTPUT_LEN", "NUM_PROMPTS"),
        help="may be repeated",
    )
    args, extra = parser.parse_known_args()
    workloads = [Workload(*sizes) for sizes in args.workload or WORKLOADS]
    # Offline, all requests are queued at once: this gives it the batch that the clients make.
    engine = [f"--load-format={args.load_format}", f"--max-num-seqs={args.concurrency}", *extra]
    offline = [
        run(*JAXLLM, "bench", "throughput", args.model, "--json", *workload.flags(), *engine)
        for workload in workloads
    ]
    with serving(args.model, engine) as url:
        bench = (
            *(*JAXLLM, "bench", "serve", args.model, "--json", f"--url={url}"),
            *(f"--concurrency={args.concurrency}", f"--vocab-size={args.vocab_size}"),
        )
        print(HEADER.format(clients=args.concurrency, **offline[0]))
        for workload, report in zip(workloads, offline, strict=True):
            # Untimed, since the offline figure leaves out compilation too.
            run(*bench, *workload._replace(num_prompts=args.concurrency).flags())
            show(workload, report, run(*bench, *workload.flags()))


if __name__ == "__main__":
    main()
