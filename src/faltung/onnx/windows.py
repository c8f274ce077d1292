"""The attributes of convolutions and pools, as the options of a graph and of `faltung.conv`."""

from collections.abc import Sequence
from typing import Any

from faltung.core.errors import ShapeError
from faltung.core.geometry import window_extent
from faltung.core.symbolic import Index, maximum
from faltung.onnx.model import OnnxNode

_AUTO_PADS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def window_options(node: OnnxNode, rank: int) -> dict[str, Any]:
    """A padding that is named is worked out for the sizes of each run."""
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
    """A transposed convolution has `crop` in place of `padding`. A negative amount adds outputs."""
    rank, taps = len(x) - 2, list(weight[2:])
    if len(weight) != len(x) or (node.attributes.get("kernel_shape") or taps) != taps:
        kernel = node.attributes.get("kernel_shape", "the kernel")
        raise ShapeError(f"the weight has shape {tuple(weight)}, which does not fit x of shape {tuple(x)} and {kernel}")
    options = window_options(node, rank) | {"groups": node.attributes["group"]}
    if node.operator != "ConvTranspose":
        return options
    padding, extras = options.pop("padding"), _per_axis(node, "output_padding", rank, 0)
    # Some exporters put the batch and the channels in `output_shape`.
    wanted = node.attributes.get("output_shape", [])
    wanted = wanted[2:] if len(wanted) == rank + 2 else wanted and _per_axis(node, "output_shape", rank, 1)
    options["crop"] = []
    for axis, (stride, dilation, extra) in enumerate(zip(options["stride"], options["dilation"], extras, strict=True)):
        reach = window_extent(taps[axis], dilation) + extra
        if wanted or padding in ("same", "same_lower"):
            total = (x[axis + 2] - 1) * stride + reach - wanted[axis] if wanted else reach - stride
            # Outputs that no sample reaches come last, as in ONNX Runtime.
            before = (maximum(total, 0) + (padding != "same")) // 2
            after = total - before
        else:
            before, after = (0, 0) if padding == "valid" else padding[axis]
        options["crop"].append((before, after - extra))
    return options


def _per_axis(node: OnnxNode, name: str, count: int, least: int) -> list[int]:
    values = node.attributes.get(name) or [least] * count
    if len(values) != count or any(value < least for value in values):
        raise ShapeError(f"{name} is {values} but must be {count} numbers of at least {least}")
    return values
