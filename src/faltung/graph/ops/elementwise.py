"""Element-wise work: a chain of functions over broadcast inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core import reference
from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, is_float, promote
from faltung.core.elementwise import ElementwiseProblem
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.functions import FUNCTIONS, Domain, Function, result_type
from faltung.core.symbolic import SymInt
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise
from faltung.graph.ir import Gradients, Node, Order, TensorType, Value
from faltung.graph.ops.derivatives import DERIVATIVES, Term
from faltung.graph.ops.kinds import KernelOp, functions_of, fused
from faltung.graph.ops.reduce import sum_of_products, sum_to
from faltung.graph.ops.sources import constant_array, is_constant

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand

_SCALARS = (int, float, SymInt)
_ON_BOOL = {"add": "logical_or", "multiply": "logical_and"}


@dataclass(frozen=True)
class Elementwise(KernelOp):
    """Applies `chain` to inputs of one rank, which are broadcast against each other. Without steps it is a copy.

    Steps that name no type compute in float32.
    """

    chain: Chain
    dtype: DType

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(shapes.broadcast([each.shape for each in inputs]), self.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        return [np.broadcast_to(reference.evaluate_chain(self.chain, inputs).astype(self.dtype, copy=False), shape)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [shapes.leading_order(node.inputs, orders)]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        problem = ElementwiseProblem(self.chain, fused(self.chain, inputs, outputs[0]).operands, outputs[0].desc)
        return BoundProblem(problem, (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "elementwise" if self.chain.steps else "copy", functions_of(self.chain)

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        (step,), (gradient,) = self.chain.steps, given
        arguments = [node.inputs[each.number] if isinstance(each, Ref) else each for each in step.arguments]
        terms = [Term(graph, each) for each in (gradient, node.output, *arguments)]
        found: list[Value | None] = [None] * len(node.inputs)
        for position, each in enumerate(step.arguments):
            if not (isinstance(each, Ref) and wanted[each.number]):
                continue
            shape, earlier = node.inputs[each.number].shape, found[each.number]
            if step.function not in DERIVATIVES or not (derivative := DERIVATIVES[step.function][position]):
                raise UnsupportedError(f"{step.function} has no gradient for operand {position}")
            if step.function == "multiply" and isinstance(other := arguments[1 - position], Value):
                part = sum_of_products(graph, gradient, other, shape)
            else:
                part = sum_to(graph, graph.expand(derivative(*terms).value, gradient.shape), shape)
            found[each.number] = graph.apply("add", earlier, part) if earlier else part
        return found


def apply(graph: "Graph", function: str, *operands: "Operand", dtype: DType | None = None) -> Value:
    """Apply one of `faltung.core.functions.FUNCTIONS`, with NumPy's broadcasting.

    It computes in `dtype`, or else in the operands' types as PyTorch promotes them: bool gives way to integers, and
    those to floats. Python's numbers and `SymInt`s count only by their kind. For "quantize", `dtype` is the byte's.
    """
    definition = FUNCTIONS[function]
    missing = definition.arguments - len(operands)
    if not 0 <= missing <= len(definition.defaults):
        raise ShapeError(f"{function} takes {definition.arguments} operands, not {len(operands)}")
    given = [
        each if isinstance(each, _SCALARS) else graph.constant(each)
        for each in (*operands, *definition.defaults[len(definition.defaults) - missing :])
    ]
    conditions = int(function == "select")
    dtype = _compute_type(definition, given[conditions:]) if dtype is None else dtype
    step = Step(function, (), None if dtype == FLOAT32 else dtype)
    compute_type = step.compute_type(FLOAT32)
    arguments = [
        _as_argument(graph, each, BOOL if position < conditions else compute_type, definition.gives_bool)
        for position, each in enumerate(given)
    ]
    if not any(isinstance(each, Value) for each in arguments):
        arguments[0] = graph.constant(np.array(arguments[0]), BOOL if conditions else _held_as(compute_type))
    inputs = list(dict.fromkeys(each for each in arguments if isinstance(each, Value)))
    references = tuple(Ref(inputs.index(each)) if isinstance(each, Value) else each for each in arguments)
    step = replace(step, function=function_for(function, compute_type), arguments=references)
    rank = max((each.ndim for each in given if isinstance(each, Value)), default=0)
    op = Elementwise(Chain(len(inputs), (step,)), result_type(step, FLOAT32))
    return graph.add(op, *(graph.ranked(each, rank) for each in inputs))


def cast(graph: "Graph", x: "Operand", dtype: DType) -> Value:
    """Convert x to another type, by the rules that `faltung.core.functions.FUNCTIONS` states."""
    return x if isinstance(x, Value) and x.dtype == dtype else apply(graph, "identity", x, dtype=dtype)


def function_for(function: str, dtype: DType) -> str:
    """Return the function that stands for `function` in a type: sums and products of bool are logical."""
    function = _ON_BOOL.get(function, function) if dtype == BOOL else function
    if not FUNCTIONS[function].domain.holds(dtype):
        raise DTypeError(f"{function} takes {FUNCTIONS[function].domain.value}, not {dtype}")
    if function in ("sin", "cos", "tan") and dtype == FLOAT64:
        raise UnsupportedError(f"{function} takes floats of up to 32 bits, not {dtype}")
    return function


def _kind(dtype: DType) -> int:
    return 2 if is_float(dtype) else int(dtype != BOOL)


def _compute_type(function: Function, operands: Sequence[Value | float]) -> DType:
    if function.domain is Domain.TRUTH:
        return BOOL
    types = [each.dtype for each in operands if isinstance(each, Value)]
    scalars = [each for each in operands if not isinstance(each, Value)]
    defaults = [FLOAT32 if isinstance(each, float) else BOOL if isinstance(each, bool) else INT64 for each in scalars]
    kind = max(map(_kind, (*types, *defaults, FLOAT32 if function.domain is Domain.FLOATS else BOOL)))
    leading = [each for each in types if _kind(each) == kind]
    dtype = promote(*leading) if leading else (BOOL, INT64, FLOAT32)[kind]
    if function.gives_bool and kind == 1 and dtype.itemsize < INT64.itemsize:
        limits = np.iinfo(dtype)
        # Wrapped into a narrow type, a number would compare as another.
        return dtype if all(isinstance(each, int) and limits.min <= each <= limits.max for each in scalars) else INT64
    return dtype


def _held_as(dtype: DType) -> DType:
    return promote(dtype, FLOAT32) if is_float(dtype) else dtype


def _as_argument(graph: "Graph", operand: Value | float, dtype: DType, is_compared: bool) -> Value | float:
    """Return an operand of a step in `dtype` as a number, if a chain can hold it, and else as a value."""
    if isinstance(operand, SymInt):
        return graph.from_sizes(operand)
    if isinstance(operand, Value) and not (is_constant(operand) and math.prod(operand.shape) == 1):
        return operand
    # As in PyTorch, a Python number meets a 16-bit float with all the digits of float32, unless they are compared.
    rounded_to = dtype if isinstance(operand, Value) or is_compared else _held_as(dtype)
    with np.errstate(all="ignore"):
        array = reference.cast(constant_array(operand) if isinstance(operand, Value) else np.array(operand), rounded_to)
    number: float = array.astype(_held_as(dtype)).item()
    # Chains are compared with each other, which fails for NaN and does not tell -0.0 from 0.0.
    is_comparable = number == number and (number != 0 or math.copysign(1, number) > 0)
    return number if is_comparable else graph.constant(array, rounded_to)
