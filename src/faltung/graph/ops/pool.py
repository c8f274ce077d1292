"""Maximum and average pooling of an (N, C, *spatial) input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.geometry import Axis
from faltung.core.tensor import with_size
from faltung.core.windows import WindowPass, WindowProblem
from faltung.graph.axes import AxisMap, Pointwise, Reduced, Windowed
from faltung.graph.ir import Gradients, Node, Order, TensorType, Value
from faltung.graph.ops.kinds import KernelOp
from faltung.graph.ops.window_gradients import WindowGradient

if TYPE_CHECKING:
    from faltung.graph.build import Graph

PoolKind: TypeAlias = Literal["max", "average"]
_PASSES = {"max": WindowPass.MAX_POOL, "average": WindowPass.AVG_POOL}


@dataclass(frozen=True)
class Pool(KernelOp):
    """Reduces each window to one element. The attributes are those of a `WindowProblem`."""

    kind: PoolKind
    axes: tuple[Axis, ...]
    count_include_pad: bool = True
    adaptive: bool = False

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType((*inputs[0].shape[:2], *(axis.count for axis in self.axes)), inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        y = inputs[0].astype(np.float64)
        for number, axis in enumerate(self.axes, 2):
            y = np.stack([self._reduce_window(y, number, axis, window) for window in range(axis.count)], number)
        return [y.astype(inputs[0].dtype)]

    def _reduce_window(self, x: np.ndarray, number: int, axis: Axis, window: int) -> np.ndarray:
        if self.adaptive:
            taps = np.arange(window * axis.size // axis.count, -(-(window + 1) * axis.size // axis.count))
        else:
            taps = window * axis.stride - axis.before + axis.dilation * np.arange(axis.taps)
        samples = x.take(taps[(taps >= 0) & (taps < axis.size)], number)
        terms = (taps < axis.size + axis.after).sum() if self.count_include_pad else samples.shape[number]
        return np.asarray(samples.max(number) if self.kind == "max" else samples.sum(number) / terms)

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        if axis < 2:
            return Pointwise(axis)
        if self.adaptive:
            return Reduced("an adaptive pool needs the whole input")
        return Windowed(
            axis, self.axes[axis - 2], "zeros", lambda new: replace(self, axes=with_size(self.axes, axis - 2, new))
        )

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        geometry = _PASSES[self.kind], inputs[0].desc, outputs[0].desc, self.axes
        problem = WindowProblem(*geometry, count_include_pad=self.count_include_pad, adaptive=self.adaptive)
        return BoundProblem(problem, (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        name = _PASSES[self.kind].value
        return f"adaptive_{name}" if self.adaptive else name, ()

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        kind = WindowPass.MAX_POOL_GRAD if self.kind == "max" else WindowPass.AVG_POOL_GRAD
        op = WindowGradient(self, kind, self.axes, self.count_include_pad, self.adaptive)
        return [graph.add(op, *given, *(node.inputs if self.kind == "max" else ()))]
