"""Graphs of integers, bool and indices against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

import faltung
from faltung.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, UINT64
from faltung.graph import Network
from support.guarded import guarded


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def noise(*shape, dtype=FLOAT32, seed=0):
    return (
        (np.random.default_rng(seed).standard_normal(shape) * 50)
        .astype(INT64 if dtype.kind == "u" else dtype)
        .astype(dtype)
    )


def picks(size, *shape, dtype=INT64, least=None):
    return np.random.default_rng(1).integers(-size if least is None else least, size, shape).astype(dtype)


def network_of(describe, count):
    def build(graph, *inputs):
        graph.names = ("the node",)
        return [describe(graph, *inputs)]

    return Network(build, [None] * count)


def run(describe, *arrays):
    return network_of(describe, len(arrays)).run(arrays)[0]


def assert_same(result, expected):
    expected = np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "function,first,second",
    [
        ("add", torch.uint8, 300),
        ("add", torch.uint8, torch.int8),
        ("add", torch.bool, torch.bool),
        ("add", torch.bool, 2),
        ("multiply", torch.int64, 0.5),
        ("multiply", torch.int64, torch.float16),
        ("multiply", torch.float16, 0.1),
        ("divide", torch.int32, torch.int64),
        ("divide", torch.float32, -0.0),
        ("remainder", torch.int64, -7),
        ("less", torch.float16, 0.1),
        ("logical_and", torch.float32, torch.int64),
    ],
)
def test_types_are_promoted_as_in_pytorch(function, first, second):
    values = torch.tensor([0, 0.1, 1, 3, 100.5, 127])
    x, y = values.to(first), values.flip(0).to(second) if isinstance(second, torch.dtype) else second
    arrays = [each.numpy() for each in (x, y) if isinstance(each, torch.Tensor)]
    result = run(lambda graph, *inputs: graph.apply(function, *(*inputs, y)[:2]), *arrays)
    assert_same(result, getattr(torch, function)(x, y).numpy())


def test_a_number_beyond_a_narrow_type_is_compared_as_itself():
    x = np.uint8([0, 44, 255])
    assert run(lambda graph, x: graph.apply("less", x, 300), x).all()
    assert not run(lambda graph, x: graph.apply("equal", x, -1), x).any()


def test_integers_keep_the_digits_that_float32_lacks():
    x = 2**60 + np.arange(40)
    assert_same(
        run(lambda graph, x: graph.apply("subtract", graph.apply("add", x, 2**40 + 1), np.array(2**60)), x),
        x + 2**40 + 1 - 2**60,
    )


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, INT8, BOOL])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_cast_there_and_back_is_not_optimised_away(dtype, is_constant):
    x = noise(37) / 2

    def there_and_back(graph, given):
        narrow = graph.cast(x if is_constant else given, dtype)
        return graph.cast(graph.apply("maximum", narrow, narrow), FLOAT32)

    assert_same(run(there_and_back, x), x.astype(dtype).astype(FLOAT32))


def test_a_function_refuses_a_type_that_it_has_no_meaning_for():
    with pytest.raises(faltung.DTypeError, match="shift_left takes integers, not float32"):
        run(lambda graph, x: graph.apply("shift_left", x, 1), noise(3))


@pytest.mark.parametrize("channels,groups,taps", [(8, 1, 3), slow(8, 8, 3), slow(1, 1, 31)])
@pytest.mark.parametrize("given,wanted", [(BOOL, INT64), slow(INT64, BOOL), slow(FLOAT16, FLOAT16)])
def test_typed_steps_run_inside_a_convolution(channels, groups, taps, given, wanted):
    x, weight = (
        (noise(1, channels, 40, 40) > 0).astype(given),
        np.ones((channels, channels // groups, taps, taps), FLOAT32),
    )
    counts = faltung.conv(x.astype(INT32), weight.astype(INT32), groups=groups)
    others = picks(9, *counts.shape, least=1)

    def describe(graph, x, others):
        sums = graph.cast(graph.conv(graph.cast(x, FLOAT32), weight, groups=groups), INT64)
        return graph.cast(graph.apply("remainder", sums, others), wanted)

    network = network_of(describe, 2)
    assert_same(network.run([x, others])[0], (counts % others).astype(wanted))
    assert len(network.steps()) == 1


def test_a_scale_is_not_folded_into_whole_weights():
    x, box = np.ones((1, 1, 9, 20), FLOAT32), np.ones((1, 1, 1, 11), FLOAT32)
    assert (run(lambda graph, x: graph.apply("divide", graph.conv(x, box), 11), x) == 1).all()


def test_one_plan_serves_every_length_that_is_computed_with():
    def describe(graph, x):
        positions = graph.arange(x.shape[1], 0.5, graph.apply("divide", 1, x.shape[1]), FLOAT32)
        return graph.apply("add", graph.apply("divide", x, x.shape[1]), positions)

    network, plans = network_of(describe, 1), set()
    for length in (200, 257, 333):
        x, step = noise(1, length), float(np.float32(1) / np.float32(length))
        assert_same(network.run([x])[0], x / np.float32(length) + (0.5 + step * np.arange(length)).astype(FLOAT32))
        plans.add(network.latest.plan)
    assert len(plans) == 1


@pytest.mark.parametrize("dtype", [FLOAT32, slow(INT64), BOOL])
@pytest.mark.parametrize(
    "shape,axis,wanted", [((50, 70), 0, (2, 9)), ((3, 5, 4), 1, ()), ((3, 5, 4), -1, (21,)), ((4, 0), 0, (2,))]
)
def test_take(dtype, shape, axis, wanted):
    x, indices = noise(*shape, dtype=dtype), picks(shape[axis], *wanted, dtype=INT32)
    assert_same(run(lambda graph, *inputs: graph.take(*inputs, axis), x, indices), x.take(indices, axis))


@pytest.mark.parametrize("indices", [2, -1, [1, 3, 5], [-1, -2], [2, 1, 0], [1, -1], [4, 4], [0, 1, 3], [[0, 2]]])
def test_take_by_constant_indices(indices):
    x = noise(3, 6)
    assert_same(run(lambda graph, x: graph.take(x, np.array(indices), 1), x), x.take(indices, 1))


def test_an_embedding_serves_every_length_with_one_plan():
    table = noise(300, 96)
    network, plans = network_of(lambda graph, indices: graph.take(table, indices, 0), 1), set()
    for length in (600, 777, 1000):
        indices = picks(300, 1, length)
        assert_same(network.run([indices])[0], table[indices])
        plans.add(network.latest.plan)
    assert len(plans) == 1


def test_a_quantised_embedding_picks_bytes():
    table, indices = noise(50, 32, dtype=INT8), picks(50, 9)
    network = network_of(lambda graph, at: graph.take(graph.apply("dequantize", table, 0.5, 3), at, 0), 1)
    assert_same(network.run([indices])[0], (table[indices].astype(FLOAT32) - 3) / 2)
    assert network.steps()[0].dtype == "int8"


def test_several_index_tensors():
    x, rows, columns = noise(2, 5, 6, 3), picks(5, 4, 1), picks(6, 7)
    assert_same(run(lambda graph, x, *indices: graph.index(x, indices, 1), x, rows, columns), x[:, rows, columns])
    tuples = picks(5, 2, 9, 2)
    expected = np.stack([each[at[:, 0], at[:, 1]] for each, at in zip(x, tuples, strict=True)])
    assert_same(run(lambda graph, *inputs: graph.gather_nd(*inputs, 1), x, tuples), expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_take_along_by_indices_that_are_smaller_than_x(axis):
    x, indices = noise(4, 5, 6), picks(4, 3, 1, 5, least=0)
    expected = torch.gather(torch.from_numpy(x), axis, torch.from_numpy(indices))
    assert_same(run(lambda graph, *inputs: graph.take_along(*inputs, axis), x, indices), expected)


@pytest.mark.parametrize("reduction", [None, "add", *map(slow, ("multiply", "minimum", "maximum"))])
@pytest.mark.parametrize("dtype", [FLOAT32, INT64])
def test_a_scatter_applies_repeated_indices_in_order(reduction, dtype):
    x, indices, updates = noise(40, 700, dtype=dtype), picks(40, 90, 1), noise(90, 700, dtype=dtype, seed=2)
    expected, combine = x.copy(), getattr(np, reduction) if reduction else lambda _, update: update
    for row, update in zip(indices[:, 0], updates, strict=True):
        expected[row] = combine(expected[row], update)
    assert_same(run(lambda graph, *inputs: graph.scatter_nd(*inputs, reduction), x, indices, updates), expected)
    along = np.repeat(indices, 700, 1)
    assert_same(run(lambda graph, *inputs: graph.scatter_along(*inputs, 0, reduction), x, along, updates), expected)


def test_index_put_broadcasts_its_updates():
    x, indices = noise(3, 8, 2), np.array([1, -2])
    expected = x.copy()
    expected[:, indices] = 7
    assert_same(run(lambda graph, x, indices: graph.index_put(x, [indices], 7, 1), x, indices), expected)


INDEXINGS = {
    "rows": lambda graph, x, indices: graph.take(x, indices, 0),
    "elements": lambda graph, x, indices: graph.take(x, indices, 1),
    "scatter": lambda graph, x, indices: graph.index_put(x, [indices], 1.0),
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_an_index_out_of_range_is_an_error_that_names_the_node(name):
    network, x = network_of(INDEXINGS[name], 2), guarded(noise(32, 32))
    for bad in (32, -33, 2**32, 2**63 - 1, -(2**63)):
        with pytest.raises(faltung.OutOfRangeError, match="the node: an index is out of range for axis"):
            network.run([x, np.array([0, bad, 1])])
    assert np.isfinite(network.run([x, np.array([-32, 31, 1])])[0]).all()


@pytest.mark.parametrize(
    "describe",
    [
        lambda graph, x: graph.take(x, np.array(3), 0),
        lambda graph, x: graph.take(x, np.array([-1]), 0, negative=False),
        lambda graph, x: graph.take(np.ones(3), np.array([0, 5, 1]), 0),
        lambda graph, x: graph.take(graph.slice(x, 0, 0, 0), np.array([0]), 0),
    ],
)
def test_a_constant_index_out_of_range_is_the_same_error(describe):
    with pytest.raises(faltung.OutOfRangeError, match="the node"):
        run(describe, noise(3))


@pytest.mark.parametrize("dtype", [FLOAT32, INT64])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cumsum(dtype, axis):
    x = noise(3, 5, 37, dtype=INT64).astype(dtype)
    assert_same(run(lambda graph, x: graph.cumsum(x, axis), x), x.cumsum(axis))
    assert_same(run(lambda graph, x: graph.cumsum(x, axis, True, True), x), x.sum(axis, keepdims=True) - x.cumsum(axis))


@pytest.mark.parametrize(
    "kind,last,dtype", [("max", False, FLOAT32), ("min", True, FLOAT32), ("max", True, UINT8), ("min", False, INT64)]
)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_arg_reduce_settles_ties_and_nan(kind, last, dtype, axis):
    x = picks(4, 5, 19, 53).astype(dtype)
    if dtype == FLOAT32:
        x.flat[::97] = np.nan
    found = getattr(np, f"arg{kind}")(np.flip(x, axis) if last else x, axis)
    expected = x.shape[axis] - 1 - found if last else found
    assert_same(run(lambda graph, x: graph.arg_reduce(kind, x, axis, False, last), x), expected)


@pytest.mark.parametrize(
    "kind,dtype",
    [
        ("sum", INT64),
        ("sum", INT8),
        ("prod", INT32),
        ("max", UINT64),
        ("min", INT64),
        ("any", FLOAT32),
        ("all", BOOL),
        ("max", FLOAT16),
    ],
)
@pytest.mark.parametrize("axes", [(0,), (1,)])
def test_reductions_are_exact_in_each_type(kind, dtype, axes):
    x = noise(3, 70, dtype=INT64)
    x = (x * 2**53 + 1 if dtype.itemsize == 8 else x).astype(dtype)
    expected = getattr(np, kind)(x, axes, keepdims=True)
    assert_same(
        run(lambda graph, x: graph.reduce(kind, x, axes), x), expected.astype(BOOL if kind in ("any", "all") else dtype)
    )


def test_a_long_sum_of_integers_is_exact_across_its_pieces():
    x = np.arange(300_000) + 2**40
    assert_same(run(lambda graph, x: graph.reduce("sum", x, [0], False), x), x.sum())


@pytest.mark.parametrize("axis", [1, 2])
def test_one_plan_of_a_reduction_serves_a_whole_bucket(axis):
    network = Network(lambda graph, x: [graph.reduce("sum", x, [axis])], [(1, 64, None)])
    plans = set()
    for length in (100, 2, 15, 16, 33):
        x = noise(1, 64, length, dtype=INT64)
        assert_same(network.run([x])[0], x.sum(axis, keepdims=True))
        plans.add(network.latest.plan)
    assert len(plans) == 1


def test_the_mean_of_integers_is_truncated():
    assert_same(
        run(lambda graph, x: graph.reduce("mean", x, [1], False), np.int8([[127, 126], [-3, -4]])), np.int8([126, -3])
    )


@pytest.mark.parametrize(
    "kind,dtype,expected",
    [
        ("prod", FLOAT64, 1),
        ("max", INT32, -(2**31)),
        ("min", FLOAT16, np.inf),
        ("all", BOOL, True),
        ("max", BOOL, False),
    ],
)
def test_a_reduction_of_nothing(kind, dtype, expected):
    assert_same(
        run(lambda graph, x: graph.reduce(kind, x, [1], False), np.zeros((2, 0), dtype)), np.full(2, expected, dtype)
    )


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT32, BOOL])
def test_a_triangle(upper, dtype):
    x = noise(2, 5, 7, dtype=dtype)
    expected = (np.triu if upper else np.tril)(x, -1)
    assert_same(run(lambda graph, x, diagonal: graph.triangle(x, diagonal, upper), x, np.array(-1)), expected)
