"""Filters that are a pass along each of some axes, and sums of those.

SciPy stores each pass in the result's type, and pads anew for the next. Where that makes no difference beyond the
stated accuracy, all passes share one visit to the input.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT32, FLOAT64, UINT8, DType, is_float
from faltung.core.filters import PassKind
from faltung.filters.correlation import MOST_DIRECT_TAPS, correlate_into
from faltung.filters.layout import FilterSpec
from faltung.filters.passes import (
    FilterBorder,
    Join,
    PassKernel,
    PassPlan,
    are_whole,
    fit_one_block,
    holds,
    plan_passes,
)
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, AxisHalo
from faltung.ndimage.omission import omits, without_nan


class AxisPass(NamedTuple):
    """A pass of a filter along one axis. That of a box has no `weights`."""

    axis: int
    kind: PassKind
    taps: int
    before: int
    mode: str
    weights: tuple[float, ...] | None = None

    @staticmethod
    def weighted(axis: int, weights: Any, mode: Any) -> "AxisPass":
        numbers = tuple(np.asarray(weights, FLOAT64).tolist())
        return AxisPass(axis, "weighted", len(numbers), len(numbers) // 2, arguments.parse_mode(mode), numbers)

    @property
    def averages(self) -> bool:
        """Whether each result of the pass lies within the range of its window's samples."""
        return self.weights is None or (min(self.weights) >= 0 and abs(sum(self.weights) - 1) < 1e-12)

    def kernel(self, rank: int) -> PassKernel:
        shape = [self.taps if axis == self.axis else 1 for axis in range(rank)]
        if self.weights is None:
            return PassKernel(self.kind, np.broadcast_to(True, shape), is_box=True)
        return PassKernel(self.kind, np.array(self.weights).reshape(shape))


def separable(
    x: ArrayLike,
    terms: Sequence[Sequence[AxisPass]],
    cval: Any,
    saturate: bool = False,
    nan_policy: str = "propagate",
    join: Join = "add",
) -> ArrayFilter:
    """Return the filter that runs the passes of each term in turn, and joins the terms' results."""
    lines, cval = [line for term in terms for line in term], arguments.parse_cval(cval, x)
    terms, passes = tuple(map(tuple, terms)), None
    function = partial(_filter, terms, join)
    if omits(nan_policy, x, (np.array(line.weights) for line in lines if line.weights)):
        function = partial(without_nan, function, 1.0)
    elif lines and x.dtype.kind in "iuf" and x.dtype.isnative:
        passes = _one_visit(terms, join, cval, bool(saturate), x.dtype, x.dtype, x.ndim)
    return ArrayFilter(partial(function, cval, bool(saturate)), _reaches(lines, x.ndim), passes=passes)


def _reaches(lines: Sequence[AxisPass], rank: int) -> list[AxisHalo]:
    reaches = [AxisHalo()] * rank
    for line in sorted(lines, key=lambda line: line.taps):
        reaches[line.axis] = AxisHalo(line.before, line.taps - 1 - line.before, line.mode)
    return reaches


def _filter(
    terms: Sequence[Sequence[AxisPass]], join: Join, cval: Any, saturate: bool, out: ArrayLike, x: ArrayLike
) -> None:
    x = x.view(UINT8) if x.dtype.kind == "b" else x
    if not any(terms):
        out[...] = abs(x) * len(terms) ** 0.5 if join == "length" and terms else x
    elif out.dtype.kind == "b":
        # SciPy stores a bool as it does a byte.
        _filter(terms, join, cval, saturate, counts := new_array(out.shape, UINT8), x)
        np.not_equal(counts, 0, out=out)
    elif out.dtype.kind == "c" and join == "add":
        _filter(terms, join, cval.real, saturate, out.real, x.real)
        _filter(terms, join, cval.imag, saturate, out.imag, x.imag)
    elif passes := _one_visit(tuple(map(tuple, terms)), join, cval, saturate, out.dtype, x.dtype, x.ndim):
        passes.run(out, x)
    elif len(terms) > 1 or join != "add":
        _join_terms(terms, join, cval, saturate, out, x)
    else:
        _pass_by_pass(terms[0], cval, saturate, out, x)


