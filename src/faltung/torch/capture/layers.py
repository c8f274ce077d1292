"""Rules for convolutions, pools, resizing, norms and reductions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from faltung.core.coordinates import Coordinates, scaled_size
from faltung.core.symbolic import Index
from faltung.graph import Graph, Value
from faltung.graph.shapes import axis as axis_of
from faltung.torch.capture.elementwise import require
from faltung.torch.formats import repeats_evenly
from faltung.torch.functional import per_axis

_PAD_MODES: dict[str, Any] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# Up to this many samples, PyTorch's float arithmetic is checked against the exact choice among them.
_CHECKED_SAMPLES = 1 << 14


def _batched(rule: Callable[..., Value], rank: int) -> Callable[..., Value]:
    def batched(graph: Graph, input: Value, *args: Any, **kwargs: Any) -> Value:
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


def _pool(kind: Any, rank: int, graph: Graph, x: Value, taps: Any, stride: Any, padding: Any, **options: Any) -> Value:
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
    kind: Any, rank: int, graph: Graph, input: Value, output_size: Any, return_indices: bool = False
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
    sizes, scales = input.shape[2:], per_axis(scale_factor, input.ndim - 2)
    counts = per_axis(size, len(sizes)) if size is not None else list(map(scaled_size, sizes, map(float, scales)))
    scales = tuple(None if scale is None or recompute_scale_factor else float(scale) for scale in scales)
    if mode == "nearest":
        return graph.resize(mode, input, counts, list(map(_nearest, sizes, counts, scales)))
    require(mode.endswith("linear") and not antialias, "nearest and linear resizing")
    places = [
        Coordinates.of(n, count, "align_corners" if align_corners else "half_pixel", None if count == n else scale)
        for n, count, scale in zip(sizes, counts, scales, strict=True)
    ]
    return graph.resize("linear", input, counts, places)


def _nearest(size: Index, count: Index, scale: float | None) -> Coordinates:
    """PyTorch picks samples in floating point. Only where that cannot round across a whole number is it ours."""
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
    require(scale is None and count + 1 == size * factor and size * count < 2**22, "whole factors")
    return Coordinates(size, 0, count)


def _pad(graph: Graph, input: Value, pad: Sequence[Index], mode: str = "constant", value: float | None = None) -> Value:
    require(mode == "constant" or all(amount >= 0 for amount in pad), "cropping beside constant padding")
    amounts = [*[(0, 0)] * (input.ndim - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]
    return graph.pad(input, amounts, _PAD_MODES[mode], float(value or 0))


def _batch_norm(
    graph: Graph,
    input: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    require(not training, "a batch norm with stored statistics")
    return graph.batch_norm(input, weight, bias, running_mean, running_var, eps)


def _instance_norm(
    graph: Graph,
    input: Value,
    running_mean: None = None,
    running_var: None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    require(use_input_stats and running_mean is running_var is None, "an instance norm without stored statistics")
    return graph.group_norm(input, int(input.shape[1]), weight, bias, eps)


def _layer_norm(
    graph: Graph, input: Value, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    y = graph.layer_norm(input, range(input.ndim - len(normalized_shape), input.ndim), eps)
    y = y if weight is None else graph.apply("multiply", y, weight)
    return y if bias is None else graph.apply("add", y, bias)


def _length(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    return graph.apply("sqrt", graph.reduce("sum", graph.apply("multiply", x, x), axes))


def weight_norm(graph: Graph, v: Value, g: Value, dim: int = 0) -> Value:
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != axis_of(dim, v.ndim)]
    return graph.apply("multiply", v, graph.apply("divide", g, _length(graph, v, axes)))


def _normalize(graph: Graph, input: Value, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Value:
    require(p == 2, "the Euclidean norm")
    return graph.apply("divide", input, graph.apply("maximum", _length(graph, input, per_axis(dim, 1)), eps))


def _pixel_shuffle(graph: Graph, input: Value, upscale_factor: int) -> Value:
    side, (*outer, channels, height, width) = int(upscale_factor), input.shape
    blocks = graph.reshape(input, (*outer, channels // side**2, side, side, height, width))
    y = graph.permute(blocks, (*range(len(outer) + 1), -2, -4, -1, -3))
    return graph.reshape(y, (*outer, channels // side**2, height * side, width * side))


def _pixel_unshuffle(graph: Graph, input: Value, downscale_factor: int) -> Value:
    side, (*outer, channels, height, width) = int(downscale_factor), input.shape
    blocks = graph.reshape(input, (*outer, channels, height // side, side, width // side, side))
    y = graph.permute(blocks, (*range(len(outer) + 1), -3, -1, -4, -2))
    return graph.reshape(y, (*outer, channels * side**2, height // side, width // side))


def _glu(graph: Graph, input: Value, dim: int = -1) -> Value:
    half, axis = input.shape[dim] // 2, axis_of(dim, input.ndim)
    value, gate = (graph.narrow(input, axis, start, half) for start in (0, half))
    return graph.apply("multiply", value, graph.apply("sigmoid", gate))


def _reduction(kind: Any) -> Callable[..., Value]:
    def rule(graph: Graph, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
        axes = () if dim is None else per_axis(dim, 1)
        return graph.reduce(kind, input, axes or range(input.ndim), keepdim)

    return rule


def _softmax(
    logarithmic: bool, graph: Graph, input: Value, dim: int, _stacklevel: int = 3, dtype: None = None
) -> Value:
    require(dim is not None, "a softmax that names its axis")
    return graph.softmax(input, [dim], logarithmic)


def _matmul(graph: Graph, input: Value, other: Value) -> Value:
    require(other.ndim == 2, "a product with one matrix")
    return graph.linear(input, graph.permute(other, (1, 0)))


def _dot(graph: Graph, input: Value, other: Value) -> Value:
    """A spectral norm takes these."""
    return graph.reduce("sum", graph.apply("multiply", input, other), [-1], keepdims=False)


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
OTHERS: dict[str, Callable[..., Value]] = {
    "pad": _pad,
    "linear": lambda graph, input, weight, bias=None: graph.linear(input, weight, bias),
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": lambda graph, input, num_groups, weight=None, bias=None, eps=1e-5: graph.group_norm(
        input, num_groups, weight, bias, eps
    ),
    "layer_norm": _layer_norm,
    "normalize": _normalize,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "glu": _glu,
}
REDUCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _reduction(name.removeprefix("a")) for name in ("sum", "mean", "amax", "amin")},
    **dict.fromkeys(("mv", "dot", "vdot"), _dot),
    "softmax": partial(_softmax, False),
    "log_softmax": partial(_softmax, True),
    "matmul": _matmul,
}
