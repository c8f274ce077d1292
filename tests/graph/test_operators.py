"""Every operator computes its own NumPy meaning: whole, at several sizes, and streamed."""

import importlib
import inspect
import pkgutil

import numpy as np
import pytest

import faltung
from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.dense import GATES
from faltung.core.geometry import Axis
from faltung.core.symbolic import ShapeEnv
from faltung.graph import Graph, Network, ops
from faltung.graph.constants import Constants
from faltung.graph.ir import Op, in_order
from faltung.graph.ops.conv import Convolution, ConvWeightGradient
from faltung.graph.ops.reduce import ProductSums
from faltung.graph.ops.sources import Argument
from faltung.graph.streaming.stream import NetworkStream, Streamable
from support.onnx_models import assert_same, normal

X = normal(2, 8, 24)


def resized(g, x, kind, coordinates):
    return g.resize(kind, x, [2 * x.shape[2]], [coordinates])


def attended(g, x, causal):
    """Each time step is a query. Keys and values are fixed."""
    return g.attention(g.permute(x, (0, 2, 1)), normal(7, 8), normal(7, 5), mask=normal(7), causal=causal)


def recurred(g, x, kind, direction="forward", **options):
    shape = (2 if direction == "bidirectional" else 1, GATES[kind] * 3)
    weights = normal(*shape, 8) / 3, normal(*shape, 3) / 3, normal(*shape), normal(*shape)
    y = g.recurrent(kind, g.permute(x, (2, 0, 1)), *weights, direction=direction, **options)[0]
    return g.permute(y, (1, 2, 3, 0))


def gradients_of(g, y):
    """Of the inputs of the operator that gives y, for half the sum of y's squares."""
    return y.op.gradients(g, y.node, [y], [True] * len(y.inputs))


# A network of X that applies an operator, and whether it streams along X's last axis. A new operator adds a row.
CASES = {
    "convolution": (lambda g, x: g.conv(x, normal(6, 4, 3), normal(6), stride=2, padding=[(2, 1)], groups=2), True),
    "transposed": (lambda g, x: g.conv_transpose(x, normal(8, 3, 4), normal(3), stride=2, crop=[(1, 1)]), True),
    "max pool": (lambda g, x: g.pool("max", x, [3], stride=2, padding=[(1, 1)]), True),
    "average pool": (lambda g, x: g.pool("average", x, [3], padding=[(1, 1)], count_include_pad=False), True),
    "adaptive pool": (lambda g, x: g.adaptive_pool("average", x, [5]), False),
    "nearest": (lambda g, x: resized(g, x, "nearest", Coordinates(1, 0, 2)), True),
    "linear": (lambda g, x: resized(g, x, "linear", FloatCoordinates.of(0, 0, "half_pixel", 2, 1)), True),
    "elementwise": (lambda g, x: g.apply("multiply", g.apply("tanh", x), normal(8, 1)), True),
    "reduce channels": (lambda g, x: g.reduce("max", x, [1]), True),
    "reduce time": (lambda g, x: g.apply("add", x, g.reduce("mean", x, [2])), False),
    "extremes": (lambda g, x: g.concat(g.extremes(x, [1]), 1), True),
    "moments": (lambda g, x: g.concat(g.moments(x, [1]), 1), True),
    "group norm": (lambda g, x: g.group_norm(x, 2, normal(8), normal(8), 1e-5), False),
    "matmul": (lambda g, x: g.matmul(normal(2, 5, 8), x), True),
    "matmul over time": (lambda g, x: g.matmul(x, g.permute(x, (0, 2, 1))), False),
    "softmax": (lambda g, x: g.softmax(x, [1]), True),
    "log softmax over time": (lambda g, x: g.softmax(x, [2], logarithmic=True), False),
    "layer norm": (lambda g, x: g.layer_norm(x, [0, 1], 1e-5), True),
    "rms norm": (lambda g, x: g.rms_norm(x, [1], 1e-5), True),
    "attention": (lambda g, x: attended(g, x, None), True),
    "causal attention": (lambda g, x: attended(g, x, -2), False),
    "lstm": (lambda g, x: recurred(g, x, "lstm", clip=1.5), True),
    "gru": (lambda g, x: recurred(g, x, "gru"), True),
    "bidirectional gru": (lambda g, x: recurred(g, x, "gru", "bidirectional", linear_before_reset=True), False),
    "rnn with lengths": (lambda g, x: recurred(g, x, "rnn", lengths=np.int32([0, 9])), False),
    "pad": (lambda g, x: g.pad(x, [(0, 0), (1, 0), (2, 3)], "reflect"), True),
    "views": (lambda g, x: g.slice(g.reshape(g.permute(x, (1, 0, 2)), (16, -1)), 1, 1, None, 2), True),
    "expand": (lambda g, x: g.expand(g.slice(x, 1, 2, 3), (2, 3, 1)), True),
    "gather": (lambda g, x: g.take_along(x, g.arg_reduce("max", x, 1), 1), True),
    "gather time": (lambda g, x: g.take(x, np.array([0, 7, 3]), 2), False),
    "scatter": (lambda g, x: g.index_put(x, [np.array([5, 0, 5])], g.slice(x, 1, 0, 3), 1, "add"), True),
    "cumsum channels": (lambda g, x: g.cumsum(x, 1, exclusive=True), True),
    "cumsum time": (lambda g, x: g.cumsum(x, 2), False),
    "iota": (lambda g, x: g.apply("add", x, g.arange(x.shape[2])), False),
    "weight gradient": (lambda g, x: gradients_of(g, g.conv(x, normal(4, 4, 3), stride=2, groups=2))[1], False),
    "max gradient": (lambda g, x: gradients_of(g, g.pool("max", x, [3], stride=2))[0], False),
    "average gradient": (lambda g, x: gradients_of(g, g.pool("average", x, [3], padding=[(1, 1)]))[0], False),
    "sums of products": (lambda g, x: g.concat(g.add(ProductSums((1,)), x, g.apply("tanh", x)).node.outputs, 1), True),
    "sizes": (lambda g, x: g.apply("divide", x, np.array([x.shape[2]], object)), False),
}


