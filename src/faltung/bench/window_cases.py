"""Pooling, resampling, patches and streaming on real shapes, as cases of the benchmark."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import faltung
from faltung.bench.case import OURS, Case, Run, Settings, Trial
from faltung.bench.layer import Layer
from faltung.core.arrays import ArrayLike


@dataclass(frozen=True)
class Windows:
    """Square windows over images of shape `input`, and the float64 definitions of what is done with them."""

    input: tuple[int, int, int, int]
    kernel: int
    stride: int
    padding: int = 0

    @property
    def output(self) -> tuple[int, ...]:
        return *self.input[:2], *((n + 2 * self.padding - self.kernel) // self.stride + 1 for n in self.input[2:])

    @property
    def columns(self) -> tuple[int, ...]:
        return self.input[0], self.input[1] * self.kernel**2, math.prod(self.output[2:])

    @property
    def options(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "stride": self.stride, "padding": self.padding}

    def _taps(self, padded: ArrayLike) -> list[ArrayLike]:
        rows, columns = self.output[2:]
        corners = np.ndindex(self.kernel, self.kernel)
        return [padded[..., i :: self.stride, j :: self.stride][..., :rows, :columns] for i, j in corners]

    def _padded(self, x: ArrayLike, fill: float) -> ArrayLike:
        return np.pad(x.astype(np.float64), [(0, 0), (0, 0), *[(self.padding,) * 2] * 2], constant_values=fill)

    def unfold(self, x: ArrayLike, fill: float = 0) -> ArrayLike:
        """(N, C, taps, rows, columns)."""
        return np.stack(self._taps(self._padded(x, fill)), 2)

    def fold(self, unfolded: ArrayLike) -> ArrayLike:
        """The adjoint of `unfold`. One tap stands for all."""
        padded = self._padded(np.zeros(self.input), 0)
        for number, tap in enumerate(self._taps(padded)):
            tap += unfolded[:, :, number % unfolded.shape[2]].astype(np.float64)
        return padded[..., self.padding :, self.padding :][..., : self.input[2], : self.input[3]]


def _torch() -> Any:
    torch = importlib.import_module("torch")
    torch.set_num_threads(faltung.get_num_threads())
    return torch


def _operands(settings: Settings, *shapes: tuple[int, ...]) -> list[ArrayLike]:
    """Each as an ndarray, then each as the contenders take it."""
    arrays = [settings.random(shape, seed) for seed, shape in enumerate(shapes)]
    return [*arrays, *map(settings.operand, arrays)]


def _trial(exact: ArrayLike, ours: Run, theirs: Callable[[Any], Run]) -> Trial:
    return Trial(exact, {OURS: lambda: ours, "torch": lambda: theirs(_torch())}, algorithm=lambda: "gather")


def _max_pool(windows: Windows, settings: Settings) -> Trial:
    array, x = _operands(settings, windows.input)
    return _trial(
        windows.unfold(array, -np.inf).max(2),
        partial(faltung.max_pool, x, **windows.options),
        lambda torch: partial(torch.max_pool2d, x, *windows.options.values()),
    )


def _max_pool_grad(windows: Windows, settings: Settings, saved: bool = False) -> Trial:
    """Both start from the input and find its maxima. With `saved`, PyTorch is spared that, as it is in training."""
    array, grad, x, y = _operands(settings, windows.input, windows.output)
    chosen = windows.unfold(array, -np.inf).argmax(2, keepdims=True) == np.arange(windows.kernel**2)[:, None, None]

    def theirs(torch: Any) -> Run:
        geometry = [[number] * 2 for number in (*windows.options.values(), 1)]
        forward = partial(torch.ops.aten.max_pool2d_with_indices.default, x, *geometry)
        backward = partial(torch.ops.aten.max_pool2d_with_indices_backward.default, y, x, *geometry, False)
        return partial(backward, forward()[1]) if saved else lambda: backward(forward()[1])

    exact = windows.fold(chosen * grad[:, :, None].astype(np.float64))
    return _trial(exact, partial(faltung.max_pool_grad, y, x, **windows.options), theirs)


def _avg_pool(windows: Windows, settings: Settings) -> Trial:
    array, x = _operands(settings, windows.input)

    def theirs(torch: Any) -> Run:
        if windows.output[2:] == (1, 1):
            return partial(torch.nn.functional.adaptive_avg_pool2d, x, 1)
        return partial(torch.nn.functional.avg_pool2d, x, *windows.options.values())

    return _trial(windows.unfold(array).mean(2), partial(faltung.avg_pool, x, **windows.options), theirs)


def _avg_pool_grad(windows: Windows, settings: Settings) -> Trial:
    _, grad, x, y = _operands(settings, windows.input, windows.output)

    def theirs(torch: Any) -> Run:
        if windows.output[2:] == (1, 1):
            return lambda: y.expand(windows.input) / windows.kernel**2  # What autograd does for a mean.
        geometry = [[number] * 2 for number in windows.options.values()]
        return partial(torch.ops.aten.avg_pool2d_backward.default, y, x, *geometry, False, True, None)

    ours = partial(faltung.avg_pool_grad, y, windows.input, **windows.options)
    return _trial(windows.fold(grad[:, :, None]) / windows.kernel**2, ours, theirs)


def _upsample(windows: Windows, settings: Settings) -> Trial:
    """From the windows' output to their input."""
    array, x = _operands(settings, windows.output)
    return _trial(
        windows.fold(array[:, :, None]),
        partial(faltung.upsample_nearest, x, windows.input[2:]),
        lambda torch: partial(torch.nn.functional.interpolate, x, windows.input[2:]),
    )


