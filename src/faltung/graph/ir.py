"""The graph's data: nodes apply operators to values, and give new values."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from faltung.core.dtypes import DType
from faltung.core.errors import UnsupportedError
from faltung.core.symbolic import Index

if TYPE_CHECKING:
    from faltung.graph.axes import AxisMap
    from faltung.graph.build import Graph

Shape: TypeAlias = tuple[Index, ...]
Order: TypeAlias = tuple[int, ...]
"""The axes of a tensor as they lie in memory, outermost first."""
Gradients: TypeAlias = Sequence[Any]
"""A `Value` or None for each input or each output of a node. The one output of a node has a value."""


class TensorType(NamedTuple):
    """A shape, whose sizes are ints or `SymInt`s, and an element type."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Op(ABC):
    """An operator with its attributes. How it runs is told by one of the subclasses in `faltung.graph.ops.kinds`."""

    @abstractmethod
    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        """The type of each output. The inputs have been validated."""

    @abstractmethod
    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The outputs, computed in NumPy. This is the operator's meaning: it folds constants, and tests check it."""

    @abstractmethod
    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        """How the outputs depend on `axis` of input number `position`."""

    @abstractmethod
    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        """The best order in memory for each output, given that of each input."""

    def gradients(self, graph: Graph, node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        """The vector-Jacobian product: the inputs' gradients, given the outputs'. Any not `wanted` may be None.

        It is asked of a node as a front end describes it, before any chain is fused into it.
        """
        raise UnsupportedError(f"{node} has no gradient")


OpT = TypeVar("OpT", bound=Op, covariant=True)


class Node(Generic[OpT]):
    """An operator applied to some values."""

    __slots__ = ("_outputs", "inputs", "names", "op", "types")

    def __init__(self, op: OpT, inputs: Sequence[Value], names: tuple[str, ...] = ()) -> None:
        self.op, self.inputs, self.types = op, tuple(inputs), tuple(op.infer(inputs))
        self.names = names
        """The names of the model's operators that it does the work of, for reports and errors."""
        # Without a cycle between nodes and values, a graph frees its weights as soon as it is dropped.
        self._outputs: list[weakref.ref[Value] | None] = [None] * len(self.types)

    def __repr__(self) -> str:
        return ", ".join(self.names[:3]) or type(self.op).__name__

    @property
    def output(self) -> Value:
        """The first output, which for most operators is the only one."""
        return self._output(0)

    @property
    def outputs(self) -> list[Value]:
        return [self._output(index) for index in range(len(self.types))]

    def _output(self, index: int) -> Value:
        reference = self._outputs[index]
        if reference is None or (value := reference()) is None:
            value = Value(self, index)
            self._outputs[index] = weakref.ref(value)
        return value


class Value:
    """Output number `index` of a node."""

    __slots__ = ("__weakref__", "dtype", "index", "ndim", "node", "op", "shape")

    def __init__(self, node: Node[Any], index: int) -> None:
        self.node, self.index = node, index
        self.op: Op = node.op
        self.shape, self.dtype = node.types[index]
        self.ndim = len(self.shape)

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}{self.shape}"

    @property
    def type(self) -> TensorType:
        return self.node.types[self.index]

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The inputs of the node that computes it."""
        return self.node.inputs


def in_order(results: Iterable[Value], known: Container[Node[Any]] = ()) -> Iterator[Node[Any]]:
    """The nodes that `results` need beyond `known`, each after those of its inputs.

    The node of a first input comes after those of the others, so that its memory is still in the cache.
    """
    seen: set[Node[Any]] = set()
    stack = [(value.node, False) for value in reversed(list(results))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((each.node, False) for each in node.inputs)
