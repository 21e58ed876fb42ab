"""The whole engine beside the baseline and published figures, on one GPU in one run.

Prints the table of docs/performance.md. Random weights and default settings, and Llama-3.1-8B's
shape unless a row names another.
"""

import argparse
import importlib.util
import json
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from benchmarks import speed_table, suite
from benchmarks.subjects import Baseline, Subject
from benchmarks.suite import Case, Row
from benchmarks.workloads import Figure, Skipped
from jaxllm import CheckpointError
from jaxllm.models.registry import read_config
from jaxllm.weights.source import Source


class Results:
    """Figures by their cases' titles. Each is written to the file, if any, as soon as it is in."""

    def __init__(self, path: Path | None) -> None:
        saved = json.loads(path.read_text()) if path and path.exists() else {}
        self.path = path
        self.figures = {title: Figure(**fields) for title, fields in saved.items()}
        self.failures: list[str] = []

    def add(self, case: Case, figure: Figure) -> None:
        print(f"{case.title}: {figure.value:.2f} {case.work.unit}", file=sys.stderr, flush=True)
        self.figures[case.title] = figure
        if self.path:
            saved = {title: asdict(each) for title, each in self.figures.items()}
            self.path.write_text(json.dumps(saved, indent=1))

    @contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        """Reports an error, and lets the run go on."""
        try:
            yield
        except Skipped as reason:
            print(f"{title}: skipped, since {reason}", file=sys.stderr, flush=True)
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{title}: {type(error).__name__}: {error}")


def measure(cases: Iterable[Case], results: Results) -> None:
    """Starts each subject once, for all of its cases."""
    by_subject: dict[Subject, list[Case]] = {}
    for case in sorted(dict.fromkeys(cases), key=lambda case: not case.subject.needs_free_gpu):
        by_subject.setdefault(case.subject, []).append(case)
    for subject, own in by_subject.items():
        with results.attempt(subject.title):
            measure_on(subject, own, results)


def measure_on(subject: Subject, cases: Sequence[Case], results: Results) -> None:
    with subject.open([case.work for case in cases]) as run:
        for case in cases:
            with results.attempt(case.title):
                results.add(case, run(case.work))


def cases_of(rows: Iterable[Row]) -> list[Case]:
    """Returns the rows' own cases, and those that they are compared with."""
    return [case for row in rows for case in (row.reference, row.case) if isinstance(case, Case)]


def model_name(given: str) -> str:
    """Returns what `LLM` takes for this model, whose config must be one that it supports."""
    name, path = given, Path(given)
    if path.name == "config.json":
        if not path.is_file():
            raise argparse.ArgumentTypeError(f"there is no file {given}")
        name = str(path.parent)
    try:
        read_config(Source.find(name, dummy=True))
    except CheckpointError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, dict.fromkeys(row.name for row in suite.rows((), "", ""))
    add(
        "--model",
        nargs="+",
        type=model_name,
        default=(),
        help="shapes' names, folders or config.json files, in place of each part's own models",
    )
    add(
        "--only",
        nargs="*",
        metavar="PART",
        help=f"measure only these; `steps` means every `steps/...`: {', '.join(names)}",
    )
    add("--results", type=Path, help="a JSON file to start from and to add to")
    add("--resume", action="store_true", help="measure only what that file lacks")
    add("--baseline-python", default=sys.executable, help="a Python with PyTorch and FlashInfer")
    add("--no-baseline", action="store_true", help="do not run the baseline")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub id or folder")
    add("--bandwidth", type=float, default=3.12, help="the GPU's, in TB/s; by default an H100's")
    add("--plot", type=Path, help="an SVG file to draw; needs matplotlib")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(arguments)
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    if args.bandwidth <= 0:
        parser.error("--bandwidth must be above 0")
    rows = list(suite.rows(args.model, args.tokenizer, args.baseline_python))
    parts = [row.name for row in rows] if args.only is None else args.only
    if unknown := [part for part in parts if not any(row.is_in(part) for row in rows)]:
        parser.error(f"--only: these models have no part named {', '.join(unknown)}")

    results = Results(args.results)
    cases = cases_of(row for row in rows if any(map(row.is_in, parts)))
    if args.no_baseline:
        cases = [case for case in cases if not isinstance(case.subject, Baseline)]
    if args.resume:
        cases = [case for case in cases if case.title not in results.figures]
    measure(cases, results)

    table = speed_table.compare(rows, results.figures)
    print(speed_table.markdown(table, args.bandwidth))
    if args.plot:
        speed_table.plot(table, args.plot)
    if results.failures:
        sys.exit(
            "\n".join(
                ["These failed, so any figure for them is from an earlier run:", *results.failures]
            )
        )


if __name__ == "__main__":
    main()
