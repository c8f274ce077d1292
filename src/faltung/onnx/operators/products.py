"""Matrix products, and the sums of products that `Einsum` writes."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.core.errors import ShapeError
from faltung.graph import Graph
from faltung.graph.shapes import broadcast
from faltung.onnx.model import OnnxNode
from faltung.onnx.operators.converter import Converter, NodeCall
from faltung.onnx.operators.layers import fusing, onto

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


def _product(graph: Graph, call: NodeCall, a: Any, b: Any) -> Any:
    """Return `alpha * (a @ b)`, of operands that the node's attributes may transpose."""
    attributes = call.node.attributes
    a, b = (
        _transposed(graph, x, attributes.get(f"trans{name}", 0), attributes.get(f"transBatch{name}", 0))
        for x, name in ((a, "A"), (b, "B"))
    )
    return _scaled(graph, graph.matmul(a, b), attributes.get("alpha", 1))


def _transposed(graph: Graph, x: Any, is_transposed: int, has_batch_inside: int) -> Any:
    if has_batch_inside and x.ndim > 2:
        x = graph.permute(x, (*range(1, x.ndim - 1), 0, x.ndim - 1))
    return graph.permute(x, (*range(x.ndim - 2), -1, -2)) if is_transposed and x.ndim > 1 else x


def _scaled(graph: Graph, x: Any, factor: float) -> Any:
    return x if factor == 1 else graph.apply("multiply", x, factor)


def _matmul(graph: Graph, call: NodeCall) -> Any:
    return _product(graph, call, *call.inputs(2))


def gemm(graph: Graph, call: NodeCall) -> Any:
    (a, b, c), beta = call.inputs(3), call.node.attributes["beta"]
    y = _product(graph, call, a, b)
    return y if c is None or not beta else onto(graph, "add", y, _scaled(graph, c, beta))


class _Labelled(NamedTuple):
    """An operand of `Einsum`, with a letter for each axis."""

    value: Any
    labels: str

    def sizes(self, labels: Sequence[str]) -> tuple[Any, ...]:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def ordered(self, graph: Graph, labels: Sequence[str]) -> Any:
        return graph.permute(self.value, [self.labels.index(label) for label in labels])

    def summed(self, graph: Graph, kept: str) -> "_Labelled":
        """Sum over the axes whose labels are not `kept`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = "".join(label for label in self.labels if label in kept)
        return _Labelled(graph.reduce("sum", self.value, axes, keepdims=False), labels)


def _equation(node: OnnxNode) -> tuple[list[str], str] | None:
    """Return the terms of the inputs and that of the result, or None if it is malformed or takes a diagonal."""
    match = _EQUATION.fullmatch(node.attributes["equation"].replace(" ", ""))
    if match is None:
        return None
    terms, letters = match[1].split(","), re.sub("[.,]", "", match[1])
    implied = "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    result = implied if match[2] is None else match[2]
    has_repeats = any(len(set(term) - {"."}) < len(term.replace("...", "")) for term in (*terms, result))
    is_valid = len(terms) == len(node.inputs) and set(result) <= {".", *letters}
    return (terms, result) if is_valid and not has_repeats else None


def _einsum(graph: Graph, call: NodeCall) -> Any:
    equation = _equation(call.node)
    assert equation
    # The axes of an ellipsis get labels that are no letters, counted from its end.
    operands, longest = [], ""
    for x, term in zip(call.values, equation[0], strict=True):
        ellipsis = "".join(chr(0x100 + axis) for axis in reversed(range(x.ndim - len(term.replace("...", "")))))
        operands.append(_Labelled(x, term.replace("...", ellipsis)))
        longest = max(longest, ellipsis, key=len)
        if len(operands[-1].labels) != x.ndim:
            raise ShapeError(f"the term {term!r} does not fit an input of shape {x.shape}")
    wanted, result = equation[1].replace("...", longest), operands[0]
    for number, other in enumerate(operands[1:], 2):
        result = _contracted(graph, result, other, wanted + "".join(each.labels for each in operands[number:]))
    return result.summed(graph, wanted).ordered(graph, wanted)


def _contracted(graph: Graph, a: _Labelled, b: _Labelled, kept: str) -> _Labelled:
    """Multiply two operands as batches of matrices, summing over the labels that are not `kept`."""
    a, b = a.summed(graph, kept + b.labels), b.summed(graph, kept + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depth = broadcast([a.sizes(inner), b.sizes(inner)])
    left = graph.expand(a.ordered(graph, batch + rows + inner), depth)
    right = graph.expand(b.ordered(graph, batch + inner + columns), (*depth, *[1] * len(columns)))
    left = graph.reshape(left, (*a.sizes(batch), math.prod(a.sizes(rows)), math.prod(depth)))
    right = graph.reshape(right, (*b.sizes(batch), math.prod(depth), math.prod(b.sizes(columns))))
    y = graph.matmul(left, right) if inner else graph.apply("multiply", left, right)
    return _Labelled(graph.reshape(y, y.shape[:-2] + a.sizes(rows) + b.sizes(columns)), "".join(batch + rows + columns))


CONVERTERS = {
    **dict.fromkeys(("MatMul", "microsoft.FusedMatMul", "microsoft.TransposeMatMul"), Converter(_matmul)),
    "Gemm": Converter(gemm),
    "microsoft.FusedGemm": fusing(gemm),
    "Einsum": Converter(_einsum, supports=lambda node, model: _equation(node) is not None),
}
