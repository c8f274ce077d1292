"""Matrix products, norms, attention and recurrent layers in a graph, and the passes that recognise them."""

import numpy as np
import pytest

import faltung
from faltung.core.chain import Chain
from faltung.core.dense import GATES, LONGEST_ROW
from faltung.core.errors import DTypeError, ShapeError
from faltung.graph import Network
from support import dense
from support.accuracy import assert_close
from support.onnx_models import normal


def run(body, *arrays):
    """Return the results of `body(graph, *inputs)`, and the operations that computed them."""

    def build(graph, *inputs):
        results = body(graph, *inputs)
        return list(results) if isinstance(results, tuple) else [results]

    network = Network(build, [array.shape for array in arrays])
    return *network.run(list(arrays)), [step.operation for step in network.steps()]


def swapped(g, x):
    return g.permute(x, (*range(x.ndim - 2), -1, -2))


@pytest.mark.parametrize(
    ("left", "right"), [((7,), (7,)), ((7,), (2, 7, 9)), ((2, 1, 9, 7), (3, 7, 9)), ((2, 9, 7), (7,)), ((3, 0), (0, 2))]
)
def test_matmul_follows_numpys_rules(left, right):
    a, b = normal(*left), normal(*right)
    assert_close(run(lambda g, a, b: g.matmul(a, b), a, b)[0], np.asarray(a.astype(float) @ b))


def test_a_weight_on_either_side_is_packed_once():
    x, weight = normal(2, 16, 16), normal(16, 16)
    y, operations = run(lambda g, x: g.matmul(weight[None], g.matmul(x, swapped(g, g.constant(weight)))), x)
    assert_close(y, weight.astype(float) @ x @ weight.T)
    assert operations == ["conv 1", "conv 1"]


def test_operands_that_do_not_fit_are_refused():
    x = normal(2, 6, 4)
    for body, message in (
        (lambda g, x: g.matmul(x, x), "do not fit a matrix product"),
        (lambda g, x: g.attention(x, x, swapped(g, x)), "do not fit each other"),
        (lambda g, x: g.attention(x, x, x, mask=normal(6, 5)), "broadcast"),
        (lambda g, x: g.attention(normal(3, 6, 4), x, x), "does not divide"),
        (lambda g, x: g.recurrent("gru", x, normal(1, 6, 5), normal(1, 6, 2)), r"must have shape \(1, 6, 4\)"),
    ):
        with pytest.raises(ShapeError, match=message):
            run(body, x)
    with pytest.raises(DTypeError, match="only float32"):
        run(lambda g, x: g.matmul(x, x), np.ones((2, 2), np.int32))


@pytest.mark.parametrize("kind", ["softmax", "layer_norm", "rms_norm"])
def test_a_row_that_outgrows_the_cache_is_normalised_too(kind):
    x = normal(2, LONGEST_ROW + 1) + 1
    y, _ = run(lambda g, x: getattr(g, kind)(x, [1], *[1e-5] * (kind != "softmax")), x)
    assert_close(y, dense.normalised(kind, x, 1))


def centred(g, x):
    return g.apply("subtract", x, g.reduce("mean", x, [1]))


def shifted_mean(g, squares):
    return g.apply("add", g.reduce("mean", squares, [1]), 1e-5)


def layer_norm_as_exported(g, x):
    d = centred(g, x)
    return g.apply("divide", d, g.apply("sqrt", shifted_mean(g, g.apply("power", d, 2.0))))


def layer_norm_centred_twice(g, x):
    return g.apply(
        "multiply", g.apply("power", shifted_mean(g, g.apply("power", centred(g, x), 2.0)), -0.5), centred(g, x)
    )


def layer_norm_by_variance(g, x):
    return g.apply("multiply", centred(g, x), g.inverse_root(g.moments(x, [1])[1], 1e-5))


def rms_norm(g, x):
    return g.apply("multiply", x, g.apply("divide", 1.0, g.apply("sqrt", shifted_mean(g, g.apply("multiply", x, x)))))


def softmax(g, x):
    powers = g.apply("exp", g.apply("subtract", x, g.reduce("max", x, [1])))
    return g.apply("divide", powers, g.reduce("sum", powers, [1]))


