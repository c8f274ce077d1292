"""Making a convolution one of bytes, with exact sums."""

import numpy as np

from faltung.core.dtypes import BYTES, INT16, INT32
from faltung.core.quantization import SUBTRACT_ZERO_POINT, largest_sums, minus_zero_points, sum_bits
from faltung.graph.build import Graph
from faltung.graph.nodes import Constant, Convolution, Node


def _filters(weight: np.ndarray, layer: Convolution) -> np.ndarray:
    """A row for each channel of the result."""
    if layer.transposed:
        weight = weight.reshape(layer.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return weight.reshape(int(layer.shape[1]), -1)


def in_integers(
    graph: Graph, layer: Convolution, x: Node, zero_point: Node | float, weight: Constant, zero_points: np.ndarray
) -> tuple[Convolution, np.ndarray]:
    """With the geometry of `layer`, and no bias. Also return the largest sum that each channel can have."""
    given = weight.value.compute()
    values, (lowest, highest) = minus_zero_points(given, zero_points), (-255, 255)
    if values is not given:
        weight = graph.derived(weight.shape, minus_zero_points, weight, graph.constant(zero_points), dtype=values.dtype)  # type: ignore[assignment]
    if not isinstance(zero_point, Node):
        lowest, highest = np.iinfo(x.dtype).min - int(zero_point), np.iinfo(x.dtype).max - int(zero_point)
        zero_point = graph.constant(np.full([1] * x.ndim, zero_point, INT16))
    assert x.dtype in BYTES and lowest <= 0 <= highest
    sums = largest_sums(_filters(values, layer), lowest, highest)
    inputs = x, weight, graph.constant(np.zeros(len(sums), INT32)), graph.reshape(zero_point, [1] * x.ndim)
    return graph.revised(
        layer, inputs=inputs, prologue=SUBTRACT_ZERO_POINT, sum_bits=sum_bits(sums.max()), dtype=INT32
    ), sums
