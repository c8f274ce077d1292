"""Bad arguments are refused before anything is written, in words that say what to change."""

import numpy as np
import pytest
import torch

import faltung
from faltung import DTypeError, FaltungError, ShapeError, UnsupportedError

X, W = np.ones((2, 4, 8, 9), np.float32), np.ones((6, 4, 3, 3), np.float32)
Y = np.ones((2, 6, 6, 7), np.float32)
INTEGERS = {"x": X.astype(np.int32), "weight": W.astype(np.int32), "out": None}

SHAPE_ERRORS = [
    ({"weight": W[0, 0]}, "1 to 6 spatial"),
    ({"weight": np.ones((1,) * 9)}, "1 to 6 spatial"),
    ({"x": X[0, 0]}, "x has 2 axes"),
    ({"x": X[None]}, "x has 5 axes"),
    ({"x": X[:, :3]}, "x has 3 channels.*expects 4"),
    ({"x": np.moveaxis(X, 1, -1)}, 'pass layout="NHWC"'),
    ({"x": X[:, :, :0], "padding": 2}, "only the batch may be empty"),
    ({"weight": W[:0]}, "only the batch may be empty"),
    ({"x": X[:, :, :2]}, "axis 0 the window spans 3 samples"),
    ({"dilation": (1, 5)}, "axis 1 the window spans 11 samples"),
    ({"groups": 4}, "6 output channels.*groups=4"),
    ({"groups": 0}, "groups is 0"),
    ({"groups": 1.0}, "groups is 1.0"),
    ({"stride": 0}, "stride is 0"),
    ({"stride": 1.5}, "stride is 1.5"),
    ({"stride": (1.0, 1.0)}, "stride is 1.0"),
    ({"stride": None}, "stride is None"),
    ({"stride": {1: 1}}, "stride is"),
    ({"stride": (1, 1, 1)}, "each of 2 spatial axes"),
    ({"stride": 2**70}, r"at most 2\*\*48"),
    ({"dilation": -1}, "dilation is -1"),
    ({"padding": -1}, "padding is -1"),
    ({"padding": [(0, -1), 0]}, "padding is -1"),
    ({"padding": [(1, 2, 3), 0]}, "before, after"),
    ({"padding": "SAME"}, "one of 'valid', 'same'"),
    ({"x": X[:, :, 0], "weight": W[:, :, 0], "padding": (1, 2)}, r"\[\(before, after\)"),
    ({"padding": 2**40, "out": None}, "no memory can hold"),
    ({"padding_mode": "edge"}, "one of 'zeros'"),
    ({"padding": 8, "padding_mode": "reflect", "out": None}, "at most 7"),
    ({"padding": 9, "padding_mode": "circular", "out": None}, "at most 8"),
    ({"bias": np.ones(5)}, r"bias has shape \(5,\).*\(6,\)"),
    ({"bias": np.ones((6, 1, 1))}, "bias has shape"),
    ({"residual": Y[0]}, "residual has shape"),
    ({"activation": "swish"}, "one of 'relu'"),
    ({"activation": np.tanh}, "one of 'relu'"),
    ({"activation": ("elu", 1)}, "takes a parameter"),
    ({"activation": ("leaky_relu", np.nan)}, "finite"),
    ({"layout": "NHW"}, "layout is 'NHW'"),
    ({"layout": "nchw"}, "capital"),
    ({"layout": "NCHH"}, "distinct"),
    ({"layout": "CHW"}, "x has 4 axes"),
    ({"weight_layout": "NCHW"}, "weight_layout is 'NCHW'"),
    ({"algorithm": "fastest"}, "one of 'auto', 'exact'"),
    ({"out": Y[0].copy()}, "out has shape"),
    ({"out": np.broadcast_to(Y, Y.shape)}, "read-only"),
    ({"out": np.lib.stride_tricks.as_strided(Y.copy(), strides=(4, 4, 4, 4))}, "share memory"),
]
DTYPE_ERRORS = [
    ({"x": X.astype(complex)}, "x has type complex128"),
    ({"weight": W.astype(object)}, "weight has type object"),
    ({"x": X.astype(np.longdouble)}, "x has type float128"),
    ({"x": X.astype("m8[s]")}, "x has type timedelta"),
    ({"x": None}, "x has type object"),
    ({"x": [[1, 2], [3]]}, "not an array of numbers"),
    ({"bias": "one"}, "bias has type"),
    ({"x": np.ma.array(X)}, "masked"),
    ({"x": torch.ones(X.shape).to_sparse()}, "sparse"),
    ({"x": torch.ones(X.shape, device="meta")}, "meta"),
    ({"x": torch.ones(X.shape, dtype=torch.complex64)}, "complex64"),
    ({"dtype": "complex64"}, "dtype has type complex64"),
    ({"dtype": "fast"}, "dtype has type"),
    ({"dtype": np.int32}, "pass a float dtype"),
    ({"x": X > 0, "weight": W > 0}, "bool"),
    (INTEGERS | {"x": X.astype(np.uint64)}, "uint64 and a signed"),
    (INTEGERS | {"bias": 0.5}, "bias has type float64"),
    (INTEGERS | {"residual": Y}, "residual has type float32"),
    (INTEGERS | {"activation": "gelu"}, "only relu and relu6"),
    ({"out": Y.astype(float)}, "out has type float64"),
    ({"out": Y.tolist()}, "cannot be written"),
]


