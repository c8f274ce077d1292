"""What a front end calls to describe a network: NumPy's and PyTorch's operations, with their arguments checked.

Every size, amount and position may be an int or a `SymInt`. Axes may be negative. In place of a value, an operand may
be a NumPy array or a number. What does not fit raises a `ShapeError`, to which the front end adds its operator's name.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.dtypes import FLOAT32, INT64, DType, is_float
from faltung.core.errors import ShapeError
from faltung.core.geometry import Axis, Padding, forward_axis, window_extent
from faltung.core.precision import Operands
from faltung.core.symbolic import Index, ShapeEnv, SymInt, ceil_div, clamp, identical, maximum, where
from faltung.core.tensor import with_size
from faltung.core.windows import pooling_axis
from faltung.graph import shapes
from faltung.graph.constants import SMALL, Constants
from faltung.graph.ir import Node, Op, TensorType, Value
from faltung.graph.ops import attention, cumsum, elementwise, indexing, iota, matmul, recurrent, row_norm
from faltung.graph.ops import reduce as reductions
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.group_norm import GroupNorm
from faltung.graph.ops.pad import Pad, PadMode
from faltung.graph.ops.pixel_shuffle import pixel_shuffle, pixel_unshuffle
from faltung.graph.ops.pool import Pool, PoolKind
from faltung.graph.ops.reduce import Moments
from faltung.graph.ops.resize import Resize, ResizeKind
from faltung.graph.ops.sources import Argument, Constant, SizeArray
from faltung.graph.ops.views import Expand, Permute, Reshape, Slice
from faltung.ops import arguments

Operand: TypeAlias = Value | np.ndarray | float


class Graph:
    """Makes the nodes of a graph. A node that no result needs is never run."""

    def __init__(self, constants: Constants, shape_env: ShapeEnv | None = None) -> None:
        self.constants, self.shape_env = constants, shape_env
        self._names: tuple[str, ...] = ()
        self.operands = Operands.STRICT
        """How the convolutions and matrix products that are added from now on may round their factors."""

    @property
    def names(self) -> tuple[str, ...]:
        """What new nodes and guards are called in reports. A front end sets it before each of its operators."""
        return self._names

    @names.setter
    def names(self, names: tuple[str, ...]) -> None:
        self._names = names
        if self.shape_env:
            self.shape_env.origin = names

    @contextmanager
    def rounding(self, operands: Operands) -> Iterator[None]:
        """Within, `self.operands` has this value."""
        outer, self.operands = self.operands, operands
        try:
            yield
        finally:
            self.operands = outer

    def add(self, op: Op, *inputs: Value) -> Value:
        """Apply an operator, and return its first output. `add(...).node.outputs` has them all."""
        return Node(op, inputs, self.names).output

    def revised(self, node: Node[Any], inputs: Sequence[Value], names: Sequence[str] = (), **changes: Any) -> Value:
        """The output of a copy of `node` with other inputs and attributes, which also stands for `names`."""
        op = replace(node.op, **changes) if changes else node.op
        return Node(op, inputs, tuple(dict.fromkeys((*names, *node.names, *self.names)))).output

    def argument(
        self, position: int, shape: Sequence[Index], dtype: DType = FLOAT32, order: Sequence[int] | None = None
    ) -> Value:
        """Input number `position` of a run, whose axes lie in memory in `order`."""
        return self.add(Argument(position, TensorType(tuple(shape), dtype), tuple(order or range(len(shape)))))

    # Constants

    def constant(self, value: Operand, dtype: DType | None = None) -> Value:
        """Without a `dtype`, a number or a float array becomes float32. An `object` array holds ints and `SymInt`s.

        A large array is not copied and must never change. Pass the same memory for every plan.
        """
        if isinstance(value, Value):
            return value
        array = np.asarray(value, object if isinstance(value, SymInt) else None)
        if array.dtype != object:
            is_typed = isinstance(value, (np.ndarray, np.generic)) and not is_float(array.dtype)
            default = array.dtype if is_typed else FLOAT32
            return Node(Constant(self.constants.of(array, default if dtype is None else dtype)), ()).output
        if all(isinstance(each, (int, np.integer)) for each in array.flat):
            return self.constant(array.astype(INT64), dtype)
        sizes = Node(SizeArray(array.shape, tuple(array.flat)), ()).output
        return sizes if dtype is None else self.cast(sizes, dtype)

    def from_sizes(self, sizes: Index | Sequence[Index], dtype: DType = INT64) -> Value:
        """Return one size or several as a tensor, which is filled at run time and so leaves no guard."""
        return self.constant(np.array(sizes, object), dtype)

    def derived(
        self, shape: Sequence[Index], function: Callable[..., Any], *operands: Hashable, dtype: DType = FLOAT32
    ) -> Value:
        """The constant `function(*operands)`, in which constant values stand for their arrays. It is computed once."""
        given = (
            each.op.value if isinstance(each, Value) and isinstance(each.op, Constant) else each for each in operands
        )
        return Node(Constant(self.constants.derive(tuple(map(int, shape)), dtype, function, *given)), ()).output

    def folded(self, node: Node[Any]) -> Value:
        """The output of a node of constants, as a constant."""
        return self.derived(node.output.shape, _first_output, node.op, *node.inputs, dtype=node.output.dtype)

    def move(self, op: Op, *inputs: Value) -> Value:
        """Add an operator that moves elements. Of a few known integers, such as a shape, it is computed at once."""
        moved = self.add(op, *inputs)
        if moved.dtype != INT64 or not all(isinstance(each.op, (Constant, SizeArray)) for each in inputs):
            return moved
        if not shapes.is_static_op(op) or math.prod(moved.shape) > SMALL:
            return moved
        return self.constant(op.evaluate([each.op.evaluate(())[0] for each in inputs])[0])

    def _per_channel(self, value: Operand | None, channels: Index, default: float, name: str) -> Value:
        vector = self.constant(np.full(int(channels), default, np.float32) if value is None else value)
        if not shapes.same(vector.shape, (channels,)):
            raise ShapeError(f"{name} has shape {vector.shape} but must have shape ({channels},)")
        return vector

    # Convolutions and windows. x is (N, C, *spatial), and options are one value or one for each spatial axis.

    def conv(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = None,
        *,
        stride: Any = 1,
        padding: Padding | Sequence[Padding] = "valid",
        dilation: Any = 1,
        groups: int = 1,
    ) -> Value:
        """`weight` is (O, C / groups, *taps). `padding` is a name, or a name or (before, after) for each axis."""
        x, weight = self.constant(x), self.constant(weight)
        rank, filters = shapes.check_convolution(x.shape, weight.shape, groups, transposed=False)
        options = _window_options(weight.shape[2:], stride, dilation)
        axes = tuple(map(forward_axis, range(rank), x.shape[2:], *options, _paddings(padding, rank)))
        bias = self._per_channel(bias, filters, 0, "bias")
        return self.add(Convolution(axes, groups, transposed=False, operands=self.operands), x, weight, bias)

    def conv_transpose(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = None,
        *,
        stride: Any = 1,
        crop: Sequence[tuple[Index, Index]] | None = None,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Value:
        """`weight` is (C, O / groups, *taps). `crop` takes (before, after) off each axis of the full result.

        A negative amount adds elements that hold only the bias. So output padding is subtracted from `after`.
        """
        x, weight = self.constant(x), self.constant(weight)
        rank, filters = shapes.check_convolution(x.shape, weight.shape, groups, transposed=True)
        crop = shapes.one_each([(0, 0)] * rank if crop is None else crop, rank, "padding")
        options = _window_options(weight.shape[2:], stride, dilation)
        axes, margins = [], [(0, 0), (0, 0)]
        for count, taps, step, gap, (before, after) in zip(x.shape[2:], *options, crop, strict=True):
            full = (count - 1) * step + window_extent(taps, gap)
            near, far = (before if before >= 0 else 0), (after if after > -step else 0)
            if full - near - far <= 0:
                raise ShapeError(f"padding crops {before} and {after} from an output of {full}, which leaves none")
            axes.append(Axis(full - near - far, count, taps, step, gap, near, far))
            margins.append((near - before, far - after))
        op, bias = (
            Convolution(tuple(axes), groups, transposed=True, operands=self.operands),
            self._per_channel(bias, filters, 0, "bias"),
        )
        if not any(map(any, margins)):
            return self.add(op, x, weight, bias)
        sums = self.add(op, x, weight, self._per_channel(None, filters, 0, "bias"))
        return self.apply("add", self.pad(sums, margins), self.reshape(bias, (filters, *[1] * rank)))

    def linear(
        self, x: Operand, weight: Operand, bias: Operand | None = None, conv: Callable[..., Value] | None = None
    ) -> Value:
        """`x @ weight.T + bias`, for x of any rank and an (O, K) `weight`. `conv` stands in for that method."""
        x, weight = self.constant(x), self.constant(weight)
        if weight.ndim != 2 or not x.ndim or x.shape[-1] != weight.shape[1]:
            raise ShapeError(f"x has shape {x.shape}, which does not fit a matrix of shape {weight.shape[::-1]}")
        outer = x.shape[:-1]
        if not 3 <= x.ndim <= 5 or not all(outer[1:]):
            rows = self.reshape(x, (*((1, math.prod(outer)) if all(outer) else (0, 1)), x.shape[-1]))
            return self.reshape(self.linear(rows, weight, bias, conv), (*outer, weight.shape[0]))
        last = x.ndim - 1
        weight = self.reshape(weight, (*weight.shape, *[1] * (x.ndim - 2)))
        y = (conv or self.conv)(self.permute(x, (0, last, *range(1, last))), weight, bias)
        return self.permute(y, (0, *range(2, x.ndim), 1))

    def pool(
        self,
        kind: PoolKind,
        x: Operand,
        taps: Sequence[int],
        *,
        stride: Any = 1,
        padding: Padding | Sequence[Padding] = "valid",
        dilation: Any = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Value:
        x = self.constant(x)
        rank = shapes.check_image(x.shape)
        options = (*_window_options(shapes.one_each(taps, rank, "kernel"), stride, dilation), _paddings(padding, rank))
        axes = tuple(map(pooling_axis, range(rank), x.shape[2:], *options, [ceil_mode] * rank))
        return self.add(Pool(kind, axes, count_include_pad), x)

    def adaptive_pool(self, kind: PoolKind, x: Operand, counts: Sequence[Index]) -> Value:
        """Pool to `counts` windows on each spatial axis. With counts of 1 it is a global pool."""
        x = self.constant(x)
        axes = shapes.resampled_axes(x.shape, counts)
        if all(count == 1 for count in counts):
            return self.reduce("max" if kind == "max" else "mean", x, range(2, x.ndim))
        return self.add(Pool(kind, axes, adaptive=True), x)

    def resize(
        self,
        kind: ResizeKind,
        x: Operand,
        counts: Sequence[Index],
        coordinates: Sequence[Coordinates | FloatCoordinates],
    ) -> Value:
        """Resize the spatial axes to `counts`. "nearest" takes the sample at or before each of the coordinates."""
        x = self.constant(x)
        axes = shapes.resampled_axes(x.shape, counts)
        return self.add(Resize(kind, axes, shapes.one_each(coordinates, len(axes), "coordinates")), x)

    # Element-wise work, reductions and norms

    apply = elementwise.apply
    cast = elementwise.cast
    reduce = reductions.reduce
    arg_reduce = reductions.arg_reduce
    extremes = reductions.extremes
    cumsum = cumsum.cumsum

    def quantize(self, x: Operand, scale: Operand, zero_point: Operand, dtype: DType) -> Value:
        return self.apply("quantize", x, scale, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype=dtype)

    def moments(self, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
        """The mean and the variance, from one pass. The axes stay."""
        axes = shapes.sorted_axes(axes, x.ndim)
        if shapes.is_empty(x):
            return self.reduce("mean", x, axes), self.reduce("mean", x, axes)
        mean, variance = self.add(Moments(axes), x).node.outputs
        return mean, variance

    def inverse_root(self, variance: Operand, epsilon: float) -> Value:
        return self.apply("reciprocal", self.apply("sqrt", self.apply("add", variance, epsilon)))

    def group_norm(
        self, x: Operand, groups: Index, weight: Operand | None, bias: Operand | None, epsilon: float
    ) -> Value:
        """`weight` and `bias` are (C,). An instance norm has C groups."""
        x, groups = self.constant(x), arguments.integer(groups, "groups", 1)
        if x.ndim < 2 or x.shape[1] % groups:
            raise ShapeError(f"x has shape {x.shape}, but needs channels that {groups} groups divide")
        affine = self._per_channel(weight, x.shape[1], 1, "scale"), self._per_channel(bias, x.shape[1], 0, "bias")
        return self.add(GroupNorm(groups, epsilon), x, *affine)

    def batch_norm(
        self, x: Operand, weight: Operand | None, bias: Operand | None, mean: Operand, variance: Operand, epsilon: float
    ) -> Value:
        """Normalise with the given statistics. All four vectors are (C,)."""
        x = self.constant(x)
        if x.ndim < 2:
            raise ShapeError(f"x has shape {x.shape}, but needs a batch and channels")
        vectors = {"scale": (weight, 1), "bias": (bias, 0), "mean": (mean, 0), "variance": (variance, 1)}
        weight, bias, mean, variance = (
            self.reshape(self._per_channel(vector, x.shape[1], default, name), (1, x.shape[1], *[1] * (x.ndim - 2)))
            for name, (vector, default) in vectors.items()
        )
        scale = self.apply("divide", weight, self.apply("sqrt", self.apply("add", variance, epsilon)))
        return self.apply("add", self.apply("multiply", self.apply("subtract", x, mean), scale), bias)

    # Attention and recurrence, each described in its operator's file

    matmul = matmul.matmul
    softmax, layer_norm, rms_norm = row_norm.softmax, row_norm.layer_norm, row_norm.rms_norm
    attention = attention.attention
    recurrent = recurrent.recurrent

    # Indexing

    arange = iota.arange
    triangle = iota.triangle
    checked_divisor = indexing.checked_divisor
    take = indexing.take
    take_along = indexing.take_along
    index = indexing.index
    gather_nd = indexing.gather_nd
    index_put = indexing.index_put
    scatter_along = indexing.scatter_along
    scatter_nd = indexing.scatter_nd

    # Moving elements

    pixel_shuffle = pixel_shuffle
    pixel_unshuffle = pixel_unshuffle

    def reshape(self, x: Operand, shape: Sequence[Index]) -> Value:
        """Give x another shape, of which one size may be -1."""
        x = self.constant(x)
        shape = shapes.reshaped(x.shape, shape)
        return x if identical(x.shape, shape) else self.move(Reshape(shape), x)

    def permute(self, x: Operand, order: Sequence[int]) -> Value:
        x = self.constant(x)
        if len(shapes.sorted_axes(order, x.ndim)) != x.ndim:
            raise ShapeError(f"{tuple(order)} is no order of {x.ndim} axes")
        order = tuple(shapes.axis(axis, x.ndim) for axis in order)
        if order == tuple(range(x.ndim)):
            return x
        return self.move(Permute(order), x)

    def expand(self, x: Operand, shape: Sequence[Index]) -> Value:
        """Broadcast x and `shape` against each other."""
        x = self.constant(x)
        if any(size < 0 for size in shape):
            raise ShapeError(f"the shape {tuple(shape)} has a negative size")
        shape = shapes.broadcast([x.shape, tuple(shape)])
        x = self.ranked(x, len(shape))
        return x if identical(x.shape, shape) else self.move(Expand(shape), x)

    def slice(
        self, x: Operand, axis: int, start: Index | None = None, stop: Index | None = None, step: int = 1
    ) -> Value:
        """`x[start:stop:step]` along one axis, by Python's rules."""
        x, step = self.constant(x), int(step)
        axis = shapes.axis(axis, x.ndim)
        if not step:
            raise ShapeError("a slice's step is 0")
        size = x.shape[axis]
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def bound(index: Index | None, default: Index) -> Index:
            if index is None:
                return default
            if abs(index) > arguments.MAX_INTEGER:
                return high if index > 0 else low
            return clamp(where(index < 0, index + size, index), low, high)

        first, last = (bound(start, low), bound(stop, high)) if step > 0 else (bound(start, high), bound(stop, low))
        step = clamp(step, -arguments.MAX_INTEGER, arguments.MAX_INTEGER)
        count = ceil_div(maximum(last - first if step > 0 else first - last, 0), abs(step))
        return self.narrow(x, axis, first, count, step)

    def narrow(self, x: Value, axis: int, start: Index, count: Index, step: int = 1) -> Value:
        """`count` elements from `start` on, all of which x has."""
        if step == 1 and identical((start, count), (0, x.shape[axis])):
            return x
        return self.move(Slice(axis, start, count, step), x)

    def concat(self, parts: Sequence[Operand], axis: int) -> Value:
        inputs = tuple(map(self.constant, parts))
        if not inputs:
            raise ShapeError("there is nothing to concatenate")
        first, axis = inputs[0], shapes.axis(axis, inputs[0].ndim)
        for each in inputs[1:]:
            if each.ndim != first.ndim or not shapes.same(*(with_size(n.shape, axis, 0) for n in (first, each))):
                raise ShapeError(f"the shapes {first.shape} and {each.shape} differ on an axis other than {axis}")
        return self.move(Concat(axis), *inputs) if len(inputs) > 1 else first

    def pad(
        self, x: Operand, amounts: Sequence[tuple[Index, Index]], mode: PadMode = "constant", value: float = 0.0
    ) -> Value:
        """`amounts` has (before, after) for every axis. A negative amount crops, and that comes first."""
        x, added = self.constant(x), []
        for axis, (before, after) in enumerate(shapes.one_each(amounts, x.ndim, "padding")):
            if before < 0 or after < 0:
                start, count = maximum(-before, 0), x.shape[axis] - maximum(-before, 0) - maximum(-after, 0)
                if count < 0:
                    raise ShapeError(f"padding of {before} and {after} crops more than axis {axis} of {x.shape} has")
                x, before, after = self.narrow(x, axis, start, count), maximum(before, 0), maximum(after, 0)
            if mode != "constant" and x.shape[axis] == 0 and before + after > 0:
                raise ShapeError(f"axis {axis} is empty, so mode {mode!r} has nothing to repeat")
            added.append((before, after))
        if all(identical(amount, (0, 0)) for amount in added):
            return x
        return self.add(Pad(tuple(added), mode, value), x)

    def ranked(self, x: Value, rank: int) -> Value:
        """Give x leading axes of length 1, up to `rank`."""
        return x if x.ndim == rank else self.move(Reshape((1,) * (rank - x.ndim) + x.shape), x)


def _first_output(op: Op, *inputs: np.ndarray) -> np.ndarray:
    return op.evaluate(inputs)[0]


def _window_options(taps: Sequence[Index], stride: Any, dilation: Any) -> tuple[tuple[int, ...], ...]:
    """The taps, strides and dilations. One tap has no dilation."""
    options = (("kernel", taps), ("stride", stride), ("dilation", dilation))
    counts, strides, gaps = (
        arguments.per_axis(arguments.parse_steps(value, name), name, len(taps)) for name, value in options
    )
    return counts, strides, tuple(gap if count > 1 else 1 for count, gap in zip(counts, gaps, strict=True))


def _paddings(padding: Any, rank: int) -> tuple[Any, ...]:
    entries = shapes.one_each([padding] * rank if isinstance(padding, str) else padding, rank, "padding")
    if any(amount < 0 for entry in entries if not isinstance(entry, str) for amount in entry):
        raise ShapeError(f"padding is {padding} but must not be negative")
    return entries
