import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import faltung
from support import definition
from support.accuracy import assert_close

LAYERS = {False: faltung.Conv, True: faltung.ConvTranspose}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def streamed(layer, x, cuts, axis=-1):
    stream = layer.stream()
    return [*map(stream.push, np.split(x, cuts, axis)), stream.flush()]


def random_layer(rng, transposed):
    """Integer weights that are all positive, so that every sample of a window changes its output."""
    taps, stride, dilation, groups = (int(rng.integers(1, top)) for top in (6, 6, 4, 3))
    names = ["causal", "valid", "full", *["same", "same_lower"] * (transposed or stride == 1)]
    padding = str(rng.choice(names)) if rng.random() < 0.5 else [tuple(rng.integers(0, 7, 2).tolist())]
    options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": padding}
    if transposed and padding not in ("causal", "same", "same_lower"):
        options["output_padding"] = int(rng.integers(max(stride, dilation)))
    weight = rng.integers(1, 9, (2, 2 // groups, taps))
    return LAYERS[transposed](weight, rng.integers(9, size=2), algorithm="generic", **options)


@pytest.mark.parametrize("transposed", [False, True])
def test_any_chunks_give_the_one_shot_result(transposed):
    rng = np.random.default_rng(0)
    for _ in range(300):
        layer, x = random_layer(rng, transposed), rng.integers(-99, 99, (2, 2, rng.integers(30, 50)))
        cuts = np.sort(rng.integers(0, x.shape[2] + 1, rng.integers(12)))
        np.testing.assert_array_equal(np.concatenate(streamed(layer, x, cuts), -1), layer(x), f"{layer} at {cuts}")


@pytest.mark.parametrize("transposed", [False, True])
def test_each_output_comes_with_the_sample_that_settles_it(transposed):
    """An output is final once it exists if the input ends now, and no later sample changes it or one before it."""
    rng = np.random.default_rng(1)
    for _ in range(60):
        layer, x = random_layer(rng, transposed), rng.integers(1, 9, (1, 2, 60))
        stream, whole = layer.stream(), layer(x)
        returned = stream.push(x[..., :29]).shape[2]
        for end in range(30, 36):
            returned += stream.push(x[..., end - 1 : end]).shape[2]
            changed = (layer(x + (np.arange(60) >= end)) != whole).any((0, 1))
            assert returned == min(changed.argmax(), layer(x[..., :end]).shape[2]), layer


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_video_streams_channels_last_with_a_fused_activation(transposed, kind):
    x, w, bias = normal(9, 6, 7, 4), normal(4, 4, 3, 3, 3, seed=1), normal(4, seed=2)
    options = {"padding": ("causal", "same", 1), "stride": (2, 1, 2)}
    stream = LAYERS[transposed](kind(w), kind(bias), layout="TYXC", activation="silu", **options).stream()
    parts = [*(stream.push(kind(chunk)) for chunk in np.split(x, [0, 1, 5, 5])), stream.flush()]
    assert {type(part) for part in parts} == {type(kind(x))}
    define = definition.conv_transpose if transposed else definition.conv
    exact = define(x.transpose(3, 0, 1, 2)[None].astype(float), w.astype(float), bias.astype(float), **options)
    assert_close(
        np.concatenate(list(map(np.asarray, parts))), definition.activate(exact[0], "silu").transpose(1, 2, 3, 0)
    )


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_outputs_of_channels_last_memory_are_channels_last(kind):
    x = normal(1, 20, 4).swapaxes(1, 2)
    layer = faltung.Conv(normal(5, 4, 3), padding="causal", algorithm="generic")
    stream = layer.stream()
    parts = [np.asarray(stream.push(kind(chunk))) for chunk in np.split(x, 2, 2)]
    assert all(part.swapaxes(1, 2).flags.c_contiguous for part in parts)
    np.testing.assert_array_equal(np.concatenate(parts, 2), layer(x))


def test_the_caller_may_reuse_a_chunks_memory():
    stream, chunk = faltung.Conv([[[1, 1]]]).stream(), np.array([[1, 2]])
    stream.push(chunk)
    chunk[:] = 10
    assert stream.push(chunk).tolist() == [[12, 20]]


def test_flush_starts_a_new_input_and_streams_are_independent():
    layer = faltung.Conv([[[1, 10]]], padding=1)
    stream, other = layer.stream(), layer.stream()
    other.push([[7]])
    for batch in (1, 2):
        assert stream.push([[[1, 2]]] * batch).tolist() == [[[10, 21]]] * batch
        assert stream.flush().tolist() == [[[2]]] * batch
        assert stream.flush().shape == (batch, 1, 0)


def test_an_input_shorter_than_the_window_has_no_outputs():
    parts = streamed(faltung.Conv(normal(3, 2, 5), dtype="float64"), normal(1, 2, 4), [0, 2])
    assert {(part.shape, part.dtype.name) for part in parts} == {((1, 3, 0), "float64")}


@pytest.mark.parametrize("transposed", [False, True])
def test_memory_does_not_grow(transposed):
    stream = LAYERS[transposed](normal(8, 8, 7), stride=3, padding="causal", algorithm="generic").stream()
    chunk = normal(1, 8, 50)
    for _ in range(9):
        stream.push(chunk)
    tracemalloc.start()
    for _ in range(300):
        stream.push(chunk)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 20 * chunk.nbytes


def test_a_huge_chunk_is_not_kept_alive():
    layer, chunk = faltung.Conv(normal(1, 1, 3), algorithm="generic"), normal(1, 1, 200_000)
    layer.stream().push(chunk)
    stream = layer.stream()
    tracemalloc.start()
    stream.push(chunk)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < chunk.nbytes / 10


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"padding": 1, "padding_mode": "circular"}, "need the last samples"),
        ({"padding": "causal", "padding_mode": "reflect"}, "pads time with zeros"),
        ({"padding": "same", "stride": 2}, "total length"),
        ({"padding": "same_lower", "stride": 2}, "total length"),
    ],
)
def test_what_cannot_stream_is_refused_with_the_reason(options, reason):
    with pytest.raises(faltung.UnsupportedError, match=reason):
        faltung.Conv(normal(1, 1, 3), **options).stream()