@lru_cache(maxsize=64)
def _one_visit(
    terms: tuple[tuple[AxisPass, ...], ...], join: Join, cval: Any, saturate: bool, out: DType, x: DType, rank: int
) -> PassPlan | None:
    if not _share_a_visit(terms, join, cval, saturate, out, x, rank):
        return None
    before, _, modes = zip(*_reaches(terms[0], rank), strict=True)
    kernels = [[line.kernel(rank) for line in term] for term in terms]
    return plan_passes(out, x, kernels, FilterBorder(before, modes, cval), saturate, join)


def _share_a_visit(
    terms: Sequence[Sequence[AxisPass]], join: Join, cval: Any, saturate: bool, out: DType, x: DType, rank: int
) -> bool:
    lines, reaches = [line for term in terms for line in term], _reaches(terms[0], rank)
    if out.kind == "c" or not all(terms) or any(_reaches(term, rank) != reaches for term in terms[1:]):
        return False
    if any(line.weights is not None and line.taps > MOST_DIRECT_TAPS for line in lines):
        return False
    if len(terms[0]) > 1 and not fit_one_block([line.kernel(rank) for line in terms[0]]):
        return False
    fill = cval if any(line.mode == "zeros" for line in lines) else 0
    # Padding once is the same as padding before each pass if the passes leave the constant as it is.
    if fill != 0 and not all(line.averages for term in terms for line in term[:-1]):
        return False
    if fill != 0 and not all(line.averages for line in lines) and len({line.mode for line in lines}) > 1:
        return False
    if is_float(out) or saturate:
        return True
    if lines[0].kind in ("maximum", "minimum"):
        # A result that wraps between passes changes its place in the order.
        return len(lines) == 1 or np.can_cast(x, out)
    if len(terms) > 1 or join != "add":
        return False
    if lines[0].kind == "add" and len(lines) == 1:
        return True
    if is_float(x) or not float(fill).is_integer():
        return False
    if lines[0].kind == "weighted" and all(are_whole(np.array(line.weights)) for line in lines):
        return True
    return out.itemsize <= 2 and np.can_cast(x, out) and holds(x, fill) and all(line.averages for line in lines)


def _between(out: ArrayLike, saturate: bool) -> DType:
    """Return the type of what lies between passes."""
    if is_float(out.dtype):
        return np.promote_types(FLOAT32 if out.itemsize < 4 else out.dtype, FLOAT32)
    return FLOAT64 if saturate else out.dtype.newbyteorder("=")


def _pass_by_pass(lines: Sequence[AxisPass], cval: Any, saturate: bool, out: ArrayLike, x: ArrayLike) -> None:
    for line in lines:
        target = out if line is lines[-1] else new_array(out.shape, _between(out, saturate))
        if line.weights is None:
            _filter([[line]], "add", cval, saturate, target, x)
        else:
            padding = tuple(reach[:2] for reach in _reaches([line], x.ndim))
            spec = FilterSpec(padding, line.mode, cval, per_element=True, saturate=saturate)
            correlate_into(target, x, line.kernel(x.ndim).taps, spec)
        x = target


def _join_terms(
    terms: Sequence[Sequence[AxisPass]], join: Join, cval: Any, saturate: bool, out: ArrayLike, x: ArrayLike
) -> None:
    total, part = np.zeros(out.shape, dtype := _between(out, saturate)), new_array(out.shape, dtype)
    with np.errstate(all="ignore"):
        for term in terms:
            _filter([term], "add", cval, False, part, x)
            total += part if join == "add" else np.multiply(part, part, out=part)
        total = total if join == "add" else np.sqrt(total)
    correlate_into(
        out, total, np.ones((1,) * x.ndim), FilterSpec(((0, 0),) * x.ndim, per_element=True, saturate=saturate)
    )
