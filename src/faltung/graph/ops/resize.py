"""Nearest and linear resizing of an (N, C, *spatial) input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.geometry import Axis
from faltung.core.tensor import with_size
from faltung.core.windows import WindowPass, WindowProblem
from faltung.graph.axes import AxisMap, Pointwise, Resampled
from faltung.graph.ir import Gradients, Node, Order, TensorType, Value
from faltung.graph.ops.kinds import KernelOp
from faltung.graph.ops.window_gradients import WindowGradient

if TYPE_CHECKING:
    from faltung.graph.build import Graph

ResizeKind: TypeAlias = Literal["nearest", "linear"]
_PASSES = {"nearest": WindowPass.UPSAMPLE, "linear": WindowPass.LINEAR}


@dataclass(frozen=True)
class Resize(KernelOp):
    """Samples the input at `coordinates`. "nearest" takes the sample at or before each."""

    kind: ResizeKind
    axes: tuple[Axis, ...]
    """Only their `size` and `count` matter."""
    coordinates: tuple[Coordinates | FloatCoordinates, ...]

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType((*inputs[0].shape[:2], *(axis.count for axis in self.axes)), inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (y,) = inputs
        for number, (axis, coordinates) in enumerate(zip(self.axes, self.coordinates, strict=True), 2):
            divisor = coordinates.divisor
            low, rest = divmod(np.clip(_numerators(coordinates, axis.count), 0, (axis.size - 1) * divisor), divisor)
            share = (rest / divisor).reshape(-1, *[1] * (y.ndim - number - 1))
            before, after = y.take(low, number), y.take(low + (rest > 0), number)
            y = before if self.kind == "nearest" else before * (1 - share) + after * share
        return [y.astype(inputs[0].dtype)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        def with_coordinates(new: Axis, coordinates: Coordinates) -> Resize:
            axes = with_size(self.axes, axis - 2, new)
            return replace(self, axes=axes, coordinates=with_size(self.coordinates, axis - 2, coordinates))

        if axis < 2:
            return Pointwise(axis)
        return Resampled(axis, self.coordinates[axis - 2], self.kind == "linear", with_coordinates)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        geometry = _PASSES[self.kind], inputs[0].desc, outputs[0].desc, self.axes
        return BoundProblem(WindowProblem(*geometry, coordinates=self.coordinates), (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return _PASSES[self.kind].value, ()

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        places = tuple(each for each in self.coordinates if isinstance(each, Coordinates))
        if len(places) < len(self.axes):
            return super().gradients(graph, node, given, wanted)
        if self.kind == "linear":
            return [graph.add(WindowGradient(self, WindowPass.LINEAR_GRAD, self.axes, coordinates=places), *given)]
        pairs = zip(places, self.axes, strict=True)
        if any(each.offset != 0 or each.step * axis.count != each.divisor * axis.size for each, axis in pairs):
            return super().gradients(graph, node, given, wanted)
        return [graph.add(WindowGradient(self, WindowPass.UPSAMPLE_GRAD, self.axes), *given)]


def _numerators(coordinates: Coordinates | FloatCoordinates, count: int) -> np.ndarray:
    """The place of each of `count` elements, times the coordinates' divisor."""
    if isinstance(coordinates, Coordinates):
        return np.arange(count) * coordinates.step + coordinates.offset
    return coordinates.numerators(count)
