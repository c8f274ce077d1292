"""Layers that run band by band, and statistics that their producer gathers."""

import random
from dataclasses import replace

import numpy as np
import pytest

import faltung
from faltung.cpu import machine
from faltung.cpu.blocks import depth_first
from faltung.cpu.conv import depthwise
from faltung.cpu.elementwise import fused_reduction
from faltung.graph import Network
from faltung.graph.passes import PASSES
from support.accuracy import assert_close
from support.choices import random_choices
from support.onnx_models import normal


def layer(g, x, outputs, taps=1, activation="relu", **options):
    shape = (outputs, int(x.shape[1]) // options.get("groups", 1), *[taps] * (x.ndim - 2))
    rng = np.random.default_rng(shape)
    weight = (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
    y = g.conv(x, weight, rng.standard_normal(outputs, np.float32), **{"padding": "same"} | options)
    return g.apply(activation, y) if activation else y


def inverted_residual(g, x):
    return [g.apply("add", x, layer(g, layer(g, layer(g, x, 96), 96, 3, groups=96), 16, activation=None))]


def channels_last(*shape):
    return np.moveaxis(normal(shape[0], *shape[2:], shape[1]), -1, 1)


def both(build, declared):
    return [Network(build, [declared], passes=each) for each in (PASSES, PASSES - {"depth first"})]


@pytest.fixture
def eager_for_bands(monkeypatch):
    """A machine with tiny caches and slow memory."""
    tiny = replace(machine.current_machine(), second_level_bytes=48 << 10, last_level_bytes=16 << 10)
    monkeypatch.setattr(machine, "_host", lambda: tiny)
    monkeypatch.setattr(depth_first, "_FROM_MEMORY", 1000)


def test_a_wide_intermediate_never_exists_as_a_whole():
    x, (banded, plain) = channels_last(2, 16, 190, 210), both(inverted_residual, (None, 16, None, None))
    assert_close(banded.run([x])[0], plain.run([x])[0])
    assert [step.depth_first for step in banded.steps()] == [True] * 3
    assert banded.latest.executable.workspace_bytes < 2 * x.nbytes < plain.latest.executable.shared_bytes / 5
    assert all(step.seconds for step in banded.timed_steps([x]))


def test_bits_are_the_same_on_any_number_of_threads(eager_for_bands):
    x, network, results = channels_last(1, 16, 50, 47), Network(inverted_residual, [None]), set()
    for threads in (1, 2, 7):
        faltung.set_num_threads(threads)
        results.add(network.run([x])[0].tobytes())
    assert len(results) == 1


def random_line(source):
    rank, channels, recipes = source.choice([1, 2, 2, 3]), 16, []
    for _ in range(source.randint(2, 4)):
        is_depthwise, taps = source.random() < 0.4, source.choice([1, 2, 3, 3, 5][: 7 - rank])
        channels = channels if is_depthwise else source.choice([16, 20, 32, 48])
        groups = channels if is_depthwise else source.choice([1, 1, 1, 2])
        name, value = source.choice([("stride", 1), ("stride", 2), ("dilation", 2)])
        options = {name: value, "groups": groups, "padding": source.choice(["same", "same_lower", "causal", "full"])}
        recipes.append((channels, taps, source.choice([None, "relu", "silu"]), options))

    def build(g, x):
        for *arguments, options in recipes:
            x = layer(g, x, *arguments, **options)
        return [x, g.reduce("mean", x, range(2, x.ndim))]

    return build, rank


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 150))])
def test_a_random_line_is_right_at_any_size(seed, eager_for_bands):
    source = random.Random(seed)
    build, rank = random_line(source)
    banded, plain = both(build, (None, 16, *[None] * rank))
    for _ in range(4):
        sizes = [source.randint(*{1: (600, 4000), 2: (24, 70), 3: (9, 20)}[rank]) for _ in range(rank)]
        x = channels_last(source.choice([2, 3]), 16, *sizes)
        x[0, 0].flat[source.randrange(200)] = source.choice([0, 1e6])
        (y, means), (expected, _) = banded.run([x]), plain.run([x])
        assert_close(y[1:], expected[1:])
        assert_close(y, expected)
        assert_close(means, y.mean(tuple(range(2, y.ndim)), float, keepdims=True))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 150))])
def test_a_random_line_is_right_with_any_schedules_and_bands(seed, eager_for_bands):
    source = random.Random(f"by lot/{seed}")
    build, rank = random_line(source)
    declared, longest = (None, 16, *[None] * rank), {1: 400, 2: 40, 3: 14}[rank]
    inputs = [channels_last(source.randint(2, 9), 16, *source.choices(range(5, longest), k=rank)) for _ in range(4)]
    banded, plain = both(build, declared)
    with random_choices(seed):
        results = [banded.run([x])[0] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, plain.run([x])[0])


@pytest.mark.parametrize(("taps", "padding"), [(6, "valid"), (4, "full")])
def test_bands_that_are_shorter_than_a_tile(taps, padding, eager_for_bands, monkeypatch):
    """A band spans the representative's rows, of a vector and one more position. A longer row is two short bands."""

    def build(g, x):
        return [layer(g, layer(g, x, 32, taps, padding=padding), 32, 3, activation=None, groups=32)]

    def whole_images(sizes, multiples, smallest, estimate, cache_bytes):
        return [1, *sizes[1:]], estimate([1, *sizes[1:]])

    banded, plain = both(build, (None, 16, None, None))
    inputs = [channels_last(8, 16, length, length) for length in range(13, 26)]
    with random_choices(0), monkeypatch.context() as patch:
        patch.setattr(depth_first, "_PREMIUM", 0)
        patch.setattr(depthwise, "_fills_lanes", lambda c: False)
        patch.setattr(depth_first, "choose_extents", whole_images)
        results = [banded.run([x])[0] for x in inputs]
    assert all(step.depth_first for step in banded.steps())
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, plain.run([x])[0])


@pytest.mark.parametrize(("channels", "groups", "sizes"), [(48, 1, (60, 50)), (64, 64, (31, 33)), (512, 2, (90,))])
def test_a_producer_gathers_the_statistics_of_a_norm(channels, groups, sizes):
    def build(g, x):
        y = layer(g, x, channels, 3, groups=groups)
        return [g.apply("abs", y), *g.moments(y, range(2, y.ndim))][::-1]

    network, x = Network(build, [(None, 64, *[None] * len(sizes))]), channels_last(3, 64, *sizes)
    variance, mean, y = network.run([x])
    assert any(fused_reduction._write_and_reduce in each.args for each in network.latest.plan.program._compilers)
    axes = tuple(range(2, y.ndim))
    assert_close(mean, y.mean(axes, float, keepdims=True))
    assert_close(variance, y.var(axes, float, keepdims=True))