def test_errors_share_a_base_and_are_the_builtin_ones_too():
    assert all(issubclass(error, FaltungError) for error in (ShapeError, DTypeError, UnsupportedError))
    assert issubclass(ShapeError, ValueError)
    assert issubclass(DTypeError, TypeError)


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        pytest.param(e, *row, id=row[1])
        for e, rows in ((ShapeError, SHAPE_ERRORS), (DTypeError, DTYPE_ERRORS))
        for row in rows
    ],
)
def test_conv_refuses(error, changes, message):
    out = Y.copy()
    with pytest.raises(error, match=message):
        faltung.conv(**{"x": X, "weight": W, "out": out} | changes)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X}, "x has 4 channels.*expects 6"),
        ({"groups": 4}, "6 input channels"),
        ({"output_padding": 1}, "must be below"),
        ({"output_padding": -1}, "output_padding is -1"),
        ({"stride": 2, "output_padding": 1, "padding": "same"}, "output_padding must be 0"),
        ({"stride": 2, "output_padding": 1, "padding": "causal"}, "output_padding must be 0"),
        ({"padding": 4}, "leaves none"),
    ],
)
def test_conv_transpose_refuses(changes, message):
    with pytest.raises(ShapeError, match=message):
        faltung.conv_transpose(**{"x": Y, "weight": W} | changes)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (faltung.conv_grad_input, (Y, W, (2, 4, 9, 9)), "grad_output has shape"),
        (faltung.conv_grad_input, (Y, W, 8), "input_shape is 8"),
        (faltung.conv_grad_input, (Y, W, (2, 4, -8, 9)), "input_shape is -8"),
        (faltung.conv_grad_weight, (Y[:1], X, W.shape), "grad_output has shape"),
        (faltung.conv_grad_weight, (Y, X, (6, 2, 3, 3)), "x has 4 channels"),
        (faltung.conv_transpose_grad_input, (Y, W, Y.shape), "grad_output has shape"),
        (faltung.conv_transpose_grad_weight, (Y, Y, W.shape), "grad_output has shape"),
    ],
)
def test_gradients_refuse_shapes_that_the_forward_call_would_not_give(function, arguments, message):
    with pytest.raises(ShapeError, match=message):
        function(*arguments)


def test_a_tensor_out_is_refused_where_a_gradient_is_needed():
    with pytest.raises(FaltungError, match="gradient"):
        faltung.conv(torch.ones(X.shape, requires_grad=True), W, out=torch.ones(Y.shape))
    with pytest.raises(FaltungError, match="gradient"):
        faltung.conv(torch.ones(X.shape), W, out=torch.ones(Y.shape, requires_grad=True))


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_transforms_refuse_integers(algorithm):
    with pytest.raises(UnsupportedError, match=algorithm):
        faltung.conv(**INTEGERS, algorithm=algorithm)
