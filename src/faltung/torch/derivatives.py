"""The derivative of each operation, written with the operations themselves, so that it has a derivative too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from faltung.core.algorithm import PackedWeights
from faltung.core.dtypes import parse_dtype
from faltung.core.errors import UnsupportedError
from faltung.ops import conv, windows
from faltung.ops.calls import Operation, Shape
from faltung.ops.dispatch import invoke
from faltung.ops.layout import Layout, data_layout
from faltung.ops.window_request import spatial_rank
from faltung.torch import internals

# The windows over a sample from which kept indices win, by the clock.
_MUCH_OVERLAP = 25

Family: TypeAlias = dict[str, tuple[Operation, str]]
"""For each of the roles x, w and y, the operation that computes it and the roles of its two inputs."""


@dataclass(slots=True)
class Step:
    """A call without its arrays."""

    operation: Operation
    spec: Any
    shape: Shape = None
    packed: PackedWeights | None = None
    rounds_to: torch.dtype | None = None
    """The type that its result ends in, if it is computed in a wider one for an activation."""

    def __call__(self, *inputs: Any) -> Any:
        if any(map(is_batched, inputs)):
            _pending[id(self)] = self, len(inputs)
            try:
                return torch.ops.faltung.for_each(id(self), *inputs[:2])
            finally:
                del _pending[id(self)]
        return invoke(self.operation, inputs, None, self.spec, self.shape, self.packed)


def is_batched(array: Any) -> bool:
    """Whether it is a batch of gradients or tangents, as a vectorised Jacobian makes. Such a tensor has no storage."""
    if type(array) is not Tensor:
        return False
    try:
        array.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return array.layout is torch.strided and not internals.is_transforming()
    return False


# PyTorch takes such a batch apart for any operator of its dispatcher. This one runs a step on each part.
_pending: dict[int, tuple[Step, int]] = {}


def _run_pending(key: int, first: Tensor, second: Tensor | None = None) -> Any:
    step, count = _pending[key]
    return invoke(step.operation, (first, second, None, None)[:count], None, step.spec, step.shape, step.packed)


torch.library.define("faltung::for_each", "(int key, Tensor first, Tensor? second=None) -> Tensor")
torch.library.impl("faltung::for_each", "CompositeImplicitAutograd", _run_pending)


class Point(NamedTuple):
    """Where a derivative is taken."""

    step: Step
    kept: Sequence[Tensor]
    """As many of the first inputs as the rule keeps, and a pool's indices if it keeps those."""
    shapes: Sequence[tuple[int, ...]]
    """Of all inputs, then of the result."""
    dtype: torch.dtype


class Rule(Protocol):
    @property
    def keeps(self) -> int: ...

    def pull(self, at: Point, index: int, gradient: Tensor) -> Tensor:
        """The gradient of input `index`, from the result's."""

    def push(self, at: Point, index: int, tangent: Tensor) -> Tensor | None:
        """What the tangent of input `index` adds to the result's, if anything."""


class Product(NamedTuple):
    """The sum of `y * conv(x, w)` is linear in x, in w and in y. Each operation is its derivative by one of them."""

    family: Family
    role: str

    @property
    def keeps(self) -> int:
        return 2

    def pull(self, at: Point, index: int, gradient: Tensor) -> Tensor:
        if index == 3:
            return gradient
        if index == 2:
            channels = self._channel_axis(at)
            others = [axis for axis in range(gradient.ndim) if axis != channels]
            return gradient.sum(others) if at.shapes[2] else gradient.sum()
        gradient = gradient if at.step.rounds_to is None else gradient.to(at.step.rounds_to)
        known = dict(zip(self.family[self.role][1], at.kept, strict=True)) | {self.role: gradient}
        wanted = self.family[self.role][1][index]
        operation, operands = self.family[wanted]
        if wanted == "w" and at.step.spec.fill:
            raise UnsupportedError("weights have no gradient where the padding is a constant other than 0")
        # An algorithm that is forced on one pass need not have the others.
        algorithm = "auto" if at.step.spec.algorithm in ("auto", "winograd", "fft") else "exact"
        dtype = parse_dtype(known[wanted].dtype, "a gradient")
        spec = at.step.spec._replace(activation=None, prepared=False, fill=0, algorithm=algorithm, dtype=dtype)
        step = Step(operation, spec, None if wanted == "y" else tuple(at.shapes[index]))
        return step(known[operands[0]], known[operands[1]], None, None)

    def push(self, at: Point, index: int, tangent: Tensor) -> Tensor:
        if index == 2 and tangent.ndim:
            tangent = tangent.reshape(-1, *[1] * (len(at.shapes[-1]) - 1 - self._channel_axis(at)))
        if index >= 2:
            return tangent.to(at.dtype).expand(at.shapes[-1])
        operands = (tangent, at.kept[1]) if index == 0 else (at.kept[0], tangent)
        spec = at.step.spec._replace(prepared=False, fill=at.step.spec.fill if index else 0)
        step = Step(at.step.operation, spec, at.step.shape)
        return step(*operands, None, None)

    def _channel_axis(self, at: Point) -> int:
        layout = data_layout(at.step.spec.layout, len(at.shapes[1]) - 2, at.shapes[-1], "the result")
        return layout.letters.index("C")


