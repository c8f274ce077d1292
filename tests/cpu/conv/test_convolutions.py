"""What holds for every registered algorithm. Adding one to `CONVOLUTIONS` is enough to get it tested."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung
from faltung.cpu.conv import CONVOLUTIONS
from support import oracle
from support.accuracy import TOLERANCE, assert_close
from support.cases import ALGORITHMS, FUNCTIONS, Case
from support.choices import random_choices
from support.generator import EDGES, random_case
from support.layers import FORWARD, LAYERS, ONE_PER_PASS, PASSES, TAKEN, case_of, takes

TUNED = [name for name in ALGORITHMS if name != "generic"]


def call(case, algorithm, first, second):
    third = None if case.roles == "xwy" else getattr(case, case.roles[2])
    return getattr(faltung, case.function)(first, second, third, **case.options, algorithm=algorithm)


def enlarged(case, factor):
    return replace(case, x=(*case.x[:-1], case.x[-1] * factor))


def test_every_public_name_is_registered_and_takes_a_layer_of_these_tests():
    assert {algorithm for algorithm, _, _ in TAKEN} == set(ALGORITHMS) == set(faltung.algorithms())


def test_only_winograd_and_fft_depart_from_the_defining_sum():
    assert all(algorithm.exact == (algorithm.name not in ("winograd", "fft")) for algorithm in CONVOLUTIONS)


@pytest.mark.parametrize(("algorithm", "layer", "suffix"), TAKEN)
def test_result_is_the_defining_sum_and_pytorchs(algorithm, layer, suffix):
    case = case_of(layer, suffix, out="contiguous")
    result = case.run(algorithm)
    assert_close(result, *case.expected)
    assert_close(result, oracle.sums(case))


@pytest.mark.parametrize("suffix", PASSES)
@pytest.mark.parametrize("layer", LAYERS)
def test_auto_takes_channels_last_operands(layer, suffix):
    case_of(layer, suffix, views=("channels_last",) * 2, out="channels_last").check()


@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("algorithm", "layer", "suffix"), [row for row in ONE_PER_PASS if row[0] != "generic"])
def test_sizes_around_each_tile_edge(algorithm, layer, suffix, view):
    base = case_of(layer, suffix, views=(view, view), out=view)
    depthwise, taps = base.options.get("groups", 1) > 1, base.w[2:]
    cases = [replace(base, x=(*base.x[:-1], taps[-1] + edge - 1)) for edge in EDGES]
    for edge in (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33):
        w, groups = ((edge, 1, *taps), edge) if depthwise else ((edge, edge, *taps), 1)
        cases.append(replace(base, x=(1, edge, *base.x[2:]), w=w, options=base.options | {"groups": groups}))
    assert (
        sum(replace(case, seed=seed).check(algorithm, may_decline=True) for seed, case in enumerate(cases))
        > len(cases) // 2
    )


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "auto"])
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_random_geometry_types_and_strides(algorithm, seed):
    source = random.Random(f"{algorithm}/{seed}")
    assert any(random_case(source).check(algorithm, may_decline=True) for _ in range(2000))


@pytest.mark.parametrize("algorithm", TUNED)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_random_cases_of_many_blocks_on_several_threads(algorithm, seed):
    faltung.set_num_threads(3)
    source = random.Random(f"{algorithm}/{seed}")
    assert any(random_case(source, "large").check(algorithm, may_decline=True) for _ in range(2000))


@pytest.mark.parametrize("algorithm", [name for name in TUNED if name != "fft"])
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
def test_any_schedule_tile_and_block_is_right(algorithm, seed):
    source = random.Random(f"{algorithm}/{seed}")
    with random_choices(seed):
        assert any(random_case(source, "large").check(algorithm, may_decline=True) for _ in range(2000))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_many_more_random_cases(seed):
    source = random.Random(seed)
    for number in range(100):
        case = random_case(source, "small" if number % 4 else "large")
        for algorithm in ("auto", *TUNED):
            case.check(algorithm, may_decline=True)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "uint8", "int64"])
@pytest.mark.parametrize(("algorithm", "layer"), FORWARD)
def test_each_type_with_fusion(algorithm, layer, dtype):
    case = case_of(layer, types=(dtype, dtype), bias="vector", residual="sliced", activation="relu", out="scattered")
    assert case.check(algorithm, may_decline=True) == (dtype in TOLERANCE or algorithm not in ("winograd", "fft"))


@pytest.mark.parametrize(("algorithm", "layer"), FORWARD)
def test_a_prepared_layer_adds_into_its_residual(algorithm, layer):
    case = case_of(layer, prepared=True, bias="scalar", residual="out", out="contiguous", activation="gelu")
    assert enlarged(case, 5).check(algorithm)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_three_passes_are_adjoint(layer):
    """⟨conv(x, w), g⟩ = ⟨x, grad_input⟩ = ⟨w, grad_weight⟩, at a size that has many blocks."""
    forward, to_x, to_w = (enlarged(case_of(layer, suffix), 60) for suffix in PASSES)
    rng = np.random.default_rng(0)
    x, w, g = (rng.standard_normal(shape, np.float32) for shape in (forward.x, forward.w, forward.y))
    y = call(forward, "auto", x, w)
    # With this, the inner product is far from zero, and an error in any pass shows in it.
    g += y
    pairs = (y, g), (x, call(to_x, "auto", g, w)), (w, call(to_w, "auto", g, x))
    products = [np.vdot(a.astype(float), b.astype(float)) for a, b in pairs]
    assert products[1:] == pytest.approx([products[0]] * 2, rel=1e-5)


@pytest.mark.parametrize(("algorithm", "layer", "suffix"), ONE_PER_PASS)
def test_bits_depend_on_neither_threads_nor_addresses(algorithm, layer, suffix):
    case, results = enlarged(case_of(layer, suffix), 3 if algorithm == "generic" else 40), set()
    for threads in (1, 2, 3, 7):
        faltung.set_num_threads(threads)
        shifted = [np.append(np.zeros(threads, a.dtype), a)[threads:].reshape(a.shape) for a in case.values[:2]]
        results.add(call(case, algorithm, *shifted).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("layer", LAYERS)
def test_the_choice_of_algorithm_ignores_the_thread_count(layer):
    case, choices = enlarged(case_of(layer), 8), set()
    for threads in (1, 64):
        faltung.set_num_threads(threads)
        faltung.ops.calls.forget()
        choices.add(faltung.explain(*case.values[:2], transposed=case.transposed, **case.options).algorithm)
    assert len(choices) == 1


LONG_SUMS = {
    "one-channel": Case("conv_grad_weight", (1, 1, 10_000_002), (1, 1, 3)),
    "many-items": Case("conv_grad_weight", (1000, 1, 102, 102), (2, 1, 3, 3)),
    "dense": Case("conv_grad_weight", (1, 2, 10_000_000), (2, 2, 1)),
    "many-channels": Case("conv", (1, 1_000_000, 4), (2, 1_000_000, 2)),
    "many-taps": Case("conv", (1, 1, 1_000_003), (1, 1, 1_000_000)),
}


@pytest.mark.parametrize(
    ("algorithm", "name"), [(a, name) for a in ALGORITHMS for name, case in LONG_SUMS.items() if takes(a, case)]
)
def test_millions_of_terms_with_a_mean_keep_their_accuracy(algorithm, name):
    """Equal terms are the worst case: every rounding errs the same way."""
    case = LONG_SUMS[name]
    first, second = (
        np.full(getattr(case, role), v, np.float32) for role, v in zip(case.roles, (0.7, 1.1), strict=False)
    )
    result = call(case, algorithm, first, second)
    exact = float(first.flat[0]) * float(second.flat[0]) * case.products / result.size
    assert_close(result, np.full(result.shape, exact))


@pytest.mark.parametrize("special", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize(("algorithm", "layer", "suffix"), ONE_PER_PASS)
def test_a_special_value_reaches_only_the_sums_that_hold_it(algorithm, layer, suffix, special):
    case = case_of(layer, suffix)
    for operand in (0, 1):
        values = [value.copy() for value in case.values[:2]]
        place = tuple(size // 2 for size in values[operand].shape)
        marks = [np.ones_like(value) for value in values]
        marks[operand][...], values[operand][place] = 0, 0
        marks[operand][place] = 1
        holds, clean = case.sums(*marks, None, None) > 0, case.sums(*values, None, None)
        values[operand][place] = special
        result = call(case, algorithm, *values)
        assert holds.any()
        assert not (np.abs(result[holds]) < 1e10).any()
        if case.roles[operand] == "w":
            # Times zero padding a weight may give NaN, but only in its own channel.
            holds = np.broadcast_to(holds.any(axis=(0, *range(2, holds.ndim)), keepdims=True), holds.shape)
        assert_close(result[~holds], clean[~holds])


@pytest.mark.parametrize(("algorithm", "layer"), FORWARD)
def test_relu_hides_no_nan_and_an_outlier_spoils_no_residual_in_place(algorithm, layer):
    case = case_of(layer)
    x, w = (value.copy() for value in case.values[:2])
    x[tuple(size // 2 for size in x.shape)] = np.nan
    out = np.ones(case.y, np.float32)
    exact = np.maximum(case.sums(x, w, None, out), 0)
    getattr(faltung, case.function)(x, w, **case.options, residual=out, out=out, activation="relu", algorithm=algorithm)
    assert (np.isnan(out) == np.isnan(exact)).all()
    assert_close(np.nan_to_num(out), np.nan_to_num(exact))


@pytest.mark.parametrize(("algorithm", "layer"), FORWARD)
def test_a_large_mean_costs_no_more_than_the_promise_on_any_data(algorithm, layer):
    case = case_of(layer)
    x, w = case.values[0] + np.float32(1e4), case.values[1]
    assert_close(call(case, algorithm, x, w), case.sums(x, w, None, None), case.sums(abs(x), abs(w), None, None))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("rank", [4, 5, 6])
def test_high_ranks(function, rank):
    options = {"stride": (2,) + (1,) * (rank - 1), "padding": 1, "groups": 2}
    Case(function, (1, 4, *(4, 3, 3, 3, 3, 3)[:rank]), (4, 2, *(3, 2, 1, 2, 2, 2)[:rank]), options).check()


@pytest.mark.parametrize("suffix", PASSES)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "symmetric"])
def test_padding_modes(mode, suffix):
    options = {"padding": ((3, 1), (2, 4)), "stride": (1, 2), "padding_mode": mode}
    Case("conv" + suffix, (2, 5, 4, 21), (7, 5, 3, 3), options).check()


@pytest.mark.parametrize("suffix", PASSES[1:])
def test_samples_that_the_stride_leaves_unused(suffix):
    Case("conv" + suffix, (2, 3, 9, 12, 8), (4, 3, 2, 3, 2), {"stride": (2, 5, 4)}, out="contiguous").check()


@pytest.mark.parametrize("views", [("contiguous", "channels_last"), ("channels_last", "contiguous")])
def test_depthwise_weight_gradient_takes_mixed_layouts_and_an_out_with_gaps(views):
    options = {"groups": 10, "padding": 1}
    assert Case("conv_grad_weight", (3, 10, 20, 23), (30, 1, 3, 3), options, views=views, out="scattered").check(
        "depthwise"
    )


@pytest.mark.parametrize("suffix", PASSES)
def test_depthwise_refuses_a_dense_layer_before_writing(suffix):
    case = case_of("3x3", suffix)
    out = np.full(getattr(case, case.roles[2]), 7, np.float32)
    with pytest.raises(faltung.UnsupportedError, match="depthwise"):
        third = out.shape if suffix else None
        getattr(faltung, case.function)(*case.values[:2], third, **case.options, algorithm="depthwise", out=out)
    assert (out == 7).all()
