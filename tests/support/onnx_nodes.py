"""Single ONNX nodes at random, on any type and on shapes that are scalar, empty or broadcast."""

from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from faltung import FaltungError
from support.onnx_models import assert_same, by_runtime, session_of

_TYPES = ["float32"] * 4 + ["int64"] * 3 + ["int32", "float64", "float16", "uint8", "int8", "bool"]
_UNARY = (
    "Abs Neg Sign Relu Floor Round Not BitwiseNot Identity Shape Size NonZero Softmax LpNormalization Trilu Flatten"
)
_BINARY = "Add Sub Mul Div Mod Min Max Equal Less GreaterOrEqual And Xor BitwiseOr PRelu MatMul"
_REDUCTIONS = "Sum Prod Mean Max Min L1 L2 SumSquare LogSumExp"


class RandomNode:
    """A `model` of one node, and its `feed`. Each operand is at random an input or a constant."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(self.pick(_TYPES))
        x = self.array([self.pick([0, *[1, 2, 3, 5] * 5]) for _ in range(self.pick([0, 1, 1, 2, 2, 3, 3]))])
        kinds = (self.unary, self.binary, self.binary, self.reduction, self.move, self.move, self.indexing)
        operator, operands, attributes = self.pick(kinds)(x)
        operands = {f"operand{number}": np.asarray(each) for number, each in enumerate(operands)}
        self.feed = {name: each for name, each in operands.items() if self.pick([True, True, False])}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), [None] * each.ndim)
            for name, each in self.feed.items()
        ]
        constants = [numpy_helper.from_array(each, name) for name, each in operands.items() if name not in self.feed]
        node = helper.make_node(operator, operands, ["y"], **attributes)
        graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name="y")], constants)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def pick(self, choices):
        choices = choices.split() if isinstance(choices, str) else choices
        return choices[self.rng.integers(len(choices))]

    def array(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        values = self.rng.integers(-9 * (dtype.kind in "if"), 2 if dtype.kind == "b" else 10, shape)
        return np.asarray(values / 4 if dtype.kind == "f" else values).astype(dtype)

    def broadcast(self, x):
        return [self.pick([size, size, 1]) for size in x.shape[self.rng.integers(x.ndim + 1) :]]

    def axis(self, x):
        return int(self.rng.integers(-x.ndim, x.ndim)) if x.ndim else 0

    def indices(self, size, shape):
        return self.rng.integers(-size, max(size, 1), shape)

    def unary(self, x):
        if self.pick([True, False, False]):
            return "Cast", [x], {"to": helper.np_dtype_to_tensor_dtype(np.dtype(self.pick(_TYPES)))}
        return self.pick(_UNARY), [x], {}

    def binary(self, x):
        other = self.array(self.broadcast(x))
        if self.dtype.kind == "f" and self.pick([True, False, False]):
            return "Pow", [x, other], {}
        return self.pick(
            [
                *[(self.pick(_BINARY), [x, other][:: self.pick([1, -1])], {})] * 5,
                ("Mod", [x, other], {"fmod": 1}),
                ("Pow", [x, self.pick([0, 2, 3])], {}),
                ("Where", [self.array(self.broadcast(x), bool), other, x], {}),
                ("Clip", [x, self.array(()), self.array(())][: self.pick([1, 2, 3])], {}),
            ]
        )

    def reduction(self, x):
        axis, flags = self.axis(x), self.rng.integers(2, size=2).tolist()
        axes = np.int64([self.axis(x) for _ in range(self.pick([0, 1, 1, 2]))])
        options = {"keepdims": flags[0], "noop_with_empty_axes": flags[1]}
        return self.pick(
            [
                *[("Reduce" + self.pick(_REDUCTIONS), [x, axes], options)] * 3,
                (self.pick("ArgMax ArgMin"), [x], {"axis": axis, "keepdims": flags[0], "select_last_index": flags[1]}),
                ("CumSum", [x, axis], {"exclusive": flags[0], "reverse": flags[1]}),
            ]
        )

    def move(self, x):
        bounds = [[self.pick([*range(-7, 8), 2**63 - 1, -(2**63)])] for _ in range(2)]
        counts = self.rng.integers(0, 3, x.ndim)
        return self.pick(
            [
                *[("Slice", [x, *bounds, [self.axis(x)], [self.pick([1, 1, 2, -1, -3])]], {})] * 3,
                (
                    "Pad",
                    [x, self.rng.integers(-1, 3, 2 * x.ndim), self.array(())],
                    {"mode": self.pick("constant edge")},
                ),
                ("Tile", [x, counts], {}),
                ("Expand", [self.array(self.broadcast(x)), np.int64(x.shape)], {}),
                ("Reshape", [x, np.int64([self.pick([0, -1, 1]), self.pick([-1, 1])])], {}),
                ("Concat", [x, self.array(x.shape), x], {"axis": self.axis(x)}),
                ("Range", [self.array(()) for _ in range(3)], {}),
                ("ConstantOfShape", [counts], {"value": numpy_helper.from_array(self.array([1]))}),
            ]
        )

    def indexing(self, x):
        axis = self.axis(x)
        size, first = (x.shape[axis], x.shape[0]) if x.ndim else (1, 1)
        along, rows = self.indices(size, x.shape), self.indices(first, (self.pick([0, 1, 3]), 1))
        reduction = self.pick("add mul min max")
        return self.pick(
            [
                ("Gather", [x, self.indices(size, self.pick([(), (1,), (0,), (2, 3)]))], {"axis": axis}),
                ("GatherElements", [x, along], {"axis": axis}),
                ("GatherND", [x, rows], {}),
                ("ScatterElements", [x, along, self.array(x.shape)], {"axis": axis, "reduction": reduction}),
                ("ScatterND", [x, rows, self.array((len(rows), *x.shape[1:]))], {"reduction": reduction}),
                ("OneHot", [self.indices(4, x.shape), 3, self.array([2])], {"axis": axis}),
                ("Trilu", [x, self.pick([-2, 0, 1, 9])], {"upper": self.pick([0, 1])}),
            ]
        )


def check_node(seed):
    """Hold a random node to ONNX Runtime's result, and return whether that has one. If not, ours may be an error."""
    node = RandomNode(seed)
    try:
        expected = by_runtime(node.model, node.feed)
    except Exception:
        with suppress(FaltungError):
            session_of(node.model).run(None, node.feed)
        return False
    assert_same(session_of(node.model).run(None, node.feed), expected, 2e-3)
    return True
