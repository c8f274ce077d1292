"""Pooling, resampling and patches against their definitions. Run with the plug-in `relay`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import faltung
from support.windows import FUNCTIONS, WindowCase, random_window_case

each = pytest.mark.parametrize


def small(function, **fields):
    options = {"kernel": (2, 3), "stride": (1, 2), "padding": 1, "dilation": (2, 1)}
    if "pool" in function:
        options["ceil_mode"] = True
    return WindowCase(function, (2, 3, 5, 6), {"size": (3, 15)} if "upsample" in function else options, **fields)


@each("dtype", ["float16", "bfloat16", "float32", "float64", "uint8", "uint32", "int64"])
@each("function", FUNCTIONS)
def test_each_kernel_and_type(function, dtype):
    small(function, dtype=dtype, view="channels_last").check()


@each("function", FUNCTIONS)
def test_scattered_operands_and_results(function):
    small(function, view="scattered", out="reversed").check()


@each("function", ["max_pool", "max_pool_grad"])
def test_ties_nan_and_infinities(function):
    small(function, ties=True).check()


@each("dtype", ["float32", "int8", "uint64"])
@each("function", ["avg_pool", "avg_pool_grad"])
def test_an_average_that_leaves_out_the_padding(function, dtype):
    case = small(function, dtype=dtype, view="channels_last")
    replace(case, options=case.options | {"count_include_pad": False}).check()


@each("dtype", [np.float16, np.uint8])
def test_an_average_accumulates_wide(dtype):
    assert faltung.avg_pool(np.full((1, 1, 19, 19), 200, dtype), 19).item() == 200


def test_passes_that_add_nothing_take_bool():
    x = np.array([[[False, True, False, False]]])
    assert faltung.max_pool(x, 2).tolist() == [[[True, False]]]
    assert faltung.upsample_nearest(x, 2).tolist() == [[[False, False]]]
    assert faltung.im2col(x, 2, stride=2).tolist() == [[[False, False], [True, False]]]


@each("function", FUNCTIONS)
def test_an_empty_batch(function):
    case = small(function)
    inputs, expected = case.inputs_and_results()
    results = replace(case, x=(0, *case.x[1:])).call([array[:0] for array in inputs])
    assert results[0].shape == expected[0][:0].shape


@pytest.mark.slow
@each("seed", range(10))
@each("function", FUNCTIONS)
def test_random_geometry_types_and_strides(function, seed):
    random_window_case(function, seed).check()


@each("sizes,counts", [((7, 9), (3, 4)), ((3, 8), (7, 2)), ((1, 5), (4, 1)), ((6,), (6,))])
@each("kind", ["avg", "max", "linear", "corners"])
def test_adaptive_pools_and_linear_resizing_with_their_gradients(kind, sizes, counts):
    x = torch.randn(2, 3, *sizes, dtype=torch.float64, requires_grad=True)
    if kind in ("avg", "max"):
        name = f"adaptive_{kind}_pool"
        ours, theirs = getattr(faltung, name)(x, counts), getattr(F, f"{name}{len(sizes)}d")(x, counts)
    else:
        ours = faltung.upsample_linear(x, counts, align_corners=kind == "corners")
        theirs = F.interpolate(x, counts, mode="bi" * (len(sizes) - 1) + "linear", align_corners=kind == "corners")
    gradient = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, gradient) for y in (ours, theirs)))


@each("scale", [0.37, 1.7, 3.0])
def test_linear_resizing_by_a_scale(scale):
    x = torch.randn(1, 2, 11, dtype=torch.float64, requires_grad=True)
    ours, theirs = faltung.upsample_linear(x, scale=scale), F.interpolate(x, scale_factor=scale, mode="linear")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
