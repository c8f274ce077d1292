"""The gradients of pools and of resizing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.coordinates import Coordinates
from faltung.core.geometry import Axis
from faltung.core.windows import WindowPass, WindowProblem
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Node, Op, Order, TensorType, Value
from faltung.graph.ops.kinds import KernelOp


@dataclass(frozen=True)
class WindowGradient(KernelOp):
    """The gradient of the input of `forward`, a pool or a resizing. The other attributes are a `WindowProblem`'s.

    Its inputs are the gradient of the result and, for a maximum, the input of `forward`.
    """

    forward: Op
    kind: WindowPass
    axes: tuple[Axis, ...]
    count_include_pad: bool = True
    adaptive: bool = False
    coordinates: tuple[Coordinates, ...] = ()

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType((*inputs[0].shape[:2], *(axis.size for axis in self.axes)), inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        gradient, sizes = inputs[0], [axis.size for axis in self.axes]
        count = int(np.prod(sizes))
        terms = gradient.reshape(*gradient.shape[:2], -1).astype(np.float64)
        if self.kind is WindowPass.MAX_POOL_GRAD:
            result = np.zeros((*terms.shape[:2], count))
            winners = self._winners(inputs[1]).reshape(terms.shape)
            np.add.at(result, (*np.indices(terms.shape)[:2], winners), terms)
        else:
            (responses,) = self.forward.evaluate([np.eye(count).reshape(count, 1, *sizes)])
            result = terms @ responses.reshape(count, -1).T
        return [result.reshape(*gradient.shape[:2], *sizes).astype(gradient.dtype)]

    def _winners(self, x: np.ndarray) -> np.ndarray:
        """The flat index of each window's first maximum, found by pooling the ranks of the samples."""
        descending = np.argsort(-x.reshape(*x.shape[:2], -1), kind="stable")
        (best,) = self.forward.evaluate([-np.argsort(descending).reshape(x.shape)])
        return np.take_along_axis(descending, -best.reshape(*x.shape[:2], -1), -1)

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Pointwise(axis) if axis < 2 else Reduced("a gradient needs the whole input")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [shapes.leading_order(node.inputs, orders)]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        (result,) = outputs
        options = self.count_include_pad, self.adaptive, self.coordinates
        problem = WindowProblem(self.kind, result.desc, inputs[0].desc, self.axes, None, None, *options)
        if self.kind is WindowPass.MAX_POOL_GRAD:
            problem = replace(problem, x=inputs[1].desc, grad_x=result.desc)
        return BoundProblem(problem, (*inputs, result))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return self.kind.value, ()
