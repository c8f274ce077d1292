"""The dense kernels against NumPy, with every array against a guard page. One plan serves each sweep of sizes."""

import itertools

import numpy as np
import pytest

from faltung import cpu
from faltung.core.chain import Chain, Fused, Ref
from faltung.core.dense import (
    GATES,
    AttentionProblem,
    MatmulProblem,
    RecurrentCell,
    RecurrentProblem,
    RowProblem,
    UndefinedRows,
)
from faltung.core.dtypes import FLOAT32, INT32
from faltung.core.symbolic import ShapeEnv
from faltung.core.tensor import TensorDesc
from faltung.cpu.jit import current_target
from support import dense, processes
from support.accuracy import assert_close
from support.guarded import VIEWS, Guarded, view_strides

LANES = current_target().lanes(FLOAT32)
SCALE_AND_SHIFT = Chain(3).then("multiply", Ref(1)).then("add", Ref(2))


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


def dense_array(*shape, order=None, dtype=FLOAT32):
    return TensorDesc.dense(shape, dtype, order)


def repeated(array, shape):
    """Broadcast its axes of a constant length of 1."""
    strides = (0 if type(size) is int and size == 1 else step for size, step in zip(*array[:2], strict=True))
    return TensorDesc(tuple(shape), tuple(strides), array.dtype)


def solved(describe, cases, results=1, plans=1, fill=None):
    """Yield the arrays of `describe(*sizes)` for each case of sizes, after a run on random inputs."""
    rng, programs = np.random.default_rng(0), []
    for number, sizes in enumerate(cases):
        sized = next(filter(None, (program.sized(sizes) for program in programs)), None)
        if sized is None:
            shape_env = ShapeEnv(sizes)
            programs.append(cpu.plan(describe(*shape_env.inputs), "auto", "cpu", shape_env, ())[0])
            sized = programs[-1].sized(sizes)
        given = describe(*sizes).arrays
        guards = [each and _guarded(each, rng, at_end=number % 2 == 0) for each in given]
        arrays = [guard and guard.array for guard in guards]
        if fill:
            fill(*arrays)
        sized.run(arrays, None)
        for guard in guards[-results:]:
            guard.assert_gaps_untouched()
        yield arrays
    assert len(programs) <= plans


def _guarded(array, rng, at_end):
    return Guarded(rng.standard_normal(array.shape).astype(array.dtype), array.strides, at_end=at_end, writable=True)


def assert_product(left, right, result):
    assert_close(result, left.astype(np.float64) @ right, np.abs(left) @ np.abs(right) / left.shape[-1] ** 0.5)


def product(orders=(None, None, None)):
    def describe(batch, rows, columns, depth):
        shapes = (batch, rows, depth), (batch, depth, columns), (batch, rows, columns)
        return MatmulProblem(*(dense_array(*shape, order=order) for shape, order in zip(shapes, orders, strict=True)))

    return describe


TRANSPOSED = 0, 2, 1


@pytest.mark.parametrize("orders", [(None,) * 3, (None, TRANSPOSED, None), (TRANSPOSED, None, TRANSPOSED)])
def test_one_plan_multiplies_matrices_of_every_size(orders):
    edges = itertools.product([2, *around(4, 8), 193], [2, *around(LANES, 3 * LANES), 12 * LANES + 1])
    cases = zip(itertools.cycle([2, 1, 3]), edges, itertools.cycle([1, 3, *around(128), 257, 17]))
    for arrays in solved(product(orders), [(batch, *sides, depth) for batch, sides, depth in cases]):
        assert_product(*arrays)


@pytest.mark.parametrize("order", [None, TRANSPOSED])
@pytest.mark.parametrize(("rows", "columns"), [(1, None), (None, 1), (3, None), (None, 4), (1, 1)])
def test_thin_products(rows, columns, order):
    def describe(size, depth):
        return product((None, order, None))(2, rows or size, columns or size, depth)

    cases = itertools.product([2, 9, *around(4 * LANES), 64 * LANES + 5], [1, *around(LANES), 33, 65 * LANES + 1])
    for arrays in solved(describe, cases, plans=2):
        assert_product(*arrays)


