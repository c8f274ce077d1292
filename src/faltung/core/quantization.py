"""The arithmetic of quantised layers, which `conv_quantized` and the graph share so that they give the same bits."""

import math
from typing import NamedTuple

import numpy as np

from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import BYTES, FLOAT32, INT8, INT16, DType

CLIPPING = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
"""The activations that only narrow the range of the bytes, with their bounds."""
MAX_SUM = 2**31 - 1
SUBTRACT_ZERO_POINT = Chain(2).then("subtract", Ref(1))
"""A quantised layer's prologue. Padding is added after it, and so stands for the zero point."""


class QuantParams(NamedTuple):
    """Quantisation parameters: the bytes from `low` to `high` stand for `(byte - zero_point) * scale`."""

    dtype: DType
    scale: float
    zero_point: float
    low: float
    high: float

    @staticmethod
    def whole(dtype: DType, scale: float, zero_point: float) -> "QuantParams":
        return QuantParams(dtype, scale, float(zero_point), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))

    def nearest(self, value: float) -> float:
        with np.errstate(over="ignore"):
            steps = float(np.rint(np.float32(value) / np.float32(self.scale)))
        return min(max(steps + self.zero_point, self.low), self.high)

    def clipped(self, low: float, high: float) -> "QuantParams":
        """Return the parameters that clip to `low` and `high` as they quantise. The scale must be positive."""
        return self._replace(low=self.nearest(min(low, high)), high=self.nearest(high))

    @property
    def has_small_samples(self) -> bool:
        """Whether this looks like the range of a ReLU or a SiLU, of which only rare peaks reach the upper half.

        A range that ends at 1 or 6 is that of an image, a gate or a ReLU6, and those fill it.
        """
        top = (self.high - self.zero_point) * self.scale
        is_bounded = any(math.isclose(top, bound, rel_tol=0.01) for bound in (1, 6))
        return self.zero_point - self.low <= 32 and not is_bounded

    def step(self, x: Ref) -> Step:
        return Step("quantize", (x, *self[1:]), self.dtype)


def minus_zero_points(weight: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
    """The weights less their zero points, in 8 bits if those hold them."""
    if weight.dtype == INT8 and not zero_points.any():
        return weight
    difference: np.ndarray = weight.astype(INT16) - zero_points.astype(INT16)
    return difference.astype(INT8) if -128 <= difference.min() <= difference.max() < 128 else difference


def largest_sums(filters: np.ndarray, samples: DType, zero_point: int | None) -> np.ndarray:
    """Bound the magnitude of each row's sum over bytes less their zero point, which is None if only a run tells it."""
    limits = np.iinfo(samples)
    lowest, highest = (-255, 255) if zero_point is None else (limits.min - zero_point, limits.max - zero_point)
    assert samples in BYTES and lowest <= 0 <= highest
    positive, net = np.maximum(filters, 0).sum(1, np.int64), filters.sum(1, np.int64)
    negative = positive - net
    largest: np.ndarray = np.maximum(positive * highest - negative * lowest, negative * highest - positive * lowest)
    return largest


def requantization_multipliers(sum_scales: np.ndarray, out_scale: float) -> np.ndarray:
    """Return the float32 factors from int32 sums to steps of the result, which then quantises with a scale of 1."""
    return np.asarray(sum_scales.astype(FLOAT32) / np.float32(out_scale))


def sum_bits(largest: int) -> int:
    """Return `Precision.sum_bits` for a bound on the sums. No choice tells small ones apart, so they share plans."""
    return max(int(largest).bit_length(), 22)
