"""Each pass leaves results as they are, and does what it is for."""

from functools import partial

import numpy as np
import pytest

import faltung
from faltung.core.coordinates import Coordinates
from faltung.graph import Network
from faltung.graph.passes import PASSES
from support.onnx_models import RandomGraph, assert_same, check, normal

WEIGHT, CHANNELS = normal(16, 16, 3, 3) / 12, normal(1, 16, 1, 1)
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]


def conv(g, x, **options):
    return g.conv(x, WEIGHT, padding="same", **options)


def doubled(g, x):
    return g.resize("nearest", x, [2 * n for n in x.shape[2:]], [Coordinates(1, 0, 2)] * 2)


def merged_levels(g, x):
    """A decoder's head: a linear layer on each level, upsampling, and a layer over all of them."""
    tokens = g.conv(g.reshape(x, (1, 16, -1)), normal(64, 16, 1), normal(64))
    coarse = g.conv(g.slice(x, 3, 0, 4), normal(40, 16, 1, 1), normal(40))
    upsampled = g.resize("linear", coarse, x.shape[2:], [Coordinates(1, 0, 1), Coordinates(3, 0, 10)])
    return g.conv(g.concat([upsampled, g.reshape(tokens, (1, 64, 9, 11))], 1), normal(24, 104, 1, 1) / 9, normal(24))


# For each pass, a network and the steps that it then takes.
SHOWCASES = {
    "constants": (lambda g, x: g.conv(x, g.apply("multiply", WEIGHT, CHANNELS)), ["conv 3x3"]),
    "affine": (lambda g, x: g.apply("multiply", conv(g, x), CHANNELS), ["conv 3x3"]),
    "padding": (lambda g, x: g.conv(g.pad(x, [(0, 0), (0, 0), (1, 2), (2, 1)], "reflect"), WEIGHT), ["conv 3x3"]),
    "activations": (lambda g, x: g.apply("multiply", x, g.apply("sigmoid", x)), ["elementwise: silu"]),
    "chains": (lambda g, x: g.apply("abs", g.apply("sin", x)), ["elementwise: sin, abs"]),
    "epilogues": (lambda g, x: g.apply("relu", g.apply("add", conv(g, x), x)), ["conv 3x3: add, relu"]),
    "prologues": (lambda g, x: conv(g, g.apply("tanh", x)), ["conv 3x3: tanh before"]),
    "hoisting": (lambda g, x: g.apply("relu", g.reshape(conv(g, x), (1, 16, -1))), ["conv 3x3: relu"]),
    "upsampling": (lambda g, x: conv(g, doubled(g, x)), ["conv_transpose 4x4 /2x2"]),
    "pointwise": (merged_levels, ["conv 1x1", "conv 1x1: add", "upsample_linear"]),
    "placement": (lambda g, x: g.concat([conv(g, x), g.apply("abs", x)], 1), ["conv 3x3", "elementwise: abs"]),
}


def steps_of(network):
    return sorted(step.operation + f": {', '.join(step.fused)}" * bool(step.fused) for step in network.steps())


@pytest.mark.parametrize("name", SHOWCASES)
def test_a_pass_saves_work_and_changes_no_result(name):
    (body, steps), x = SHOWCASES[name], normal(1, 16, 9, 11)
    on, off = (Network(lambda g, x: [body(g, x)], [x.shape], passes=each) for each in (PASSES, PASSES - {name}))
    assert_same(on.run([x]), off.run([x]))
    assert steps_of(on) == steps != steps_of(off)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("off", [*sorted(PASSES), "all"])
def test_a_random_network_is_right_without_a_pass(off, seed, monkeypatch):
    monkeypatch.setattr("faltung.graph.group.Network", partial(Network, passes=() if off == "all" else PASSES - {off}))
    network = RandomGraph(seed)
    check(network.model, network.feed(), delegated=None, tolerance=1e-4)


def test_a_narrowing_layer_joins_a_wider_kernel_unless_its_weights_are_whole():
    def network(weight, passes=PASSES):
        return Network(lambda g, x: [g.conv(conv(g, x, stride=2), weight, normal(8))], [None], passes=passes)

    x, weight = normal(2, 16, 9, 11), normal(8, 16, 1, 1)
    joined, whole = network(weight), network(np.rint(weight))
    assert_same(joined.run([x]), network(weight, ()).run([x]))
    assert [len(each.steps([x])) for each in (joined, whole)] == [1, 2]