def test_a_product_takes_broadcast_operands_gaps_and_an_epilogue():
    def describe(batch, rows):
        shape = batch, 3, rows, 21
        left, right = dense_array(batch, 3, rows, 10), repeated(dense_array(batch, 1, 10, 21), (batch, 3, 10, 21))
        operands = repeated(dense_array(1, 1, 1, 21), shape), dense_array(*shape, order=(0, 1, 3, 2))
        result = dense_array(batch, 3, rows, 42)
        result = TensorDesc(shape, (*result.strides[:3], -2), FLOAT32)
        return MatmulProblem(left, right, result, Fused(SCALE_AND_SHIFT, operands))

    for left, right, scale, shift, result in solved(describe, [(2, 30), (1, 5), (3, 1)], plans=2):
        assert_close(result, left.astype(np.float64) @ right * scale + shift)


def test_matrices_that_share_their_right_operand_are_multiplied_as_one():
    def describe(batch, rows):
        right = repeated(dense_array(1, 10, 21), (batch, 10, 21))
        return MatmulProblem(dense_array(batch, rows, 10), right, dense_array(batch, rows, 21))

    for arrays in solved(describe, [(5, 3), (7, 1), (2, 40)], plans=2):
        assert_product(*arrays)


def test_a_long_sum_of_one_sign_stays_accurate():
    def describe(depth):
        result = dense_array(5, 6)
        return MatmulProblem(dense_array(5, depth), dense_array(depth, 6), result, Fused(Chain().then("sqrt")))

    def fill(left, right, _):
        left[...], right[...] = 0.1, 0.7

    for left, right, result in solved(describe, [(300_001,), (9000,)], plans=2, fill=fill):
        assert_close(result, np.sqrt(left.astype(np.float64) @ right))


KINDS = "softmax", "log_softmax", "layer_norm", "rms_norm"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", [1, 2])
def test_rows_of_every_length_along_and_across_memory(kind, axis):
    def describe(*shape):
        weight = repeated(dense_array(*(size if n == axis else 1 for n, size in enumerate(shape))), shape)
        x, epilogue = dense_array(*shape), Fused(SCALE_AND_SHIFT, (weight, weight))
        return RowProblem(kind, x, x, (axis,), 1e-5, epilogue=epilogue)

    sizes = [*itertools.product([2, *around(LANES), 300], [2, 5, *around(4 * LANES)]), (4200, 3)]
    cases = [(2, *pair[:: 1 if axis == 1 else -1]) for pair in sizes]
    for x, scale, shift, result in solved(describe, cases, plans=2):
        assert_close(result, dense.normalised(kind, x, axis) * scale + shift)


@pytest.mark.parametrize(("axes", "order"), [((3,), (0, 3, 1, 2)), ((1, 3), None), ((0, 1, 2, 3), (3, 2, 1, 0))])
def test_short_and_scattered_rows_reach_a_result_in_another_order(axes, order):
    shape = 3, 37, 4, 10
    problem = RowProblem("softmax", dense_array(*shape), dense_array(*shape, order=order), axes)
    for x, result in solved(lambda: problem, [()]):
        assert_close(result, dense.softmax(x, axes))


def test_layer_norm_keeps_its_digits_under_a_large_mean_and_an_outlier():
    def fill(x, _):
        x[0] += 1e5
        x[1, 0], x[2] = 1e6, 12345.678

    x = dense_array(3, 4000)
    for given, result in solved(lambda: RowProblem("layer_norm", x, x, (1,), 1e-5), [()], fill=fill):
        for row, exact in zip(result[:2], dense.normalised("layer_norm", given[:2], 1), strict=True):
            assert_close(row, exact)
        assert np.abs(result[2]).max() < 1e-6


