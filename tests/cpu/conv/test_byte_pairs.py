"""The schedule of `direct` that multiplies bytes without VNNI, and must never saturate."""

import random

import numpy as np
import pytest

import faltung
from faltung.core.dtypes import INT8, UINT8
from faltung.core.quantization import QuantParams
from faltung.cpu.conv.direct import BytePairSchedule
from faltung.cpu.jit import current_target
from faltung.cpu.micro import dot
from support.choices import random_choices
from support.guarded import guarded
from support.quantized import assert_exact_sums, integer_network

pytestmark = pytest.mark.skipif(not current_target().has("avx2"), reason="the instruction is AVX2's")


@pytest.fixture
def plans(monkeypatch, prefer):
    """The schedule is offered also where the processor has VNNI."""
    monkeypatch.setattr(dot, "quad_samples", lambda target: None)
    return prefer(BytePairSchedule)


@pytest.mark.parametrize("tap", [-128, 127])
def test_a_single_pair_at_the_limit_is_exact_wherever_it_lies(tap, plans):
    weight = np.full((24, 48, 1), tap, INT8)
    layer = integer_network(weight)
    for channel in range(0, 48, 2):
        for pair in (128, 128), (128, 129), (255, 4), (255, 255):
            x = np.zeros((1, 23, 48), UINT8)
            x[0, channel % 23, channel : channel + 2] = pair
            assert_exact_sums(layer, guarded(x).transpose(0, 2, 1), weight)
    assert plans and all(schedule.reads_in_place for schedule in plans)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 200))])
def test_random_layers_are_exact_with_any_share_of_large_samples(seed, plans):
    source, rng = random.Random(seed), np.random.default_rng(seed)
    rank, dtype = source.choice([1, 2]), source.choice([UINT8, UINT8, INT8])
    taps, least = source.choice([1, 1, 3]), int(np.iinfo(dtype).min)
    inputs = source.choice([16, 48, 64, 160, 1120 if taps == 1 else 144])
    weight = rng.integers(-128, 128, (source.choice([8, 19, 48]), inputs, *[taps] * rank), INT8)
    options = {"stride": source.choice([1, 2]), "padding": source.choice(["valid", "same"])}
    zero_point = least + source.choice([0, 0, 20])
    layer = integer_network(weight, zero_point, **options)
    faltung.set_num_threads(source.choice([1, 2, 7]))
    with random_choices(seed):
        for share in 0.002, 0, 1, 0.1:
            shape = (source.choice([1, 2]), *(source.randint(4, [0, 200, 18][rank]) for _ in range(rank)), inputs)
            x = (rng.integers(0, 100, shape) + 156 * (rng.random(shape) < share) + least).astype(dtype)
            x = np.moveaxis(guarded(x), -1, 1)
            assert_exact_sums(layer, x if seed % 3 else np.ascontiguousarray(x), weight, zero_point, **options)
    assert plans


@pytest.mark.parametrize(
    ("parameters", "are_small"),
    [
        (QuantParams.whole(UINT8, 0.05, 0), True),
        (QuantParams.whole(INT8, 0.05, -116), True),
        (QuantParams.whole(UINT8, 0.05, 128), False),
        (QuantParams.whole(UINT8, 6 / 255, 0), False),
        (QuantParams.whole(UINT8, 1 / 255, 0), False),
    ],
)
def test_only_the_range_of_an_unbounded_rectifier_has_small_samples(parameters, are_small):
    assert parameters.has_small_samples == are_small
