"""One kernel over an array of any rank, as a convolution that the back ends are quick at."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.core.arrays import Array
from faltung.core.dtypes import FLOAT64, DType
from faltung.core.errors import ShapeError
from faltung.core.operand import Operand
from faltung.core.problem import Activation
from faltung.ops.arguments import MAX_RANK
from faltung.ops.conv import CONV
from faltung.ops.dispatch import Operation, Request, invoke

# An unfiltered innermost axis up to this long is colour, say. A longer one fills vectors as a spatial axis.
_MOST_CHANNELS = 16


def _describe_snapped(
    x: Operand,
    weight: Operand,
    bias: None,
    residual: None,
    out: Operand | None,
    *,
    dtype: DType,
    snap: float,
    **rest: Any,
) -> Request:
    """Sum in float64, take the nearest whole number if it is within `snap`, then truncate and wrap to `dtype`."""
    problem, (result,), algorithm = CONV.describe(
        x, weight, bias, residual, out and out._replace(dtype=FLOAT64), dtype=FLOAT64, **rest
    )
    problem = replace(problem, y=problem.y._replace(dtype=dtype), activation=Activation("snap", snap))
    return Request(problem, (result._replace(dtype=dtype),), algorithm)


_SNAPPED = Operation("filter", CONV.inputs, _describe_snapped)


class _Axis(NamedTuple):
    size: int
    outputs: int
    taps: int
    padding: tuple[int, int]

    @property
    def is_filtered(self) -> bool:
        return self.taps > 1 or self.padding != (0, 0)


def _merged(x: Array, out: Array, axes: Sequence[_Axis]) -> list[_Axis]:
    """Drop axes of one element, and join unfiltered ones that lie back to back, so that reshaping gives views."""
    merged: list[_Axis] = []
    outer_strides = 0, 0
    for axis, *strides in zip(axes, x.strides, out.strides, strict=True):
        if axis.size == 1 and not axis.is_filtered:
            continue
        adjoins = outer_strides == (strides[0] * axis.size, strides[1] * axis.size)
        if merged and adjoins and not (axis.is_filtered or merged[-1].is_filtered):
            size = merged.pop().size * axis.size
            axis = axis._replace(size=size, outputs=size)
        merged.append(axis)
        outer_strides = strides[0], strides[1]
    return merged or [_Axis(1, 1, 1, (0, 0))]


def run_filter(x: Array, weights: Array, out: Array, padding: Sequence[tuple[int, int]], **options: Any) -> None:
    """Correlate arrays of equal rank. The options are `conv`'s, its private `fill`, and `snap`."""
    order = sorted(range(x.ndim), key=lambda axis: -abs(out.strides[axis]))
    x, weights, out = x.transpose(order), weights.transpose(order), out.transpose(order)
    axes = _merged(x, out, list(map(_Axis, x.shape, out.shape, weights.shape, (padding[axis] for axis in order))))
    x, out = x.reshape([axis.size for axis in axes]), out.reshape([axis.outputs for axis in axes])

    unfiltered = [number for number, axis in enumerate(axes) if not axis.is_filtered]
    if len(axes) - len(unfiltered) > MAX_RANK:
        raise ShapeError(f"the kernel extends along {len(axes) - len(unfiltered)} axes, but at most {MAX_RANK} may")
    roles = {}
    if unfiltered and unfiltered[-1] == len(axes) - 1 > 0:
        last = unfiltered.pop()
        if axes[last].size <= _MOST_CHANNELS or len(axes) > MAX_RANK:
            roles[last] = "C"
    if unfiltered and len(axes) - len(roles) > 1:
        roles[unfiltered.pop(0)] = "N"
    looped = unfiltered[: max(len(axes) - len(roles) - MAX_RANK, 0)]
    spatial = [axis for number, axis in enumerate(axes) if number not in roles and number not in looped]
    letters = iter("UVTDHW"[-len(spatial) :])
    layout = "".join(roles.get(number) or next(letters) for number in range(len(axes)) if number not in looped)

    channels = axes[-1].size if "C" in layout else 1
    taps = [axis.taps for axis in spatial]
    weights = np.broadcast_to(weights.reshape(taps), (channels, 1, *taps))
    if "C" not in layout:
        x, out, layout = x[..., None], out[..., None], layout + "C"
    options |= {"padding": tuple(axis.padding for axis in spatial), "any_padding": True, "groups": channels}
    options |= {"layout": layout, "dtype": out.dtype.newbyteorder("=")}
    operation = _SNAPPED if "snap" in options else CONV
    x, out = (np.moveaxis(array, looped, range(len(looped))) if looped else array for array in (x, out))
    for index in np.ndindex(x.shape[: len(looped)]) if looped else [()]:
        invoke(operation, (x[index], weights, None, None), out[index], options)
