from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

import faltung
from faltung.core.chain import ACTIVATIONS

each = pytest.mark.parametrize


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_() for shape in shapes]


def assert_differentiable(function, *shapes):
    inputs = leaves(*shapes)
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


@each(
    "function, shapes",
    [
        (partial(faltung.conv, stride=2, padding=[(2, 1)], groups=2), [(2, 4, 7), (6, 2, 3), (6,)]),
        (partial(faltung.conv, padding=2, padding_mode="reflect", dilation=2), [(2, 7), (3, 2, 3), ()]),
        (partial(faltung.conv, padding="same", layout="HWC", weight_layout="HWIO"), [(4, 5, 2), (2, 2, 2, 3), (3,)]),
        (partial(faltung.conv_transpose, stride=2, padding=1, output_padding=1), [(2, 2, 4), (2, 3, 3), (3,)]),
        (partial(faltung.conv_grad_input, input_shape=[2, 2, 6]), [(2, 3, 4), (3, 2, 3)]),
        (partial(faltung.conv_grad_weight, weight_shape=(3, 2, 3)), [(2, 3, 4), (2, 2, 6)]),
        (partial(faltung.conv_transpose_grad_input, input_shape=(2, 3, 4)), [(2, 2, 6), (3, 2, 3)]),
        (partial(faltung.conv_transpose_grad_weight, weight_shape=(3, 2, 3)), [(2, 2, 6), (2, 3, 4)]),
    ],
)
def test_convolutions_have_first_and_second_derivatives(function, shapes):
    assert_differentiable(function, *shapes)


@each("activation", [*ACTIVATIONS, ("leaky_relu", -0.3)])
def test_fused_results_have_derivatives_and_the_values_of_the_kernels(activation):
    def fused(x, w, bias, residual):
        return faltung.conv(x, w, bias, residual=residual, activation=activation)

    inputs = leaves((2, 2, 6), (3, 2, 3), (3,), (2, 3, 4))
    assert gradcheck(fused, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(fused, inputs, fast_mode=True)
    assert_close(fused(*inputs), fused(*(tensor.detach() for tensor in inputs)))


@each(
    "function, shapes",
    [
        (partial(faltung.max_pool, kernel=3, stride=2, padding=1), [(2, 2, 7)]),
        (partial(faltung.max_pool, kernel=(2, 2), layout="HWC"), [(4, 5, 2)]),
        (partial(faltung.max_pool, kernel=5, stride=1, padding=2), [(2, 2, 4, 6)]),
        (partial(faltung.max_pool, kernel=(4, 7), stride=1, layout="HWC"), [(5, 9, 2)]),
        (lambda x: faltung.max_pool(x, 2, return_indices=True)[0], [(2, 2, 7)]),
        (partial(faltung.max_pool_grad, kernel=2), [(2, 2, 3), (2, 2, 7)]),
        (partial(faltung.avg_pool, kernel=(3, 2), padding=1, count_include_pad=False), [(2, 5, 4)]),
        (partial(faltung.avg_pool_grad, input_shape=(2, 2, 7), kernel=2), [(2, 2, 3)]),
        (partial(faltung.upsample_nearest, size=(7, 4)), [(2, 3, 2)]),
        (partial(faltung.upsample_nearest_grad, input_shape=(1, 3, 2), layout="NLC"), [(1, 7, 2)]),
        (partial(faltung.im2col, kernel=2, padding=1), [(1, 2, 3, 4)]),
        (partial(faltung.col2im, output_size=(3, 4), kernel=2), [(8, 6)]),
    ],
)
def test_window_operations_have_first_and_second_derivatives(function, shapes):
    assert_differentiable(function, *shapes)


def test_third_derivative_matches_pytorch():
    def third(conv):
        x, w = leaves((2, 2, 6), (3, 2, 3))
        value = conv(x, w)
        for variable in (x, w, x):
            (value,) = torch.autograd.grad(value.sin().sum(), variable, create_graph=True)
        return value

    assert_close(third(faltung.conv), third(functional.conv1d))


def test_a_layer_keeps_its_weights_constant_and_passes_the_gradient_on():
    x, w = leaves((2, 2, 6), (3, 2, 3))
    layer = faltung.Conv(w, activation="tanh")
    assert gradcheck(layer, [x], fast_mode=True)
    layer(x).sum().backward()
    assert w.grad is None


def test_a_numpy_input_does_not_detach_the_weight():
    x, w = leaves((2, 2, 6), (3, 2, 3))
    array = x.detach().numpy().copy()
    y = faltung.conv(array, w, 0.5)
    array[...] = np.nan
    assert_close(torch.autograd.grad(y.sum(), w), torch.autograd.grad(functional.conv1d(x, w).sum(), w))


def test_options_that_change_before_the_backward_pass_do_not_count():
    x, w = leaves((2, 2, 6), (3, 2, 3))
    padding = [[2, 0]]
    y = faltung.conv(x, w, padding=padding)
    padding[0].reverse()
    exact = functional.conv1d(functional.pad(x, (2, 0)), w)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(exact.sum(), x))


def test_a_gradient_of_zeros_without_memory_is_read_as_zeros():
    x, w = leaves((2, 2, 6), (3, 2, 3))
    faltung.conv(x, w).sum().backward()
    (gradient,) = torch.autograd.grad(faltung.conv(x, w).sgn().sum(), x)
    assert not gradient.any()


def test_a_tangent_is_not_dropped_where_no_gradient_is_needed():
    x, w, tangent = (tensor.detach() for tensor in leaves((2, 2, 6), (3, 2, 3), (2, 2, 6)))
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(faltung.conv(forward_ad.make_dual(x, tangent), w)).tangent
    assert_close(result, functional.conv1d(tangent, w))


def test_out_is_refused_where_a_gradient_is_needed():
    x, w = leaves((2, 2, 6), (3, 2, 3))
    with pytest.raises(faltung.DTypeError, match="out="):
        faltung.conv(x, w, out=torch.empty(2, 3, 4, dtype=torch.float64))


def test_writing_to_a_saved_input_is_noticed():
    x, w = leaves((2, 2, 6), (3, 2, 3))
    hidden = x.clone()
    y = faltung.conv(hidden, w)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each("memory_format", [torch.contiguous_format, torch.channels_last])
def test_overlapping_pools_keep_their_indices(memory_format):
    x = leaves((2, 3, 6, 7))[0].detach().round().contiguous(memory_format=memory_format).requires_grad_()
    pool, exact = partial(faltung.max_pool, kernel=5, stride=1, padding=2), functional.max_pool2d(x, 5, 1, 2)
    weights, y = torch.rand_like(exact), pool(x)
    assert [each.dtype for each in y.grad_fn.saved_tensors] == [x.dtype, torch.int64]
    (gradient,) = torch.autograd.grad(y, x, weights)
    assert_close((y, gradient), (exact, *torch.autograd.grad(exact, x, weights)), check_stride=True)
    by_item = torch.vmap(torch.func.grad(lambda x, weights: (pool(x[None])[0] * weights).sum()))
    assert_close(by_item(x, weights), gradient)


def test_vmap_takes_pooling():
    (x,) = leaves((3, 2, 2, 7))
    pool = partial(faltung.max_pool, kernel=2, return_indices=True)
    exact = [part.unflatten(0, (3, 2)) for part in functional.max_pool1d(x.flatten(0, 1), 2, return_indices=True)]
    assert_close(torch.vmap(pool)(x), exact)
