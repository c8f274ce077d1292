"""Every operator's gradient, run by the kernels, against differences of its NumPy meaning in float64."""

import numpy as np
import pytest

import faltung
from faltung.graph.ops.derivatives import DERIVATIVES
from faltung.graph.training import ForwardRun
from support.differences import CASES, VECTOR, X, batch_norm, check, check_case, network_of


@pytest.mark.parametrize("name", CASES)
def test_an_operator_has_the_gradient_of_its_meaning(name):
    check_case(name)


@pytest.mark.parametrize("algorithm", ["generic", pytest.param("winograd", marks=pytest.mark.slow)])
def test_a_weight_gradient_applies_its_prologue_in_any_algorithm(algorithm):
    (body, *shapes), random = CASES["block"], np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    check(body, network_of(body, shapes, algorithm), arrays, random)


@pytest.mark.parametrize("function", DERIVATIVES)
def test_a_function_has_the_derivative_of_its_meaning(function):
    count, random = sum(each is not None for each in DERIVATIVES[function]), np.random.default_rng(0)

    def body(g, *inputs):
        if function == "select":
            return g.apply(function, g.apply("less", *inputs), *inputs)
        return g.apply(function, *inputs, *((-1.0, 2.0) if function == "clip" else ()))

    low, high = (0.2, 1.4) if function in ("power", "log", "sqrt", "divide", "reciprocal", "tan") else (-7, 7)
    check(body, network_of(body, [X] * count), [np.float32(random.uniform(low, high, X)) for _ in range(count)], random)


def test_a_norm_with_given_statistics_keeps_its_digits_under_a_large_mean():
    def body(g, x, weight, bias):
        mean, variance = (np.full(VECTOR, each, np.float32) for each in (1e4, 1))
        return g.apply("tanh", g.batch_norm(x, weight, bias, mean, variance, 1e-5))

    shapes, random = (X, VECTOR, VECTOR), np.random.default_rng(0)
    x, weight, bias = (random.standard_normal(shape, np.float32) for shape in shapes)
    check(body, network_of(body, shapes), [x + np.float32(1e4), weight, bias], random)


def test_a_constant_channel_is_normalised_to_its_bias():
    shapes, random = (X, VECTOR, VECTOR), np.random.default_rng(0)
    level, weight, bias = random.standard_normal((3, *VECTOR), np.float32)
    network, arrays = network_of(batch_norm, shapes), [np.full(X, 100 * level[:, None]), weight, bias]
    (result,), saved, _ = ForwardRun.of(network.forward.run(arrays))
    np.testing.assert_array_equal(result, np.full(X, bias[:, None]))
    _, of_weight, _ = network.backward(arrays, saved, [random.standard_normal(X, np.float32)])
    np.testing.assert_allclose(of_weight, 0, atol=1e-8)


def test_an_operator_without_a_gradient_says_so():
    with pytest.raises(faltung.UnsupportedError, match="no gradient"):
        network_of(lambda g, x: g.reduce("prod", x, [1]), [X]).forward.run([np.ones(X, np.float32)])


def test_a_norm_and_its_activation_are_neither_saved_nor_passes_of_their_own():
    body, *shapes = CASES["block"]
    network, arrays = network_of(body, shapes), [np.ones(shape, np.float32) for shape in shapes]
    (result,), saved, read = ForwardRun.of(network.forward.run(arrays))
    backward, arrays = network.backward_call(arrays, saved, [result])
    whole = [
        [s.operation for s in steps if s.shape == X] for steps in (network.forward.steps(), backward.steps(arrays))
    ]
    assert whole == [["conv 3", "conv 3"], ["conv_transpose 3", "elementwise", "conv_transpose 3"]]
    assert saved.size < 1.5 * result.size
    assert 3 not in read
