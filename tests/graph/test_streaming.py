"""Chunks of any length add up to one whole run, and each output comes as soon as it is final."""

import copy

import numpy as np
import pytest

import faltung
from faltung.core.coordinates import Coordinates
from faltung.graph import Network
from faltung.graph.streaming.stream import NetworkStream, Streamable
from support.onnx_models import assert_same, normal, parse, session_of


def conv(g, x, taps=3, padding=(1, 1), **options):
    return g.conv(x, normal(8, 8, taps) / 4, normal(8), padding=[padding], **options)


def up(g, x, taps, stride, crop):
    return g.conv_transpose(x, normal(8, 8, taps) / 4, normal(8), stride=stride, crop=[crop])


def padded(g, x, before, after, mode):
    return g.pad(x, [(0, 0), (0, 0), (before, after)], mode, 1.5 * (mode == "constant"))


def resized(g, x, kind, factor):
    places = Coordinates.of(x.shape[2], x.shape[2] * factor, "half_pixel" if kind == "linear" else "asymmetric")
    return g.resize(kind, x, [x.shape[2] * factor], [places])


def shuffled(g, x):
    return g.reshape(g.permute(g.reshape(conv(g, x), (2, 4, 2, -1)), (0, 1, 3, 2)), (2, 4, -1))


NETWORKS = {
    "residual": lambda g, x: g.apply("add", x, conv(g, g.apply("sigmoid", conv(g, x, 5, (6, 6), dilation=3)))),
    "strides": lambda g, x: conv(g, conv(g, x, 4, (1, 2), stride=2), 2, (0, 0), stride=3),
    "wide padding": lambda g, x: conv(g, x, 2, (5, 6)),
    "transposed": lambda g, x: up(g, g.apply("elu", up(g, x, 8, 4, (2, 2))), 2, 3, (0, -1)),
    "reflected": lambda g, x: conv(
        g, padded(g, conv(g, padded(g, x, 4, 0, "reflect"), 5, (0, 0)), 1, 3, "reflect"), 2, (0, 0)
    ),
    "padded": lambda g, x: padded(g, padded(g, padded(g, x, 2, 3, "reflect"), 3, 1, "edge"), -1, 2, "constant"),
    "pooled": lambda g, x: g.pool("max", g.pool("average", x, [3], padding=[(1, 1)]), [3], stride=2, padding=[(1, 1)]),
    "resized": lambda g, x: conv(g, resized(g, resized(g, resized(g, x, "nearest", 3), "linear", 2), "nearest", 2)),
    "u-net": lambda g, x: g.concat([x, up(g, conv(g, conv(g, x, 4, stride=2)), 4, 2, (1, 1))], 1),
    "sliced": lambda g, x: g.slice(conv(g, g.slice(x, 2, 3, -2)), 2, 1, None, 2),
    "shuffled": shuffled,
    "framed": lambda g, x: g.reduce("mean", g.reshape(x, (2, 8, -1, 4)), [3], keepdims=False),
    "left context": lambda g, x: conv(g, g.concat([normal(2, 8, 2), g.slice(x, 2, 0, 1), x], 2), 4, (0, 0)),
    "mirrored ends": lambda g, x: g.concat([g.slice(x, 2, 3, 0, -1), conv(g, x), g.slice(x, 2, -2)], 2),
    "less the first": lambda g, x: g.apply("subtract", x, g.reduce("mean", g.slice(x, 2, 0, 4), [2])),
    "cropped": lambda g, x: g.apply("add", y := conv(g, x, 3, (0, 0)), g.slice(x, 2, x.shape[2] - y.shape[2])),
    "zeros like": lambda g, x: g.concat([x, conv(g, g.expand(0, x.shape))], 1),
    "time-major": lambda g, x: g.softmax(
        g.linear(g.layer_norm(g.permute(conv(g, x), (0, 2, 1)), [2], 1e-5), normal(5, 8)), [2]
    ),
}


def stream_of(body):
    return NetworkStream(Streamable(lambda g, x: [body(g, x)], 2, "auto"), np.asarray, np.asarray)


def whole(body, x):
    return Network(lambda g, x: [body(g, x)], [x.shape]).run([x])[0]


@pytest.mark.parametrize("name", NETWORKS)
def test_chunks_add_up_to_the_whole(name):
    stream, x, axis = stream_of(NETWORKS[name]), normal(2, 8, 96), 1 if name == "time-major" else 2
    for cuts in ([0, 1, 2, 9, 9, 50, 51], []):
        parts = [*map(stream.push, np.split(x, cuts, 2)), stream.flush()]
        assert_same([np.concatenate(parts, axis)], [whole(NETWORKS[name], x)])


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("length", [8, 12, 20, 200])
def test_random_chunks_add_up_to_the_whole(name, length):
    stream, x, axis = stream_of(NETWORKS[name]), normal(2, 8, length), 1 if name == "time-major" else 2
    for count in (2, 5, length):
        cuts = np.sort(np.random.default_rng(count).integers(0, length + 1, count))
        parts = [*map(stream.push, np.split(x, cuts, 2)), stream.flush()]
        assert_same([np.concatenate(parts, axis)], [whole(NETWORKS[name], x)])


