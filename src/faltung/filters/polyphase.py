"""Upsampling, filtering and downsampling along the last axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits, new_array
from faltung.core.filters import PolyphaseProblem
from faltung.core.tensor import TensorDesc
from faltung.ops.calls import Operation, Request
from faltung.ops.dispatch import invoke


def _describe(spec: Any, _shape: None, x: TensorDesc, weights: TensorDesc, out: TensorDesc) -> Request:
    return Request(PolyphaseProblem(x, weights, out, *spec), (out,))


_POLYPHASE = Operation("polyphase", ("x", "weight"), _describe)


def resample(
    x: np.ndarray, weights: np.ndarray, up: int, down: int, shift: int, count: int, beyond: Callable[[np.ndarray], Any]
) -> np.ndarray:
    """`y[m] = Σ x[k] * weights[m * down + shift - k * up]`, for `count` outputs in the type of the weights.

    `beyond` gives the samples at positions outside x.
    """
    if (common := math.gcd(up, down)) > 1:
        # Only every so many weights ever meet a sample.
        kept = weights[shift % common :: common]
        weights, up, down, shift = (
            kept if kept.size else np.zeros(1, kept.dtype),
            up // common,
            down // common,
            shift // common,
        )
    periods, lead, length = -(-count // up), (len(weights) - 1) // up + 1, x.shape[-1]
    total = max(lead + (periods + 2) * down + shift // up, lead + length)
    check_fits("the result", (*x.shape[:-1], max(total, periods * up)), weights.dtype)
    padded = new_array((*x.shape[:-1], total), np.result_type(weights.real.dtype, 1j if x.dtype.kind == "c" else 1))
    padded[..., lead : lead + length] = x
    padded[..., :lead], padded[..., lead + length :] = (
        beyond(np.arange(-lead, 0)),
        beyond(np.arange(length, total - lead)),
    )

    def real(samples: np.ndarray, taps: np.ndarray) -> np.ndarray:
        out = new_array((math.prod(x.shape[:-1]), periods * up), taps.dtype)
        if out.size:
            arrays = np.ascontiguousarray(samples).reshape(len(out), total), np.ascontiguousarray(taps)
            invoke(_POLYPHASE, arrays, out, (up, down, shift + lead * up))
        return out.reshape(*x.shape[:-1], periods * up)[..., :count]

    def by(taps: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "c":
            return real(padded, taps)
        result = np.empty((*x.shape[:-1], count), padded.dtype)
        result.real, result.imag = real(padded.real, taps), real(padded.imag, taps)
        return result

    return (
        by(weights.real) + 1j * by(weights.imag)
        if weights.dtype.kind == "c" and weights.imag.any()
        else by(weights.real).astype(weights.dtype, copy=False)
    )
