"""Window geometry, one axis at a time, for every rank and operation."""

from dataclasses import dataclass
from typing import TypeAlias

from faltung.core.errors import ShapeError

Padding: TypeAlias = str | tuple[int, int]

PADDING_NAMES = ("valid", "same", "same_lower", "full", "causal")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
_WIDEST_BORDER = 2**16


@dataclass(frozen=True)
class Axis:
    """How a window moves along one axis: tap t of window p lies on sample `p * stride + t * dilation - before`.

    A transposed convolution has the axis of the convolution whose input gradient it is, so its input is `count`
    long and its output `size` long. Its output padding can make `after` negative.
    """

    size: int
    count: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return window_extent(self.taps, self.dilation)

    @property
    def is_padded(self) -> bool:
        """Whether any tap lies outside the samples."""
        return self.before > 0 or (self.count - 1) * self.stride + self.extent - self.before > self.size


def window_extent(taps: int, dilation: int) -> int:
    return dilation * (taps - 1) + 1


def resolve_padding(padding: Padding, extent: int, same_total: int) -> tuple[int, int]:
    """Return the amounts before and after; `same_total` is what the two "same" names share out."""
    if not isinstance(padding, str):
        return padding
    less, more = same_total // 2, same_total - same_total // 2
    return {
        "valid": (0, 0),
        "full": (extent - 1, extent - 1),
        "causal": (extent - 1, 0),
        "same": (less, more),
        "same_lower": (more, less),
    }[padding]


def forward_axis(index: int, size: int, taps: int, stride: int, dilation: int, padding: Padding) -> Axis:
    """Spatial axis number `index` of a window that slides over `size` samples."""
    extent = window_extent(taps, dilation)
    before, after = resolve_padding(padding, extent, max(0, (size - 1) // stride * stride + extent - size))
    if before + size + after < extent:
        raise ShapeError(
            f"on spatial axis {index} the window spans {extent} samples ({taps} taps, dilation {dilation}) but the "
            f"padded input has {before + size + after} ({size} plus padding {before} and {after}). "
            "Use a smaller kernel or dilation, or more padding."
        )
    return Axis(size, (before + size + after - extent) // stride + 1, taps, stride, dilation, before, after)


def transposed_axis(
    index: int, count: int, taps: int, stride: int, dilation: int, padding: Padding, output_padding: int
) -> Axis:
    """Spatial axis number `index` of a transposed convolution of `count` samples."""
    extent = window_extent(taps, dilation)
    if output_padding >= max(stride, dilation):
        raise ShapeError(
            f"output_padding is {output_padding} on spatial axis {index} but must be below the larger of "
            f"stride ({stride}) and dilation ({dilation})"
        )
    before, after = resolve_padding(padding, extent, max(0, extent - stride))
    if padding in ("same", "same_lower", "causal"):
        if output_padding:
            raise ShapeError(f"padding={padding!r} fixes the output's size, so output_padding must be 0")
        before = 0 if padding == "causal" else before
        after = extent - stride - before
    uncropped = (count - 1) * stride + extent + output_padding
    if uncropped <= before + after:
        raise ShapeError(
            f"on spatial axis {index} padding crops {before} and {after} samples from an output of {uncropped}, "
            "which leaves none. Use less padding."
        )
    return Axis(uncropped - before - after, count, taps, stride, dilation, before, after - output_padding)


def check_padding_mode(index: int, axis: Axis, mode: str, bordered: bool = False) -> None:
    """Hold the modes that PyTorch has to its limits: one reflection, or one turn.

    A `bordered` input gradient has its padding added back position by position, which limits the other modes too.
    """
    others = max(axis.size, _WIDEST_BORDER) if bordered and mode != "zeros" else None
    limit = {"reflect": axis.size - 1, "circular": axis.size}.get(mode, others)
    if limit is not None and max(axis.before, axis.after) > limit:
        raise ShapeError(
            f"padding is ({axis.before}, {axis.after}) on spatial axis {index} of size {axis.size}, but "
            f"padding_mode={mode!r} takes at most {limit} on each side"
        )