def test_other_axes_may_have_any_padding_mode():
    layer = faltung.Conv(normal(2, 2, 3, 3), padding=(0, 1), padding_mode="circular", algorithm="generic")
    x = normal(1, 2, 9, 5)
    np.testing.assert_array_equal(np.concatenate(streamed(layer, x, [1, 4], 2), 2), layer(x))


@pytest.mark.parametrize(
    ("chunk", "error", "message"),
    [
        (np.ones((2, 1, 3), int), faltung.ShapeError, "only axis 2 may differ"),
        (np.ones((1, 2, 0), int), faltung.ShapeError, "2 channels"),
        (np.ones((1, 1, 3), np.float32), faltung.DTypeError, "began with an array of int64"),
        (torch.ones((1, 1, 3), dtype=torch.int64), faltung.DTypeError, "chunk is a tensor"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused_and_leaves_the_stream_intact(chunk, error, message):
    stream = faltung.Conv([[[1, 1]]]).stream()
    stream.push([[[1, 2]]])
    with pytest.raises(error, match=message):
        stream.push(chunk)
    assert stream.push([[[3]]]).tolist() == [[[5]]]


@pytest.mark.parametrize("transposed", [False, True])
def test_chunks_that_require_a_gradient_get_the_one_shot_gradient(transposed):
    layer = LAYERS[transposed](torch.from_numpy(normal(2, 2, 4)), stride=2, padding=2, algorithm="generic")
    x = torch.from_numpy(normal(1, 2, 17)).requires_grad_()
    stream = layer.stream()
    y = torch.cat([*map(stream.push, x.split(5, 2)), stream.flush()], 2)
    gradients = [torch.autograd.grad(result.square().sum(), x)[0].numpy() for result in (y, layer(x))]
    assert_close(*gradients)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_runs_of_equal_chunks_give_the_one_shot_result(transposed, kind):
    rng = np.random.default_rng(2)
    for _ in range(100):
        lengths = np.repeat(rng.choice([0, 1, 2, 6, 12, 20], 4), rng.integers(1, 6, 4))
        layer, x = random_layer(rng, transposed), rng.integers(-99, 99, (1, 2, lengths.sum() + 30))
        stream = layer.stream()
        parts = [*(stream.push(kind(chunk)) for chunk in np.split(x, lengths.cumsum(), 2)), stream.flush()]
        np.testing.assert_array_equal(np.concatenate(list(map(np.asarray, parts)), 2), layer(x), f"{layer}, {lengths}")


def test_equal_chunks_may_leave_inference_mode_and_start_to_require_a_gradient():
    stream, chunk = faltung.Conv([[[1.0, 10.0]]]).stream(), torch.tensor([[1.0, 2.0]], dtype=torch.float64)
    with torch.inference_mode():
        for _ in range(4):
            stream.push(chunk)
    for _ in range(3):
        assert stream.push(chunk).tolist() == [[12, 21]]
    stream.push(chunk.requires_grad_()).sum().backward()
    assert chunk.grad.tolist() == [[11, 10]]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))])
def test_a_copy_goes_on_independently(clone):
    stream = faltung.Conv([[[1, 10]]], padding=1).stream()
    for _ in range(4):
        stream.push(np.array([[1, 2]]))
    other = clone(stream)
    assert stream.push(np.array([[3, 4]])).tolist() == [[32, 43]]
    assert other.push(np.array([[5, 6]])).tolist() == [[52, 65]]
    assert (stream.flush().item(), other.flush().item()) == (4, 6)
