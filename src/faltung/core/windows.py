"""A pooling, resampling or patch problem: validated, hashable, and free of data."""

import enum
import math
from dataclasses import dataclass

from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.errors import ShapeError
from faltung.core.geometry import Axis, Padding, forward_axis, resolve_padding, same_total, window_extent
from faltung.core.symbolic import Index, maximum
from faltung.core.tensor import TensorDesc


class WindowPass(enum.Enum):
    """Which operands are read and written; plans take the arrays in this order.

    | pass          | inputs | results           |
    |---------------|--------|-------------------|
    | MAX_POOL      | x      | y, maybe indices  |
    | MAX_POOL_GRAD | y, x   | grad_x            |
    | AVG_POOL      | x      | y                 |
    | AVG_POOL_GRAD | y      | x                 |
    | UPSAMPLE      | x      | y                 |
    | UPSAMPLE_GRAD | y      | x                 |
    | LINEAR        | x      | y                 |
    | LINEAR_GRAD   | y      | x                 |
    | IM2COL        | x      | y                 |
    | COL2IM        | y      | x                 |
    """

    MAX_POOL = "max_pool"
    MAX_POOL_GRAD = "max_pool_grad"
    AVG_POOL = "avg_pool"
    AVG_POOL_GRAD = "avg_pool_grad"
    UPSAMPLE = "upsample_nearest"
    UPSAMPLE_GRAD = "upsample_nearest_grad"
    LINEAR = "upsample_linear"
    LINEAR_GRAD = "upsample_linear_grad"
    IM2COL = "im2col"
    COL2IM = "col2im"

    @property
    def is_forward(self) -> bool:
        return not (self is WindowPass.COL2IM or self.value.endswith("_grad"))


@dataclass(frozen=True)
class WindowProblem:
    """One pass of a pool, a resampling or an unfolding into patches.

    Whatever the caller's layout, `x` is (N, C, *sizes) and `y` is (N, C, *counts), for patches with the taps' axes
    between the channels and the counts. Only the batch may be empty.

    A maximum is the first of equal numbers, or the last NaN. Every pooling window holds a sample; in ceil mode the last
    may reach beyond the padding. An integer average, and each term of its gradient, rounds toward zero. Other integer
    sums wrap. Passes that add nothing also take bool.
    """

    kind: WindowPass
    x: TensorDesc
    y: TensorDesc
    axes: tuple[Axis, ...]
    """For resampling only `size` and `count` matter: element i of y shows element `i * size // count` of x."""
    indices: TensorDesc | None = None
    """The index of each maximum, as an int64 that is flat over the sizes. It has the shape of `y`."""
    grad_x: TensorDesc | None = None
    """A maximum's gradient, shaped like `x`. Its type is the promotion of those of `x` and `y`, which else are equal.
    """
    count_include_pad: bool = True
    """Whether an average divides by the number of taps in `[-before, size + after)`, or else in `[0, size)`."""
    adaptive: bool = False
    """Whether window i of a pool reaches from `i * size / count` to `(i + 1) * size / count`, both rounded outward.
    Of the axes only `size` and `count` then matter."""
    coordinates: tuple[Coordinates | FloatCoordinates, ...] = ()
    """For each axis, where the elements of y lie in x. The linear passes need them, and take only floats. Given
    them, UPSAMPLE shows the sample at or before each place."""

    @property
    def result(self) -> TensorDesc:
        return self.grad_x or (self.y if self.kind.is_forward else self.x)

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        if self.kind.is_forward:
            return (self.x, self.y, self.indices) if self.indices else (self.x, self.y)
        return (self.y, self.x, self.grad_x) if self.grad_x else (self.y, self.x)

    @property
    def flops(self) -> Index:
        """One operation for each tap of each window."""
        return math.prod(self.x.shape[:2]) * math.prod(axis.count * axis.taps for axis in self.axes)


def pooling_axis(
    index: int, size: Index, taps: int, stride: int, dilation: int, padding: Padding, ceil_mode: bool
) -> Axis:
    """Describe an axis of a pool. Ceil mode adds a window beyond the padding, if it starts before the samples end."""
    extent = window_extent(taps, dilation)
    before, after = resolve_padding(padding, extent, same_total(size, extent, stride))
    count = -((extent - before - size - after) // stride) + 1
    if ceil_mode and count > 0:
        count -= (count > 1) & ((count - 1) * stride >= before + size)
        axis = Axis(size, count, taps, stride, dilation, before, after)
    else:
        axis = forward_axis(index, size, taps, stride, dilation, padding)
    if (window := _empty_window(axis)) is not None:
        raise ShapeError(
            f"on spatial axis {index} window {window} lies wholly in padding ({taps} taps, dilation {dilation}, "
            f"padding {before} and {after} around {size} samples). Use less padding or dilation."
        )
    return axis


def _empty_window(axis: Axis) -> Index | None:
    """Return the number of a window that holds no sample, if there is one.

    Between the ends, a window can only miss by stepping over all samples, and that repeats with a period.
    """
    period = axis.dilation // math.gcd(axis.dilation, axis.stride) if axis.dilation > axis.size else 1
    for window in (*range(min(period, axis.count, axis.size + 1)), axis.count - 1):
        start = window * axis.stride - axis.before
        if start + axis.extent <= 0 or maximum(start, start % axis.dilation) >= axis.size:
            return window
    return None
