"""The ways in which an operator can run: as a kernel, as a view of its input, or as other operators."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import BufferView, Views
from faltung.core.chain import Chain, Fused
from faltung.core.dtypes import FLOAT32, DType
from faltung.core.reference import cast, evaluate_chain
from faltung.graph.ir import Node, Op, Value

if TYPE_CHECKING:
    from faltung.graph.build import Graph


@dataclass(frozen=True)
class KernelOp(Op):
    """An operator that a back end computes."""

    writes_any_strides: ClassVar[bool]
    """Whether an output may go straight into a result or a concatenation. If not, it lies as `memory_order` says."""

    @abstractmethod
    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        """The problem that computes `outputs`, which are not all empty. `exact` says that `algorithm` is "exact"."""

    @abstractmethod
    def describe(self) -> tuple[str, tuple[str, ...]]:
        """What a report calls the operation, and the functions that are fused into it."""


@dataclass(frozen=True)
class EpilogueOp(KernelOp):
    """A kernel that can apply a chain to its one output before it stores that.

    The chain's first input is the operator's own value, and its other inputs are the node's last ones.
    """

    epilogue: Chain = field(default=Chain(), kw_only=True)
    dtype: DType = field(default=FLOAT32, kw_only=True)
    """The type of the output, after the epilogue."""

    def fused_epilogue(self, inputs: Views, output: BufferView) -> tuple[Fused, Views]:
        """The epilogue as a problem takes it, and the views of its operands."""
        operands = inputs[len(inputs) - self.epilogue.inputs + 1 :]
        return fused(self.epilogue, operands, output), operands

    def evaluate_epilogue(self, value: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The output in NumPy, given the operator's own value and all the node's inputs."""
        operands = inputs[len(inputs) - self.epilogue.inputs + 1 :]
        return cast(evaluate_chain(self.epilogue, [value, *operands]), self.dtype)


@dataclass(frozen=True)
class ViewOp(Op):
    """An operator that shows elements of its one input, and so needs no memory where strides can describe that."""

    @abstractmethod
    def view(self, source: BufferView) -> BufferView | None:
        """The output, given where the input lies. None if it takes a copy."""

    @abstractmethod
    def source_view(self, node: Node[Any], destination: BufferView) -> BufferView | None:
        """Where the input must be written for the output to lie in `destination`, if there is such a place."""


@dataclass(frozen=True)
class CompositeOp(Op):
    """An operator that is kept whole for the passes to recognise, and then runs as others."""

    @abstractmethod
    def decompose(self, graph: "Graph", node: Node[Any]) -> Value | Sequence[Value]:
        """The outputs, computed by simpler operators."""


def fused(chain: Chain, operands: Views, like: BufferView) -> Fused:
    """A chain whose operands are broadcast to the shape of `like`."""
    return Fused(chain, tuple(each.expanded(like.shape).desc for each in operands))


def functions_of(chain: Chain) -> tuple[str, ...]:
    return tuple(step.function for step in chain.steps)