@pytest.mark.parametrize("undefined", UndefinedRows)
def test_rows_without_a_distribution(undefined):
    scores = np.zeros((5, 3), np.float32)
    scores[0], scores[1, 1], scores[2, 2], scores[3, 0], scores[4] = -np.inf, np.nan, np.inf, -np.inf, -3.4028235e38
    expected = dense.softmax(scores)
    expected[: {UndefinedRows.NAN: 0, UndefinedRows.ZERO_IF_MASKED: 1, UndefinedRows.ZERO: 3}[undefined]] = 0
    x, square = dense_array(5, 3), dense_array(3, 3)

    def fill_attention(q, k, v, bias, _):
        q[...], v[...], bias[...] = 0, np.eye(3), scores

    attention = AttentionProblem(x, square, square, x, Fused(Chain(2).then("add", Ref(1)), (x,)), undefined=undefined)
    softmax = RowProblem("softmax", x, x, (1,), undefined=undefined)
    for problem, fill in (attention, fill_attention), (softmax, lambda x, _: np.copyto(x, scores)):
        for *_, result in solved(lambda problem=problem: problem, [()], fill=fill):
            np.testing.assert_allclose(result, expected, rtol=1e-6)


LENGTHS = list(zip([1, *around(LANES, 3 * LANES), 7 * LANES] * 2, [1, *around(8, 128), 300, 2] * 2, strict=False))


@pytest.mark.parametrize("order", [(1, 0, 2), TRANSPOSED])
def test_one_plan_attends_at_every_length_and_head_size(order):
    def describe(heads, queries, keys, features, values):
        shapes = (queries, features), (keys, features), (keys, values), (queries, values)
        arrays = (dense_array(heads, *shape, order=order) for shape in shapes)
        return AttentionProblem(*arrays, Fused(Chain().then("multiply", 0.25)), flushes=True)

    sizes = zip(itertools.cycle([2, 1]), LENGTHS, itertools.cycle([(8, 8), (1, 3), (17, 33)]))
    for q, k, v, result in solved(describe, [(heads, *lengths, *head) for heads, lengths, head in sizes]):
        assert_close(result, dense.attention(q, k, v, lambda products: products / 4))


def test_attention_takes_biases_a_causal_offset_and_an_epilogue():
    def describe(queries, keys, causal):
        q, k, shape = dense_array(2, queries, 5), repeated(dense_array(1, keys, 5), (2, keys, 5)), (2, queries, keys)
        scores = Fused(SCALE_AND_SHIFT, (repeated(dense_array(2, 1, keys), shape), dense_array(*shape)))
        epilogue = Fused(Chain(2).then("add", Ref(1)), (q,))
        return AttentionProblem(q, k, k, q, scores, causal, UndefinedRows.ZERO_IF_MASKED, epilogue)

    cases = [(*lengths, causal) for lengths, causal in zip(LENGTHS, itertools.cycle([0, 140, -3, 5]))]
    for (q, k, v, scale, shift, residual, result), case in zip(solved(describe, cases), cases, strict=True):
        exact = dense.attention(q, k, v, lambda products, a=scale, b=shift: products * a + b, case[2])
        assert_close(result, np.nan_to_num(exact) + residual)