def _image_layout(at: Point) -> Layout:
    """The layout of a window operation's image, spelt out because its adjoint could infer another rank."""
    operation, spec = at.step.operation, at.step.spec
    sizes = None if operation.name.endswith("_grad") else at.step.shape
    rank = spatial_rank(len(at.shapes[0]), spec, sizes)
    return data_layout(spec.layout, rank, at.shapes[-1 if operation is windows.COL2IM else 0], "x")


def _spatial_sizes(layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[layout.letters.index(letter)] for letter in layout.spatial_letters)


class Linear(NamedTuple):
    """A linear operation on one array, whose gradient is its adjoint."""

    adjoint: Operation
    told: Literal["shape", "sizes"] | None = None
    """What the adjoint is told of its result: all of its shape, or the spatial sizes."""

    @property
    def keeps(self) -> int:
        return 0

    def pull(self, at: Point, index: int, gradient: Tensor) -> Tensor:
        layout, shape = _image_layout(at), at.shapes[0]
        told = _spatial_sizes(layout, shape) if self.told == "sizes" else self.told and tuple(shape)
        return Step(self.adjoint, at.step.spec._replace(layout=layout.letters), told)(gradient)

    def push(self, at: Point, index: int, tangent: Tensor) -> Tensor:
        return at.step(tangent)


def _merged(tensor: Tensor, start: int, stop: int | None = None) -> Tensor:
    """`flatten`, which a batch of gradients lacks, of the axes from `start` up to `stop`."""
    shape = tensor.shape
    return tensor.reshape(*shape[:start], math.prod(shape[start:stop]), *(shape[stop:] if stop else ()))


def _at_maxima(at: Point, x: Tensor, values: Tensor) -> Tensor:
    """For each window, the element of `values` that lies where the maximum of `x` does."""
    layout, pooled = _image_layout(at), at.shapes[0 if at.step.operation.name.endswith("_grad") else -1]
    spec = at.step.spec._replace(return_indices=True, layout=layout.letters)
    if at.step.operation in (windows.MAX_POOL, windows.MAX_POOL_GRAD):
        _, indices = Step(windows.MAX_POOL, spec)(x.detach())
    else:
        _, indices = Step(windows.ADAPTIVE_MAX_POOL, spec, _spatial_sizes(layout, pooled))(x.detach())
    order = [axis for axis in layout.order if axis is not None]
    spatial = len(order) - len(layout.spatial_letters)
    indices = indices.permute(order)
    picked: Tensor = _merged(values.permute(order), spatial).gather(-1, _merged(indices, spatial))
    return picked.reshape(indices.shape).permute([order.index(axis) for axis in range(len(order))])


def keeps_indices(step: Step, x: Tensor) -> bool:
    """Whether windows overlap so much that finding their maxima again would cost more than storing the places.

    PyTorch then adds up the gradient, which it does in a fixed order only on the CPU, and in the tensor's own type.
    """
    if step.operation is not windows.MAX_POOL or x.device.type != "cpu" or x.itemsize < 4:
        return False
    rank = spatial_rank(x.ndim, step.spec, None)
    taps, steps = (math.prod(n) if isinstance(n, tuple) else n**rank for n in (step.spec.kernel, step.spec.stride))
    return bool(taps >= _MUCH_OVERLAP * steps)


