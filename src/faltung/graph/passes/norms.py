"""Recognising layer norm, RMS norm and softmax where a model spells them with reductions."""

from typing import Any, NamedTuple

from faltung.core.dense import UndefinedRows
from faltung.core.dtypes import FLOAT32
from faltung.graph.ir import Node, Value
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.reduce import Moments, Reduce
from faltung.graph.ops.row_norm import RowNorm, fits_kernel
from faltung.graph.passes.rewriter import Rewriter, operands


class _Statistic(NamedTuple):
    """The value that a statistic is taken of, and over which axes."""

    source: Value
    axes: tuple[int, ...]


def _statistic(value: Any, kind: str) -> _Statistic | None:
    """Match a reduction of that `kind`, which may also be "variance"."""
    op = value.op if isinstance(value, Value) else None
    if isinstance(op, Reduce) and op.kind == kind:
        return _Statistic(value.inputs[0], op.axes)
    if isinstance(op, Moments) and ("mean", "variance")[value.index] == kind:
        return _Statistic(value.inputs[0], op.axes)
    return None


def _less_its(value: Any, kind: str) -> _Statistic | None:
    """Match x less a reduction of x."""
    given = operands(value, "subtract")
    found = _statistic(given[1], kind) if given else None
    return found if found and found.source is given[0] else None


def _base(value: Any, exponent: float) -> Any:
    """Return x if `value` is x to the power of 2, 0.5, -0.5 or -1, however that is written."""
    if (given := operands(value, "power")) and given[1] == exponent:
        return given[0]
    if exponent == 2:
        return given[0] if (given := operands(value, "multiply")) and given[0] is given[1] else None
    if exponent == 0.5:
        return next(iter(operands(value, "sqrt")), None)
    if exponent == -0.5:
        return _base(_base(value, -1), 0.5) or _base(_base(value, 0.5), -1)
    given = operands(value, "divide")
    return given[1] if given and given[0] == 1 else next(iter(operands(value, "reciprocal")), None)


def _norm(numerator: Any, radicand: Any) -> tuple[RowNorm, Value] | None:
    """Return the norm that `numerator / sqrt(radicand)` is, and its input."""
    terms = operands(radicand, "add")
    shifted = (pair for pair in (terms, terms[::-1]) if pair and isinstance(pair[1], float))
    spread, epsilon = next(shifted, (radicand, 0.0))
    centred, mean = _less_its(numerator, "mean"), _statistic(spread, "mean")
    squared = _base(mean.source, 2) if mean else None
    # Some models subtract the mean anew for the variance.
    if centred and (
        _statistic(spread, "variance") == centred
        or (mean and mean.axes == centred.axes and _less_its(squared, "mean") == centred)
    ):
        return RowNorm("layer_norm", centred.axes, epsilon), centred.source
    if mean and isinstance(squared, Value) and squared is numerator:
        return RowNorm("rms_norm", mean.axes, epsilon), squared
    return None


def _softmax(numerator: Any, denominator: Any) -> tuple[RowNorm, Value] | None:
    lowered = _less_its(next(iter(operands(numerator, "exp")), None), "max")
    if lowered and _statistic(denominator, "sum") == (numerator, lowered.axes):
        return RowNorm("softmax", lowered.axes), lowered.source
    return None


def name_row_norm(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Replace the quotient or the product that ends a spelled norm or softmax by that one operator."""
    found = None
    if quotient := operands(node.output, "divide"):
        found = _norm(quotient[0], _base(quotient[1], 0.5)) or _softmax(*quotient)
    elif product := operands(node.output, "multiply"):
        found = _norm(product[0], _base(product[1], -0.5)) or _norm(product[1], _base(product[0], -0.5))
    if not found or not found[1].dtype == node.output.dtype == FLOAT32 or not fits_kernel(*found):
        return None
    return graph.add(*found)


def absorb_nan_guard(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Let a softmax give the zeros that exporters put in place of its NaNs, with `where(isnan(p), 0, p)`."""
    given = operands(node.output, "select")
    if not (given and given[1] == 0 and operands(given[0], "isnan") == (weights := given[2],)):
        return None
    if not (isinstance(weights.op, RowNorm) and weights.op.kind == "softmax"):
        return None
    return graph.revised(weights.node, weights.inputs, undefined=UndefinedRows.ZERO)
