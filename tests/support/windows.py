"""The definitions of the window operations, and a call to one as a printable value that checks itself."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

import faltung
from faltung.core import dtypes
from support.accuracy import assert_close
from support.cases import random_values
from support.guarded import VIEWS, Guarded, view_strides

FUNCTIONS = (
    "max_pool",
    "max_pool_grad",
    "avg_pool",
    "avg_pool_grad",
    "upsample_nearest",
    "upsample_nearest_grad",
    "im2col",
    "col2im",
)
TYPES = tuple(dtype.name for dtype in (*dtypes.FLOATS, *dtypes.INTEGERS))


def window_places(sizes, kernel, stride, padding, dilation, ceil_mode=False):
    """Arrays of shape (taps, *counts): each tap's flat place, whether it is a sample, and whether that or padding."""
    samples = []
    for size, taps, step, (before, after), gap in zip(sizes, kernel, stride, padding, dilation, strict=True):
        room = before + size + after - gap * (taps - 1) - 1
        count = (room + (step - 1) * ceil_mode) // step + 1
        count -= ceil_mode and (count - 1) * step >= before + size
        samples.append([np.arange(count) * step + tap * gap - before for tap in range(taps)])
    grids = np.array([np.meshgrid(*tap, indexing="ij") for tap in itertools.product(*samples)]).swapaxes(0, 1)
    real = np.all([(grid >= 0) & (grid < size) for grid, size in zip(grids, sizes, strict=True)], 0)
    padded = np.all([grid < size + after for grid, size, (_, after) in zip(grids, sizes, padding, strict=True)], 0)
    return np.ravel_multi_index(tuple(grids), sizes, mode="clip"), real, padded


def _exact(values):
    return values.astype(np.float64 if dtypes.is_float(values.dtype) else object)