def _to_maxima(at: Point, x: Tensor, indices: Tensor, gradient: Tensor) -> Tensor:
    """The adjoint of `_at_maxima`, in the memory format of x."""
    layout = _image_layout(at)
    spatial = [layout.letters.index(letter) for letter in layout.spatial_letters]
    others = [axis for axis in range(x.ndim) if axis not in spatial]
    inner = [axis for axis in others if x.stride(axis) == 1 < x.shape[axis]]
    order = [*(axis for axis in others if axis not in inner), *spatial, *inner]
    first, last = order.index(spatial[0]), order.index(spatial[-1])
    zeros = gradient.new_zeros(x.permute(order).shape)
    terms = (_merged(each.permute(order), first, last + 1) for each in (indices, gradient))
    sums: Tensor = _merged(zeros, first, last + 1).scatter_add(first, *terms)
    return sums.reshape(zeros.shape).permute([order.index(axis) for axis in range(x.ndim)])


class MaxPool(NamedTuple):
    adjoint: Operation
    keeps: int = 1

    def pull(self, at: Point, index: int, gradient: Tensor) -> Tensor:
        if len(at.kept) > self.keeps:
            return _to_maxima(at, at.kept[0], at.kept[1], gradient)
        step = Step(self.adjoint, at.step.spec._replace(return_indices=False, layout=_image_layout(at).letters))
        return step(gradient, at.kept[0].detach())

    def push(self, at: Point, index: int, tangent: Tensor) -> Tensor:
        return _at_maxima(at, at.kept[0], tangent)


class MaxPoolGrad:
    """Linear in the gradient, and piecewise constant in x."""

    keeps = 2

    def pull(self, at: Point, index: int, gradient: Tensor) -> Tensor:
        return _at_maxima(at, at.kept[1], gradient) if index == 0 else torch.zeros_like(at.kept[1])

    def push(self, at: Point, index: int, tangent: Tensor) -> Tensor | None:
        return at.step(tangent, at.kept[1].detach()) if index == 0 else None


FAMILIES: dict[bool, Family] = {
    False: {"y": (conv.CONV, "xw"), "x": (conv.CONV_GRAD_INPUT, "yw"), "w": (conv.CONV_GRAD_WEIGHT, "yx")},
    True: {
        "y": (conv.CONV_TRANSPOSE, "xw"),
        "x": (conv.CONV_TRANSPOSE_GRAD_INPUT, "yw"),
        "w": (conv.CONV_TRANSPOSE_GRAD_WEIGHT, "xy"),
    },
}
"""By whether the convolution is transposed."""

RULES: dict[str, Rule] = {
    **{family[role][0].name: Product(family, role) for family in FAMILIES.values() for role in family},
    windows.MAX_POOL.name: MaxPool(windows.MAX_POOL_GRAD),
    windows.ADAPTIVE_MAX_POOL.name: MaxPool(windows.ADAPTIVE_MAX_POOL_GRAD),
    windows.ADAPTIVE_MAX_POOL_GRAD.name: MaxPoolGrad(),
    windows.ADAPTIVE_AVG_POOL.name: Linear(windows.ADAPTIVE_AVG_POOL_GRAD, "shape"),
    windows.ADAPTIVE_AVG_POOL_GRAD.name: Linear(windows.ADAPTIVE_AVG_POOL, "sizes"),
    windows.UPSAMPLE_LINEAR.name: Linear(windows.UPSAMPLE_LINEAR_GRAD, "shape"),
    windows.UPSAMPLE_LINEAR_GRAD.name: Linear(windows.UPSAMPLE_LINEAR, "sizes"),
    windows.MAX_POOL_GRAD.name: MaxPoolGrad(),
    windows.AVG_POOL.name: Linear(windows.AVG_POOL_GRAD, "shape"),
    windows.AVG_POOL_GRAD.name: Linear(windows.AVG_POOL),
    windows.UPSAMPLE_NEAREST.name: Linear(windows.UPSAMPLE_NEAREST_GRAD, "shape"),
    windows.UPSAMPLE_NEAREST_GRAD.name: Linear(windows.UPSAMPLE_NEAREST, "sizes"),
    windows.IM2COL.name: Linear(windows.COL2IM, "sizes"),
    windows.COL2IM.name: Linear(windows.IM2COL),
}
