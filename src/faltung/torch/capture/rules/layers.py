"""Rules for convolutions, pools, resizing and padding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from faltung.core.coordinates import Coordinates, FloatCoordinates, scaled_size
from faltung.core.dtypes import FLOAT32
from faltung.core.symbolic import Index, identical
from faltung.graph import Graph, Value
from faltung.graph.ops.pool import PoolKind
from faltung.torch.capture.rules.sizes import check, require
from faltung.torch.formats import repeats_evenly
from faltung.torch.functional import per_axis

_PAD_MODES: dict[str, Any] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# Up to this many samples, PyTorch's float arithmetic is checked against the exact choice among them.
_CHECKED_SAMPLES = 1 << 14


def _batched(rule: Callable[..., Value], rank: int) -> Callable[..., Value]:
    def batched(graph: Graph, input: Value, *args: Any, **kwargs: Any) -> Value:
        require(input.dtype == FLOAT32, "floats here")
        if input.ndim == rank + 2:
            return rule(rank, graph, input, *args, **kwargs)
        y = rule(rank, graph, graph.reshape(input, (1, *input.shape)), *args, **kwargs)
        return graph.reshape(y, y.shape[1:])

    return batched


def _both_sides(padding: Any, rank: int) -> Any:
    return padding if isinstance(padding, str) else [(amount, amount) for amount in per_axis(padding, rank)]


def _conv(
    rank: int,
    graph: Graph,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    return graph.conv(
        input, weight, bias, stride=stride, padding=_both_sides(padding, rank), dilation=dilation, groups=int(groups)
    )


def _conv_transpose(
    rank: int,
    graph: Graph,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    crop = [(n, n - extra) for n, extra in zip(per_axis(padding, rank), per_axis(output_padding, rank), strict=True)]
    return graph.conv_transpose(input, weight, bias, stride=stride, crop=crop, dilation=dilation, groups=int(groups))


def _pool(
    kind: PoolKind, rank: int, graph: Graph, x: Value, taps: Any, stride: Any, padding: Any, **options: Any
) -> Value:
    taps, stride = (tuple(map(int, per_axis(each, rank))) for each in (taps, stride or taps))
    return graph.pool(kind, x, taps, stride=stride, padding=_both_sides(padding, rank), **options)


def _max_pool(
    rank: int,
    graph: Graph,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    options = {"dilation": per_axis(dilation, rank), "ceil_mode": ceil_mode}
    return _pool("max", rank, graph, input, kernel_size, stride, padding, **options)


def _avg_pool(
    rank: int,
    graph: Graph,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "an average")
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _pool("average", rank, graph, input, kernel_size, stride, padding, **options)


def _adaptive_pool(
    kind: PoolKind, rank: int, graph: Graph, input: Value, output_size: Any, return_indices: bool = False
) -> Value:
    pairs = zip(per_axis(output_size, rank), input.shape[2:], strict=True)
    return graph.adaptive_pool(kind, input, [size if count is None else count for count, size in pairs])


def _interpolate(
    graph: Graph,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    require(input.dtype == FLOAT32, "floats here")
    sizes, scales = input.shape[2:], per_axis(scale_factor, input.ndim - 2)
    counts = per_axis(size, len(sizes)) if size is not None else list(map(scaled_size, sizes, map(float, scales)))
    scales = tuple(None if scale is None or recompute_scale_factor else float(scale) for scale in scales)
    if mode == "nearest":
        return graph.resize("nearest", input, counts, list(map(_nearest, sizes, counts, scales)))
    require(mode.endswith("linear") and not antialias, "nearest and linear resizing")
    if identical(counts, sizes):
        return graph.apply("identity", input)
    places = [
        Coordinates.of(n, count, "align_corners" if align_corners else "half_pixel", None if count == n else scale)
        for n, count, scale in zip(sizes, counts, scales, strict=True)
    ]
    return graph.resize("linear", input, counts, places)


def _nearest(size: Index, count: Index, scale: float | None) -> Coordinates | FloatCoordinates:
    """PyTorch picks samples in floating point. Where that cannot round across a whole number, integers do."""
    factor = int((count + 1) // size if size > 1 else count) if scale is None else scale
    if factor % 1 == 0 and count == size * int(factor):
        copies = int(factor)
        is_exact = (
            count <= 2**24
            if copies.bit_count() == 1
            else size <= _CHECKED_SAMPLES and repeats_evenly(_CHECKED_SAMPLES, copies)
        )
        require(is_exact, "a factor that PyTorch follows exactly")
        return Coordinates(1, 0, copies)
    if scale == 0.5 and size <= 2**24 and count != size:
        return Coordinates(2, 0, 1)
    if scale is not None:
        require(count not in (size, 2 * size) and 2**-6 <= scale <= 2**6, "a scale that PyTorch does not treat apart")
        step, unit = float(np.float32(1 / scale)).as_integer_ratio()
        return FloatCoordinates(0.0, step, unit, 1, 0)
    require(count + 1 == size * factor and size * count < 2**22, "whole factors")
    return Coordinates(size, 0, count)


def _pad(graph: Graph, input: Value, pad: Sequence[Index], mode: str = "constant", value: float | None = None) -> Value:
    require(input.dtype == FLOAT32 or not value, "integers padded with zeros")
    require(mode == "constant" or all(amount >= 0 for amount in pad), "cropping beside constant padding")
    if mode != "constant":  # A convolution takes in only such padding whose amounts are known.
        pad = [amount if amount else 0 for amount in pad]
    amounts = [*[(0, 0)] * (input.ndim - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]
    if mode in ("reflect", "circular"):
        limits = (size - (mode == "reflect") for size in input.shape)
        check(
            all(a <= most and b <= most for (a, b), most in zip(amounts, limits, strict=True)),
            "padding narrower than its input",
        )
    return graph.pad(input, amounts, _PAD_MODES[mode], float(value or 0))


def _pixel_shuffle(graph: Graph, input: Value, upscale_factor: int) -> Value:
    return graph.pixel_shuffle(input, int(upscale_factor))


def _pixel_unshuffle(graph: Graph, input: Value, downscale_factor: int) -> Value:
    return graph.pixel_unshuffle(input, int(downscale_factor))


def _patch(kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> tuple[int, int]:
    """The size of patches that tile an image, which makes unfolding and folding a matter of order."""
    options = per_axis(stride, 2), per_axis(dilation, 2), per_axis(padding, 2)
    require(options == (per_axis(kernel_size, 2), (1, 1), (0, 0)), "patches that lie side by side")
    return per_axis(kernel_size, 2)


def _unfold(graph: Graph, input: Value, kernel_size: Any, *, dilation: Any, padding: Any, stride: Any) -> Value:
    require(input.ndim == 4, "a batch of images")
    (high, wide), (batch, channels, height, width) = _patch(kernel_size, dilation, padding, stride), input.shape
    rows, columns = height // high, width // wide
    covered = graph.narrow(graph.narrow(input, 2, 0, rows * high), 3, 0, columns * wide)
    patches = graph.permute(graph.reshape(covered, (batch, channels, rows, high, columns, wide)), (0, 1, 3, 5, 2, 4))
    return graph.reshape(patches, (batch, channels * high * wide, rows * columns))


def _fold(
    graph: Graph, input: Value, output_size: Any, kernel_size: Any, *, dilation: Any, padding: Any, stride: Any
) -> Value:
    (high, wide), (height, width) = _patch(kernel_size, dilation, padding, stride), per_axis(output_size, 2)
    require(input.ndim == 3 and height % high == 0 and width % wide == 0, "patches that cover a batch of images")
    batch, channels = input.shape[0], input.shape[1] // (high * wide)
    patches = graph.reshape(input, (batch, channels, high, wide, height // high, width // wide))
    return graph.reshape(graph.permute(patches, (0, 1, 4, 2, 5, 3)), (batch, channels, height, width))


_BY_RANK: dict[str, Callable[..., Value]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_max_pool": partial(_adaptive_pool, "max"),
    "adaptive_avg_pool": partial(_adaptive_pool, "average"),
}
KERNELS = {f"{name}{rank}d": _batched(rule, rank) for name, rule in _BY_RANK.items() for rank in (1, 2, 3)}
KERNELS["interpolate"] = _interpolate
RULES: dict[str, Callable[..., Value]] = {
    "pad": _pad,
    "unfold": _unfold,
    "fold": _fold,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
}
