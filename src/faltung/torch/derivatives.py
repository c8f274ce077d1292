"""The derivative of each operation, written with the operations themselves, so that it has a derivative too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from faltung.core.algorithm import PackedWeights
from faltung.core.errors import UnsupportedError
from faltung.ops import conv, windows
from faltung.ops.dispatch import Operation, Options, invoke
from faltung.ops.layout import Layout, data_layout
from faltung.ops.window_request import spatial_rank

Family: TypeAlias = dict[str, tuple[Operation, str]]
"""For each of the roles x, w and y, the operation that computes it and the roles of its two inputs."""


@dataclass(slots=True)
class Step:
    """A call without its arrays."""

    operation: Operation
    options: Options
    packed: PackedWeights | None = None

    def __call__(self, *inputs: Any) -> Any:
        return invoke(self.operation, inputs, None, self.options, self.packed)


class Point(NamedTuple):
    """Where a derivative is taken."""

    step: Step
    kept: Sequence[Tensor]
    """As many of the first inputs as the rule keeps."""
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


def _without(options: Options, *names: str) -> Options:
    return {name: value for name, value in options.items() if name not in names}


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
        known = dict(zip(self.family[self.role][1], at.kept, strict=True)) | {self.role: gradient}
        wanted = self.family[self.role][1][index]
        operation, operands = self.family[wanted]
        if wanted == "w" and at.step.options.get("fill"):
            raise UnsupportedError("weights have no gradient where the padding is a constant other than 0")
        options = _without(at.step.options, "activation", "prepared", "fill", "input_shape", "weight_shape")
        if wanted != "y":
            options["input_shape" if wanted == "x" else "weight_shape"] = at.shapes[index]
        # An algorithm that is forced on one pass need not have the others.
        options["algorithm"] = "auto" if options.get("algorithm", "auto") in ("auto", "winograd", "fft") else "exact"
        options["dtype"] = known[wanted].dtype
        return Step(operation, options)(known[operands[0]], known[operands[1]], None, None)  # type: ignore[no-any-return]

    def push(self, at: Point, index: int, tangent: Tensor) -> Tensor:
        if index == 2 and tangent.ndim:
            tangent = tangent.reshape(-1, *[1] * (len(at.shapes[-1]) - 1 - self._channel_axis(at)))
        if index >= 2:
            return tangent.to(at.dtype).expand(at.shapes[-1])
        operands = (tangent, at.kept[1]) if index == 0 else (at.kept[0], tangent)
        step = Step(at.step.operation, _without(at.step.options, "prepared", "fill" if index == 0 else ""))
        return step(*operands, None, None)  # type: ignore[no-any-return]

    def _channel_axis(self, at: Point) -> int:
        layout = data_layout(at.step.options.get("layout"), len(at.shapes[1]) - 2, at.shapes[-1], "the result")
        return layout.letters.index("C")


def _image_layout(at: Point) -> Layout:
    """The layout of a window operation's image, spelt out because its adjoint could infer another rank."""
    options = at.step.options
    names = ("output_size", "kernel", "stride", "padding", "dilation", "size", "scale")
    rank = spatial_rank(len(at.shapes[0]), options.get("layout"), *map(options.get, names))
    return data_layout(options.get("layout"), rank, at.shapes[-1 if "output_size" in options else 0], "x")


class Linear(NamedTuple):
    """A linear operation on one array, whose gradient is its adjoint."""

    adjoint: Operation
    shape_option: str | None = None
    """How the adjoint is told the shape of its result."""

    @property
    def keeps(self) -> int:
        return 0

    def pull(self, at: Point, index: int, gradient: Tensor) -> Tensor:
        layout, shape = _image_layout(at), at.shapes[0]
        options = _without(at.step.options, "input_shape", "output_size", "size", "scale") | {"layout": layout.letters}
        if self.shape_option:
            sizes = tuple(shape[layout.letters.index(letter)] for letter in layout.spatial_letters)
            options[self.shape_option] = shape if self.shape_option == "input_shape" else sizes
        if self.shape_option == "size":
            options["scale"] = None
        return Step(self.adjoint, options)(gradient)  # type: ignore[no-any-return]

    def push(self, at: Point, index: int, tangent: Tensor) -> Tensor:
        return at.step(tangent)  # type: ignore[no-any-return]


def _at_maxima(at: Point, x: Tensor, values: Tensor) -> Tensor:
    """For each window, the element of `values` that lies where the maximum of `x` does."""
    _, indices = Step(windows.MAX_POOL, at.step.options | {"return_indices": True})(x.detach())
    order = [axis for axis in _image_layout(at).order if axis is not None]
    spatial = len(order) - len(_image_layout(at).spatial_letters)
    indices = indices.permute(order)
    picked: Tensor = values.permute(order).flatten(spatial).gather(-1, indices.flatten(spatial))
    return picked.reshape(indices.shape).permute([order.index(axis) for axis in range(len(order))])


class MaxPool:
    keeps = 1

    def pull(self, at: Point, index: int, gradient: Tensor) -> Tensor:
        step = Step(windows.MAX_POOL_GRAD, _without(at.step.options, "return_indices"))
        return step(gradient, at.kept[0].detach())  # type: ignore[no-any-return]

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
    windows.MAX_POOL.name: MaxPool(),
    windows.MAX_POOL_GRAD.name: MaxPoolGrad(),
    windows.AVG_POOL.name: Linear(windows.AVG_POOL_GRAD, "input_shape"),
    windows.AVG_POOL_GRAD.name: Linear(windows.AVG_POOL),
    windows.UPSAMPLE_NEAREST.name: Linear(windows.UPSAMPLE_NEAREST_GRAD, "input_shape"),
    windows.UPSAMPLE_NEAREST_GRAD.name: Linear(windows.UPSAMPLE_NEAREST, "size"),
    windows.IM2COL.name: Linear(windows.COL2IM, "output_size"),
    windows.COL2IM.name: Linear(windows.IM2COL),
}
