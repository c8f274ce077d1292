"""Keeping a quantised network in bytes. What no rule here takes runs as its float definition."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from faltung.core.backend import graph_backend
from faltung.core.chain import Chain, Ref, Step, Table
from faltung.core.dtypes import BYTES, FLOAT32, INT16, INT32, DType
from faltung.core.elementwise import ElementwiseProblem
from faltung.core.quantization import CLIPPING, MAX_SUM, QuantParams, requantization_multipliers
from faltung.core.symbolic import identical
from faltung.core.tensor import TensorDesc
from faltung.graph import shapes
from faltung.graph.integers import in_integers
from faltung.graph.ir import Node, Value, in_order
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.pad import Pad
from faltung.graph.ops.pool import Pool
from faltung.graph.ops.resize import Resize
from faltung.graph.ops.sources import constant_array, is_constant
from faltung.graph.ops.views import Permute, Reshape
from faltung.graph.passes import constants, views
from faltung.graph.passes.chains import joined
from faltung.graph.passes.rewriter import Rewriter, fills, operands

# Between these, no product or quotient of three scales leaves float32's normal numbers.
_SCALES = 2.0**-40, 2.0**40
# Quantisers compute a bias's scale from the other two, each with its own rounding.
_SAME_SCALE = 3e-7
_MOST_TABULATED = 24
_CLIPPING = {**CLIPPING, "clip": ()}


class _Dequantized(NamedTuple):
    """A value that is `(source - zero_point) * scale`, with a constant positive scale and a constant zero point."""

    source: Any
    scale: np.ndarray
    zero_point: np.ndarray

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.size == self.zero_point.size == 1


def _array(operand: Any) -> np.ndarray | None:
    if isinstance(operand, Value):
        return constant_array(operand) if is_constant(operand) else None
    return np.array(operand)


def _is_tame(scale: Any) -> bool:
    return bool(np.all((scale >= _SCALES[0]) & (scale <= _SCALES[1])))


def _dequantized(value: Value) -> _Dequantized | None:
    if not (given := operands(value, "dequantize")):
        return None
    scale, zero_point = map(_array, given[1:])
    if scale is None or zero_point is None or not _is_tame(scale):
        return None
    return _Dequantized(given[0], scale.astype(FLOAT32), zero_point)


def _dequantized_bytes(value: Value) -> _Dequantized | None:
    found = _dequantized(value)
    return found if found and fills(found.source, value) and found.source.dtype in BYTES else None


def _parameters(value: Value) -> QuantParams | None:
    """The parameters that a value is quantised with, if they are the same for all elements."""
    given = operands(value, "quantize")
    is_plain = given and fills(given[0], value) and not any(isinstance(each, Value) for each in given[1:])
    return QuantParams(value.dtype, *given[1:]) if is_plain and _is_tame(given[1]) else None


def _quantized(graph: Rewriter, x: Value, parameters: QuantParams) -> Value:
    return graph.apply("quantize", x, *parameters[1:], dtype=parameters.dtype)


def fold_parameters(graph: Rewriter, node: Node[Any]) -> Value | None:
    """Fold the constants that give scales, and views of bytes. Float weights wait for the next sweep."""
    value = node.output
    if not all(map(is_constant, node.inputs)) or operands(value, "dequantize"):
        return None
    readers = [each.output for each in graph.readers[value] if each]
    is_parameter = any(operands(each, "dequantize") or operands(each, "quantize") for each in readers)
    return constants.fold_constants(graph, node) if is_parameter or value.dtype != FLOAT32 else None


def dequantize_later(graph: Rewriter, node: Node[Any]) -> Value | None:
    """Move, pick, pad and compare the bytes themselves, and dequantise afterwards."""
    op = node.op
    if not (x := _dequantized_bytes(node.inputs[0])) or shapes.is_empty(node.output):
        return None
    if isinstance(op, (Pool, Resize)) and op.kind not in ("max", "nearest"):
        return None
    parameters: list[Any] = [x.scale.ravel()[0], x.zero_point.ravel()[0]]
    if not x.is_per_tensor:
        parameters = [_viewed(each, node) for each in (x.scale, x.zero_point)]
    if any(each is None for each in parameters) or (isinstance(op, Pad) and op.value != 0):
        return None
    changes: dict[str, Any] = {"value": float(parameters[1])} if isinstance(op, Pad) else {}
    return graph.apply("dequantize", graph.revised(node, [x.source, *node.inputs[1:]], **changes), *parameters)


def _viewed(parameter: np.ndarray, view: Node[Any]) -> np.ndarray | None:
    """A parameter under one of the views that make a matrix the weight of a convolution."""
    old, new = view.inputs[0].shape, view.output.shape
    parameter, ones = (
        parameter.reshape(parameter.shape if parameter.size > 1 else [1] * len(old)),
        [1] * (len(new) - len(old)),
    )
    if isinstance(view.op, Permute):
        return parameter.transpose(view.op.order)
    if isinstance(view.op, Reshape) and identical(new, (*old, *ones)):
        return parameter.reshape(*parameter.shape, *ones)
    return None


def _by_channel(parameter: np.ndarray, layer: Node[Convolution]) -> np.ndarray | None:
    """A parameter of the weight for each channel of the result, if it varies along nothing else."""
    if parameter.size > 1 and parameter.size != parameter.shape[int(layer.op.transposed)]:
        return None
    return np.resize(parameter, int(layer.output.shape[1]))


def sum_integers(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    """Make a convolution of dequantised bytes one of the bytes themselves, and scale its sums."""
    x, weight = map(_dequantized_bytes, node.inputs[:2])
    if not (x and x.is_per_tensor and weight and is_constant(weight.source)) or shapes.is_empty(node.output):
        return None
    scales, limits = _by_channel(weight.scale, node), np.iinfo(x.source.dtype)
    if scales is None or not limits.min <= x.zero_point.item() <= limits.max:
        return None
    layer, sums = in_integers(
        graph, node, x.source, x.zero_point.item(), weight.source, weight.zero_point.astype(INT16)
    )
    if sums.max() > MAX_SUM:
        return None
    samples = QuantParams.whole(x.source.dtype, x.scale.item(), x.zero_point.item())
    layer = graph.revised(layer.node, layer.inputs, has_small_samples=samples.has_small_samples)
    scales, bias = scales * x.scale.ravel(), node.inputs[2]
    whole, along = _whole_bias(bias, scales), (len(sums), *[1] * (layer.ndim - 2))
    if whole is None or (sums + np.abs(whole)).max() > MAX_SUM:
        return graph.apply("add", graph.apply("multiply", layer, scales.reshape(along)), graph.reshape(bias, along))
    bias = graph.constant(np.resize(whole, len(sums)).astype(INT32))
    layer = graph.revised(layer.node, (*layer.inputs[:2], bias, layer.inputs[3]))
    return graph.apply("multiply", layer, scales.reshape(1, *along))


def _whole_bias(bias: Value, scales: np.ndarray) -> np.ndarray | None:
    """The bias in the units of the sums, if it is given in those."""
    if (given := _dequantized(bias)) is None:
        return np.zeros(1, np.int64) if (values := _array(bias)) is not None and not values.any() else None
    if (values := _array(given.source)) is None or not np.allclose(given.scale, scales, _SAME_SCALE, 0):
        return None
    return np.subtract(values, given.zero_point, dtype=np.int64, casting="unsafe")


def tabulate(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Look up a byte that is a function of one other byte."""
    result = node.output
    if not operands(result, "quantize"):
        return None
    steps, sources, pending = {result}, set[Value](), list(node.inputs)
    while pending and len(steps) <= _MOST_TABULATED:
        each = pending.pop()
        if isinstance(each.op, Elementwise) and (each.dtype not in BYTES or operands(each, "lookup")):
            pending += each.inputs if each not in steps else ()
            steps.add(each)
        else:
            sources.add(each)
    if pending or len(sources) > 1 or (x := sources.pop()).dtype not in BYTES or not fills(x, result):
        return None
    real = _dequantized(node.inputs[0])
    if (
        real
        and real.source is x
        and _parameters(result) == QuantParams.whole(x.dtype, real.scale.item(), real.zero_point.item())
    ):
        return x
    ordered = list(in_order([result], [x.node]))
    graph.names = tuple(name for each in ordered for name in each.names)
    step = Step("lookup", (Ref(0), _table(joined([x], *ordered), x.dtype, result.dtype)), result.dtype)
    return graph.revised(node, [x], chain=Chain(1, (step,)))