@pytest.mark.parametrize(
    "spelling", [layer_norm_as_exported, layer_norm_centred_twice, layer_norm_by_variance, rms_norm, softmax]
)
def test_a_spelled_norm_is_one_step_with_its_scale(spelling):
    x, scale = normal(2, 24, 20) + 1, normal(24, 1)
    kind = next(kind for kind in ("layer_norm", "rms_norm", "softmax") if spelling.__name__.startswith(kind))
    y, operations = run(lambda g, x: g.apply("multiply", spelling(g, x), scale), x)
    assert_close(y, dense.normalised(kind, x, 1) * scale)
    assert operations == [kind]


def test_a_mean_and_a_spread_over_other_axes_are_no_layer_norm():
    def body(g, x):
        d = g.apply("subtract", x, g.reduce("mean", x, [2]))
        return g.apply("divide", d, g.apply("sqrt", shifted_mean(g, g.apply("power", d, 2.0))))

    x = normal(2, 24, 20)
    assert_close(run(body, x)[0], dense.normalised("rms_norm", x - x.mean(2, keepdims=True), 1))


Q, K, V, BIAS = normal(2, 4, 18, 8), normal(2, 4, 21, 8), normal(2, 4, 21, 12), normal(2, 1, 18, 21)
SEEN = (BIAS > -1) & (np.arange(18) != 3)[:, None]


def scaled_on_both_sides(g, q, k, v, bias, seen):
    products = g.matmul(g.apply("multiply", q, 0.5), g.apply("divide", swapped(g, k), 2.0))
    return g.matmul(g.softmax(g.apply("add", bias, products), [-1]), v)


def transposed_weights(g, q, k, v, bias, seen):
    scores = g.apply("add", g.apply("multiply", g.matmul(q, swapped(g, k)), 0.25), bias)
    return swapped(g, g.matmul(swapped(g, v), swapped(g, g.softmax(scores, [-1]))))


def transposed_scores(g, q, k, v, bias, seen):
    scores = g.apply("add", g.apply("multiply", g.matmul(k, swapped(g, q)), 0.25), swapped(g, bias))
    return g.matmul(swapped(g, g.softmax(scores, [-2])), v)


def heads_in_the_batch(g, q, k, v, bias, seen):
    q, k, v = (g.reshape(each, (8, *each.shape[2:])) for each in (g.apply("multiply", q, 0.25), k, v))
    scores = g.apply("add", g.reshape(g.matmul(q, swapped(g, k)), (2, 4, 18, 21)), bias)
    return g.reshape(g.matmul(g.softmax(g.reshape(scores, (8, 18, 21)), [-1]), v), (2, 4, 18, 12))


def masked_and_guarded(g, q, k, v, bias, seen):
    scores = g.apply("add", g.apply("divide", g.matmul(q, swapped(g, k)), 4.0), bias)
    weights = g.softmax(g.apply("select", seen, scores, -np.inf), [-1])
    return g.matmul(g.apply("select", g.apply("isnan", weights), 0.0, weights), v)


@pytest.mark.parametrize(
    "spelling", [scaled_on_both_sides, transposed_weights, transposed_scores, heads_in_the_batch, masked_and_guarded]
)
def test_spelled_attention_is_one_step(spelling):
    seen = SEEN | (spelling is not masked_and_guarded)
    y, operations = run(spelling, Q, K, V, BIAS, SEEN)
    assert_close(y, np.nan_to_num(dense.attention(Q, K, V, lambda s: np.where(seen, s / 4 + BIAS, -np.inf))))
    assert operations == ["attention"]


def test_a_softmax_over_the_queries_or_with_another_reader_stays_apart():
    def body(g, q, k, v):
        over_queries, shown = (g.softmax(g.matmul(q, swapped(g, k)), [axis]) for axis in (-2, -1))
        return g.matmul(over_queries, v), g.matmul(shown, v), shown

    products = Q.astype(float) @ K.swapaxes(2, 3)
    *results, operations = run(body, Q, K, V)
    expected = dense.softmax(products, 2) @ V, dense.softmax(products) @ V, dense.softmax(products)
    for result, exact in zip(results, expected, strict=True):
        assert_close(result, exact)
    assert "attention" not in operations


