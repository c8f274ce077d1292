"""What a network does, step by step."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    """One step of a network, as a row of its report."""

    operation: str
    algorithm: str = ""
    dtype: str = "float32"
    """The type of its result, after that of its input if the two differ."""
    shape: tuple[int, ...] | None = None
    """The shape of its result."""
    fused: tuple[str, ...] = ()
    """What it does on the way. A function that it applies to its input is marked "before"."""
    names: tuple[str, ...] = ()
    """The names of the model's operators that it does the work of."""
    flops: int = 0
    depth_first: bool = False
    """Whether it takes turns with its neighbours, band by band."""
    seconds: float | None = None


def tabulate(steps: Sequence[StepReport], peak_flops: float | None = None) -> str:
    """A table of steps, without empty columns. Winograd and FFT multiply less, so they can pass the peak."""
    total = sum(step.seconds or 0 for step in steps)
    rows = [("Step", "Algorithm", "Type", "Result", "ms", "Share", "Of peak", "Fused", "Operators")]
    for step in steps:
        times = (f"{step.seconds * 1e3:.3f}", f"{step.seconds / total:.1%}") if step.seconds else ("", "")
        rate = f"{step.flops / step.seconds / peak_flops:.0%}" if step.flops and step.seconds and peak_flops else ""
        names = ", ".join(step.names[:2]) + f" and {len(step.names) - 2} more" * (len(step.names) > 2)
        shape = "" if step.shape is None else "x".join(map(str, step.shape))
        algorithm = step.algorithm + ", depth first" * step.depth_first
        rows.append((step.operation, algorithm, step.dtype, shape, *times, rate, ", ".join(step.fused), names))
    columns = [(column, max(map(len, column))) for column in zip(*rows, strict=True) if any(column[1:])]
    cells = [
        [(str.rjust if column[0] in ("ms", "Share", "Of peak") else str.ljust)(cell, width) for cell in column]
        for column, width in columns
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*cells, strict=True))
