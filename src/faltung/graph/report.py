"""What a network does, step by step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from faltung.core.chain import Chain
from faltung.graph.nodes import Convolution, Map, Node, Reduce, Window


@dataclass(frozen=True)
class StepReport:
    operation: str
    algorithm: str = ""
    dtype: str = "float32"
    """Of its result, after that of its input if the two differ."""
    shape: tuple[int, ...] | None = None
    """Of its result."""
    fused: tuple[str, ...] = ()
    """What it does on the way. A function that it applies to its input is marked "before"."""
    names: tuple[str, ...] = ()
    """Of the model's operators that it does the work of."""
    flops: int = 0
    depth_first: bool = False
    """Whether it takes turns with its neighbours, band by band."""
    seconds: float | None = None


def _functions(chain: Chain) -> tuple[str, ...]:
    return tuple(step.function for step in chain.steps)


def _by(numbers: Sequence[int]) -> str:
    return "x".join(map(str, numbers))


def describe(node: Node, algorithm: str, depth_first: bool) -> StepReport:
    """All that does not depend on the sizes."""
    types = dict.fromkeys(each.dtype.name for each in (*node.inputs[:1], node))
    return replace(_work(node, algorithm), dtype=" to ".join(types), depth_first=depth_first)


def _work(node: Node, algorithm: str) -> StepReport:
    match node:
        case Convolution():
            strides = [axis.stride for axis in node.axes]
            operation = f"conv{'_transpose' * node.transposed} {_by([axis.taps for axis in node.axes])}"
            operation += f" /{_by(strides)}" * (max(strides) > 1)
            before = _functions(node.prologue) if node.sum_bits is None else ()
            fused = (*(f"{name} before" for name in before), *_functions(node.epilogue))
            return StepReport(operation, algorithm, fused=fused, names=node.names)
        case Window():
            return StepReport("adaptive_" * node.adaptive + node.kind.value, algorithm, names=node.names)
        case Reduce():
            return StepReport(node.kind, algorithm, names=node.names)
    assert isinstance(node, Map)
    return StepReport("map" if node.chain.steps else "copy", fused=_functions(node.chain), names=node.names)


def tabulate(steps: Sequence[StepReport], peak_flops: float | None = None) -> str:
    """Columns that no step fills are left out. Winograd and FFT can pass the peak, since they multiply less."""
    total = sum(step.seconds or 0 for step in steps)
    rows = [("Step", "Algorithm", "Type", "Result", "ms", "Share", "Of peak", "Fused", "Operators")]
    for step in steps:
        times = (f"{step.seconds * 1e3:.3f}", f"{step.seconds / total:.1%}") if step.seconds else ("", "")
        rate = f"{step.flops / step.seconds / peak_flops:.0%}" if step.flops and step.seconds and peak_flops else ""
        names = ", ".join(step.names[:2]) + f" and {len(step.names) - 2} more" * (len(step.names) > 2)
        shape = "" if step.shape is None else _by(step.shape)
        algorithm = step.algorithm + ", depth first" * step.depth_first
        rows.append((step.operation, algorithm, step.dtype, shape, *times, rate, ", ".join(step.fused), names))
    columns = [(column, max(map(len, column))) for column in zip(*rows, strict=True) if any(column[1:])]
    cells = [
        [(str.rjust if column[0] in ("ms", "Share", "Of peak") else str.ljust)(cell, width) for cell in column]
        for column, width in columns
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*cells, strict=True))