@pytest.mark.parametrize(
    ("kind", "linear_before_reset", "direction", "hidden", "has_lengths"),
    [
        ("lstm", False, "bidirectional", 4 * LANES + 1, True),
        ("lstm", False, "forward", LANES, False),
        ("lstm", False, "bidirectional", 250, True),
        ("gru", False, "bidirectional", 2 * LANES - 1, False),
        ("gru", True, "reverse", 3, True),
        ("rnn", False, "forward", 1, False),
    ],
)
def test_one_plan_recurs_over_any_batch_and_length(kind, linear_before_reset, direction, hidden, has_lengths):
    names = {"lstm": ("sigmoid", "tanh", "tanh"), "gru": ("sigmoid", "tanh"), "rnn": ("tanh",)}[kind]
    cell = RecurrentCell(kind, tuple(map(Chain().then, names)), linear_before_reset)
    ways, gates, count = 1 + (direction == "bidirectional"), GATES[kind] * hidden, 1 + (kind == "lstm")

    def describe(times, batch):
        states = (dense_array(ways, batch, hidden),) * count
        inputs = dense_array(times, batch, ways, gates), dense_array(ways, gates, hidden), dense_array(ways, gates)
        lengths = dense_array(batch, dtype=INT32) if has_lengths else None
        result = dense_array(times, batch, ways, hidden, order=(0, 2, 1, 3))
        return RecurrentProblem(cell, direction, *inputs, states, lengths, result, states)

    def fill(inputs, weight, *others):
        weight /= hidden**0.5
        if has_lengths:
            others[1 + count][...] = (len(inputs) - np.arange(inputs.shape[1])) % (len(inputs) + 1)

    cases = [(5, 1), (1, 2), (4, 3), (2, 5), (3, 7), (2, 13), (2, 101)]
    for inputs, weight, bias, *others in solved(describe, cases, results=1 + count, fill=fill):
        initial, lengths, results = others[:count], others[count], others[count + 1 :]
        exact = dense.recurrence(kind, direction, inputs, weight, bias, initial, lengths, linear_before_reset)
        for result, expected in zip(results, exact, strict=True):
            assert_close(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(80))
def test_random_fixed_sizes_and_strides(seed):
    rng = np.random.default_rng(seed)
    batch = int(rng.integers(1, 4))
    rows, columns, depth, features = rng.choice([1, 2, 3, 4, 5, 16, 19, 50, 130], 4).tolist()

    def array(*shape):
        return TensorDesc((batch, *shape), tuple(view_strides((batch, *shape), rng.choice(VIEWS), rng)), FLOAT32)

    add = Chain(2).then("add", Ref(1))
    q, k, bias, scores = array(rows, depth), array(columns, depth), array(rows, columns), array(rows, columns)
    matmul = MatmulProblem(q, k.permute(TRANSPOSED), scores, Fused(add, (bias,)))
    for left, right, shift, result in solved(lambda: matmul, [()]):
        assert_close(result, left.astype(np.float64) @ right + shift, np.abs(left) @ np.abs(right) + np.abs(shift))
    kind, axes = KINDS[seed % 4], [(1,), (2,), (0, 2)][seed % 3]
    norm = RowProblem(kind, array(rows, columns), scores, axes, 1e-2, epilogue=Fused(add, (bias,)))
    for x, shift, result in solved(lambda: norm, [()]):
        assert_close(result, dense.normalised(kind, x, axes, 1e-2) + shift)
    attention = AttentionProblem(q, k, array(columns, features), array(rows, features), Fused(add, (bias,)))
    for *inputs, shift, result in solved(lambda: attention, [()]):
        assert_close(result, dense.attention(*inputs, lambda products, shift=shift: products + shift))


@pytest.mark.skipif(not current_target().has("avx512f"), reason="the other tests run on narrower vectors already")
def test_narrower_vectors_and_fewer_registers():
    script = f"""
    import runpy
    tests = runpy.run_path({__file__!r})
    tests["test_one_plan_multiplies_matrices_of_every_size"]((None,) * 3)
    tests["test_thin_products"](None, 4, None)
    tests["test_rows_of_every_length_along_and_across_memory"]("softmax", 2)
    tests["test_attention_takes_biases_a_causal_offset_and_an_epilogue"]()
    tests["test_one_plan_recurs_over_any_batch_and_length"]("lstm", False, "forward", 9, False)
    """
    processes.run(script, FALTUNG_TARGET="avx2")
