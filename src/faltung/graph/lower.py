"""From a task of a graph to the back end's problem."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from faltung.core.chain import Chain, Fused
from faltung.core.dtypes import FLOAT32
from faltung.core.elementwise import MapProblem, ReduceProblem
from faltung.core.precision import Accuracy, Precision
from faltung.core.problem import ConvProblem, Pass
from faltung.core.tensor import TensorDesc
from faltung.core.windows import WindowProblem
from faltung.graph import shapes
from faltung.graph.layout import Task
from faltung.graph.nodes import Constant, Convolution, Map, Reduce, Window
from faltung.graph.places import Place

# For these, a subnormal argument and zero have results that are far apart.
_MAGNIFYING = {"log", "sqrt", "power", "reciprocal", "divide", "sign", "floor", "ceil", "select"}
_MAGNIFYING |= {"equal", "less", "less_equal", "greater", "greater_equal", "quantize"}


def problem_of(task: Task, exact: bool) -> tuple[Any, Sequence[Place | None]]:
    """With the places of its arrays."""
    node, sources, target = task
    match node:
        case Convolution():
            return _convolution(node, sources, target, exact)
        case Window():
            geometry = node.kind, sources[0].operand, target.operand, node.axes
            options: Any = {name: getattr(node, name) for name in ("count_include_pad", "adaptive", "coordinates")}
            return WindowProblem(*geometry, **options), (*sources, target)
        case Reduce():
            results = [target.at(0), target.at(1)] if node.kind == "moments" else [target]
            return ReduceProblem(node.kind, sources[0].operand, results[0].operand, node.axes), (*sources, *results)
    assert isinstance(node, Map)
    return MapProblem(node.chain, _fused(node.chain, sources, target).operands, target.operand), (*sources, target)


def _fused(chain: Chain, operands: Sequence[Place], like: Place) -> Fused:
    return Fused(chain, tuple(each.expanded(like.shape).operand for each in operands))


def _image(place: Place) -> TensorDesc:
    return place.operand._replace(shape=shapes.with_size(place.shape, 1, int(place.shape[1])))


def _precision(node: Convolution, exact: bool) -> Precision:
    magnifies = any(step.function in _MAGNIFYING for step in node.prologue.steps + node.epilogue.steps)
    precision = Precision(FLOAT32) if node.sum_bits is None else Precision.quantized(node.sum_bits)
    return precision if exact or magnifies else replace(precision, accuracy=Accuracy.FLUSH_TO_ZERO)


def _convolution(
    node: Convolution, sources: Sequence[Place], target: Place, exact: bool
) -> tuple[Any, Sequence[Place | None]]:
    x, weight, bias, *operands = sources
    before, after = operands[: node.prologue.inputs - 1], operands[node.prologue.inputs - 1 :]
    wide, narrow = (target, x) if node.transposed else (x, target)
    problem = ConvProblem(
        Pass.GRAD_INPUT if node.transposed else Pass.FORWARD,
        _image(wide),
        weight.operand.fixed(),
        _image(narrow),
        node.axes,
        node.groups,
        _precision(node, exact),
        node.padding_mode,
        bias=bias.operand.fixed(),
        epilogue=_fused(node.epilogue, after, target),
        prologue=_fused(node.prologue, before, x),
        prepared=all(isinstance(each, Constant) for each in node.inputs[1:3]),
    )
    return problem, (x, weight, bias, *(after or (None,)), *before, target)