@pytest.mark.parametrize(("middle", "nests"), [((8, 2, 3, 2), True), ((8, 2, 2, 3), False)])
def test_reshapes_around_permutes_take_one_copy_if_their_axes_nest(middle, nests):
    def regrouped(reshape, permute, x):
        patches = permute(reshape(permute(x, (0, 2, 1)), middle), (0, 2, 1, 3))
        return reshape(permute(reshape(patches, (4, 6, 4)), (2, 1, 0)), (1, 4, 24))

    x = normal(1, 24, 4)
    network = Network(lambda g, x: [regrouped(g.reshape, g.permute, x)], [x.shape])
    np.testing.assert_array_equal(network.run([x])[0], regrouped(np.reshape, np.transpose, x))
    assert (len(network.steps()) == 1) == nests


def test_exact_keeps_the_upsampling_apart():
    network = Network(lambda g, x: [conv(g, doubled(g, x))], [None], "exact")
    network.run([normal(1, 16, 5, 5)])
    assert steps_of(network) == ["conv 3x3", "upsample_nearest"]


def test_a_norm_keeps_its_digits_under_a_large_mean():
    x = normal(1, 8, 40, 40) + np.float32(1e4)
    (y,) = Network(lambda g, x: [g.group_norm(x, 2, None, None, 1e-5)], [None]).run([x])
    groups = x.astype(float).reshape(2, -1)
    exact = (groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)
    np.testing.assert_allclose(y.reshape(2, -1), exact, atol=2e-3)


def test_temporaries_share_memory():
    def deep(g, x):
        for _ in range(12):
            x = g.apply("relu", conv(g, x))
        return [x]

    network, x = Network(deep, [None]), normal(1, 16, 32, 32)
    network.run([x])
    assert network.latest.executable.shared_bytes <= 2.5 * x.nbytes


@pytest.mark.parametrize("algorithm", ["auto", "exact"])
@pytest.mark.parametrize("mean", [1.0, 300.0])
def test_standardising_before_a_convolution_keeps_its_digits(algorithm, mean):
    def body(g, x):
        return [g.conv(g.apply("divide", g.apply("subtract", x, mean), 1e-4 * mean), WEIGHT)]

    x = mean * (1 + 1e-4 * normal(1, 16, 9, 11))
    expected = faltung.conv((x.astype(float) - mean) / (1e-4 * mean), WEIGHT)
    assert_same(Network(body, [x.shape], algorithm).run([x]), [expected.astype(np.float32)])


@pytest.mark.parametrize("factor", [3.0, 49.0, 1e-30])
def test_a_scale_beside_whole_weights_leaves_their_sums_exact(factor):
    box, x = np.ones((16, 16, 3, 3), np.float32), np.rint(normal(1, 16, 9, 11))
    (y,) = Network(lambda g, x: [g.apply("multiply", g.conv(x, box), 1 / factor)], [x.shape]).run([x])
    np.testing.assert_array_equal(y, faltung.conv(x, box, algorithm="exact") * np.float32(1 / factor))


def test_a_tiny_scale_does_not_push_weights_out_of_range():
    x = normal(1, 16, 9, 11) * np.float32(1e37)
    (y,) = Network(lambda g, x: [g.conv(g.apply("multiply", x, 1e-37), WEIGHT / 1e3)], [x.shape]).run([x])
    assert_same([y], [faltung.conv(x * np.float32(1e-37), WEIGHT / 1e3)])


def test_a_network_says_what_asked_for_its_latest_plan():
    def body(g, x):
        g.names = ("halving",)
        return [g.conv(g.apply("abs", x) if x.shape[2] % 2 else x, WEIGHT[:, :4, 1, :1])]

    network, causes = Network(body, [(1, 4, None)]), []
    for length in (200, 202, 201, 5001, 1):
        network.prepare([normal(1, 4, length)])
        causes.append((network.plans_made, network.latest_cause.split(",")[0]))
    assert causes[:4] == [(1, "the first run"), (1, "the first run"), (2, "halving"), (3, "a new bucket of sizes")]
    assert causes[4][0] == 4


def test_strided_and_dilated_layers_serve_a_whole_bucket_with_one_plan():
    def body(g, x):
        halved = g.conv(g.conv(x, WEIGHT, stride=2, padding="same"), WEIGHT, stride=2, padding=[(0, 1)] * 2)
        return [g.conv(halved, WEIGHT, dilation=4, padding="same")]

    network = Network(body, [(1, 16, None, None)])
    for sides in [(40, 40), (41, 40), (33, 67), (90, 31), (29, 99)]:
        network.prepare([normal(1, 16, *sides)])
    assert network.plans_made == 1
