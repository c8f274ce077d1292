"""The attributes of convolutions and pools, as the options of a graph and of `faltung.conv`."""

from collections.abc import Sequence
from typing import Any

from faltung.core.errors import ShapeError
from faltung.core.geometry import resolve_padding, same_total, window_extent
from faltung.core.symbolic import Index, maximum
from faltung.onnx.model import OnnxNode

_AUTO_PADS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
_SAME = ("same", "same_lower")


def window_options(node: OnnxNode, rank: int) -> dict[str, Any]:
    """Return a node's strides, dilations and padding. A padding that is named follows the sizes of each run."""
    auto_pad = node.attributes["auto_pad"] or "NOTSET"
    if auto_pad not in ("NOTSET", *_AUTO_PADS):
        raise ShapeError(f"auto_pad is {auto_pad!r} but must be NOTSET, {', '.join(_AUTO_PADS)}")
    pads = _per_axis(node, "pads", 2 * rank, 0)
    return {
        "stride": _per_axis(node, "strides", rank, 1),
        "dilation": _per_axis(node, "dilations", rank, 1),
        "padding": _AUTO_PADS.get(auto_pad) or list(zip(pads[:rank], pads[rank:], strict=True)),
    }


def convolution_options(node: OnnxNode, x: Sequence[Index], weight: Sequence[Index]) -> dict[str, Any]:
    """Return the options of `Graph.conv`. A transposed convolution has `crop` in place of `padding`."""
    rank, taps = len(x) - 2, list(weight[2:])
    if len(weight) != len(x) or (node.attributes.get("kernel_shape") or taps) != taps:
        kernel = node.attributes.get("kernel_shape", "the kernel")
        raise ShapeError(f"the weight has shape {tuple(weight)}, which does not fit x of shape {tuple(x)} and {kernel}")
    options = window_options(node, rank) | {"groups": node.attributes["group"]}
    if node.operator != "ConvTranspose":
        return options
    padding, extras = options.pop("padding"), _per_axis(node, "output_padding", rank, 0)
    wanted = node.attributes.get("output_shape") and _per_axis(node, "output_shape", rank, 1)
    options["crop"] = []
    for axis, (stride, dilation, extra) in enumerate(zip(options["stride"], options["dilation"], extras, strict=True)):
        reach = window_extent(taps[axis], dilation) + extra
        if wanted or padding in _SAME:
            total = (x[axis + 2] - 1) * stride + reach - wanted[axis] if wanted else max(reach - stride, 0)
            # Outputs that no sample reaches come last, as in ONNX Runtime.
            before = (maximum(total, 0) + (padding != "same")) // 2
            after = total - before
        else:
            before, after = (0, 0) if padding == "valid" else padding[axis]
        options["crop"].append((before, after - extra))
    return options


def pool_options(node: OnnxNode, sizes: Sequence[Index]) -> dict[str, Any]:
    """Return the options of `Graph.pool`. ONNX Runtime works out "same" padding as if there were no dilation."""
    options, taps = window_options(node, len(sizes)), _per_axis(node, "kernel_shape", len(sizes), 1)
    is_same = options["padding"] in _SAME
    if is_same and max(options["dilation"]) > 1:
        totals = map(same_total, sizes, taps, options["stride"])
        options["padding"] = [resolve_padding(options["padding"], 1, total) for total in totals]
        is_same = False
    return options | {
        "ceil_mode": bool(node.attributes.get("ceil_mode")) and not is_same,
        "count_include_pad": bool(node.attributes.get("count_include_pad")),
    }


def skipped_samples(node: OnnxNode, sizes: Sequence[Index], taps: Sequence[Index]) -> list[Index]:
    """Return how many samples of each axis lie before the first window.

    Where windows are shorter than their stride, "same" padding can come out negative. ONNX Runtime then crops.
    """
    auto_pad = _AUTO_PADS.get(node.attributes["auto_pad"])
    if auto_pad not in _SAME or node.operator == "ConvTranspose" or len(taps) != len(sizes):
        return [0] * len(sizes)
    # Of the samples that no window covers, this many stay at the end before the rest is shared out.
    spare = (auto_pad == "same_lower") + ("Conv" in node.operator)
    return [
        maximum((size - 1) % stride + 1 - count - spare, 0) // 2 if stride - count - spare > 1 else 0
        for size, count, stride in zip(sizes, taps, _per_axis(node, "strides", len(sizes), 1), strict=True)
    ]


def _per_axis(node: OnnxNode, name: str, count: int, least: int) -> list[int]:
    values = node.attributes.get(name) or [least] * count
    if len(values) != count or any(value < least for value in values):
        raise ShapeError(f"{name} is {values} but must be {count} numbers of at least {least}")
    return values
