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
class BoundOperation:
    """An operation with its options, ready to be called on arrays."""

    operation: Operation
    spec: Any
    shape: Shape = None
    packed: PackedWeights | None = None
    rounds_to: torch.dtype | None = None
    """The type that the result is rounded to, if it is computed in a wider one for an activation."""

    def __call__(self, *inputs: Any) -> Any:
        if any(map(is_batched, inputs)):
            _pending[id(self)] = self, len(inputs)
            try:
                return torch.ops.faltung.for_each(id(self), *inputs[:2])
            finally:
                del _pending[id(self)]
        return invoke(self.operation, inputs, None, self.spec, self.shape, self.packed)


def is_batched(array: Any) -> bool:
    """Whether a tensor is a batch of gradients or tangents, as in a vectorised Jacobian. It then has no storage."""
    if type(array) is not Tensor:
        return False
    try:
        array.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return array.layout is torch.strided and not internals.is_transforming()
    return False


# PyTorch takes such a batch apart for any operator of its dispatcher. This one runs a step on each part.
_pending: dict[int, tuple[BoundOperation, int]] = {}


def _run_pending(key: int, first: Tensor, second: Tensor | None = None) -> Any:
    step, count = _pending[key]
    return invoke(step.operation, (first, second, None, None)[:count], None, step.spec, step.shape, step.packed)


torch.library.define("faltung::for_each", "(int key, Tensor first, Tensor? second=None) -> Tensor")
torch.library.impl("faltung::for_each", "CompositeImplicitAutograd", _run_pending)


class DerivativeContext(NamedTuple):
    """What a forward pass has saved for its derivatives."""

    step: BoundOperation
    saved: Sequence[Tensor]
    """The first `saved_count` inputs, and then a pool's indices if those were saved."""
    shapes: Sequence[tuple[int, ...]]
    """The shape of each input, and then that of the result."""
    dtype: torch.dtype


class DerivativeRule(Protocol):
    @property
    def saved_count(self) -> int: ...

    def vjp(self, context: DerivativeContext, index: int, gradient: Tensor) -> Tensor:
        """Return the gradient of input `index`, given the gradient of the result."""

    def jvp(self, context: DerivativeContext, index: int, tangent: Tensor) -> Tensor | None:
        """Return what the tangent of input `index` adds to the tangent of the result, if anything."""


class Product(NamedTuple):
    """The derivatives of a convolution and of its gradients.

    The sum of `y * conv(x, w)` is linear in x, in w and in y, and each operation is its derivative by one of them.
    """

    family: Family
    role: str

    @property
    def saved_count(self) -> int:
        return 2

    def vjp(self, context: DerivativeContext, index: int, gradient: Tensor) -> Tensor:
        if index == 3:
            return gradient
        if index == 2:
            channels = self._channel_axis(context)
            others = [axis for axis in range(gradient.ndim) if axis != channels]
            return gradient.sum(others) if context.shapes[2] else gradient.sum()
        gradient = gradient if context.step.rounds_to is None else gradient.to(context.step.rounds_to)
        known = dict(zip(self.family[self.role][1], context.saved, strict=True)) | {self.role: gradient}
        wanted = self.family[self.role][1][index]
        operation, operands = self.family[wanted]
        if wanted == "w" and context.step.spec.fill:
            raise UnsupportedError("weights have no gradient where the padding is a constant other than 0")
        # An algorithm that is forced on one pass need not have the others.
        algorithm = "auto" if context.step.spec.algorithm in ("auto", "winograd", "fft") else "exact"
        dtype = parse_dtype(known[wanted].dtype, "a gradient")
        spec = context.step.spec._replace(activation=None, prepared=False, fill=0, algorithm=algorithm, dtype=dtype)
        step = BoundOperation(operation, spec, None if wanted == "y" else tuple(context.shapes[index]))
        return step(known[operands[0]], known[operands[1]], None, None)

    def jvp(self, context: DerivativeContext, index: int, tangent: Tensor) -> Tensor:
        if index == 2 and tangent.ndim:
            tangent = tangent.reshape(-1, *[1] * (len(context.shapes[-1]) - 1 - self._channel_axis(context)))
        if index >= 2:
            return tangent.to(context.dtype).expand(context.shapes[-1])
        operands = (tangent, context.saved[1]) if index == 0 else (context.saved[0], tangent)
        spec = context.step.spec._replace(prepared=False, fill=context.step.spec.fill if index else 0)
        step = BoundOperation(context.step.operation, spec, context.step.shape)
        return step(*operands, None, None)

    def _channel_axis(self, context: DerivativeContext) -> int:
        layout = data_layout(context.step.spec.layout, len(context.shapes[1]) - 2, context.shapes[-1], "the result")
        return layout.letters.index("C")


def _image_layout(context: DerivativeContext) -> Layout:
    """The layout of a window operation's image, spelt out because its adjoint could infer another rank."""
    operation, spec = context.step.operation, context.step.spec
    sizes = None if operation.name.endswith("_grad") else context.step.shape
    rank = spatial_rank(len(context.shapes[0]), spec, sizes)
    return data_layout(spec.layout, rank, context.shapes[-1 if operation is windows.COL2IM else 0], "x")


