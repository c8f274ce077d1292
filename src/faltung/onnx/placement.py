"""Decides where each node runs, going by its operator, attributes and types. A *graph* is a `faltung.graph.Graph`."""

import enum
import math
from collections.abc import Collection, Container, Iterable, Sequence

from faltung.core.dtypes import BOOL
from faltung.onnx.model import SMALL, Model, OnnxNode
from faltung.onnx.operators import CONVERTERS
from faltung.onnx.operators.converter import INTEGERS, PLAIN_TYPES
from faltung.onnx.operators.shapes import MEASURING

CONVOLUTIONS = ("Conv", "ConvTranspose")
# Given a few numbers, these give a few numbers, and cost next to nothing.
_ARITHMETIC = frozenset(
    (
        *(*MEASURING, "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
        *("Concat", "Gather", "Cast", "CastLike", "Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sqrt"),
        *("Reciprocal", "Floor", "Ceil", "Round", "Min", "Max", "Clip", "Relu", "Equal", "Less", "LessOrEqual"),
        *("Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "Where", "ReduceProd", "ReduceSum", "ReduceMax"),
        *("ReduceMin", "ConstantOfShape", "Expand", "Range", "Tile", "Pad"),
    )
)
# The parameters of these set the size of the result, which is a few numbers only if they do not follow the sizes.
_GROWING = ("ConstantOfShape", "Expand", "Range", "Tile", "Pad")
_WHOLE_NUMBERS = INTEGERS | {BOOL}


class Placement(enum.Enum):
    KERNEL = enum.auto()
    """It is part of a graph."""
    VIEW = enum.auto()
    """It is part of a graph, where it costs nothing if that graph also reads its result."""
    MEASURE = enum.auto()
    """It reads the shape of a tensor."""
    ARITHMETIC = enum.auto()
    """Its few numbers are known while planning. Each graph that needs them computes them itself."""
    DELEGATE = enum.auto()
    """ONNX Runtime runs it."""
    EAGER = enum.auto()
    """It is one call in Python, such as of `faltung.conv`."""
    BRANCH = enum.auto()
    """It is an `If` whose branches are planned as models of their own."""


IN_GRAPH = (Placement.KERNEL, Placement.VIEW, Placement.MEASURE, Placement.ARITHMETIC)


class Placements:
    """The placement of each of some ordered nodes. Operators that a graph has `declined` are placed elsewhere.

    A graph must know a parameter, such as the shape of a `Reshape`, while it is planned. If that depends on data, the
    model is cut there: one graph computes the integers, and the next takes them by value.
    """

    def __init__(
        self, model: Model, nodes: Sequence[OnnxNode], outputs: Iterable[str], declined: Container[str] = ()
    ) -> None:
        self._model, self._declined = model, declined
        self.sizes = {name for name, value in model.constants.items() if value.size <= SMALL}
        """The values that are a few numbers and known while planning."""
        self.by_value: set[str] = set()
        """The values that depend on data and are parameters, or lead to some."""
        self._fixed = set(self.sizes)  # Those of `sizes` that depend only on ranks and constants.
        self.nodes = self._place_all(nodes, outputs)

    def awaited(self, node: OnnxNode) -> Collection[str]:
        """Return the inputs whose numbers a node of a graph needs while planning."""
        if node.branches or self.nodes[node] is Placement.ARITHMETIC:
            return node.reads
        return _parameters(node)

    def _place_all(self, nodes: Sequence[OnnxNode], outputs: Iterable[str]) -> dict[OnnxNode, Placement]:
        read = {*outputs, *(name for node in nodes for name in node.reads)}
        makers = {name: node for node in nodes for name in node.outputs}
        placed: dict[OnnxNode, Placement] = {}
        for node in nodes:
            placed[node] = self._place_branches(node) if node.branches else self._place(node, read)
            if placed[node] is Placement.KERNEL or placed[node] is Placement.VIEW:
                self._require(_parameters(node), makers, placed)
        return placed

    def _place(self, node: OnnxNode, read: set[str]) -> Placement:
        if is_supported(node, self._model, read):
            if self._is_arithmetic(node, self.sizes.issuperset(node.reads)):
                self.sizes.update(node.outputs)
                if node.operator in MEASURING or self._fixed.issuperset(node.reads):
                    self._fixed.update(node.outputs)
                return Placement.ARITHMETIC
            if node.operator in MEASURING:
                self.sizes.update(node.outputs)
                return Placement.MEASURE
            if node.operator not in self._declined and all(map(self._can_be_known, _parameters(node))):
                return Placement.VIEW if CONVERTERS[node.operator].is_view else Placement.KERNEL
        return Placement.EAGER if _runs_eagerly(node, self._model) else Placement.DELEGATE

    def _place_branches(self, node: OnnxNode) -> Placement:
        """An `If` is part of a graph if nothing would cut either of its branches."""
        if not all(name in self._model.types for name in (*node.outputs, *_inner_values(node)) if name):
            return Placement.DELEGATE
        before = set(self.by_value)
        inner = [self._place_all(*branch) for branch in node.branches]
        is_whole = all(each in IN_GRAPH for placed in inner for each in placed.values())
        is_plain = all(self._model.dtype(name) in PLAIN_TYPES for name in (*node.reads, *node.outputs) if name)
        if is_whole and is_plain and (self.by_value - before).issubset(node.reads):
            return Placement.KERNEL
        self.by_value = before
        return Placement.BRANCH

    def _is_arithmetic(self, node: OnnxNode, has_few_inputs: bool) -> bool:
        if not has_few_inputs or node.operator not in _ARITHMETIC:
            return False
        return node.operator not in _GROWING or self._fixed.issuperset(_parameters(node))

    def _can_be_known(self, name: str) -> bool:
        """A plan serves many values of an integer, but would be made anew for each value of a float."""
        return name in self.sizes or name in self._model.constants or self._model.dtype(name) in _WHOLE_NUMBERS

    def _require(self, names: Iterable[str], makers: dict[str, OnnxNode], placed: dict[OnnxNode, Placement]) -> None:
        """Make these values known while planning, by taking the few integers that they come from by value."""
        pending = list(names)
        while pending:
            if (name := pending.pop()) in self.sizes or name in self._model.constants:
                continue
            maker = makers.get(name)
            is_in_graph = maker is not None and placed[maker] in IN_GRAPH
            if maker and is_in_graph and self._is_arithmetic(maker, all(map(self._is_few_integers, maker.reads))):
                placed[maker] = Placement.ARITHMETIC
                self.sizes.update(maker.outputs)
                pending += maker.reads
            else:
                self.by_value.add(name)

    def _is_few_integers(self, name: str) -> bool:
        if name in self.sizes:
            return True
        shape = self._model.shape(name)
        is_small = shape is not None and None not in shape and math.prod(shape) <= SMALL  # type: ignore[arg-type]
        return is_small and self._model.dtype(name) in _WHOLE_NUMBERS


def is_supported(node: OnnxNode, model: Model, read: Container[str]) -> bool:
    """Whether a converter takes a node, of whose outputs those in `read` are needed."""
    converter = CONVERTERS.get(node.operator)
    if converter is None or not ((node.outputs and node.outputs[0]) or converter.outputs is None):
        return False
    for position, name in enumerate(node.outputs):
        if converter.outputs is not None and position not in converter.outputs and name in read:
            return False
    for position, name in enumerate((*node.inputs, *node.outputs)):
        is_parameter = position < len(node.inputs) and position in converter.parameters
        if name and model.dtype(name) not in (PLAIN_TYPES if is_parameter else converter.types):
            return False
    return converter.supports(node, model)


def _parameters(node: OnnxNode) -> list[str]:
    positions = (0,) if node.branches else CONVERTERS[node.operator].parameters
    return [name for position in positions if (name := node.input(position))]


def _inner_values(node: OnnxNode) -> Iterable[str]:
    return (name for branch in node.branches for inner in branch.nodes for name in inner.outputs)


def _runs_eagerly(node: OnnxNode, model: Model) -> bool:
    if node.operator == "NonZero":
        return model.dtype(node.inputs[0]) in PLAIN_TYPES
    return node.operator in CONVOLUTIONS
