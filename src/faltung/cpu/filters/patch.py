"""Packing a filter's block and its halo into scratch, row by row.

A convolution's `pack` cannot serve here. It has one padding mode for all axes, where `ndimage` has one for each, and it
copies each mirrored border as a box of its own, which is slow for the one or two columns beside a small window.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faltung.cpu.jit import Index, Kernel, Pointer, Value, Variable, clamp, dot, routine, where
from faltung.cpu.micro.copy import Route, View, copy, fill
from faltung.cpu.micro.epilogue import Epilogue, finish
from faltung.cpu.micro.padding import resolve


class RowPacking(NamedTuple):
    """The arguments of `pack_rows`. Both views have the outer axes, then a row's pixels, then a pixel's channels."""

    source: View
    target: View
    sizes: tuple[Index, ...]
    modes: tuple[str, ...]
    channels: Index
    route: Route
    prologue: Epilogue | None
    numbers: Pointer
    """The constant of the mode "zeros", and the prologue's operand."""
    border: Pointer
    """Scratch for the place in the patch and the sample of each pixel that lies beyond a row's ends."""


def _sample(k: Kernel, position: Value, size: Index, mode: str) -> Value:
    """Return the index of the sample that a padded position shows, or -1 for the constant."""
    sample = k.variable(position)
    with k.when((position < 0) | (position >= size)):
        sample.value = k.index(-1) if mode == "zeros" else resolve(position, size, mode).first
    return sample.value


def _rows(
    k: Kernel, rows: RowPacking, origins: Sequence[Index], counts: Sequence[Index]
) -> Iterator[list[tuple[Value, Value]]]:
    """Loop over the patch's rows, giving for each outer axis the index in the patch and that in the input."""
    if len(counts) == 1:
        yield []
        return
    axis = len(rows.sizes) - len(counts)
    for place in k.range(counts[0], nonempty=True):
        sample = _sample(k, origins[0] + place, rows.sizes[axis], rows.modes[axis])
        yield from ([(place, sample), *inner] for inner in _rows(k, rows, origins[1:], counts[1:]))


def _list_border(k: Kernel, rows: RowPacking, origin: Index, first: Index, last: Index, count: Index) -> Variable:
    listed = k.variable(0)
    for number in k.range(count - (last - first)):
        place = where(number < first, number, number + (last - first))
        sample = _sample(k, origin + place, rows.sizes[-1], rows.modes[-1])
        rows.border[listed.value], rows.border[listed.value + 1] = place * rows.channels, sample
        listed.value += 2
    return listed


@routine
def pack_rows(k: Kernel, rows: RowPacking, origins: tuple[Index, ...], counts: tuple[Index, ...]) -> None:
    first, last = (clamp(end - origins[-1], 0, counts[-1]) for end in (0, rows.sizes[-1]))
    listed, (pixel, channel) = _list_border(k, rows, origins[-1], first, last, counts[-1]), rows.source.strides[-2:]
    constant, operand = rows.numbers[0], [View(rows.numbers + 1, (0, 0))] * (rows.prologue is not None)
    for indices in _rows(k, rows, origins, counts):
        places, samples = zip(*indices, strict=True)
        target, source = rows.target.at(*places).pointer, rows.source.at(*samples).pointer
        is_constant: Index = False
        for sample, mode in zip(samples, rows.modes, strict=False):
            is_constant = is_constant | (sample < 0) if mode == "zeros" else is_constant
        for case in k.cases(is_constant, True):
            if case == 0:
                fill(k, target, counts[-1] * rows.channels, constant)
                continue
            with k.when(first < last):
                views = (
                    View(target + first * rows.channels, (rows.channels, 1)),
                    View(source + (origins[-1] + first) * pixel, (pixel, channel)),
                )
                copy(k, rows.route, (last - first, rows.channels), *views, *operand, epilogue=rows.prologue)
            for entry in k.range(0, listed.value, 2):
                place, sample = rows.border[entry], rows.border[entry + 1]
                for number in k.times(rows.channels):
                    value = source[dot([where(sample < 0, 0, sample), number], [pixel, channel])]
                    value = finish(value, rows.prologue, target.dtype, [view.pointer[0] for view in operand])
                    target[place + number] = where(sample < 0, constant, value)
