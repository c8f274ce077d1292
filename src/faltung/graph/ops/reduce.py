"""Reductions over some axes, which stay with a length of 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.elementwise import ReduceProblem
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Node, Order, TensorType, Value
from faltung.graph.ops.kinds import KernelOp

ReduceKind: TypeAlias = Literal["sum", "mean", "max", "min"]


def _reduced_type(x: Value, axes: Sequence[int]) -> TensorType:
    return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)


@dataclass(frozen=True)
class Reduce(KernelOp):
    """The sum, mean, maximum or minimum over `axes`, none of which is empty."""

    kind: ReduceKind
    axes: tuple[int, ...]

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [_reduced_type(inputs[0], self.axes)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (x,) = inputs
        return [getattr(np, self.kind)(x.astype(np.float64), self.axes, keepdims=True).astype(x.dtype)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced(f"a {self.kind} needs the whole input") if axis in self.axes else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        return BoundProblem(ReduceProblem(self.kind, inputs[0].desc, outputs[0].desc, self.axes), (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return self.kind, ()


@dataclass(frozen=True)
class Moments(KernelOp):
    """Two outputs from one pass: the mean and the variance over `axes`."""

    axes: tuple[int, ...]

    # The kernel takes one set of strides for both outputs.
    writes_any_strides = False

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [_reduced_type(inputs[0], self.axes)] * 2

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (x,) = inputs
        return [moment(x, self.axes, np.float64, keepdims=True).astype(x.dtype) for moment in (np.mean, np.var)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced("a norm needs the whole input") if axis in self.axes else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [orders[0]] * 2

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        return BoundProblem(ReduceProblem("moments", inputs[0].desc, outputs[0].desc, self.axes), (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "moments", ()
