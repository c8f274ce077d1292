"""Element-wise work: a chain of functions over broadcast inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.chain import Chain, Ref, Table
from faltung.core.dtypes import FLOAT32, UINT8, DType
from faltung.core.elementwise import MapProblem
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise
from faltung.graph.ir import Node, Order, TensorType, Value
from faltung.graph.ops.kinds import KernelOp, functions_of, fused


@dataclass(frozen=True)
class Elementwise(KernelOp):
    """Applies `chain` to inputs of one rank, which are broadcast against each other. Without steps it is a copy."""

    chain: Chain
    dtype: DType

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(shapes.broadcast([each.shape for each in inputs]), self.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        return [np.broadcast_to(evaluate_chain(self.chain, inputs).astype(self.dtype, copy=False), shape)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [shapes.leading_order(node.inputs, orders)]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        problem = MapProblem(self.chain, fused(self.chain, inputs, outputs[0]).operands, outputs[0].desc)
        return BoundProblem(problem, (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "map" if self.chain.steps else "copy", functions_of(self.chain)


def evaluate_chain(chain: Chain, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """A chain's meaning in NumPy. It computes in float32, whatever it reads."""
    values = list(inputs)
    for step in chain.steps:
        if isinstance(table := step.arguments[-1], Table) and isinstance(source := step.arguments[0], Ref):
            result = np.frombuffer(table.entries, step.dtype)[values[source.number].view(UINT8)]
        else:
            arguments = (values[each.number] if isinstance(each, Ref) else each for each in step.arguments)
            result = _FUNCTIONS[step.function](*(np.asarray(each, FLOAT32) for each in arguments))
        values.append(np.asarray(result).astype(FLOAT32 if step.dtype is None else step.dtype, copy=False))
    return values[chain.result.number]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _quantize(x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
    return np.minimum(np.fmax(np.rint(x / scale) + zero_point, low), high)


_erf, _erfc = np.vectorize(math.erf, [float]), np.vectorize(math.erfc, [float])
_NUMPY_NAMES = (
    *("add", "subtract", "multiply", "divide", "minimum", "maximum", "abs", "sign", "reciprocal", "sqrt", "exp", "log"),
    *("sin", "cos", "tanh", "power", "floor", "ceil", "equal", "less", "less_equal", "greater", "greater_equal"),
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _NUMPY_NAMES} | {
    "identity": lambda x: x,
    "negate": np.negative,
    "round": np.rint,
    "erf": _erf,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "select": np.where,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x, alpha: np.where(x < 0, np.expm1(x) * alpha, x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "snap": lambda x, tolerance: np.where(abs(x - np.rint(x)) <= tolerance, np.rint(x), x),
    "quantize": _quantize,
    "dequantize": lambda x, scale, zero_point: (x - zero_point) * scale,
}
