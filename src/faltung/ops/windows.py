"""Pooling, resampling, patches and their gradients.

The rank comes from `layout`, else from an argument with an entry for each axis, else it is `x.ndim - 2`.

They take the arrays, types, strides, `layout` and `out` that `conv` takes, and a result has its input's type.
`max_pool`, `upsample_nearest` and `im2col` also take bool. Integer gradients and `col2im` wrap.
"""

from collections.abc import Sequence
from functools import partial

from faltung.core.arrays import ArrayLike
from faltung.core.errors import ShapeError
from faltung.core.spec import Steps
from faltung.core.windows import WindowPass
from faltung.ops import window_request as request
from faltung.ops.arguments import PaddingArgument, PerAxis, parse_shape, parse_steps
from faltung.ops.calls import Operation
from faltung.ops.dispatch import invoke
from faltung.ops.specs import window_spec

MAX_POOL = Operation("max_pool", ("x",), request.max_pool)
MAX_POOL_GRAD = Operation("max_pool_grad", ("grad_output", "x"), request.max_pool_grad)
AVG_POOL = Operation("avg_pool", ("x",), request.avg_pool)
AVG_POOL_GRAD = Operation("avg_pool_grad", ("grad_output",), request.avg_pool_grad)
ADAPTIVE_MAX_POOL = Operation("adaptive_max_pool", ("x",), partial(request.resample, WindowPass.MAX_POOL))
ADAPTIVE_MAX_POOL_GRAD = Operation("adaptive_max_pool_grad", ("grad_output", "x"), request.adaptive_max_pool_grad)


def _resampling(name: str, forward: WindowPass, adjoint: WindowPass) -> tuple[Operation, Operation]:
    gradient = Operation(f"{name}_grad", ("grad_output",), partial(request.resample_grad, adjoint))
    return Operation(name, ("x",), partial(request.resample, forward)), gradient


ADAPTIVE_AVG_POOL, ADAPTIVE_AVG_POOL_GRAD = _resampling(
    "adaptive_avg_pool", WindowPass.AVG_POOL, WindowPass.AVG_POOL_GRAD
)
UPSAMPLE_NEAREST, UPSAMPLE_NEAREST_GRAD = _resampling("upsample_nearest", WindowPass.UPSAMPLE, WindowPass.UPSAMPLE_GRAD)
UPSAMPLE_LINEAR, UPSAMPLE_LINEAR_GRAD = _resampling("upsample_linear", WindowPass.LINEAR, WindowPass.LINEAR_GRAD)
IM2COL = Operation("im2col", ("x",), request.im2col)
COL2IM = Operation("col2im", ("columns",), request.col2im)


def max_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """The maximum of each window; `stride` defaults to `kernel`. The first wins a tie, and NaN beats every number.

    With `return_indices`, also the place of each maximum, flat over the spatial axes; `out` takes the values.

    Indices are int64. Of several NaNs the last wins, and padding never wins, even against minus infinity. `padding` may
    be uneven or named, as in `conv`, and may exceed half the kernel, but a window that holds no sample is a
    `ShapeError`. `ceil_mode` adds a last window that overhangs the padding, if it starts before the samples end. It may
    be the only one.

    >>> max_pool([[[1, 3, 2, 2]]], 2, return_indices=True)
    (array([[[3, 2]]]), array([[[1, 2]]]))
    """
    spec = window_spec(
        kernel,
        kernel if stride is None else stride,
        padding,
        dilation,
        ceil_mode,
        return_indices=return_indices,
        layout=layout,
    )
    return invoke(MAX_POOL, (x,), out, spec)


