"""What a front calls to describe a network: NumPy's and PyTorch's operations, each with its shape rule.

Every size, amount and position may be an int or a `SymInt`. Axes may be negative. In place of a node, an operand may
be a NumPy array or a number. What does not fit raises a `ShapeError`, to which the front adds its operator's name.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from faltung.core.chain import Chain, Ref, Step
from faltung.core.coordinates import Coordinates
from faltung.core.dtypes import FLOAT32, DType
from faltung.core.errors import ShapeError
from faltung.core.functions import FUNCTIONS
from faltung.core.geometry import Axis, Padding, forward_axis, window_extent
from faltung.core.symbolic import Index, ceil_div, clamp, identical, maximum, where
from faltung.core.windows import WindowPass, pooling_axis
from faltung.graph import nodes, shapes
from faltung.graph.constants import Constants
from faltung.graph.nodes import Node
from faltung.ops import arguments

Value: TypeAlias = Node | np.ndarray | float
N = TypeVar("N", bound=Node)

_OF_NOTHING = {"sum": 0.0, "mean": math.nan, "max": -math.inf, "min": math.inf}
_POOLS = {"max": WindowPass.MAX_POOL, "average": WindowPass.AVG_POOL}
_RESIZINGS = {"nearest": WindowPass.UPSAMPLE, "linear": WindowPass.LINEAR}


class Graph:
    """Makes nodes. A node that no result needs is never run."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.names: tuple[str, ...] = ()
        """What new nodes are called in reports. A front sets it before each of its operators."""

    def add(self, node: N) -> N:
        node.names = tuple(dict.fromkeys((*node.names, *self.names)))
        if not isinstance(node, (nodes.Map, nodes.Convolution)):
            node.dtype = node.inputs[0].dtype
        return node

    # Constants

    def constant(self, value: Value) -> Node:
        """A large array is not copied and must never change. Pass the same memory in every trace."""
        if isinstance(value, Node):
            return value
        array = np.asarray(value)
        known = self.constants.of(array)
        return nodes.Constant((), array.shape, known, dtype=known.dtype)

    def derived(
        self, shape: Sequence[Index], function: Callable[..., Any], *operands: Hashable, dtype: DType = FLOAT32
    ) -> Node:
        """The constant `function(*operands)`, in which constant nodes stand for their arrays. It is computed once."""
        sizes = tuple(map(int, shape))
        values = (each.value if isinstance(each, nodes.Constant) else each for each in operands)
        return nodes.Constant((), sizes, self.constants.derive(sizes, dtype, function, *values), dtype=dtype)

    def _per_channel(self, value: Value | None, channels: Index, default: float, name: str) -> Node:
        node = self.constant(np.full(int(channels), default, np.float32) if value is None else value)
        if not shapes.same(node.shape, (channels,)):
            raise ShapeError(f"{name} has shape {node.shape} but must have shape ({channels},)")
        return node

    # Convolutions and windows. x is (N, C, *spatial), and options are one value or one for each spatial axis.

    def conv(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        *,
        stride: Any = 1,
        padding: Padding | Sequence[Padding] = "valid",
        dilation: Any = 1,
        groups: int = 1,
    ) -> Node:
        """`weight` is (O, C / groups, *taps). `padding` is a name, or a name or (before, after) for each axis."""
        x, weight = self.constant(x), self.constant(weight)
        rank, filters = shapes.check_convolution(x.shape, weight.shape, groups, transposed=False)
        options = _window_options(weight.shape[2:], stride, dilation)
        axes = tuple(map(forward_axis, range(rank), x.shape[2:], *options, _paddings(padding, rank)))
        inputs = (x, weight, self._per_channel(bias, filters, 0, "bias"))
        shape = (x.shape[0], filters, *(axis.count for axis in axes))
        return self.add(nodes.Convolution(inputs, shape, axes, groups, transposed=False))

    def conv_transpose(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        *,
        stride: Any = 1,
        crop: Sequence[tuple[Index, Index]] | None = None,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Node:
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
        shape = (x.shape[0], filters, *(axis.size for axis in axes))
        bias = self._per_channel(bias, filters, 0, "bias")
        if not any(map(any, margins)):
            return self.add(nodes.Convolution((x, weight, bias), shape, tuple(axes), groups, transposed=True))
        inputs = (x, weight, self._per_channel(None, filters, 0, "bias"))
        sums = self.add(nodes.Convolution(inputs, shape, tuple(axes), groups, transposed=True))
        return self.apply("add", self.pad(sums, margins), self.reshape(bias, (filters, *[1] * rank)))

    def linear(
        self, x: Value, weight: Value, bias: Value | None = None, conv: Callable[..., Node] | None = None
    ) -> Node:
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
        kind: str,
        x: Value,
        taps: Sequence[int],
        *,
        stride: Any = 1,
        padding: Padding | Sequence[Padding] = "valid",
        dilation: Any = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Node:
        """`kind` is "max" or "average"."""
        x = self.constant(x)
        rank = shapes.check_image(x.shape)
        options = (*_window_options(shapes.one_each(taps, rank, "kernel"), stride, dilation), _paddings(padding, rank))
        axes = tuple(map(pooling_axis, range(rank), x.shape[2:], *options, [ceil_mode] * rank))
        shape = (*x.shape[:2], *(axis.count for axis in axes))
        return self.add(nodes.Window((x,), shape, _POOLS[kind], axes, count_include_pad))

    def adaptive_pool(self, kind: str, x: Value, counts: Sequence[Index]) -> Node:
        """`kind` is "max" or "average". With counts of 1 it is a global pool."""
        x = self.constant(x)
        axes = shapes.resampled_axes(x.shape, counts)
        if all(count == 1 for count in counts):
            return self.reduce("max" if kind == "max" else "mean", x, range(2, x.ndim))
        return self.add(nodes.Window((x,), (*x.shape[:2], *counts), _POOLS[kind], axes, adaptive=True))

    def resize(self, kind: str, x: Value, counts: Sequence[Index], coordinates: Sequence[Coordinates]) -> Node:
        """`kind` is "linear", or "nearest", which shows the sample at or before each of the coordinates."""
        x = self.constant(x)
        axes = shapes.resampled_axes(x.shape, counts)
        places = shapes.one_each(coordinates, len(axes), "coordinates")
        return self.add(nodes.Window((x,), (*x.shape[:2], *counts), _RESIZINGS[kind], axes, coordinates=places))

    # Element-wise work, reductions and norms

    def apply(self, function: str, *operands: Value, dtype: DType | None = None) -> Node:
        """One of `faltung.core.functions.FUNCTIONS`, with NumPy's broadcasting. One that gives bytes has a `dtype`."""
        definition = FUNCTIONS[function]
        defaults = definition.defaults
        missing = definition.arguments - len(operands)
        if not 0 <= missing <= len(defaults):
            raise ShapeError(f"{function} takes {definition.arguments} operands, not {len(operands)}")
        given = [self.constant(each) for each in (*operands, *defaults[len(defaults) - missing :])]
        shape = shapes.broadcast([each.shape for each in given])
        inputs = [each for each in dict.fromkeys(given) if not shapes.is_number(each)] or given[:1]
        step = Step(function, tuple(Ref(inputs.index(n)) if n in inputs else shapes.number(n) for n in given), dtype)
        ranked = tuple(self._ranked(each, len(shape)) for each in inputs)
        return self.add(
            nodes.Map(ranked, shape, Chain(len(inputs), (step,)), dtype=FLOAT32 if dtype is None else dtype)
        )

    def quantize(self, x: Value, scale: Value, zero_point: Value, dtype: DType) -> Node:
        return self.apply("quantize", x, scale, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype=dtype)

    def reduce(self, kind: nodes.ReduceKind, x: Value, axes: Sequence[int], keepdims: bool = True) -> Node:
        x = self.constant(x)
        axes = shapes.sorted_axes(axes, x.ndim)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if any(x.shape[axis] == 0 for axis in axes):
            y = self.expand(_OF_NOTHING[kind], shape)
        else:
            y = self.add(nodes.Reduce((x,), shape, kind, axes)) if axes else x
        return y if keepdims else self.reshape(y, [size for axis, size in enumerate(shape) if axis not in axes])

    def moments(self, x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
        """The mean and the variance, from one pass. The axes stay."""
        axes = shapes.sorted_axes(axes, x.ndim)
        if shapes.is_empty(x):
            return self.reduce("mean", x, axes), self.reduce("mean", x, axes)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        both = self.add(nodes.Reduce((x,), (2, *shape), "moments", axes))
        return self.reshape(self.narrow(both, 0, 0, 1), shape), self.reshape(self.narrow(both, 0, 1, 1), shape)

    def inverse_root(self, variance: Value, epsilon: float) -> Node:
        return self.apply("reciprocal", self.apply("sqrt", self.apply("add", variance, epsilon)))

    def layer_norm(self, x: Value, axes: Sequence[int], epsilon: float) -> Node:
        """Over `axes` together, without its scale and shift."""
        mean, variance = self.moments(self.constant(x), axes)
        return self.apply("multiply", self.apply("subtract", x, mean), self.inverse_root(variance, epsilon))

    def softmax(self, x: Value, axes: Sequence[int], logarithmic: bool = False) -> Node:
        """Over `axes` together."""
        lowered = self.apply("subtract", x, self.reduce("max", x, axes))
        total = self.reduce("sum", powers := self.apply("exp", lowered), axes)
        return (
            self.apply("subtract", lowered, self.apply("log", total))
            if logarithmic
            else self.apply("divide", powers, total)
        )

    def group_norm(self, x: Value, groups: Index, weight: Value | None, bias: Value | None, epsilon: float) -> Node:
        """`weight` and `bias` are (C,). An instance norm has C groups."""
        x, groups = self.constant(x), arguments.integer(groups, "groups", 1)
        if x.ndim < 2 or x.shape[1] % groups:
            raise ShapeError(f"x has shape {x.shape}, but needs channels that {groups} groups divide")
        affine = self._per_channel(weight, x.shape[1], 1, "scale"), self._per_channel(bias, x.shape[1], 0, "bias")
        return self.add(nodes.GroupNorm((x, *affine), x.shape, groups, epsilon))

    def batch_norm(
        self, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, epsilon: float
    ) -> Node:
        """With the given statistics. All four vectors are (C,)."""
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

    # Moving elements

    def reshape(self, x: Value, shape: Sequence[Index]) -> Node:
        """One size may be -1."""
        x = self.constant(x)
        shape = shapes.reshaped(x.shape, shape)
        return x if identical(x.shape, shape) else self.add(nodes.Reshape((x,), shape))

    def permute(self, x: Value, order: Sequence[int]) -> Node:
        x = self.constant(x)
        if len(shapes.sorted_axes(order, x.ndim)) != x.ndim:
            raise ShapeError(f"{tuple(order)} is no order of {x.ndim} axes")
        order = tuple(shapes.axis(axis, x.ndim) for axis in order)
        if order == tuple(range(x.ndim)):
            return x
        return self.add(nodes.Permute((x,), tuple(x.shape[axis] for axis in order), order))

    def expand(self, x: Value, shape: Sequence[Index]) -> Node:
        """Broadcast x and `shape` against each other."""
        x = self.constant(x)
        if any(size < 0 for size in shape):
            raise ShapeError(f"the shape {tuple(shape)} has a negative size")
        shape = shapes.broadcast([x.shape, tuple(shape)])
        x = self._ranked(x, len(shape))
        return x if identical(x.shape, shape) else self.add(nodes.Expand((x,), shape))

    def slice(self, x: Value, axis: int, start: Index | None = None, stop: Index | None = None, step: int = 1) -> Node:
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

    def narrow(self, x: Node, axis: int, start: Index, count: Index, step: int = 1) -> Node:
        """`count` elements from `start` on, all of which x has."""
        if step == 1 and identical((start, count), (0, x.shape[axis])):
            return x
        return self.add(nodes.Slice((x,), shapes.with_size(x.shape, axis, count), axis, start, step))

    def concat(self, parts: Sequence[Value], axis: int) -> Node:
        inputs = tuple(map(self.constant, parts))
        if not inputs:
            raise ShapeError("there is nothing to concatenate")
        first, axis = inputs[0], shapes.axis(axis, inputs[0].ndim)
        for each in inputs[1:]:
            if each.ndim != first.ndim or not shapes.same(*(shapes.with_size(n.shape, axis, 0) for n in (first, each))):
                raise ShapeError(f"the shapes {first.shape} and {each.shape} differ on an axis other than {axis}")
        shape = shapes.with_size(first.shape, axis, sum(each.shape[axis] for each in inputs))
        return self.add(nodes.Concat(inputs, shape, axis)) if len(inputs) > 1 else first

    def pad(
        self, x: Value, amounts: Sequence[tuple[Index, Index]], mode: nodes.PadMode = "constant", value: float = 0.0
    ) -> Node:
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
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, added, strict=True))
        return x if identical(x.shape, shape) else self.add(nodes.Pad((x,), shape, tuple(added), mode, value))

    def revised(self, node: N, **changes: Any) -> N:
        """A copy of `node`, with the present names beside its own."""
        return self.add(replace(node, **changes))

    def _ranked(self, x: Node, rank: int) -> Node:
        return x if x.ndim == rank else self.add(nodes.Reshape((x,), (1,) * (rank - x.ndim) + x.shape))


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