def test_an_output_comes_with_its_last_sample_and_no_work_is_done_twice():
    stream, x, flops = stream_of(NETWORKS["residual"]), normal(2, 8, 40), 0
    for number, chunk in enumerate(np.split(x, 8, 2)):
        assert stream.push(chunk).shape[2] == [0, 3, *[5] * 6][number]
        flops += sum(step.flops for step in stream._steps._network.steps())
    stream.flush()
    assert flops + sum(step.flops for step in stream._steps._network.steps()) == 2 * x.size * 8 * (5 + 3)


def joined(stream, x, cuts):
    return np.concatenate([*map(stream.push, np.split(x, cuts, 2)), stream.flush()], 2)


def test_frames_of_a_prime_length_after_a_layer_that_shortens():
    def framed(g, x):
        return g.reduce("max", g.reshape(conv(g, x, 3, (0, 0)), (2, 8, -1, 47)), [3], keepdims=False)

    x = normal(2, 8, 96)
    assert_same([joined(stream_of(framed), x, [30, 60])], [whole(framed, x)])


@pytest.mark.parametrize(
    "body",
    [
        lambda g, x: g.apply("divide", x, float(x.shape[2])),
        lambda g, x: g.apply("divide", x, np.array([x.shape[2]], object)),
        lambda g, x: g.apply("abs", x) if x.shape[2] > 5000 else x,
        lambda g, x: g.apply("multiply", x, 3 if 700 < x.shape[2] < 705 else 2),
        lambda g, x: g.slice(x, 1, x.shape[2] % 2, x.shape[2] % 2 + 3),
        lambda g, x: g.apply("subtract", x, g.slice(x, 2, -1)),
    ],
)
def test_a_network_that_depends_on_the_whole_length_is_refused_before_any_output(body):
    with pytest.raises(faltung.UnsupportedError, match="cannot stream"):
        stream_of(body).push(normal(2, 8, 4))


def test_a_branch_at_a_length_that_no_probe_meets_is_refused_at_the_end():
    stream = stream_of(lambda g, x: g.apply("multiply", x, 3 if x.shape[2] == 9001 else 2))
    stream.push(normal(2, 8, 9001))
    with pytest.raises(faltung.UnsupportedError, match="whole length"):
        stream.flush()


def test_an_input_that_is_shorter_than_its_reflection_takes_the_branch_for_that():
    def causal(g, x):
        return conv(g, padded(g, x, 4, 0, "reflect" if x.shape[2] > 4 else "constant"), 5, (0, 0))

    stream = stream_of(causal)
    for x in (normal(2, 8, 3), normal(2, 8, 9)):
        assert_same([joined(stream, x, [2])], [whole(causal, x)])


def test_a_refused_chunk_changes_nothing_and_a_copy_goes_on_alone():
    stream, x = stream_of(NETWORKS["u-net"]), normal(2, 8, 20)
    first = stream.push(x[..., :9])
    with pytest.raises(faltung.ShapeError, match="axis 2"):
        stream.push(x[:1])
    with pytest.raises(faltung.ShapeError, match="whole input of 9"):
        stream.flush()
    for each in (copy.copy(stream), stream):
        assert_same([np.concatenate([first, each.push(x[..., 9:]), each.flush()], 2)], [whole(NETWORKS["u-net"], x)])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = InstanceNormalization(x, s, s)", "norm"),
        ("m = GlobalAveragePool(x) y = Mul(x, m)", "mean"),
        ('y = Conv <auto_pad = "SAME_LOWER", strides = [2]> (x, w)', "length"),
        ("y = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (x)", "keep pace"),
        ("y = Concat <axis = 2> (x, x)", "concatenates"),
        ("y = Asinh(x)", "Asinh"),
    ],
)
def test_a_model_that_cannot_stream_names_the_cause(body, reason):
    model = parse(f"m (float[n, 4, t] x) => (float[n, 4, u] y) {{ {body} }}", w=normal(4, 4, 3), s=normal(4))
    with pytest.raises(faltung.UnsupportedError, match=reason):
        session_of(model).stream()


def test_a_session_streams_a_model_that_was_exported_for_one_length():
    model = parse("m (float[1, 4, 30] x) => (float[1, 4, 28] y) { c = Conv(x, w) y = Tanh(c) }", w=normal(4, 4, 3))
    session, x = session_of(model), normal(1, 4, 30)
    stream = session.stream(axis=-1)
    assert_same(
        [np.concatenate([*map(stream.push, np.split(x, 3, 2)), stream.flush()], 2)], session.run(None, {"x": x})
    )
    with pytest.raises(faltung.DTypeError, match="'x'"):
        stream.push(x.astype(float))
