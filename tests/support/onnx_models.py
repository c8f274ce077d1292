"""ONNX models for tests: from text, and at random."""

import os

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from faltung.onnx import InferenceSession

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def parse(text, opset=19, ir_version=9, domains="", **constants):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{domains}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def branching(condition, then, otherwise):
    return f"y = If <then_branch = a () => (r) {{ {then} }}, else_branch = b () => (r) {{ {otherwise} }}> ({condition})"


def session_of(model, **options):
    return InferenceSession(model.SerializeToString(), **options)


def by_reference(model, feed):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def by_runtime(model, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same(results, expected, tolerance=2e-5):
    for result, exact in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (exact.dtype, exact.shape)
        if result.dtype.kind == "f":
            scale = np.abs(exact[np.isfinite(exact)]).max(initial=0)
            np.testing.assert_allclose(result, exact, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(result, exact)


def check(model, *feeds, oracle=by_reference, delegated=(), tolerance=2e-5):
    """One session gives the oracle's results for each feed, and delegates just these operators."""
    session = session_of(model)
    for feed in feeds:
        assert_same(session.run(None, feed), oracle(model, feed), tolerance)
        assert delegated is None or sorted(session.report().delegated) == sorted(delegated)
    return session


class RandomGraph:
    """A network on an image of any size from `LEAST` up. Its values have that size, and any number of channels."""

    LEAST = 7

    def __init__(self, seed, length=8):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.rank, self.input_channels = self.pick([1, 2, 2]), self.pick([3, 4, 8])
        self.channels = {"x": self.input_channels}
        layers = [self.conv] * 3 + [self.activation, self.binary] * 2
        layers += [
            self.padded,
            self.down_and_up,
            self.norm,
            self.concat,
            self.split,
            self.gate,
            self.linear,
            self.foreign,
            self.attention,
            self.recurrent,
            self.indexed,
            self.counted,
            self.grid,
            self.branch,
            self.sized_by_data,
        ]
        for _ in range(length):
            source = self.pick(list(self.channels)[-3:])
            name, self.channels[name] = self.pick(layers)(source, self.channels[source])
        outputs = dict.fromkeys([name, self.pick(list(self.channels))])
        shape = ["n", self.input_channels, *"hw"[: self.rank]]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items()],
        )
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def feed(self):
        shape = (self.pick([1, 1, 2]), self.input_channels, *self.rng.integers(self.LEAST, 15, self.rank))
        return {"x": self.rng.standard_normal(shape, np.float32)}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def weights(self, *shape):
        return self.rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))

    def add(self, operator, *inputs, **attributes):
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"constant{len(self.constants)}")
            if not isinstance(each, str):
                self.constants[names[-1]] = np.asarray(each, np.float32 if isinstance(each, float) else None)
        self.nodes.append(helper.make_node(operator, names, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, channels):
        groups, taps = self.pick([1, 1, channels]), self.pick([1, 2, 3])
        filters, dilation = channels if groups > 1 else self.pick([4, 8, 17]), self.pick([1, 1, 2])
        padding = self.pick([{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, None])
        padding = padding if dilation == 1 else None  # ONNX Runtime refuses a name with dilation.
        padding = padding or {"pads": [(taps - 1) * dilation] * self.rank + [0] * self.rank}
        operands = [self.weights(filters, channels // groups, *[taps] * self.rank), self.weights(filters)]
        options = {"group": groups, "dilations": [dilation] * self.rank, **padding}
        return self.add("Conv", x, *operands[: self.pick([1, 2])], **options), filters

    def activation(self, x, channels):
        slope = self.weights(channels, *[1] * self.rank)
        plain = [
            (name, x) for name in ("Relu", "LeakyRelu", "Elu", "Tanh", "Sigmoid", "HardSwish", "Erf", "Sin", "Neg")
        ]
        return self.add(*self.pick([*plain, ("Clip", x, -0.5), ("Clip", x, "", 0.5), ("PRelu", x, slope)])), channels

    def binary(self, x, channels):
        alike = [name for name, count in self.channels.items() if count == channels]
        constants = [self.weights(channels, *[1] * self.rank), self.weights(1)]
        operands = [x, self.pick(self.pick([alike, alike, constants]))][:: self.pick([1, -1])]
        return self.add(self.pick(["Add", "Add", "Sub", "Mul", "Max"]), *operands), channels

    def padded(self, x, channels):
        before = self.rng.integers(-1, 4, self.rank)
        mode = self.pick(["constant", "constant", "reflect", "edge", "wrap"])
        x = self.add("Pad", x, np.r_[0, 0, before, 0, 0, 2 - before], self.pick([0.0, 0.0, 1.5]), mode=mode)
        operator = self.pick(["Conv", "MaxPool", "AveragePool"])
        weights = [self.weights(channels, channels, *[3] * self.rank)] * (operator == "Conv")
        return self.add(operator, x, *weights, kernel_shape=[3] * self.rank), channels

    def down_and_up(self, x, channels):
        window = {"kernel_shape": [3] * self.rank, "strides": [2] * self.rank, "pads": [1, 1] * self.rank}
        weights = self.weights(channels, channels, *[3] * self.rank)
        y = self.add(*self.pick([("Conv", x, weights), ("MaxPool", x), ("AveragePool", x)]), **window)
        if self.pick([True, False]):
            y = self.add("ConvTranspose", y, weights, output_padding=[1] * self.rank, **window)
            ends, axes = self.add("Shape", x, start=2), np.arange(2, 2 + self.rank)
            return self.add("Slice", y, 0 * axes, ends, axes), channels
        modes = {"mode": "linear", "coordinate_transformation_mode": self.pick(["half_pixel", "align_corners"])}
        return self.add("Resize", y, "", "", self.add("Shape", x), **modes), channels

    def norm(self, x, channels):
        scale, bias, mean, variance = self.weights(4, channels)
        batch = ("BatchNormalization", x, scale, bias, mean, np.abs(variance) + 1)
        if self.pick([True, False, False]):
            return self.add(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.pick([1, -1])), channels
        return self.add(*self.pick([batch, batch, ("InstanceNormalization", x, scale, bias)])), channels

    def concat(self, x, channels):
        other = self.pick(list(self.channels))
        return self.add("Concat", x, other, axis=1), channels + self.channels[other]

    def split(self, x, channels):
        start, end, step = self.pick([(channels // 2, channels, 1), (0, channels, 2), (-1, -channels - 1, -1)])
        return self.add("Slice", x, [start], [end], [1], [step]), len(range(channels)[start:end:step])

    def gate(self, x, channels):
        return self.add("Mul", x, self.add("Sigmoid", self.add("GlobalAveragePool", x))), channels

    def linear(self, x, channels):
        last = self.add("Transpose", x, perm=[0, *range(2, self.rank + 2), 1])
        y = self.add("Add", self.add("MatMul", last, self.weights(channels, 6)), self.weights(6))
        return self.add("Transpose", y, perm=[0, self.rank + 1, *range(1, self.rank + 1)]), 6

    def tokens(self, x):
        """Return x as (batch, positions, channels)."""
        return self.add("Transpose", self.add("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])

    def untokened(self, y, like):
        return self.add("Reshape", self.add("Transpose", y, perm=[0, 2, 1]), self.add("Shape", like))

    def attention(self, x, channels):
        t = self.add("LayerNormalization", self.tokens(x), *self.weights(2, channels))
        if self.pick([True, False]):
            scores = self.add("Einsum", t, t, equation="bic,bjc->bij")
        else:
            scores = self.add("MatMul", t, self.add("Transpose", t, perm=[0, 2, 1]))
        if self.pick([True, False]):
            ones = self.add("Expand", np.array(True), self.add("Shape", scores, start=1))
            scores = self.add("Where", self.add("Trilu", ones, upper=0), scores, -np.inf)
        return self.untokened(self.add("MatMul", self.add("Softmax", scores), t), x), channels

    def recurrent(self, x, channels):
        (operator, gates), direction = self.pick([("LSTM", 4), ("GRU", 3)]), self.pick(["forward", "reverse"])
        w, r = (self.weights(gates * channels, channels)[None] for _ in range(2))
        steps = self.add("Transpose", self.tokens(x), perm=[1, 0, 2])
        y = self.add(
            operator, steps, w, r, self.weights(1, 2 * gates * channels), hidden_size=channels, direction=direction
        )
        return self.untokened(self.add("Transpose", self.add("Squeeze", y, [1]), perm=[1, 0, 2]), x), channels

    def indexed(self, x, channels):
        indices = self.rng.integers(-channels, channels, self.pick([1, 4, 9]))
        if self.pick([True, False]):
            return self.add("Gather", x, indices, axis=1), len(indices)
        spread = self.add("Expand", indices[:1], self.add("Shape", one := self.add("Slice", x, [0], [1], [1])))
        updates = self.add("Add", self.add("GatherElements", x, spread, axis=1), one)
        return self.add("ScatterElements", x, spread, updates, axis=1, reduction=self.pick(["none", "add"])), channels

    def counted(self, x, channels):
        """Integer arithmetic on the positions."""
        ones = self.add("ConstantOfShape", self.add("Shape", x), value=numpy_helper.from_array(np.int64([1])))
        counts = self.add("CumSum", ones, np.array(self.pick([1, -1])), reverse=self.pick([0, 1]))
        mixed = self.add(self.pick(["Mod", "Div", "Min"]), self.add("Sub", counts, [4]), [3])
        return self.add("Add", x, self.add("Cast", mixed, to=onnx.TensorProto.FLOAT)), channels

    def grid(self, x, channels):
        length = self.add("Cast", self.add("Gather", self.add("Shape", x), np.array(-1)), to=onnx.TensorProto.FLOAT)
        return self.add("Add", x, self.add("Div", self.add("Range", 0.0, length, 1.0), length)), channels

    def sized_by_data(self, x, channels):
        """Pad by an amount that only a run tells, and crop to the old size."""
        is_positive = self.add("Greater", self.add("ReduceMax", x, keepdims=0), 0.0)
        amount = self.add("Add", self.add("Cast", is_positive, to=onnx.TensorProto.INT64), [1])
        padded = self.add("Pad", x, self.add("Concat", amount, [0], axis=0), "", [-1], mode="edge")
        return self.add("Slice", padded, [0], self.add("Shape", x, start=-1), [-1]), channels

    def branch(self, x, channels):
        def only(operator):
            result = helper.make_tensor_value_info("result", onnx.TensorProto.FLOAT, None)
            return helper.make_graph([helper.make_node(operator, [x], ["result"])], operator, [], [result])

        is_odd = self.add("Cast", self.add("Mod", self.add("Shape", x, start=-1), [2]), to=onnx.TensorProto.BOOL)
        return self.add("If", is_odd, then_branch=only("Tanh"), else_branch=only(self.pick(["Abs", "Asinh"]))), channels

    def foreign(self, x, channels):
        return self.add("Asinh", x), channels
