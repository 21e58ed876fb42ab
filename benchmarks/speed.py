"""The whole engine beside the baseline and published figures, on one GPU in one run.

Prints the table of docs/performance.md. Random weights and default settings, and Llama-3.1-8B's
shape unless a row names another.
"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import workloads

type Results = dict[str, dict[str, float]]

# Output tokens a second on one H100, from the performance overviews of TensorRT-LLM 0.12
# (Llama-3-8B in 16 bits) and 0.20 (Llama-3.1-8B in FP8), and its figure for gpt-oss.
PUBLISHED = {
    "bf16": {"128/128": 15567, "2048/128": 1852},
    "fp8-kv": {"128/128": 27688, "1000/1000": 15271, "2048/128": 3415},
    "gpt-oss-20b": {"1000/1000": 11557},
}
TITLES = {"bf16": "bf16", "fp8": "FP8", "int8": "INT8", "int4": "INT4", "fp8-kv": "FP8 and FP8 KV"}
TITLES |= {"tree": "Medusa, 63 paths", "useless-heads": "Medusa's default, useless heads"}
TITLES |= {"vicuna-tree": "Vicuna-7B, Medusa, 63 paths"}
MODELS = {
    "qwen3-moe": "Qwen3-30B-A3B",
    "gpt-oss-20b": "gpt-oss-20b",
    "gpt-oss-120b": "gpt-oss-120b",
}
MODELS |= {"qwen3.5": "Qwen3.5-27B", "qwen3.5-moe": "Qwen3.5-35B-A3B, block FP8"}
TITLES |= MODELS | {"qwen3.5-tree": "Qwen3.5-27B, 15 paths"}
# What an engine's step is compared with: its name in the results, and in the table.
_BASELINE, _PLAIN = ("baseline", "baseline"), ("bf16", "our bf16")
REFERENCES = {"bf16": _BASELINE, "tree": _BASELINE, "vicuna-tree": ("vicuna", "our plain step")}
REFERENCES |= {"qwen3.5-tree": ("qwen3.5", "our plain step")}


class Row(NamedTuple):
    work: str
    unit: str
    ours: float
    theirs: float | None
    whose: str

    @property
    def speed(self) -> float | None:
        """As a multiple of theirs."""
        if self.theirs is None:
            return None
        return self.theirs / self.ours if self.unit == "ms" else self.ours / self.theirs

    def markdown(self) -> str:
        def figure(value: float) -> str:
            return f"{value:,.{2 if self.unit == 'ms' else 0}f}"

        other = f"{figure(self.theirs)}, {self.whose} | {self.speed:.3f}" if self.theirs else " | "
        return f"| {self.work} | {figure(self.ours)} {self.unit} | {other} |"


def rows(results: Results) -> Iterator[Row]:
    for name, title in TITLES.items():
        reference, whose = REFERENCES.get(name, ("", "") if name in MODELS else _PLAIN)
        for key, value in results.get(name, {}).items():
            if key.startswith("batch"):
                work = key.removesuffix(" at 1024").replace(" at ", ", context ")
                theirs = results.get(reference, {}).get(key)
                yield Row(f"{title}, {work}", "ms", value, theirs, whose)
            elif key.startswith("experts"):
                yield Row(
                    f"{title}, {key.removeprefix('experts at ')}",
                    "experts a layer",
                    value,
                    None,
                    "",
                )
    for name, queues in PUBLISHED.items():
        for key, theirs in queues.items():
            if ours := results.get(name, {}).get(key):
                whose = "TensorRT-LLM (published)"
                yield Row(f"{TITLES[name]}, {key}", "tokens/s", ours, theirs, whose)
    rates = results.get("attention", {})
    for size in (key.removesuffix(" cudnn") for key in rates if key.endswith(" cudnn")):
        ours, theirs = rates[f"{size} jaxllm"], rates[f"{size} cudnn"]
        yield Row(f"Attention over prompts, {size}", "TFLOP/s", ours, theirs, "unpaged cuDNN")


def plot(table: list[Row], path: Path) -> None:
    """The rows that are compared with others' work."""
    from matplotlib import pyplot

    shown = [row for row in table if row.speed and not row.whose.startswith("our")]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxllm"}
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes.set_yticks(range(len(shown)), [row.work for row in shown])
    for whose in dict.fromkeys(row.whose for row in shown):
        speeds = {i: row.speed or 0 for i, row in enumerate(shown) if row.whose == whose}
        bars = axes.barh(list(speeds), list(speeds.values()), label=whose)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("jaxllm's speed as a multiple of the other's")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["baseline", *workloads.ENGINES, "attention"]  # the first needs the GPU to itself
    parser.add_argument("--only", nargs="*", choices=names, default=names, help="measure these")
    parser.add_argument(
        "--baseline-python", default=sys.executable, help="a Python with PyTorch and FlashInfer"
    )
    parser.add_argument("--results", type=Path, help="a JSON file to start from and to add to")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw; needs matplotlib")
    args = parser.parse_args()
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    jobs = {name: engine.measure for name, engine in workloads.ENGINES.items()}
    jobs |= {"baseline": partial(workloads.baseline, args.baseline_python)}
    jobs |= {"attention": workloads.attention}
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for name in (name for name in names if name in args.only):
        results[name] = {}
        for key, value in jobs[name]():
            print(f"{name}, {key}: {value:.2f}", file=sys.stderr, flush=True)
            results[name][key] = value
            if args.results:
                args.results.write_text(json.dumps(results, indent=1))
    table = list(rows(results))
    print("| Work | jaxllm | Compared with | Speed |\n|---|---|---|---|")
    print("\n".join(row.markdown() for row in table))
    if args.plot:
        plot(table, args.plot)


if __name__ == "__main__":
    main()
