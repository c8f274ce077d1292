"""What we match in PyTorch's results: their memory format, on which `view` relies, and its choice of samples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch

from faltung.core.dtypes import FLOAT32, FLOAT64
from faltung.core.spec import ConvSpec
from faltung.core.tensor import TensorDesc
from faltung.ops import conv
from faltung.ops.calls import Operation, Request


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's `suggest_memory_format`, which knows channels-last only for four and five axes."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    least = strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[axis] == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def memory_format(ndim: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if ndim == 4 else torch.channels_last_3d


def gives_channels_last(
    x_shape: Sequence[int], x_strides: Sequence[int], w_shape: Sequence[int], w_strides: Sequence[int], mode: str
) -> bool:
    """Whether PyTorch's convolution gives a channels-last result, under a padding `mode`."""
    # PyTorch first makes a padded copy, which is contiguous in these cases.
    if mode == "circular" or (mode != "zeros" and len(x_shape) < len(w_shape)):
        return suggests_channels_last(w_shape, w_strides)
    if len(x_shape) < len(w_shape):
        x_shape, x_strides = (1, *x_shape), (x_shape[0] * x_strides[0], *x_strides)
    return suggests_channels_last(x_shape, x_strides) or suggests_channels_last(w_shape, w_strides)


def _describe(
    operation: Operation, spec: ConvSpec, shape: None, x: TensorDesc, w: TensorDesc, *others: TensorDesc | None
) -> Request:
    (result,) = operation.describe(spec, shape, x, w, *others).results
    order = list(range(len(result.shape)))
    if gives_channels_last(x.shape, x.strides, w.shape, w.strides, spec.padding_mode):
        order.append(order.pop(len(result.shape) - len(w.shape) + 1))
    return operation.describe(spec, shape, x, w, *others[:-1], TensorDesc.dense(result.shape, result.dtype, order))


CONVOLUTIONS = tuple(replace(each, describe=partial(_describe, each)) for each in (conv.CONV, conv.CONV_TRANSPOSE))
"""The plain and the transposed convolution, with results in PyTorch's memory format."""


@lru_cache(1024)
def repeats_evenly(size: int, factor: int) -> bool:
    """Whether PyTorch's nearest upsampling repeats each sample `factor` times. In floats, 41 * (1 / 41) is below 1."""
    if factor < 1 or size * factor > 2**24:
        return False
    if factor.bit_count() == 1:
        return True
    sources = np.arange(size)
    ends = np.stack([sources * factor, sources * factor + factor - 1])
    return all((np.floor(np.multiply(ends, 1 / factor, dtype=real)) == sources).all() for real in (FLOAT32, FLOAT64))
