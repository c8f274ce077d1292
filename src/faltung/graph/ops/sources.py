"""The operators without inputs, whose values lie in memory before a run begins."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.core.arrays import memory_order
from faltung.core.buffers import BufferView
from faltung.core.dtypes import INT64
from faltung.core.symbolic import Index
from faltung.graph.axes import AxisMap
from faltung.graph.constants import LazyArray
from faltung.graph.ir import Node, Op, Order, Shape, TensorType, Value


@dataclass(frozen=True)
class SourceOp(Op):
    """An operator without inputs."""

    @abstractmethod
    def view(self) -> BufferView:
        """Where its value lies."""

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        raise IndexError(f"{node} has no input {position}")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [tuple(range(node.output.ndim))]


@dataclass(frozen=True)
class Argument(SourceOp):
    """Input number `position` of a run, which has no gaps and whose axes lie in memory in `order`."""

    position: int
    type: TensorType
    order: Order

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [self.type]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        raise LookupError(f"input {self.position} has a value only in a run")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [self.order]

    def view(self) -> BufferView:
        return BufferView.of_argument(self.position, *self.type, self.order)


@dataclass(frozen=True)
class Constant(SourceOp):
    """A weight, or any other array that is the same in every run."""

    value: LazyArray

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(self.value.shape, self.value.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [self.value.compute()]

    def view(self) -> BufferView:
        array = self.value.array
        return BufferView.of_constant(array, array.dtype, memory_order(array) or range(array.ndim), self.value)


@dataclass(frozen=True)
class SizeArray(SourceOp):
    """A small int64 tensor that follows from the sizes, such as a shape. It is filled when a plan is sized."""

    shape: Shape
    elements: tuple[Index, ...]

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(self.shape, INT64)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """An array of type `object`, so that its `SymInt`s stay symbolic."""
        return [np.array(self.elements, object).reshape(self.shape)]

    def view(self) -> BufferView:
        return BufferView.of_constant(self.evaluate(())[0], INT64, range(len(self.shape)))


def is_constant(value: object) -> bool:
    return isinstance(value, Value) and isinstance(value.op, Constant)


def array_of(value: Value) -> np.ndarray | None:
    """The elements of a value that is known before a run, with type `object` if they follow the sizes. Else None."""
    return value.op.evaluate(())[0] if isinstance(value.op, (Constant, SizeArray)) else None


def constant_array(value: Value) -> np.ndarray:
    """The elements of a value that is known to be a `Constant`."""
    assert isinstance(value.op, Constant)
    return value.op.value.compute()
