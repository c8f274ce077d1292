"""One kernel over an array of any rank, as a convolution that the back ends are quick at."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from faltung.core.chain import Chain, Fused
from faltung.core.dtypes import FLOAT64, DType
from faltung.core.errors import ShapeError
from faltung.core.spec import ConvSpec
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc
from faltung.ops.arguments import MAX_RANK
from faltung.ops.calls import Operation, Request
from faltung.ops.conv import CONV
from faltung.ops.dispatch import invoke

# An unfiltered innermost axis up to this long is colour, say. A longer one fills vectors as a spatial axis.
_MOST_CHANNELS = 16
# In a plan's key, this stands for a padding that comes with the sizes.
_SYMBOLIC = -1, -1

Padding: TypeAlias = tuple[tuple[int, int], ...]


class FilterSpec(NamedTuple):
    """How a kernel meets an array, beyond the two arrays themselves."""

    padding: Padding
    mode: str = "zeros"
    fill: Any = 0
    algorithm: str = "auto"
    per_element: bool = False
    """Whether `ndimage`'s rules hold: each result is accurate by itself, and a zero weight spreads no NaN."""
    snap: float | None = None
    """For an integer result of float64 sums: how near a whole number a sum is taken for it, before it is truncated."""
    saturate: bool = False
    """Whether an integer result is instead rounded to nearest and clipped."""
    paired: bool = False
    """Whether each slice of the input along the first axis has a kernel of its own: that slice of the weights."""

    def result_shape(self, shape: Sequence[Index], taps: Sequence[int]) -> tuple[Index, ...]:
        return tuple(n + (sum(pads) - t + 1) for n, pads, t in zip(shape, self.padding, taps, strict=True))


class _ConvAxis(NamedTuple):
    size: Index = 1
    outputs: Index = 1
    taps: int = 1
    padding: tuple[int, int] = (0, 0)
    source_stride: Index = 0
    tap_stride: int = 0
    result_stride: Index = 0

    @property
    def is_filtered(self) -> bool:
        return self.taps > 1 or self.padding != (0, 0)

    def adjoins(self, inner: "_ConvAxis") -> bool:
        if self.is_filtered or inner.is_filtered:
            return False
        return (self.source_stride, self.result_stride) == (
            inner.source_stride * inner.size,
            inner.result_stride * inner.size,
        )


def _merged(axes: Sequence[_ConvAxis]) -> list[_ConvAxis]:
    """Return the axes in the result's order, without idle ones, and with adjoining unfiltered ones merged."""
    merged: list[_ConvAxis] = []
    kept = [axis for axis in axes if axis.is_filtered or axis.size > 1]
    for axis in sorted(kept, key=lambda axis: -abs(axis.result_stride)):
        if merged and merged[-1].adjoins(axis):
            size = merged.pop().size * axis.size
            axis = axis._replace(size=size, outputs=size)
        merged.append(axis)
    return merged or [_ConvAxis()]


def _describe(
    options: tuple[FilterSpec, DType],
    long_padding: tuple[Index, ...],
    x: TensorDesc,
    weights: TensorDesc,
    _bias: None,
    _residual: None,
    out: TensorDesc | None,
) -> Request:
    spec, dtype = options
    amounts = iter(long_padding)
    spec = spec._replace(
        padding=tuple((next(amounts), next(amounts)) if pads == _SYMBOLIC else pads for pads in spec.padding)
    )
    result = out or TensorDesc.dense(spec.result_shape(x.shape, weights.shape), dtype)
    shapes, strides = zip(*((each.shape, each.strides) for each in (x, result, weights)), strict=True)
    axes = list(map(_ConvAxis, *shapes, spec.padding, strides[0], strides[2], strides[1]))
    spatial = _merged(axes[spec.paired :])
    has_colour = len(spatial) > 1 and not spatial[-1].is_filtered and spatial[-1].size <= _MOST_CHANNELS
    has_colour = has_colour and not spec.paired
    channel = axes[0]._replace(taps=1) if spec.paired else spatial.pop() if has_colour else _ConvAxis()
    outer = [number for number, axis in enumerate(spatial[: None if has_colour else -1]) if not axis.is_filtered]
    axes = [spatial.pop(outer[0]) if outer and len(spatial) > 1 else _ConvAxis(), channel, *spatial]

    sizes, counts, taps, padding, source_strides, tap_strides, result_strides = zip(*axes, strict=True)
    channels, sums = int(channel.size), dtype if spec.snap is None else FLOAT64
    conv = ConvSpec(padding=padding[2:], groups=channels, padding_mode=spec.mode, dtype=sums, algorithm=spec.algorithm)
    problem, _, algorithm = CONV.describe(
        conv._replace(fill=spec.fill, per_element=spec.per_element and spec.snap is None, any_padding=True),
        None,
        TensorDesc(sizes, source_strides, x.dtype),
        TensorDesc((channels, *taps[1:]), (channel.tap_stride * spec.paired, 0, *tap_strides[2:]), weights.dtype),
        None,
        None,
        TensorDesc(counts, result_strides, sums),
    )
    if spec.snap is not None:
        problem = replace(problem, y=problem.y._replace(dtype=dtype), epilogue=Fused(Chain().then("snap", spec.snap)))
    return Request(problem, (result,), algorithm)


_FILTER = Operation("filter", CONV.inputs, _describe)


@lru_cache(256)
def _symbolic_padding(padding: Padding, axes: tuple[int, ...]) -> tuple[Padding, tuple[int, ...]]:
    """Return `padding` without its amounts along `axes`, and those amounts."""
    symbolic = tuple(_SYMBOLIC if axis in axes else pads for axis, pads in enumerate(padding))
    return symbolic, tuple(amount for axis in axes for amount in padding[axis])


def _invoke(
    out: np.ndarray | None,
    x: np.ndarray,
    weights: np.ndarray,
    spec: FilterSpec,
    dtype: DType,
    long_axes: tuple[int, ...],
) -> np.ndarray:
    amounts: tuple[int, ...] = ()
    if long_axes:
        padding, amounts = _symbolic_padding(spec.padding, long_axes)
        spec = spec._replace(padding=padding)
    return invoke(_FILTER, (x, weights, None, None), out, (spec, dtype), amounts, recorded=True)


def new_filtered(x: np.ndarray, weights: np.ndarray, spec: FilterSpec, long_axes: tuple[int, ...] = ()) -> np.ndarray:
    """Correlate arrays of one type into a new one. The plan serves any padding along `long_axes`."""
    return _invoke(None, x, weights, spec, x.dtype, long_axes)


def run_filter(
    out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec, long_axes: tuple[int, ...] = ()
) -> None:
    """Correlate arrays of equal rank. The plan serves any padding along `long_axes`."""
    if x.ndim <= MAX_RANK:
        dtype = out.dtype if out.dtype.isnative else out.dtype.newbyteorder("=")
        _invoke(out, x, weights, spec, dtype, long_axes)
        return
    unfiltered = [axis for axis in range(x.ndim) if weights.shape[axis] == 1 and not any(spec.padding[axis])]
    if x.ndim - len(unfiltered) > MAX_RANK:
        raise ShapeError(f"the kernel extends along {x.ndim - len(unfiltered)} axes, but at most {MAX_RANK} may")
    axis = min(unfiltered, key=x.shape.__getitem__)
    rest = spec._replace(padding=spec.padding[:axis] + spec.padding[axis + 1 :])
    for index in range(x.shape[axis]):
        leading: tuple[Any, ...] = (slice(None),) * axis
        run_filter(out[(*leading, index)], x[(*leading, index)], weights[(*leading, 0)], rest)