def max_pool_grad(
    grad_output: ArrayLike,
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """The gradient of `max_pool` with respect to its `x`.

    The result has the promotion of the two arrays' types. The maxima are found again, and their places take 4 bytes of
    workspace for each element of `grad_output`.
    """
    spec = window_spec(kernel, kernel if stride is None else stride, padding, dilation, ceil_mode, layout=layout)
    return invoke(MAX_POOL_GRAD, (grad_output, x), out, spec)


def avg_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """The mean of each window; `stride` defaults to `kernel`. That of integers is exact, and rounds toward zero.

    The windows are those of `max_pool`, and the overhang of `ceil_mode` never counts. Floats are summed in float32 or
    wider, and rounded once. Integers are exact over their whole range, for fewer than 2^31 taps.

    `count_include_pad` says whether the padding counts toward the divisor.

    >>> avg_pool([[[1.0, 3.0, 2.0]]], 2, ceil_mode=True)
    array([[[2., 2.]]])
    """
    spec = window_spec(
        kernel, kernel if stride is None else stride, padding, dilation, ceil_mode, count_include_pad, layout=layout
    )
    return invoke(AVG_POOL, (x,), out, spec)


def avg_pool_grad(
    grad_output: ArrayLike,
    input_shape: Sequence[int],
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """The gradient of `avg_pool` with respect to its `x`, of shape `input_shape`.

    For integers, each term rounds toward zero.
    """
    spec = window_spec(
        kernel, kernel if stride is None else stride, padding, dilation, ceil_mode, count_include_pad, layout=layout
    )
    return invoke(AVG_POOL_GRAD, (grad_output,), out, spec, parse_shape(input_shape, "input_shape"))


def adaptive_max_pool(
    x: ArrayLike, size: PerAxis, *, return_indices: bool = False, layout: str | None = None, out: ArrayLike = None
) -> ArrayLike:
    """The maximum of each of `size` windows. Window `i` spans `i * n / size` to `(i + 1) * n / size`, rounded outward.

    >>> adaptive_max_pool([[[1, 5, 2, 4, 3]]], 3)
    array([[[5, 5, 4]]])
    """
    spec = window_spec(return_indices=return_indices, layout=layout)
    return invoke(ADAPTIVE_MAX_POOL, (x,), out, spec, parse_steps(size, "size"))


def adaptive_max_pool_grad(
    grad_output: ArrayLike, x: ArrayLike, *, layout: str | None = None, out: ArrayLike = None
) -> ArrayLike:
    """The gradient of `adaptive_max_pool` with respect to its `x`."""
    return invoke(ADAPTIVE_MAX_POOL_GRAD, (grad_output, x), out, window_spec(layout=layout))


def adaptive_avg_pool(x: ArrayLike, size: PerAxis, *, layout: str | None = None, out: ArrayLike = None) -> ArrayLike:
    """The mean of each of the windows of `adaptive_max_pool`. With a `size` of 1 it is a global pool.

    >>> adaptive_avg_pool([[[1.0, 2.0, 4.0]]], 2)
    array([[[1.5, 3. ]]])
    """
    return invoke(ADAPTIVE_AVG_POOL, (x,), out, window_spec(layout=layout), parse_steps(size, "size"))


def adaptive_avg_pool_grad(
    grad_output: ArrayLike, input_shape: Sequence[int], *, layout: str | None = None, out: ArrayLike = None
) -> ArrayLike:
    """The gradient of `adaptive_avg_pool` with respect to its `x`, of shape `input_shape`."""
    spec = window_spec(layout=layout)
    return invoke(ADAPTIVE_AVG_POOL_GRAD, (grad_output,), out, spec, parse_shape(input_shape, "input_shape"))


def _size(size: PerAxis | None, scale: object) -> Steps | None:
    if (size is None) == (scale is None):
        raise ShapeError(f"size is {size!r} and scale is {scale!r}, but exactly one of them must be given")
    return None if size is None else parse_steps(size, "size")


def upsample_nearest(
    x: ArrayLike,
    size: PerAxis | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """Resample to `size`, or to `floor(n_in * scale)`. Output `i` of an axis shows input `i * n_in // n_out`.

    That is computed in integers, where PyTorch's float arithmetic sometimes picks a neighbour. `scale` may be below 1.

    >>> upsample_nearest([[[1, 2]]], scale=2.5)
    array([[[1, 1, 1, 2, 2]]])
    """
    spec = window_spec(scale=scale, layout=layout)
    return invoke(UPSAMPLE_NEAREST, (x,), out, spec, _size(size, scale))


def upsample_nearest_grad(
    grad_output: ArrayLike, input_shape: Sequence[int], *, layout: str | None = None, out: ArrayLike = None
) -> ArrayLike:
    """The gradient of `upsample_nearest` with respect to its `x`, of shape `input_shape`."""
    spec = window_spec(layout=layout)
    return invoke(UPSAMPLE_NEAREST_GRAD, (grad_output,), out, spec, parse_shape(input_shape, "input_shape"))


def upsample_linear(
    x: ArrayLike,
    size: PerAxis | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    align_corners: bool = False,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """Interpolate floats along each axis, as PyTorch's modes "linear", "bilinear" and "trilinear" do.

    Coordinates are exact, and a sample whose weight is zero spreads no NaN.

    >>> upsample_linear([[[0.0, 4.0]]], scale=2)
    array([[[0., 1., 3., 4.]]])
    """
    spec = window_spec(scale=scale, layout=layout, align_corners=align_corners)
    return invoke(UPSAMPLE_LINEAR, (x,), out, spec, _size(size, scale))


def upsample_linear_grad(
    grad_output: ArrayLike,
    input_shape: Sequence[int],
    *,
    scale: float | Sequence[float] | None = None,
    align_corners: bool = False,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """The gradient of `upsample_linear` with respect to its `x`. It takes the `scale`, if that call had one."""
    spec = window_spec(scale=scale, layout=layout, align_corners=align_corners)
    return invoke(UPSAMPLE_LINEAR_GRAD, (grad_output,), out, spec, parse_shape(input_shape, "input_shape"))


def im2col(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """Every window as a column: (N, C * taps, positions). In a `layout` the positions replace the spatial axes.

    The taps vary fastest. "NHWC" gives (N, positions, C * taps).

    >>> im2col([[[1, 2, 3]]], 2).tolist()
    [[[1, 2], [2, 3]]]
    """
    spec = window_spec(kernel, stride, padding, dilation, layout=layout)
    return invoke(IM2COL, (x,), out, spec)


def col2im(
    columns: ArrayLike,
    output_size: PerAxis,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    layout: str | None = None,
    out: ArrayLike = None,
) -> ArrayLike:
    """The adjoint of `im2col`: add each column to its window of an image of `output_size`.

    >>> col2im([[[1, 2], [2, 3]]], 3, 2)
    array([[[1, 4, 3]]])
    """
    spec = window_spec(kernel, stride, padding, dilation, layout=layout)
    return invoke(COL2IM, (columns,), out, spec, parse_steps(output_size, "output_size"))
