"""The window functions' interface, with PyTorch as the oracle."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import faltung
from support.accuracy import assert_close

RESNET = {"stride": 2, "padding": 1}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def with_gradient(function, x):
    """PyTorch's result, a gradient for it, and the input's gradient."""
    tensor = torch.from_numpy(x).requires_grad_()
    y = function(tensor)
    grad = normal(*y.shape, seed=1)
    y.backward(torch.from_numpy(grad))
    return y.detach().numpy(), grad, tensor.grad.numpy()


@st.composite
def windows(draw, ranks=(1, 2, 3), dilations=(1, 1, 2)):
    """An input, and options that PyTorch takes."""
    axes = []
    for _ in range(draw(st.sampled_from(ranks))):
        taps, dilation = draw(st.integers(1, 4)), draw(st.sampled_from(dilations))
        size = dilation * (taps - 1) + draw(st.integers(1, 14))
        axes.append((size, taps, draw(st.integers(1, 3)), draw(st.integers(0, taps // 2)), dilation))
    sizes, kernel, *rest = zip(*axes, strict=True)
    x = normal(2, draw(st.sampled_from([1, 3, 9])), *sizes)
    options = dict(zip(("stride", "padding", "dilation"), rest, strict=True))
    return channels_last(x) if draw(st.booleans()) else x, kernel, options


@given(windows(), st.booleans())
def test_max_pool_its_indices_and_its_gradient_match_pytorch(window, ceil_mode):
    x, kernel, options = window
    x = np.where(x > 2, np.nan, np.where(x < 0.3, -np.inf, x.round()))
    options, pool = options | {"ceil_mode": ceil_mode}, getattr(F, f"max_pool{len(kernel)}d")
    plain = np.ascontiguousarray(x)
    y, grad, grad_x = with_gradient(lambda t: pool(t, kernel, return_indices=True, **options)[0], plain)
    values, indices = faltung.max_pool(x, kernel, return_indices=True, **options)
    np.testing.assert_array_equal(values, y)
    np.testing.assert_array_equal(indices, pool(torch.from_numpy(plain), kernel, return_indices=True, **options)[1])
    assert indices.dtype == np.int64
    assert_close(faltung.max_pool_grad(grad, x, kernel, **options), grad_x)


@given(windows(dilations=[1]), st.booleans(), st.booleans())
def test_avg_pool_and_its_gradient_match_pytorch(window, ceil_mode, count_include_pad):
    x, kernel, options = window
    options = options | {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    del options["dilation"]
    y, grad, grad_x = with_gradient(lambda t: getattr(F, f"avg_pool{len(kernel)}d")(t, kernel, **options), x)
    assert_close(faltung.avg_pool(x, kernel, **options), y)
    assert_close(faltung.avg_pool_grad(grad, x.shape, kernel, **options), grad_x)


@given(windows(), st.sampled_from([0.5, 1.5, 2, 3, 4]))
def test_upsampling_and_its_gradient_match_pytorch_where_its_rounding_is_exact(window, scale):
    x = window[0]
    assume(scale >= 2 or all(size % 2 == 0 for size in x.shape[2:]))
    y, grad, grad_x = with_gradient(lambda t: F.interpolate(t, scale_factor=scale), x)
    np.testing.assert_array_equal(faltung.upsample_nearest(x, scale=scale), y)
    assert_close(faltung.upsample_nearest_grad(grad, x.shape), grad_x)


@given(windows(ranks=[2]))
def test_patches_match_pytorch(window):
    x, kernel, options = window
    y, grad, grad_x = with_gradient(lambda t: F.unfold(t, kernel, **options), x)
    np.testing.assert_array_equal(faltung.im2col(x, kernel, **options), y)
    assert_close(faltung.col2im(grad, x.shape[2:], kernel, **options), grad_x)


def test_ceil_mode_takes_one_window_that_overhangs_as_pytorch_does():
    x = normal(1, 1, 2, 2)
    expected = F.max_pool2d(torch.from_numpy(x), 3, 2, ceil_mode=True)
    np.testing.assert_array_equal(faltung.max_pool(x, 3, stride=2, ceil_mode=True), expected)


def test_integer_averages_round_toward_zero():
    assert faltung.avg_pool(np.int8([[[-3, -4, 3, 4, -1, 0]]]), 2).tolist() == [[[-3, 3, 0]]]


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("same", [3, 5, 6]), ("same_lower", [2, 4, 6]), ("causal", [1, 3, 5]), ("full", [1, 3, 5, 6]), ("valid", [3, 5])],
)
def test_named_padding(padding, expected):
    assert faltung.max_pool([[[1, 2, 3, 4, 5, 6]]], 3, stride=2, padding=padding).tolist() == [[expected]]


def test_the_rank_comes_from_the_layout_then_a_per_axis_argument_then_the_array():
    x = normal(4, 6, 8)
    assert faltung.max_pool(x, 2).shape == (4, 6, 4)
    assert faltung.max_pool(x, 2, stride=(2, 2)).shape == (4, 3, 4)
    assert faltung.max_pool(x, 2, layout="HWC").shape == (2, 3, 8)
    assert faltung.upsample_nearest(x, scale=(1, 2)).shape == (4, 6, 16)
    assert faltung.col2im(faltung.im2col(x, (2, 2)), (6, 8), 2).shape == x.shape


def test_a_layout_applies_to_every_array_and_shape():
    def last(array):
        return np.moveaxis(array, 1, -1)

    x, y, nhwc = normal(2, 5, 7, 8), normal(2, 5, 4, 4), RESNET | {"layout": "NHWC"}
    columns, shape = faltung.im2col(x, 3, **RESNET), last(x).shape
    pairs = [
        *zip(
            faltung.max_pool(last(x), 3, return_indices=True, **nhwc),
            faltung.max_pool(x, 3, return_indices=True, **RESNET),
            strict=True,
        ),
        (faltung.max_pool_grad(last(y), last(x), 3, **nhwc), faltung.max_pool_grad(y, x, 3, **RESNET)),
        (faltung.avg_pool_grad(last(y), shape, 3, **nhwc), faltung.avg_pool_grad(y, x.shape, 3, **RESNET)),
        (faltung.upsample_nearest_grad(last(y), shape, layout="NHWC"), faltung.upsample_nearest_grad(y, x.shape)),
        (faltung.im2col(last(x), 3, **nhwc), columns),
        (faltung.col2im(last(columns), (7, 8), 3, **nhwc), faltung.col2im(columns, (7, 8), 3, **RESNET)),
    ]
    for result, expected in pairs:
        assert_close(result, last(expected))


def test_results_keep_channels_last_memory():
    x = channels_last(normal(2, 5, 6, 8))
    columns = faltung.im2col(x, 3)
    results = *faltung.max_pool(x, 2, return_indices=True), columns, faltung.col2im(columns, (6, 8), 3)
    assert all(np.moveaxis(result, 1, -1).flags.c_contiguous for result in results)


def test_out_takes_the_values_even_where_it_overlaps_the_input():
    x = np.arange(8.0).reshape(1, 1, 8)
    out = x[..., 4:]
    values, indices = faltung.max_pool(x, 2, return_indices=True, out=out)
    assert values is out
    assert out.tolist() == indices.tolist() == [[[1, 3, 5, 7]]]


def test_tensors_masks_broadcasts_and_empty_batches():
    assert torch.equal(
        faltung.max_pool(torch.tensor([[[True, False, False, False]]]), 2), torch.tensor([[[True, False]]])
    )
    assert (faltung.avg_pool(np.broadcast_to(np.float32(3), (2, 9, 40)), 2) == 3).all()
    assert faltung.im2col(normal(0, 2, 5), 2).shape == (0, 4, 4)
    assert faltung.max_pool_grad(normal(0, 2, 2), normal(0, 2, 5), 2).shape == (0, 2, 5)


def test_the_gradient_of_a_maximum_promotes_its_operands():
    result = faltung.max_pool_grad(np.float32([[[0.5]]]), np.uint8([[[1, 200]]]), 2)
    assert (result.dtype, result.tolist()) == (np.float32, [[[0, 0.5]]])


X = np.ones((1, 2, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: faltung.max_pool(X, 5), "spans 5 samples"),
        (lambda: faltung.max_pool(X, 2, padding=2), "window 0 lies wholly in padding"),
        (lambda: faltung.avg_pool(X, 2, padding=[(0, 2)]), "window 2 lies wholly in padding"),
        (lambda: faltung.max_pool(X, 2, stride=1, dilation=6, padding=3), "window 1 lies wholly in padding"),
        (lambda: faltung.max_pool(X, 0), "kernel is 0"),
        (lambda: faltung.max_pool(X, (2,), stride=(1, 1)), "stride is"),
        (lambda: faltung.max_pool(X, 2, ceil_mode="yes"), "ceil_mode is"),
        (lambda: faltung.max_pool(X[0], 2), "0 spatial axes"),
        (lambda: faltung.max_pool(X[:, :0], 2), "only the batch may be empty"),
        (lambda: faltung.max_pool(X, 2, out=X.copy()), "out has shape"),
        (lambda: faltung.max_pool_grad(X, X, 2), "grad_output has shape"),
        (lambda: faltung.upsample_nearest(X), "exactly one"),
        (lambda: faltung.upsample_nearest(X, 8, scale=2), "exactly one"),
        (lambda: faltung.upsample_nearest(X, scale=0.1), "times scale 0.1"),
        (lambda: faltung.upsample_nearest(X, scale=np.nan), "positive number"),
        (lambda: faltung.upsample_nearest_grad(X, (1, 3, 2)), "grad_output has shape"),
        (lambda: faltung.upsample_nearest_grad(X, (1, 2, 2, 2)), "as many axes"),
        (lambda: faltung.col2im(X, 6, 3), "multiple of 3 rows"),
        (lambda: faltung.col2im(X, 6, 2), "and 5 positions"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(faltung.ShapeError, match=message):
        call()


def test_bool_cannot_be_summed():
    with pytest.raises(faltung.DTypeError, match="bool"):
        faltung.avg_pool(X > 0, 2)