def _divide(values, divisors):
    return values / divisors if values.dtype != object else np.sign(values) * (abs(values) // divisors.astype(object))


def _scatter(values, places, shape):
    result = np.zeros((math.prod(shape[:2]), math.prod(shape[2:])), values.dtype)
    places, values = (each.reshape(len(result), -1) for each in np.broadcast_arrays(places, values))
    np.add.at(result, (np.arange(len(result))[:, None], places), values)
    return result.reshape(shape)


def _argmax(windows, places, real):
    best, where = windows[:, :, 0], np.full(windows[:, :, 0].shape, -1)
    for tap in range(len(places)):
        value = windows[:, :, tap]
        wins = real[tap] & ((where < 0) | (value > best) | (value != value))
        best, where = np.where(wins, value, best), np.where(wins, places[tap], where)
    return best, where


@dataclass(frozen=True)
class WindowCase:
    function: str
    x: tuple
    """The shape of the forward call's input."""
    options: dict = field(default_factory=dict)
    """`size`, or else `kernel` and any of the other options. Per-axis ones are ints or tuples."""
    dtype: str = "float32"
    view: str = "contiguous"
    out: str | None = None
    ties: bool = False
    """Whether the input has few distinct values, among them NaN and both infinities."""
    seed: int = 0

    def _per_axis(self, name, default):
        value = self.options.get(name, default)
        return (value,) * (len(self.x) - 2) if isinstance(value, int) else value

    def places(self):
        if "upsample" in self.function:
            shown = [np.arange(n) * size // n for size, n in zip(self.x[2:], self._per_axis("size", 0), strict=True)]
            places = np.ravel_multi_index(np.meshgrid(*shown, indexing="ij"), self.x[2:])[None]
            return places, places >= 0, places >= 0
        kernel = self._per_axis("kernel", 0)
        stride = self._per_axis("stride", kernel if "pool" in self.function else 1)
        padding = [(each, each) if isinstance(each, int) else each for each in self._per_axis("padding", 0)]
        dilation, ceil_mode = self._per_axis("dilation", 1), self.options.get("ceil_mode", False)
        return window_places(self.x[2:], kernel, stride, padding, dilation, ceil_mode)

    def inputs_and_results(self):
        """The array arguments, and the exact results."""
        rng, (places, real, padded) = np.random.default_rng(self.seed), self.places()
        x = random_values(rng, self.x, self.dtype)
        if self.ties:
            few = [-np.inf] * 8 + [0, 1] * 4 + [np.inf, np.nan] if dtypes.is_float(x.dtype) else x.flat[:3]
            x = rng.choice(np.array(few), self.x).astype(x.dtype)
        windows = np.where(real, _exact(x).reshape(*self.x[:2], -1)[:, :, places], 0)
        divisors = (padded if self.options.get("count_include_pad", True) else real).sum(0)
        columns = self.x[0], self.x[1] * len(places), places[0].size
        y = random_values(rng, windows.shape if self.function == "col2im" else windows[:, :, 0].shape, self.dtype)
        match self.function:
            case "max_pool":
                return [x], _argmax(windows, places, real)[: 1 + self.options.get("return_indices", False)]
            case "max_pool_grad":
                return [y, x], [_scatter(_exact(y), _argmax(windows, places, real)[1], self.x)]
            case "avg_pool":
                return [x], [_divide(windows.sum(2), divisors)]
            case "avg_pool_grad":
                return [y], [_scatter(_divide(_exact(y), divisors)[:, :, None] * real, places, self.x)]
            case "upsample_nearest":
                return [x], [windows[:, :, 0]]
            case "upsample_nearest_grad":
                return [y], [_scatter(_exact(y), places[0], self.x)]
            case "im2col":
                return [x], [windows.reshape(columns)]
        return [y.reshape(columns)], [_scatter(_exact(y) * real, places, self.x)]

    def call(self, inputs, out=None):
        options = dict(self.options)
        if self.function in ("avg_pool_grad", "upsample_nearest_grad"):
            options.pop("size", None)
            options["input_shape"] = self.x
        elif self.function == "col2im":
            options["output_size"] = self.x[2:]
        results = getattr(faltung, self.function)(*inputs, **options, out=out)
        return results if isinstance(results, tuple) else (results,)

    def assert_right(self, results, expected):
        assert results[0].dtype.name == self.dtype
        for result, exact in zip(results, expected, strict=True):
            if exact.dtype == object:
                exact = (exact % 2**64).astype(np.uint64)
            if self.function in ("max_pool", "upsample_nearest", "im2col"):
                np.testing.assert_array_equal(_exact(result), _exact(exact.astype(result.dtype)), str(self))
            else:
                # Inputs are near 1, and a few results can cancel to far less.
                assert_close(result, exact, np.maximum(abs(exact), 1) if exact.size < 64 else None)

    def check(self):
        """Call the library on guarded arrays, and hold it to the definition."""
        rng, (inputs, expected) = np.random.default_rng(self.seed), self.inputs_and_results()

        def place(values, view, writable=False):
            return Guarded(values, view_strides(values.shape, view, rng), at_end=rng.random() < 0.6, writable=writable)

        out = self.out and place(np.full(expected[0].shape, 77, inputs[0].dtype), self.out, writable=True)
        self.assert_right(self.call([place(each, self.view).array for each in inputs], out and out.array), expected)
        if out:
            out.assert_gaps_untouched()


def _random_options(rng, function, sizes):
    def each(*choices):
        return tuple(int(rng.choice(choices)) for _ in sizes)

    if "upsample" in function:
        scales = rng.choice([0.25, 0.5, 0.77, 1, 1.5, 2, 2, 2, 3, 9], len(sizes))
        return {"size": tuple(max(1, int(size * scale)) for size, scale in zip(sizes, scales, strict=True))}
    if rng.random() < 0.15:
        options = {"kernel": sizes}
    else:
        options = {
            "kernel": each(1, 2, 2, 3, 3, 4, 5, *[9, 19] * (len(sizes) == 1)),
            "stride": each(1, 1, 2, 2, 3, 4, 9),
        }
        options["padding"] = tuple(zip(each(0, 0, 1, 1, 2), each(0, 0, 1, 1, 3), strict=True))
        options["dilation"] = each(1, 1, 1, 1, 2, 3, 6)
    flags = ["ceil_mode"] * ("pool" in function) + ["count_include_pad"] * ("avg" in function)
    return options | {flag: bool(rng.integers(2)) for flag in flags + ["return_indices"] * (function == "max_pool")}


def random_window_case(function, seed):
    """A valid call, of any rank, type and strides."""
    rng = np.random.default_rng([seed, FUNCTIONS.index(function)])
    while True:
        rank = int(rng.choice([1, 1, 2, 2, 2, 3, 4]))
        sizes = (*rng.integers(1, 9 if rank < 4 else 5, rank - 1).tolist(), int(rng.integers(1, 160 // rank**2)))
        case = WindowCase(
            function,
            (int(rng.integers(1, 3)), int(rng.choice([1, 2, 3, 5, 8, 19, 40] if rank < 3 else [1, 5])), *sizes),
            _random_options(rng, function, sizes),
            str(rng.choice([*TYPES, *["float32"] * 6])),
            str(rng.choice([*VIEWS, "contiguous", "contiguous", "channels_last"])),
            str(rng.choice(VIEWS)) if rng.random() < 0.3 else None,
            "max" in function and bool(rng.integers(2)),
            seed,
        )
        places, real, _ = case.places()
        if places.size and (real.any(0).all() or "pool" not in function):
            return case
