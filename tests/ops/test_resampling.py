"""Adaptive pools and linear resizing, with PyTorch as the oracle."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import faltung
from support.accuracy import assert_close
from support.guarded import VIEWS, Guarded, view_strides

MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


@st.composite
def resizings(draw):
    """An input between guard pages, and the sizes of a result."""
    rank, rng = draw(st.sampled_from([1, 2, 2, 3])), np.random.default_rng(draw(st.integers(0, 99)))
    sizes, counts = (tuple(draw(st.integers(1, 48 // rank)) for _ in range(rank)) for _ in range(2))
    x = rng.standard_normal((2, draw(st.sampled_from([1, 3, 19])), *sizes))
    guarded = Guarded(x, view_strides(x.shape, draw(st.sampled_from(list(VIEWS))), rng), at_end=draw(st.booleans()))
    return guarded.array, counts


def by_pytorch(function, x):
    """Its result, a gradient for that, and the input's gradient."""
    tensor = torch.tensor(x.copy(), requires_grad=True)
    y = function(tensor)
    grad = np.random.default_rng(1).standard_normal(y.shape)
    return y.detach().numpy(), grad, torch.autograd.grad(y, tensor, torch.from_numpy(grad))[0].numpy()


@settings(max_examples=12)
@given(resizings())
def test_adaptive_pools_and_their_gradients_match_pytorch(resizing):
    x, counts = resizing
    average, maximum = (getattr(F, f"adaptive_{kind}_pool{len(counts)}d") for kind in ("avg", "max"))
    y, grad, grad_x = by_pytorch(lambda t: average(t, counts), x)
    assert_close(faltung.adaptive_avg_pool(x, counts), y)
    assert_close(faltung.adaptive_avg_pool_grad(grad, x.shape), grad_x)
    y, grad, grad_x = by_pytorch(lambda t: maximum(t, counts), x)
    values, indices = faltung.adaptive_max_pool(x, counts, return_indices=True)
    np.testing.assert_array_equal(values, y)
    np.testing.assert_array_equal(indices, maximum(torch.tensor(x.copy()), counts, True)[1])
    assert_close(faltung.adaptive_max_pool_grad(grad, x), grad_x)


@settings(max_examples=12)
@given(resizings(), st.booleans())
def test_linear_resizing_and_its_gradient_match_pytorch(resizing, corners):
    x, counts = resizing
    y, grad, grad_x = by_pytorch(lambda t: F.interpolate(t, counts, mode=MODES[x.ndim], align_corners=corners), x)
    assert_close(faltung.upsample_linear(x, counts, align_corners=corners), y)
    assert_close(faltung.upsample_linear_grad(grad, x.shape, align_corners=corners), grad_x)


@pytest.mark.parametrize("scale", [2, 1.7, 0.6])
def test_a_scale_sets_the_coordinates_as_in_pytorch(scale):
    x = np.random.default_rng(0).standard_normal((1, 16, 9, 13))
    y, grad, grad_x = by_pytorch(lambda t: F.interpolate(t, scale_factor=scale, mode="bilinear"), x)
    last = np.moveaxis(x, 1, -1).astype(np.float32, order="C")
    assert_close(faltung.upsample_linear(last, scale=scale, layout="NHWC"), np.moveaxis(y, 1, -1))
    assert_close(faltung.upsample_linear_grad(grad, x.shape, scale=scale), grad_x)


def test_a_sample_without_weight_spreads_no_nan():
    y = faltung.upsample_linear([[[1.0, np.nan, 3.0]]], 5, align_corners=True)
    np.testing.assert_array_equal(y, [[[1, np.nan, np.nan, np.nan, 3]]])


def test_integers_are_not_interpolated():
    with pytest.raises(faltung.DTypeError, match="uint8"):
        faltung.upsample_linear(np.zeros((1, 1, 4), np.uint8), 8)


@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool", "upsample_linear"])
def test_tensors_get_first_and_second_derivatives(name):
    x = torch.randn(1, 2, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def function(x):
        return getattr(faltung, name)(x, (3, 6)).square()

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