def nodes_of(body, length=X.shape[2]):
    graph = Graph(Constants())
    return list(in_order([result := body(graph, graph.argument(0, (*X.shape[:2], length)))])), result


def meaning(body, x):
    """The result of the operators as they were described, each by its `evaluate`."""
    (nodes, result), arrays = nodes_of(body, x.shape[2]), {}
    for node in nodes:
        outputs = [x] if isinstance(node.op, Argument) else node.op.evaluate([arrays[each] for each in node.inputs])
        assert [(each.shape, each.dtype) for each in outputs] == list(node.types)
        arrays.update(zip(node.outputs, outputs, strict=True))
    return arrays[result]


def test_every_operator_has_a_case():
    modules = [importlib.import_module(f"{ops.__name__}.{each.name}") for each in pkgutil.iter_modules(ops.__path__)]
    classes = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    length = ShapeEnv([X.shape[2]]).inputs[0]
    tested = {type(node.op) for body, _ in CASES.values() for node in nodes_of(body, length)[0]}
    assert {each for each in classes if issubclass(each, Op) and not inspect.isabstract(each)} == tested


@pytest.mark.parametrize("name", CASES)
def test_an_operator_computes_its_meaning(name):
    body, _ = CASES[name]
    network = Network(lambda g, x: [body(g, x)], [(*X.shape[:2], None)])
    for x in (X, X[..., :21].copy()):
        assert_same(network.run([x]), [meaning(body, x)])


@pytest.mark.parametrize("name", CASES)
def test_an_operator_streams_its_meaning_or_is_refused(name):
    body, streams = CASES[name]
    stream = NetworkStream(Streamable(lambda g, x: [body(g, x)], 2, "auto"), np.asarray, np.asarray)
    if not streams:
        with pytest.raises(faltung.UnsupportedError, match="cannot stream"):
            stream.push(X)
        return
    parts, whole = [*map(stream.push, np.split(X, 2, 2)), stream.flush()], meaning(body, X)
    axis = next(axis for axis, size in enumerate(whole.shape) if parts[0].shape[axis] != size)
    assert_same([np.concatenate(parts, axis)], [whole])


def test_a_convolution_and_its_weight_gradient_evaluate_an_empty_batch():
    axes, x, weight = (Axis(6, 4, 3),), np.empty((0, 4, 6), np.float32), normal(4, 2, 3)
    (y,) = Convolution(axes, 2, transposed=False).evaluate([x, weight, normal(4)])
    (back,) = Convolution(axes, 2, transposed=True).evaluate([y, weight, normal(4)])
    assert (y.shape, back.shape) == ((0, 4, 4), x.shape)
    assert_same(ConvWeightGradient(axes, 2).evaluate([x, y]), [np.zeros_like(weight)])