def _spatial_sizes(layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[layout.letters.index(letter)] for letter in layout.spatial_letters)


class Linear(NamedTuple):
    """A linear operation on one array, whose gradient is its adjoint."""

    adjoint: Operation
    told: Literal["shape", "sizes"] | None = None
    """What the adjoint is told of its result: all of its shape, or the spatial sizes."""

    @property
    def saved_count(self) -> int:
        return 0

    def vjp(self, context: DerivativeContext, index: int, gradient: Tensor) -> Tensor:
        layout, shape = _image_layout(context), context.shapes[0]
        told = _spatial_sizes(layout, shape) if self.told == "sizes" else self.told and tuple(shape)
        return BoundOperation(self.adjoint, context.step.spec._replace(layout=layout.letters), told)(gradient)

    def jvp(self, context: DerivativeContext, index: int, tangent: Tensor) -> Tensor:
        return context.step(tangent)


def _merged(tensor: Tensor, start: int, stop: int | None = None) -> Tensor:
    """`flatten`, which a batch of gradients lacks, of the axes from `start` up to `stop`."""
    shape = tensor.shape
    return tensor.reshape(*shape[:start], math.prod(shape[start:stop]), *(shape[stop:] if stop else ()))


def _at_maxima(context: DerivativeContext, x: Tensor, values: Tensor) -> Tensor:
    """For each window, the element of `values` that lies where the maximum of `x` does."""
    layout, pooled = _image_layout(context), context.shapes[0 if context.step.operation.name.endswith("_grad") else -1]
    spec = context.step.spec._replace(return_indices=True, layout=layout.letters)
    if context.step.operation in (windows.MAX_POOL, windows.MAX_POOL_GRAD):
        _, indices = BoundOperation(windows.MAX_POOL, spec)(x.detach())
    else:
        _, indices = BoundOperation(windows.ADAPTIVE_MAX_POOL, spec, _spatial_sizes(layout, pooled))(x.detach())
    order = [axis for axis in layout.order if axis is not None]
    spatial = len(order) - len(layout.spatial_letters)
    indices = indices.permute(order)
    picked: Tensor = _merged(values.permute(order), spatial).gather(-1, _merged(indices, spatial))
    return picked.reshape(indices.shape).permute([order.index(axis) for axis in range(len(order))])


def keeps_indices(step: BoundOperation, x: Tensor) -> bool:
    """Whether windows overlap so much that finding their maxima again would cost more than storing the places.

    PyTorch then adds up the gradient, which it does in a fixed order only on the CPU, and in the tensor's own type.
    """
    if step.operation is not windows.MAX_POOL or x.device.type != "cpu" or x.itemsize < 4:
        return False
    rank = spatial_rank(x.ndim, step.spec, None)
    taps, steps = (math.prod(n) if isinstance(n, tuple) else n**rank for n in (step.spec.kernel, step.spec.stride))
    return bool(taps >= _MUCH_OVERLAP * steps)


def _to_maxima(context: DerivativeContext, x: Tensor, indices: Tensor, gradient: Tensor) -> Tensor:
    """The adjoint of `_at_maxima`, in the memory format of x."""
    layout = _image_layout(context)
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
    saved_count: int = 1

    def vjp(self, context: DerivativeContext, index: int, gradient: Tensor) -> Tensor:
        if len(context.saved) > self.saved_count:
            return _to_maxima(context, context.saved[0], context.saved[1], gradient)
        step = BoundOperation(
            self.adjoint, context.step.spec._replace(return_indices=False, layout=_image_layout(context).letters)
        )
        return step(gradient, context.saved[0].detach())

    def jvp(self, context: DerivativeContext, index: int, tangent: Tensor) -> Tensor:
        return _at_maxima(context, context.saved[0], tangent)


class MaxPoolGrad:
    """The derivatives of a max pool's gradient, which is linear in the gradient and piecewise constant in x."""

    saved_count = 2

    def vjp(self, context: DerivativeContext, index: int, gradient: Tensor) -> Tensor:
        return _at_maxima(context, context.saved[1], gradient) if index == 0 else torch.zeros_like(context.saved[1])

    def jvp(self, context: DerivativeContext, index: int, tangent: Tensor) -> Tensor | None:
        return context.step(tangent, context.saved[1].detach()) if index == 0 else None


FAMILIES: dict[bool, Family] = {
    False: {"y": (conv.CONV, "xw"), "x": (conv.CONV_GRAD_INPUT, "yw"), "w": (conv.CONV_GRAD_WEIGHT, "yx")},
    True: {
        "y": (conv.CONV_TRANSPOSE, "xw"),
        "x": (conv.CONV_TRANSPOSE_GRAD_INPUT, "yw"),
        "w": (conv.CONV_TRANSPOSE_GRAD_WEIGHT, "xy"),
    },
}
"""The family of the plain convolution under False, and that of the transposed one under True."""

RULES: dict[str, DerivativeRule] = {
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
