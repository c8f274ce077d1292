"""Making a convolution one of bytes, with exact sums."""

import numpy as np

from faltung.core.dtypes import INT16, INT32
from faltung.core.quantization import SUBTRACT_ZERO_POINT, largest_sums, minus_zero_points, sum_bits
from faltung.graph.build import Graph
from faltung.graph.ir import Node, Value
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.sources import constant_array


def _filters(weight: np.ndarray, layer: Node[Convolution]) -> np.ndarray:
    """A weight with a row for each channel of the result."""
    if layer.op.transposed:
        weight = weight.reshape(layer.op.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return weight.reshape(int(layer.output.shape[1]), -1)


def in_integers(
    graph: Graph, layer: Node[Convolution], x: Value, zero_point: Value | float, weight: Value, zero_points: np.ndarray
) -> tuple[Value, np.ndarray]:
    """Return the int32 sums of bytes under the geometry of `layer`, and the largest sum that each channel can have."""
    given = constant_array(weight)
    values = minus_zero_points(given, zero_points)
    if values is not given:
        weight = graph.derived(weight.shape, minus_zero_points, weight, graph.constant(zero_points), dtype=values.dtype)
    sums = largest_sums(_filters(values, layer), x.dtype, None if isinstance(zero_point, Value) else int(zero_point))
    if not isinstance(zero_point, Value):
        zero_point = graph.constant(np.full([1] * x.ndim, zero_point, INT16))
    inputs = x, weight, graph.constant(np.zeros(len(sums), INT32)), graph.reshape(zero_point, [1] * x.ndim)
    return graph.revised(layer, inputs, prologue=SUBTRACT_ZERO_POINT, sum_bits=sum_bits(sums.max()), dtype=INT32), sums