def _upsample_grad(windows: Windows, settings: Settings) -> Trial:
    grad, y = _operands(settings, windows.input)
    return _trial(
        windows.unfold(grad).sum(2),
        partial(faltung.upsample_nearest_grad, y, windows.output),
        lambda torch: partial(torch.ops.aten.upsample_nearest2d_backward.default, y, y.shape[2:], windows.output),
    )


def _unfold(windows: Windows, settings: Settings) -> Trial:
    array, x = _operands(settings, windows.input)
    return _trial(
        windows.unfold(array).reshape(windows.columns),
        partial(faltung.im2col, x, **windows.options),
        lambda torch: partial(torch.nn.functional.unfold, x, windows.kernel, 1, windows.padding, windows.stride),
    )


def _fold(windows: Windows, settings: Settings) -> Trial:
    (array, columns), size = _operands(settings, windows.columns), windows.input[2:]
    return _trial(
        windows.fold(array.reshape(*windows.input[:2], -1, *windows.output[2:])),
        partial(faltung.col2im, columns, size, **windows.options),
        lambda torch: partial(
            torch.nn.functional.fold, columns, size, windows.kernel, 1, windows.padding, windows.stride
        ),
    )


@dataclass(frozen=True)
class WindowCase:
    """A gradient is a case of its own, so the modes of convolution's gradients have none."""

    name: str
    family: str
    make: Callable[[Windows, Settings], Trial]
    windows: Windows

    def trial(self, settings: Settings) -> Trial | None:
        return None if settings.mode.startswith("grad") else self.make(self.windows, settings)


@dataclass(frozen=True)
class StreamCase:
    """A causal layer over its whole input, in chunks of `chunk` samples or else at once."""

    name: str
    layer: Layer
    chunk: int | None
    family: str = "stream"

    def trial(self, settings: Settings) -> Trial | None:
        if settings.mode != "prepared":
            return None
        array, weights, x, w = _operands(settings, self.layer.input, self.layer.weight)
        layer = faltung.Conv(w, padding="causal", algorithm=settings.algorithm)
        length, history = self.layer.input[2], self.layer.weight[2] - 1
        padded = np.pad(array, [(0, 0), (0, 0), (history, 0)])
        exact = replace(self.layer, input=padded.shape).exact(
            "y", padded, weights, np.empty((*self.layer.output[:2], length))
        )
        if self.chunk is None:
            return Trial(exact, {OURS: lambda: partial(layer, x)}, self.layer.flops, lambda: layer.explain(x).algorithm)
        chunks, stream = [x[..., start : start + self.chunk] for start in range(0, length, self.chunk)], layer.stream()

        def run() -> ArrayLike:
            """As a live consumer does, it lets go of each output before the next. The last one is checked."""
            stream.reset()
            for chunk in chunks[:-1]:
                stream.push(chunk)
            return stream.push(chunks[-1])

        last = exact[..., -chunks[-1].shape[2] :]
        return Trial(last, {OURS: lambda: run}, self.layer.flops, lambda: layer.explain(chunks[0]).algorithm)


_RESNET_POOL = Windows((1, 64, 112, 112), 3, 2, 1)
_DENSENET_POOL = Windows((4, 128, 56, 56), 2, 2)
_RESNET_HEAD = Windows((8, 2048, 7, 7), 7, 7)
_PYRAMID_STEP = Windows((1, 256, 80, 80), 2, 2)
_PATCHES = Windows((1, 64, 56, 56), 3, 1, 1)
_SECOND_OF_AUDIO = Layer((1, 64, 24000), 64, 7)

CASES: tuple[Case, ...] = (
    WindowCase("max-3x3-stride2", "pool", _max_pool, _RESNET_POOL),
    WindowCase("max-3x3-stride2-grad", "pool", _max_pool_grad, _RESNET_POOL),
    WindowCase("max-grad-torch-saved", "pool", partial(_max_pool_grad, saved=True), _RESNET_POOL),
    WindowCase("avg-2x2", "pool", _avg_pool, _DENSENET_POOL),
    WindowCase("avg-2x2-grad", "pool", _avg_pool_grad, _DENSENET_POOL),
    WindowCase("avg-global", "pool", _avg_pool, _RESNET_HEAD),
    WindowCase("avg-global-grad", "pool", _avg_pool_grad, _RESNET_HEAD),
    WindowCase("upsample-2x", "resample", _upsample, _PYRAMID_STEP),
    WindowCase("upsample-2x-grad", "resample", _upsample_grad, _PYRAMID_STEP),
    WindowCase("unfold-3x3", "patch", _unfold, _PATCHES),
    WindowCase("fold-3x3", "patch", _fold, _PATCHES),
    StreamCase("stream-20ms", _SECOND_OF_AUDIO, 480),
    StreamCase("stream-one-shot", _SECOND_OF_AUDIO, None),
)
