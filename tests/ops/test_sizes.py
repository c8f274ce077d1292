"""One plan serves a family of sizes, and what ran before changes nothing."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import faltung
from faltung import cpu, ndimage, signal
from faltung.core.buckets import bucket_of
from faltung.core.settings import state
from faltung.core.symbolic import ShapeEnv, maximum, where
from faltung.cpu.runtime.template import Template
from faltung.ops import calls
from support.layers import ONE_PER_PASS, case_of


@pytest.fixture
def plans(monkeypatch):
    """The problems that are planned from now on."""
    problems, plan = [], cpu.plan
    calls.forget()
    monkeypatch.setattr(cpu, "plan", lambda problem, *rest: problems.append(problem) or plan(problem, *rest))
    return problems


def test_a_trace_gives_the_numbers_of_plain_arithmetic_wherever_its_guards_hold():
    def numbers(a, b):
        longer = a if a > b else b
        return [longer * b - 7, (b - 3 * a) // 4, (b - 3 * a) % 5, maximum(a, 9), where(b < 6, a, -b), int(a // 8)]

    trace = ShapeEnv([17, 4])
    template = Template(trace)
    first = template.add(numbers(*trace.inputs))
    template.close()
    for a in range(40):
        for b in range(40):
            words = template.fill([a, b])
            assert (words is not None) == (a > b and a // 8 == 2)
            assert words is None or words[first : first + 6].tolist() == numbers(a, b)


def test_a_trace_refuses_arithmetic_beyond_64_bits():
    trace = ShapeEnv([3])
    template = Template(trace)
    template.add([trace.inputs[0] * trace.inputs[0]])
    template.close()
    assert template.fill([2**30]) is not None and template.fill([2**32]) is None


def test_all_sizes_fall_into_a_few_classes():
    lengths = {bucket_of([1, *ShapeEnv([int(length)]).inputs]) for length in np.geomspace(2, 1e9, 500)}
    photos = {bucket_of([1, *ShapeEnv([h, w]).inputs]) for h in range(100, 3000, 97) for w in range(100, 3000, 89)}
    assert len(lengths) <= 7 and len(photos) <= 9


def resized(case, rng):
    sizes = [int(size * rng.uniform(0.8, 1.6)) for size in case.x[2:]]
    return replace(case, x=(*case.x[:2], *sizes), seed=int(rng.integers(1000)))


@pytest.mark.parametrize(("algorithm", "layer", "suffix"), ONE_PER_PASS)
def test_a_plan_from_other_sizes_gives_the_right_result_and_the_bits_of_a_fresh_one(algorithm, layer, suffix, plans):
    rng = np.random.default_rng(0)
    cases = [resized(case_of(layer, suffix), rng) for _ in range(12)]
    results = [case.run(algorithm).tobytes() for case in cases]
    assert len(plans) < len(cases) - 2
    for case, result in list(zip(cases, results, strict=True))[-4:]:
        assert case.check(algorithm)
        calls.forget()
        assert case.run(algorithm).tobytes() == result


def _image(size):
    return np.ones((1, 8, size, size + 3), np.float32)


WEIGHT = np.ones((8, 8, 3, 3), np.float32)
CALLS = {
    "conv": lambda n: faltung.conv(_image(n), WEIGHT, padding="same", stride=2),
    "conv_transpose": lambda n: faltung.conv_transpose(_image(n), WEIGHT),
    "conv_grad_input": lambda n: faltung.conv_grad_input(_image(n), WEIGHT, (1, 8, n + 2, n + 5)),
    "conv_grad_weight": lambda n: faltung.conv_grad_weight(_image(n), _image(n), WEIGHT.shape, padding=1),
    "max_pool": lambda n: faltung.max_pool(_image(n), 3, stride=2, padding=1, ceil_mode=True),
    "avg_pool_grad": lambda n: faltung.avg_pool_grad(_image(n), (1, 8, n + 1, n + 4), 2, stride=1),
    "upsample_nearest": lambda n: faltung.upsample_nearest(_image(n), (2 * n, 2 * n + 6)),
    "im2col": lambda n: faltung.im2col(_image(n), 2),
    "ndimage": lambda n: ndimage.convolve(_image(200)[0, 0, :n, : n + 3], WEIGHT[0, 0]),
    "signal": lambda n: signal.convolve(np.ones(50 * n), np.ones(31)),
}


@pytest.mark.parametrize("name", CALLS)
def test_new_sizes_within_a_class_are_seldom_planned_or_compiled(name, plans):
    compiled = set()
    for size in range(66, 88):
        CALLS[name](size)
        compiled.add(state.compiled + state.loaded_from_disk)
    assert len(plans) <= 3 and len(compiled) <= 2


def test_a_layer_packs_its_weights_once_for_all_sizes_in_a_class():
    layer = faltung.Conv(np.ones((32, 32, 3, 3), np.float32), padding=1)
    for size in range(33, 90, 3):
        layer(np.ones((1, 32, size, size), np.float32))
    assert len(layer._packed) == 1


def test_any_number_of_recurring_sizes_is_served_without_planning_in_bounded_memory(plans, monkeypatch):
    monkeypatch.setattr(calls._cache, "capacity", 200_000)
    x, w = np.ones((1, 2, 8000), np.float32), np.ones((2, 2, 3), np.float32)
    for length in [*range(7000, 7300)] * 2:
        faltung.conv(x[..., :length], w)
    assert len(plans) == 1 and calls._cache.size <= 200_000 and len(calls._cache) < 100


def test_errors_do_not_depend_on_the_plans_that_exist():
    x, w = np.ones((1, 2, 40, 40)), np.ones((2, 2, 5, 5))
    faltung.conv(x, w, residual=x[..., 4:, 4:], stride=(1, 1))
    for wrong in ({"residual": x[..., 3:, 4:], "stride": (1, 1)}, {"stride": (1.0, 1)}, {"stride": 1.0}):
        with pytest.raises(faltung.ShapeError):
            faltung.conv(x, w, **wrong)
    with pytest.raises(faltung.ShapeError, match="has 3 channels"):
        faltung.conv(np.ones((1, 3, 40, 40)), w, residual=x[..., 4:, 4:], stride=(1, 1))


def test_strides_that_split_elements_do_not_pass_for_whole_ones():
    w, records = np.ones((1, 1, 3), np.float32), np.zeros((1, 1, 50), [("value", "f4"), ("flag", "u1", 21)])
    records["value"] = np.arange(50)
    faltung.conv(np.ones((1, 1, 300), np.float32)[..., ::6], w)
    assert faltung.conv(records["value"], w).ravel().tolist() == list(range(3, 147, 3))


def test_a_copied_stream_gives_the_bits_of_its_original():
    rng = np.random.default_rng(0)
    stream = faltung.Conv(rng.standard_normal((32, 32, 7), np.float32), padding="causal").stream()
    chunk = rng.standard_normal((1, 32, 500), np.float32)
    for _ in range(4):
        stream.push(chunk)
    assert pickle.loads(pickle.dumps(stream)).push(chunk).tobytes() == stream.push(chunk).tobytes()


def test_a_saving_of_microseconds_does_not_stall_a_new_length_with_another_algorithm():
    layer = faltung.Conv(np.ones((32, 32, 3), np.float32))
    assert {layer.explain(np.ones((1, 32, length), np.float32)).algorithm for length in (100, 1000, 2900)} == {"direct"}
