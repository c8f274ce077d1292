"""The six convolution functions by direct summation, in NumPy alone and in the default layouts.

Floats are summed in float64 and integers modulo 2**64, and nothing is rounded. No geometry comes from the library.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}
_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope=0.01: np.where(x < 0, slope * x, x),
    "elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


def activate(x, activation):
    if activation is None:
        return x
    name, *parameters = (activation,) if isinstance(activation, str) else activation
    return ACTIVATIONS[name](x, *parameters)


def widen(*arrays):
    """As int64 if all are integers, else as float64."""
    arrays = [np.asarray(array) for array in arrays]
    dtype = np.int64 if all(array.dtype.kind in "iub" for array in arrays) else np.float64
    return [array.astype(dtype) for array in arrays]


class Window(NamedTuple):
    """Tap t of window p lies on sample `p * stride + t * dilation - before`."""

    size: int
    count: int
    taps: int
    stride: int
    dilation: int
    before: int

    def sources(self, mode):
        """The sample that each position of the padded axis shows; `size` stands for a zero."""
        reach = (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        widths = self.before, max(0, reach - self.before - self.size)
        if mode == "zeros":
            return np.pad(np.arange(self.size), widths, constant_values=self.size)
        return np.pad(np.arange(self.size), widths, _NUMPY_MODES[mode])

    def under(self, tap):
        start = tap * self.dilation
        return slice(start, start + (self.count - 1) * self.stride + 1, self.stride)


def _amounts(padding, extent, shared):
    if not isinstance(padding, str):
        return (padding, padding) if np.ndim(padding) == 0 else padding
    half = shared // 2
    named = {"valid": (0, 0), "full": (extent - 1,) * 2, "causal": (extent - 1, 0)}
    return (named | {"same": (half, shared - half), "same_lower": (shared - half, half)})[padding]


def _forward_window(size, taps, stride, dilation, padding, _):
    extent = dilation * (taps - 1) + 1
    before, after = _amounts(padding, extent, max(0, (-(-size // stride) - 1) * stride + extent - size))
    return Window(size, (size + before + after - extent) // stride + 1, taps, stride, dilation, before)


def _transposed_window(count, taps, stride, dilation, padding, output_padding):
    extent = dilation * (taps - 1) + 1
    before, after = _amounts(padding, extent, max(0, extent - stride))
    size = (count - 1) * stride + extent + output_padding - before - after
    if padding in ("same", "same_lower", "causal"):
        size, before = count * stride, 0 if padding == "causal" else before
    return Window(size, count, taps, stride, dilation, before)


def windows(transposed, x_shape, weight_shape, stride=1, padding=0, dilation=1, output_padding=0):
    rank = len(weight_shape) - 2
    given = stride, dilation, padding, output_padding
    options = [option if isinstance(option, (tuple, list)) else [option] * rank for option in given]
    return list(map(_transposed_window if transposed else _forward_window, x_shape[2:], weight_shape[2:], *options))


def output_shape(transposed, x_shape, weight_shape, groups=1, padding_mode="zeros", **geometry):
    axes = windows(transposed, x_shape, weight_shape, **geometry)
    if transposed:
        return x_shape[0], weight_shape[1] * groups, *(axis.size for axis in axes)
    return x_shape[0], weight_shape[0], *(axis.count for axis in axes)


def _taps(axes):
    """For each tap: its index in the weight, and the positions of the padded input that it meets."""
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        yield (..., *tap), (..., *(axis.under(t) for axis, t in zip(axes, tap, strict=True)))


def _pad(x, axes, mode):
    x = np.pad(x, [(0, 0)] * 2 + [(0, 1)] * len(axes))
    return x[(..., *np.ix_(*(axis.sources(mode) for axis in axes)))]


def _grouped(data, groups):
    """(N, groups, channels of a group, positions)."""
    return data.reshape(len(data), groups, data.shape[1] // groups, math.prod(data.shape[2:]))


def _gather(x, w, axes, groups=1, padding_mode="zeros"):
    x, w = widen(x, w)
    padded, y = _pad(x, axes, padding_mode), 0
    for tap, met in _taps(axes):
        y = y + w[tap].reshape(groups, -1, w.shape[1]) @ _grouped(padded[met], groups)
    return y.reshape(len(x), len(w), *(axis.count for axis in axes))


def _scatter(y, w, axes, groups=1, padding_mode="zeros"):
    y, w = widen(y, w)
    sources = [axis.sources(padding_mode) for axis in axes]
    padded = np.zeros((len(y), w.shape[1] * groups, *map(len, sources)), y.dtype)
    for tap, met in _taps(axes):
        products = w[tap].reshape(groups, -1, w.shape[1]).swapaxes(1, 2) @ _grouped(y, groups)
        padded[met] += products.reshape(padded[met].shape)
    x = np.zeros((*padded.shape[:2], *(axis.size + 1 for axis in axes)), y.dtype)
    np.add.at(x, (..., *np.ix_(*sources)), padded)
    return x[(..., *(slice(axis.size) for axis in axes))]


def _correlate(y, x, axes, groups=1, padding_mode="zeros"):
    y, x = widen(y, x)
    padded = _pad(x, axes, padding_mode)
    w = np.zeros((y.shape[1], x.shape[1] // groups, *(axis.taps for axis in axes)), y.dtype)
    for tap, met in _taps(axes):
        w[tap] = (_grouped(y, groups) @ _grouped(padded[met], groups).swapaxes(2, 3)).sum(0).reshape(w.shape[:2])
    return w


def _fuse(y, bias, residual, activation):
    if bias is not None:
        y = y + widen(bias)[0].reshape(-1, *[1] * (y.ndim - 2))
    return activate(y if residual is None else y + widen(residual)[0], activation)


def conv(x, weight, bias=None, *, residual=None, activation=None, groups=1, padding_mode="zeros", **geometry):
    axes = windows(False, x.shape, weight.shape, **geometry)
    return _fuse(_gather(x, weight, axes, groups, padding_mode), bias, residual, activation)


def conv_transpose(x, weight, bias=None, *, residual=None, activation=None, groups=1, **geometry):
    axes = windows(True, x.shape, weight.shape, **geometry)
    return _fuse(_scatter(x, weight, axes, groups), bias, residual, activation)


def conv_grad_input(grad_output, weight, input_shape, *, groups=1, padding_mode="zeros", **geometry):
    return _scatter(grad_output, weight, windows(False, input_shape, weight.shape, **geometry), groups, padding_mode)


def conv_grad_weight(grad_output, x, weight_shape, *, groups=1, padding_mode="zeros", **geometry):
    return _correlate(grad_output, x, windows(False, x.shape, weight_shape, **geometry), groups, padding_mode)


def conv_transpose_grad_input(grad_output, weight, input_shape, *, groups=1, **geometry):
    return _gather(grad_output, weight, windows(True, input_shape, weight.shape, **geometry), groups)


def conv_transpose_grad_weight(grad_output, x, weight_shape, *, groups=1, **geometry):
    return _correlate(x, grad_output, windows(True, x.shape, weight_shape, **geometry), groups)
