"""The benchmark's outcomes as a table, as JSON and as a chart."""

import importlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from faltung.bench.case import OURS
from faltung.bench.race import Outcome


@dataclass(frozen=True)
class TimesTable:
    contenders: Sequence[str]
    peak_gflops: float | None

    def _line(self, name: str, algorithm: str, times: Sequence[str], rate: str, share: str, speedup: str) -> str:
        cells = [f"{name:22}{algorithm:10}", *(f"{time:>12}" for time in times), f"{rate:>9}"]
        return "".join(cells + [f"{share:>9}"] * bool(self.peak_gflops) + [f"{speedup:>10}"] * (len(times) > 1))

    def header(self) -> str:
        return self._line("ms per call", "algorithm", self.contenders, "GFLOP/s", "of peak", "speed-up")

    def row(self, outcome: Outcome) -> str:
        seconds = outcome.seconds
        times = [f"{seconds[name] * 1e3:.3f}" if name in seconds else "-" for name in self.contenders]
        rate = outcome.flops / seconds[OURS] / 1e9 if OURS in seconds else 0
        line = self._line(
            outcome.name,
            outcome.algorithm,
            times,
            f"{rate:.1f}" if rate else "-",
            f"{rate / self.peak_gflops:.0%}" if rate and self.peak_gflops else "-",
            f"{outcome.speedup:.2f}x" if outcome.speedup else "-",
        )
        return "\n".join([line, *(f"  {name} failed: {reason}" for name, reason in outcome.failures.items())])


def errors(outcome: Outcome) -> str:
    return "  relative errors: " + ", ".join(f"{name} {error:.1e}" for name, error in outcome.errors.items())


def mean_speedups(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Geometric means over the fastest peer, for each family and for "all"."""
    groups: dict[str, list[float]] = {}
    for outcome in outcomes:
        if outcome.speedup:
            groups.setdefault(outcome.family, []).append(outcome.speedup)
    if groups:
        groups["all"] = [speedup for group in groups.values() for speedup in group]
    return {name: statistics.geometric_mean(group) for name, group in groups.items()}


def summary(outcomes: Sequence[Outcome], reference: str) -> str:
    failed = [outcome.name for outcome in outcomes if OURS not in outcome.seconds]
    lines = [f"{len(outcomes) - len(failed)} of {len(outcomes)} results agree with {reference}."]
    if failed:
        lines.append(f"Failed: {', '.join(failed)}")
    if means := mean_speedups(outcomes):
        least, name = min((outcome.speedup, outcome.name) for outcome in outcomes if outcome.speedup)
        listed = ", ".join(f"{family} {mean:.2f}x" for family, mean in means.items())
        lines.append(f"Speed-up over the fastest peer (geometric mean): {listed}. Least: {least:.2f}x on {name}.")
    return "\n".join(lines)


def as_json(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    cases = [asdict(outcome) | {"speedup": outcome.speedup} for outcome in outcomes]
    return {"cases": cases, "mean_speedups": mean_speedups(outcomes)}


def plot(outcomes: Sequence[Outcome], title: str, path: Path) -> None:
    """A bar for each case: the speed-up over the fastest peer or, where no peer raced, the time."""
    raced = [outcome for outcome in outcomes if outcome.speedup]
    shown = raced or [outcome for outcome in outcomes if OURS in outcome.seconds]
    figure = importlib.import_module("matplotlib.figure").Figure((9, 1.6 + 0.24 * len(shown)), layout="constrained")
    axes = figure.subplots()
    # Bars grow from 1 on a logarithmic axis, so that a loss is as long as the same gain.
    base = 1 if raced else 0
    for family in dict.fromkeys(outcome.family for outcome in shown):
        rows = {row: outcome for row, outcome in enumerate(shown) if outcome.family == family}
        values = [outcome.speedup or outcome.seconds[OURS] * 1e3 for outcome in rows.values()]
        bars = axes.barh(list(rows), [value - base for value in values], left=base, label=family)
        units = [f"x {outcome.fastest_peer}" if raced else " ms" for outcome in rows.values()]
        labels = [f"{value:.2f}{unit}" for value, unit in zip(values, units, strict=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    if raced:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = not raced
    axes.margins(x=0.2, y=0.01)
    axes.set_yticks(range(len(shown)), [outcome.name for outcome in shown], fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over the fastest peer" if raced else "ms per call")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=8, frameon=False, fontsize=9)
    figure.savefig(path, dpi=130)
