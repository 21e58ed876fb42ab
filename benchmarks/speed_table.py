"""Shows the results of `benchmarks.speed` as a Markdown table and as a plot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.suite import Case, Row
from benchmarks.workloads import Figure

_TIME_DECIMALS = {"ms": 2, "s": 1}  # all other units are rates or counts


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A row with its figures."""

    title: str
    unit: str
    ours: Figure
    theirs: float | None
    whose: str

    @property
    def speed(self) -> float | None:
        """Our speed as a multiple of theirs."""
        if self.theirs is None:
            return None
        ratio = self.ours.value / self.theirs
        return 1 / ratio if self.unit in _TIME_DECIMALS else ratio

    def cells(self, terabytes_per_second: float) -> list[str]:
        style, limit = f",.{_TIME_DECIMALS.get(self.unit, 0)}f", ""
        if self.ours.bytes_read:
            ms = self.ours.bytes_read / terabytes_per_second / 1e9
            limit = f"{ms:.2f}, {ms / self.ours.value:.0%}"
        cells = [self.title, f"{self.ours.value:{style}} {self.unit}", limit]
        if self.theirs is None:
            return [*cells, "", ""]
        return [*cells, f"{self.theirs:{style}}, {self.whose}", f"{self.speed:.3f}"]


def compare(rows: Iterable[Row], results: Mapping[str, Figure]) -> list[Comparison]:
    """Leaves out the rows that have no result."""

    def value_of(reference: Case | float | None) -> float | None:
        if isinstance(reference, Case):
            return results[reference.title].value if reference.title in results else None
        return reference

    return [
        Comparison(
            title=row.case.title,
            unit=row.case.work.unit,
            ours=results[row.case.title],
            theirs=value_of(row.reference),
            whose=row.whose,
        )
        for row in rows
        if row.case.title in results
    ]


def markdown(table: Sequence[Comparison], terabytes_per_second: float) -> str:
    lines = [f"| {' | '.join(row.cells(terabytes_per_second))} |" for row in table]
    return "\n".join(
        ["| Work | jaxllm | Limit | Compared with | Speed |", "|---" * 5 + "|", *lines]
    )


def plot(table: Sequence[Comparison], path: Path) -> None:
    """Draws the rows that are compared with others' work."""
    from matplotlib import pyplot

    shown = [row for row in table if row.speed and not row.whose.startswith("our")]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxllm"}
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes.set_yticks(range(len(shown)), [row.title for row in shown])
    for whose in dict.fromkeys(row.whose for row in shown):
        speeds = {i: row.speed or 0 for i, row in enumerate(shown) if row.whose == whose}
        bars = axes.barh(list(speeds), list(speeds.values()), label=whose)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("jaxllm's speed as a multiple of the other's")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