@lru_cache(maxsize=1024)
def _table(chain: Chain, source: DType, target: DType) -> Table:
    """A chain's result for each byte, from the kernels that would otherwise compute each element."""
    arrays = np.arange(256, dtype=np.uint8).view(source), np.empty(256, target)
    problem = ElementwiseProblem(chain, (TensorDesc.dense([256], source),), TensorDesc.dense([256], target))
    executable = graph_backend().plan(problem, "auto", "cpu", None, ())[0].sized(())
    assert executable
    executable.run(arrays, None)
    return Table(arrays[1].tobytes())


def quantize_earlier(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Quantise in place of a clip, in each part of a concatenation, before views, or with the scaling of sums."""
    if not (parameters := _parameters(node.output)):
        return None
    (x,) = node.inputs
    graph.names = (*x.node.names, *node.names)
    for function, bounds in _CLIPPING.items():
        given = operands(x, function)
        if given and fills(given[0], x) and not any(isinstance(each, Value) for each in given[1:]):
            return _quantized(graph, given[0], parameters.clipped(*bounds, *given[1:]))
    if not graph.is_private(x):
        return None
    if isinstance(x.op, Concat):
        return graph.revised(x.node, [_quantized(graph, part, parameters) for part in x.inputs])
    sums, scales = operands(x, "multiply") or (None, None)
    is_sums = isinstance(sums, Value) and isinstance(sums.op, Convolution) and sums.dtype == INT32
    if is_sums and parameters.scale != 1 and (scales := _array(scales)) is not None:
        multipliers = requantization_multipliers(scales, parameters.scale)
        return _quantized(graph, graph.apply("multiply", sums, multipliers), parameters._replace(scale=1.0))
    return views.hoist_over_views(graph, node)
