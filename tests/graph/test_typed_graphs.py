"""Random graphs of mixed types, after all passes, against the NumPy meaning of their operators as described.

All numbers stay small and whole, so the results must agree to the bit.
"""

import numpy as np
import pytest

from faltung.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8
from faltung.graph import Graph, Network
from faltung.graph.constants import Constants
from faltung.graph.ir import in_order
from faltung.graph.ops.sources import Argument

TYPES = [FLOAT32, FLOAT32, FLOAT32, INT64, INT64, INT32, BOOL, UINT8, INT8, FLOAT16, BFLOAT16, FLOAT64]
BINARY = ["add", "multiply", "maximum", "less", "equal", "logical_xor"]


class Program:
    """Describes the same random graph whenever it is made with the same seed."""

    def __init__(self, seed, graph, inputs):
        self.rng, self.graph, self.values = np.random.default_rng(seed), graph, list(inputs)
        steps = [
            self.cast,
            self.cast,
            self.binary,
            self.binary,
            self.select,
            self.layer,
            self.view,
            self.along,
            self.pick,
        ]
        for _ in range(8):
            self.values.append(self.choose(steps)(self.values[-1]))

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def numbers(self, shape, dtype=FLOAT32):
        return self.graph.constant(self.rng.integers(-2, 3, shape).astype(dtype), dtype)

    def small(self, x):
        return self.graph.apply("fmod", self.graph.cast(x, FLOAT32 if x.dtype == BOOL else x.dtype), 5)

    def cast(self, x):
        return self.graph.cast(x, self.choose(TYPES))

    def other(self, x):
        per_channel = self.numbers((int(x.shape[1]), 1, 1), self.choose(TYPES))
        return self.choose([self.choose(self.values), per_channel, 2, 1.0, x.shape[3] % 3])

    def binary(self, x):
        return self.graph.apply(self.choose(BINARY), x, self.other(x))

    def select(self, x):
        return self.graph.apply("select", self.choose(self.values), x, self.other(x))

    def layer(self, x):
        graph, channels = self.graph, int(x.shape[1])
        x, groups, taps = graph.cast(self.small(x), FLOAT32), self.choose([1, channels]), self.choose([1, 3])
        weight, kind = self.numbers((channels, channels // groups, taps, taps)), self.rng.integers(4)
        if kind == 0:
            return graph.conv_transpose(x, weight, crop=[(taps // 2, taps // 2)] * 2, groups=groups)
        if kind == 1:
            return graph.matmul(graph.matmul(x, graph.permute(x, (0, 1, 3, 2))), x)
        return graph.conv(x, weight, self.numbers(channels), padding="same", groups=groups)

    def view(self, x):
        graph = self.graph
        if self.rng.integers(2):
            return graph.slice(graph.pad(x, [(0, 0), (0, 0), (1, 0), (0, 0)], value=1), 2, -2, None, -1)
        return graph.concat([graph.slice(x, 1, 3), graph.slice(x, 1, 0, 3)], 1)

    def along(self, x):
        graph, x, axis, kind = self.graph, self.small(x), self.choose([1, 2, 3]), self.rng.integers(4)
        if kind == 0:
            return graph.cumsum(x, axis, reverse=bool(self.rng.integers(2)))
        if kind == 1:
            return graph.take_along(x, graph.expand(graph.arg_reduce("max", x, axis), x.shape), axis)
        return graph.apply("add", x, graph.reduce(self.choose(["sum", "max", "min", "any"]), x, [axis]))

    def pick(self, x):
        graph, axis, kind = self.graph, self.choose([1, 2, 3]), self.rng.integers(3)
        indices = graph.apply("remainder", graph.arange(x.shape[axis], 2, 3), x.shape[axis])
        if kind == 0:
            return graph.triangle(x, 1)
        if kind == 1:
            return graph.take(x, indices, axis)
        return graph.index_put(x, [indices], self.choose(self.values), axis, self.choose([None, "maximum"]))


def meaning(seed, arrays):
    graph, known = Graph(Constants()), {}
    result = Program(seed, graph, [graph.argument(n, a.shape, a.dtype) for n, a in enumerate(arrays)]).values[-1]
    for node in in_order([result]):
        inputs = [known[each] for each in node.inputs]
        outputs = [arrays[node.op.position]] if isinstance(node.op, Argument) else node.op.evaluate(inputs)
        known.update(zip(node.outputs, outputs, strict=True))
    return known[result]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 150))])
def test_a_random_typed_graph_computes_its_meaning(seed):
    rng = np.random.default_rng([seed, 1])
    shape = rng.integers(1, 3), rng.choice([4, 16]), rng.integers(2, 9), rng.choice([3, 18, 40])
    arrays = [rng.integers(0, 4, shape).astype(TYPES[rng.integers(len(TYPES))]) for _ in range(2)]
    network = Network(
        lambda graph, *inputs: Program(seed, graph, inputs).values[-1:], [(None, shape[1], None, None)] * 2
    )
    (result,), expected = network.run(arrays), meaning(seed, arrays)
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result.astype(FLOAT64), expected.astype(FLOAT64))
