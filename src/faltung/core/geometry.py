"""Window geometry, one axis at a time, for every rank and operation."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from faltung.core.buckets import follows_inputs
from faltung.core.errors import ShapeError
from faltung.core.symbolic import Index, SymInt, ceil_div, maximum, round_up

Padding: TypeAlias = int | str | tuple[int, int]
"""The padding of one axis: the amount on both sides, a name, or the amounts before and after."""

PADDING_NAMES = ("valid", "same", "same_lower", "full", "causal")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
_WIDEST_BORDER = 2**16
_WIDE_WINDOW, _WIDE_DILATION = 12, 4


@dataclass(frozen=True)
class Axis:
    """How a window moves along one axis: tap t of window p lies on sample `p * stride + t * dilation - before`.

    A transposed convolution has the axis of the convolution whose input gradient it is, so its input is `count`
    long and its output `size` long. Its output padding can make `after` negative.
    """

    size: Index
    count: Index
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: Index = 0
    after: Index = 0
    loose: bool = False
    """Whether the axis stands for a whole bucket of sizes, so that a choice must not count on its very length."""

    @property
    def extent(self) -> int:
        return window_extent(self.taps, self.dilation)

    @property
    def is_padded(self) -> bool:
        """Whether any tap lies outside the samples."""
        return bool((self.before > 0) | ((self.count - 1) * self.stride + self.extent - self.before > self.size))

    @property
    def varies(self) -> bool:
        """Whether the size is symbolic. One sample or one window is a case of its own, whose size is then fixed."""
        return type(self.size) is SymInt and bool(self.size > 1) and bool(self.count > 1)

    def narrow_class(self) -> int | None:
        """Return the count, rounded up a little, if the windows are wide and few. One tile more then costs much."""
        is_wide = self.extent >= _WIDE_WINDOW or (self.taps > 1 and self.dilation >= _WIDE_DILATION)
        if self.stride > 1 or not is_wide or follows_inputs(self.count) or self.count > 4 * self.extent:
            return None
        step = max(self.dilation, ceil_div(self.extent, 4))
        while step > 4 and 2 * self.count <= step:
            step = ceil_div(step, 2)
        return int(ceil_div(self.count, step)) * step

    def representative(self, count: int, loose: bool, exact_padding: bool) -> "Axis":
        """Return this axis in plain ints, with about `count` windows if it varies."""
        if not self.varies:
            return replace(
                self, size=int(self.size), count=int(self.count), before=int(self.before), after=int(self.after)
            )
        before, after = self.before, self.after
        if not (exact_padding or self.taps == 1) and SymInt in (type(before), type(after)):
            before = after = self.extent // 2
        before, after = int(before), int(after)
        size = round_up(max((count - 1) * self.stride + self.extent - before - after, 2), self.stride)
        count = (before + size + after - self.extent) // self.stride + 1
        return Axis(size, count, self.taps, self.stride, self.dilation, before, after, loose)


def window_extent(taps: int, dilation: int) -> int:
    return dilation * (taps - 1) + 1


def same_total(size: Index, extent: int, stride: int) -> Index:
    """The padding that gives a window for each step of the stride over `size` samples."""
    return maximum(extent - 1 - (size - 1) % stride, 0)


def resolve_padding(padding: Padding, extent: int, total: Index) -> tuple[Index, Index]:
    """Return the amounts before and after; `total` is what the two "same" names share out."""
    if not isinstance(padding, str):
        return padding if isinstance(padding, tuple) else (padding, padding)
    less, more = total // 2, total - total // 2
    return {
        "valid": (0, 0),
        "full": (extent - 1, extent - 1),
        "causal": (extent - 1, 0),
        "same": (less, more),
        "same_lower": (more, less),
    }[padding]


def forward_axis(index: int, size: Index, taps: int, stride: int, dilation: int, padding: Padding) -> Axis:
    """Describe spatial axis number `index` of a window that slides over `size` samples."""
    extent = window_extent(taps, dilation)
    before, after = resolve_padding(padding, extent, same_total(size, extent, stride))
    if before + size + after < extent:
        raise ShapeError(
            f"on spatial axis {index} the window spans {extent} samples ({taps} taps, dilation {dilation}) but the "
            f"padded input has {before + size + after} ({size} plus padding {before} and {after}). "
            "Use a smaller kernel or dilation, or more padding."
        )
    # With the constants added up first, a window that keeps the size gives the very same `SymInt`.
    count = (size + (before + after - extent + stride)) // stride
    return Axis(size, count, taps, stride, dilation, before, after)


def transposed_axis(
    index: int, count: Index, taps: int, stride: int, dilation: int, padding: Padding, output_padding: int
) -> Axis:
    """Describe spatial axis number `index` of a transposed convolution of `count` samples."""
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
    others = maximum(axis.size, _WIDEST_BORDER) if bordered and mode != "zeros" else None
    limit = {"reflect": axis.size - 1, "circular": axis.size}.get(mode, others)
    if limit is not None and maximum(axis.before, axis.after) > limit:
        raise ShapeError(
            f"padding is ({axis.before}, {axis.after}) on spatial axis {index} of size {axis.size}, but "
            f"padding_mode={mode!r} takes at most {limit} on each side"
        )
