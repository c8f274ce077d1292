"""Filters that compare the samples under a footprint in one pass: extremes, ranks, and morphology."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import UINT8, DType
from faltung.core.errors import ShapeError
from faltung.filters.passes import FilterBorder, PassKernel, PassPlan, cast_like_scipy, holds, plan_passes
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, AxisHalo, FilterError, per_axis


def warn_of_unused_size(size: Any, footprint: Any) -> None:
    if size is not None and footprint is not None:
        warnings.warn("ignoring size because footprint is set", stacklevel=3)


def parse_footprint(footprint: Any) -> ArrayLike:
    footprint = np.array(footprint, bool)
    if not footprint.any():
        raise ShapeError("footprint has no true element")
    return footprint


def reflected_origin(origin: Any, shape: Sequence[int]) -> list[int]:
    """Return the origin of a reflected footprint of this shape that keeps the same tap on each sample."""
    origins = per_axis(origin, len(shape), "origin")
    return [-shift - (taps % 2 == 0) for shift, taps in zip(origins, shape, strict=True)]


def over_footprint(x: ArrayLike, kernel: PassKernel, mode: Any, cval: Any, origin: Any, axes: Any) -> ArrayFilter:
    """Return the filter by a kernel that has an axis for each of `axes`. As in SciPy, `cval` takes the type of `x`."""
    axes, mode, cval = arguments.parse_axes(axes, x.ndim), arguments.parse_mode(mode), arguments.parse_cval(cval, x)
    if kernel.taps.ndim != len(axes):
        raise FilterError(f"footprint has shape {kernel.taps.shape} but needs {len(axes)} axes")
    heights = None if kernel.heights is None else arguments.spread(kernel.heights, axes, x.ndim)
    kernel = kernel._replace(taps=arguments.spread(kernel.taps, axes, x.ndim), heights=heights)
    padding, dtype = arguments.footprint_padding(origin, axes, kernel.taps.shape), _as_stored(x.dtype)
    fill = cval if holds(dtype, cval) else cast_like_scipy(cval, dtype).item()
    border = FilterBorder(tuple(before for before, _ in padding), (mode,) * x.ndim, fill)
    run = _FootprintPass(kernel, border)
    passes = run.plan(dtype, dtype) if x.dtype.kind in "iuf" and x.dtype.isnative else None
    return ArrayFilter(run, [AxisHalo(*pair, mode) for pair in padding], passes=passes)


def _as_stored(dtype: DType) -> DType:
    """SciPy reads and stores a bool as it does a byte."""
    return UINT8 if dtype.kind == "b" else dtype


class _FootprintPass:
    """Runs one kernel, and keeps its plan for each type of result."""

    def __init__(self, kernel: PassKernel, border: FilterBorder) -> None:
        self._kernel, self._border = kernel, border
        self._plans: dict[DType, PassPlan] = {}

    def plan(self, out: DType, x: DType) -> PassPlan:
        if out not in self._plans:
            self._plans[out] = plan_passes(out, x, [[self._kernel]], self._border)
        return self._plans[out]

    def __call__(self, out: ArrayLike, x: ArrayLike) -> None:
        x, target = x.view(_as_stored(x.dtype)), out.real.view(_as_stored(out.real.dtype))
        self.plan(target.dtype, x.dtype).run(target, x)
        if out.dtype.kind == "c":
            out.imag = 0
        elif out.dtype.kind == "b":
            np.minimum(target, 1, out=target)
