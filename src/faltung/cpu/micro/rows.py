"""The depthwise microkernel for a channels-last image, which it reads in place.

Rows that lie in the padding are left out of a list, and samples beyond the ends of a row are read from a vector of
padding. So nothing is packed, and each sample is fetched once for each row of taps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, clamp, convert, dot, routine, where
from faltung.cpu.micro.copy import View, strided
from faltung.cpu.micro.dot import DotProduct
from faltung.cpu.micro.epilogue import Epilogue, finish_together
from faltung.cpu.micro.offsets import Offsets


@dataclass(frozen=True)
class RowTile:
    """The register tile: `outputs` neighbours in a row, by one vector of channels."""

    dot: DotProduct
    outputs: int
    taps: int
    stride: int
    padding: int
    """The most samples that a row lacks at either end."""


class OuterAxis(NamedTuple):
    """The window along an axis other than the last."""

    taps: Index
    stride: Index
    dilation: Index
    samples: Index


class RowArgs(NamedTuple):
    """The run-time arguments of `row_microkernel`. The views have the axes of positions, and contiguous channels."""

    source: View
    weights: View
    bias: Pointer | None
    targets: tuple[View, ...]
    """The result, and the epilogue's operands."""
    channels: Index
    origins: tuple[Index, ...]
    counts: tuple[Index, ...]
    outer: tuple[OuterAxis, ...]
    row_samples: Index
    room: Pointer
    """Scratch for the list of the rows of taps."""
    blank: Pointer
    """Scratch for a vector of padding."""
    zero_point: Pointer | None
    epilogue: Epilogue | None


@routine
def row_microkernel(k: Kernel, tile: RowTile, args: RowArgs) -> None:
    *counts, count = args.counts
    zero = args.zero_point[0] if args.zero_point else k.constant(0, args.blank.dtype)
    args.blank[0] = convert(zero, args.blank.dtype).broadcast(k.lanes(tile.dot.total))
    for position in k.grid(counts):
        lines, source = k.variable(0), args.source.pointer
        for in_source, in_weights in _lines(k, args, position):
            args.room[2 * lines.value], args.room[2 * lines.value + 1] = in_source, in_weights
            lines.value += 1
        for case in k.cases(count >= tile.outputs, True):
            width = (tile.outputs, 1)[case]
            for first in k.cover(count, width):
                targets = [view.at(*position, first) for view in args.targets]
                _tile(k, tile, args, width, Offsets(args.room, lines.value), source, first * tile.stride, targets)


def _lines(
    k: Kernel, args: RowArgs, position: Sequence[Index], taps: Sequence[Index] = ()
) -> Iterator[tuple[Index, Index]]:
    """Yield the offsets in the source and in the weights of each row of taps that is not in the padding."""
    axis = len(taps)
    if axis == len(position):
        shifts = [
            at * reach.stride + tap * reach.dilation for at, tap, reach in zip(position, taps, args.outer, strict=True)
        ]
        yield k.index(dot(shifts, args.source.strides[:-1])), k.index(dot(taps, args.weights.strides[:-1]))
        return
    reach = args.outer[axis]
    origin = args.origins[axis] + position[axis] * reach.stride
    first, last = (clamp(ceil_div(end - origin, reach.dilation), 0, reach.taps) for end in (0, reach.samples))
    for tap in k.range(first, last):
        yield from _lines(k, args, position, (*taps, tap))


def _tile(
    k: Kernel,
    tile: RowTile,
    args: RowArgs,
    width: int,
    lines: Offsets,
    source: Pointer,
    shift: Value,
    targets: Sequence[View],
) -> None:
    dtype, pixel, span = tile.dot.total, args.source.strides[-1], (width - 1) * tile.stride + tile.taps
    lanes, ends = k.lanes(dtype), [place for place in range(span) if not tile.padding <= place < span - tile.padding]
    start = args.origins[-1] + shift
    exists = {place: (start + place >= 0) & (start + place < args.row_samples) for place in ends}
    for channel in k.range(0, args.channels, lanes, nonempty=True):
        sums = k.zeros(width, 1, dtype)
        for in_source, in_weights in lines.each(k):
            taps = strided(args.weights.pointer + (in_weights + channel), args.weights.strides[-1], tile.taps)
            weights = [tap.vector() for tap in taps]
            for place, at in enumerate(strided(source + (in_source + shift * pixel + channel), pixel, span)):
                if place in exists:
                    at = k.pointer(where(exists[place], at.address(), args.blank.address()), at.dtype)
                sample = convert(at.vector(0, lanes), dtype)
                if args.zero_point:
                    sample -= convert(args.zero_point.fixed(0), dtype)
                for tap, weight in enumerate(weights):
                    output, between = divmod(place - tap, tile.stride)
                    if 0 <= output < width and not between:
                        sums[output, 0] = tile.dot.add(sums[output, 0], weight, sample)
        results, *operands = (strided(view.pointer + channel, view.strides[-1], width) for view in targets)
        totals = [sums[cell] + args.bias.vector(channel) if args.bias else sums[cell] for cell in sums]
        for part in (slice(first, first + 4) for first in range(0, width, 4)):
            blocks = [totals[part], *([at.vector(0, lanes) for at in operand[part]] for operand in operands)]
            for result, value in zip(
                results[part], finish_together(blocks, args.epilogue, results[0].dtype), strict=True
            ):
                result[0] = value