@pytest.mark.parametrize(("queries", "causal"), [(18, None), (18, 3), (4, None), (4, -1), (1, 9)])
def test_grouped_heads_attend_under_a_mask_and_a_softcap(queries, causal):
    q, k, v, seen = Q[:, :, :queries], K[:, :2], V[:, :2], SEEN[:, :, :queries]

    def body(g, q, k, v, seen):
        return g.attention(q, k, v, mask=seen, causal=causal, softcap=2.0)

    def scores(products):
        return np.where(seen, 2 * np.tanh(products / 8**0.5 / 2), -np.inf)

    exact = dense.attention(q, k.repeat(2, 1), v.repeat(2, 1), scores, causal)
    assert_close(run(body, *map(np.ascontiguousarray, (q, k, v, seen)))[0], np.nan_to_num(exact))


def test_attention_needs_no_memory_for_its_scores():
    network = Network(lambda g, x: [g.attention(x, x, x)], [(1, 2, None, 8)])
    x = normal(1, 2, 600, 8)
    assert_close(network.run([x])[0], dense.attention(x, x, x, lambda products: products / 8**0.5))
    assert network.latest.executable.shared_bytes == 0


@pytest.mark.parametrize(("kind", "times"), [("lstm", 6), ("lstm", 0), ("gru", 6)])
def test_a_recurrent_layer_gives_its_outputs_and_final_states(kind, times):
    gates = GATES[kind] * 5
    w, r, input_bias, hidden_bias = normal(2, gates, 7) / 3, normal(2, gates, 5) / 3, normal(2, gates), normal(2, gates)
    x, h = normal(times, 3, 7), normal(2, 3, 5)
    options = {"direction": "bidirectional", "linear_before_reset": True}
    *results, _ = run(lambda g, x, h: g.recurrent(kind, x, w, r, input_bias, hidden_bias, h=h, **options), x, h)
    inputs, initial = np.einsum("tbi,dgi->tbdg", x.astype(float), w) + input_bias, [h, 0 * h][: len(results) - 1]
    exact = dense.recurrence(kind, "bidirectional", inputs, r, hidden_bias, initial, linear_before_reset=True)
    for result, expected in zip(results, exact, strict=True):
        assert_close(result, expected)


def test_threads_that_share_a_large_recurrent_weight_give_the_bits_of_one():
    w, r, x = normal(1, 1600, 3), normal(1, 1600, 400) / 20, normal(60, 1, 3)
    network, results = Network(lambda g, x: g.recurrent("lstm", x, w, r)[:1], [x.shape]), []
    for threads in (1, 2, 5):
        faltung.set_num_threads(threads)
        results += network.run([x])
    zeros = np.zeros((2, 1, 1, 400))
    assert_close(results[0], dense.recurrence("lstm", "forward", (x @ w[0].T)[:, :, None], r, [0], zeros)[0])
    assert all((each == results[0]).all() for each in results)


def test_a_recurrent_layer_takes_other_activations_a_clip_and_a_rounded_state():
    x, ones = np.float32([0.3, 0.2, 5]).reshape(3, 1, 1), np.ones((1, 2, 1), np.float32)
    options = {"activations": [Chain().then("abs")], "clip": 1.0, "quantize_hidden": True}
    r, bias = np.float32([[[0, 1], [0, 0]]]), np.float32([[-0.7, -0.201]])
    y, _, _ = run(lambda g, x: g.recurrent("rnn", x, ones, r, bias, **options), x)
    # The states after the first step are 0.4 and 0.099, which is 63.1 levels of 0.4 / 255.
    np.testing.assert_allclose(y[:, 0, 0], [[0.4, 0.099], [0.5 - 63 * 0.4 / 255, 0.001], [1, 1]], atol=1e-6)


@pytest.mark.parametrize("length", [-1, 3])
def test_a_sequence_length_out_of_range_is_an_error(length):
    def body(g, x, lengths):
        g.names = ("reader",)
        return g.recurrent("rnn", x, normal(1, 4, 4), normal(1, 4, 4), lengths=lengths)

    with pytest.raises(ShapeError, match="reader: a sequence length"):
        run(body, normal(2, 2, 4), np.int32([2, length]))
