"""Who can run each node, going by its operator, attributes and types."""

import enum

from faltung.core.dtypes import BFLOAT16, BOOL, BYTES, FLOAT16, FLOAT32, FLOAT64, INT8, INT32
from faltung.onnx import arithmetic
from faltung.onnx.model import SMALL, Model, OnnxNode
from faltung.onnx.operators import CONVERTERS, Converter

CONVOLUTIONS = ("Conv", "ConvTranspose")
_INTEGER_CONVOLUTIONS = ("QLinearConv", "ConvInteger")
CARRIED_TYPES = (FLOAT32, FLOAT16, BFLOAT16, BOOL)
"""A graph holds tensors of these types, all as float32."""


class Placement(enum.Enum):
    FOREIGN = enum.auto()
    """Only ONNX Runtime can run it."""
    CONVOLUTION = enum.auto()
    """It must be in a graph."""
    LONE_CONVOLUTION = enum.auto()
    """A graph cannot take it, so it is a call of `faltung.conv`."""
    WORK = enum.auto()
    """A graph or ONNX Runtime can run it, like all that follow."""
    VIEW = enum.auto()
    MEASURE = enum.auto()
    """It reads the shape of a tensor."""
    ARITHMETIC = enum.auto()
    """Its few numbers follow from shapes and constants alone."""


def place_nodes(model: Model) -> dict[OnnxNode, Placement]:
    placements = {}
    read = {*model.outputs, *(name for node in model.nodes for name in node.reads)}
    # The values of `measured` depend on sizes. Those of `settled` depend only on ranks, so they can set a size.
    settled = {name for name, value in model.constants.items() if value.size <= SMALL}
    measured = set(settled)
    for node in model.nodes:
        evaluable, sizing = arithmetic.can_evaluate(node, model), arithmetic.GROWING.get(node.operator, slice(0))
        if evaluable and measured.issuperset(node.reads) and settled.issuperset(node.inputs[sizing]):
            placements[node] = Placement.ARITHMETIC
            measured.update(node.outputs)
            if node.operator in arithmetic.MEASURING or settled.issuperset(node.reads):
                settled.update(node.outputs)
        elif evaluable and node.operator in arithmetic.MEASURING:
            placements[node] = Placement.MEASURE
            measured.update(node.outputs)
        elif node.operator in CONVOLUTIONS:
            placements[node] = (
                Placement.LONE_CONVOLUTION if model.dtype(node.outputs[0]) == FLOAT64 else Placement.CONVOLUTION
            )
        elif _is_ours(node, model, measured, read):
            light = Placement.VIEW if CONVERTERS[node.operator].is_view else Placement.WORK
            placements[node] = Placement.CONVOLUTION if node.operator in _INTEGER_CONVOLUTIONS else light
        else:
            placements[node] = Placement.FOREIGN
    return placements


def _is_ours(node: OnnxNode, model: Model, measured: set[str], read: set[str]) -> bool:
    rule = CONVERTERS.get(node.operator)
    if rule is None or not (rule.all_outputs or read.isdisjoint(node.outputs[1:])):
        return False
    for position, name in enumerate(node.inputs):
        dtype, known = model.dtype(name), name in measured or name in model.constants
        if name and dtype is None:
            return False
        if dtype is None or (known and node.operator == "Pow" and position == 1):
            continue
        # A program serves many values of an integer, but would be planned anew for each value of a float.
        if not (known or is_index(name, model) if position in rule.parameters else _is_carried(name, model, rule)):
            return False
    return _is_carried(node.outputs[0], model, rule) and rule.supports(node, model)


def is_index(name: str, model: Model) -> bool:
    """Whether a graph takes it by value."""
    return (dtype := model.dtype(name)) is not None and dtype.kind == "i" and dtype != INT8 and name not in model.sums


def _is_carried(name: str, model: Model, rule: Converter) -> bool:
    if (dtype := model.dtype(name)) is None:
        return False
    is_integer = dtype in BYTES or name in model.sums or (dtype == INT32 and name in model.constants)
    return dtype in CARRIED_TYPES or (rule.integers and is_integer)
