"""Small networks, and a check of their gradients against differences of their NumPy meaning in float64."""

from dataclasses import replace

import numpy as np

from faltung.core.coordinates import Coordinates
from faltung.core.dtypes import FLOAT64
from faltung.core.reference import evaluate_chain
from faltung.graph import Graph
from faltung.graph.constants import Constants
from faltung.graph.ir import in_order
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import EpilogueOp
from faltung.graph.training import ForwardRun, TrainingNetwork

X, VECTOR = (2, 16, 12), (16,)
STEP = 1e-6


def batch_norm(g, x, weight, bias):
    mean, variance = (g.reshape(each, (-1,)) for each in g.moments(x, [0, 2]))
    return g.batch_norm(x, weight, bias, mean, variance, 1e-5)


def block(g, x, first, weight, bias, second):
    hidden = g.apply("relu", batch_norm(g, g.conv(x, first, padding="same"), weight, bias))
    return g.conv(g.pad(hidden, [(0, 0), (0, 0), (1, 1)]), second)


def strided_block(g, x, first, weight, bias, second):
    hidden = g.apply("relu", batch_norm(g, g.conv(x, first), weight, bias))
    return g.conv(hidden, second, stride=2, padding=[(1, 1)])


def residual_block(g, x, first, second):
    hidden = g.conv(x, first)
    return g.conv(g.apply("relu", g.apply("add", g.apply("tanh", hidden), g.conv(hidden, second))), first)


def halves(g, x):
    return g.apply("multiply", g.slice(x, 1, 8), g.apply("tanh", g.slice(x, 1, 0, 8)))


# A network, and the shapes of its inputs.
CASES = {
    "convolution": (lambda g, *a: g.conv(*a, stride=2, padding=[(2, 1)], groups=2), X, (6, 8, 3), (6,)),
    "transposed": (lambda g, *a: g.conv_transpose(*a, stride=2, crop=[(1, -1)]), X, (16, 3, 4), (3,)),
    "block": (block, X, (16, 16, 3), VECTOR, VECTOR, (16, 16, 3)),
    "strided block": (strided_block, X, (16, 16, 1), VECTOR, VECTOR, (16, 16, 3)),
    "residual block": (residual_block, X, (16, 16, 1), (16, 16, 1)),
    "max pool": (lambda g, x: g.pool("max", x, [3], stride=2, padding=[(1, 1)]), X),
    "average pool": (lambda g, x: g.pool("average", x, [3], padding=[(1, 1)], count_include_pad=False), X),
    "adaptive pool": (lambda g, x: g.adaptive_pool("average", x, [5]), X),
    "nearest": (lambda g, x: g.resize("nearest", x, [2 * x.shape[2]], [Coordinates(1, 0, 2)]), X),
    "linear": (lambda g, x: g.resize("linear", x, [17], [Coordinates.of(x.shape[2], 17, "half_pixel", None)]), X),
    "mean": (lambda g, x: g.apply("multiply", x, g.reduce("mean", x, [2])), X),
    "group norm": (lambda g, x, *affine: g.group_norm(x, 4, *affine, 1e-5), X, VECTOR, VECTOR),
    "layer norm": (lambda g, x: g.layer_norm(x, [1], 1e-5), X),
    "rms norm": (lambda g, x: g.rms_norm(x, [2], 1e-5), X),
    "softmax": (lambda g, x: g.apply("add", g.softmax(x, [1]), g.softmax(x, [1], logarithmic=True)), X),
    "matmul": (lambda g, x, left: g.matmul(left, x), X, (5, 16)),
    "pad": (lambda g, x: g.pad(x, [(0, 0), (0, 0), (2, 3)], "reflect"), X),
    "views": (lambda g, x: g.slice(g.reshape(g.permute(x, (1, 0, 2)), (8, -1)), 1, -2, None, -3), X),
    "halves": (halves, X),
    "cumsum": (lambda g, x: g.cumsum(x, 2, exclusive=True), X),
}


def meaning(body, arrays):
    graph = Graph(Constants())
    inputs = [graph.argument(position, each.shape) for position, each in enumerate(arrays)]
    result, values = body(graph, *inputs), dict(zip(inputs, arrays, strict=True))
    for node in in_order([result], {each.node for each in inputs}):
        op, operands = node.op, [values[each] for each in node.inputs]
        if isinstance(op, Elementwise):
            outputs = [evaluate_chain(op.chain, operands, FLOAT64)]
        else:
            outputs = (replace(op, dtype=FLOAT64) if isinstance(op, EpilogueOp) else op).evaluate(operands)
        values.update(zip(node.outputs, outputs, strict=True))
    return values[result]


def network_of(body, shapes, algorithm="auto"):
    sources = {position: tuple(range(len(shape))) for position, shape in enumerate(shapes)}
    declared = [(None, shapes[0][1], None), *shapes[1:]]
    return TrainingNetwork(lambda g, *inputs: [body(g, *inputs)], declared, sources, [0], algorithm)


def check(body, network, arrays, random):
    """Each gradient must predict how the result changes in a few random directions."""
    (result,), saved, _ = ForwardRun.of(network.forward.run(arrays))
    wide, seed = [each.astype(FLOAT64) for each in arrays], random.standard_normal(result.shape, np.float32)
    np.testing.assert_allclose(result, meaning(body, wide), rtol=1e-4, atol=1e-4)
    for position, gradient in enumerate(network.backward(arrays, saved, [seed])):
        for direction in random.standard_normal((2, *gradient.shape)):
            moved = ([*wide[:position], wide[position] + by * direction, *wide[position + 1 :]] for by in (STEP, -STEP))
            ahead, behind = (meaning(body, each) for each in moved)
            slope = np.sum((ahead - behind) * seed) / (2 * STEP)
            assert abs(np.sum(gradient * direction) - slope) <= 2e-5 * np.linalg.norm(gradient) + 1e-6


def check_case(name):
    (body, *shapes), random = CASES[name], np.random.default_rng(0)
    network = network_of(body, shapes)
    for first in (X, (3, 16, 11)):
        check(body, network, [random.standard_normal(shape, np.float32) for shape in (first, *shapes[1:])], random)
