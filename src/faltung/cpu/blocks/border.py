"""The input gradient under a padding mode: that of the padded input, with its border added back.

Blocks split the padded input. Each adds to its own samples the padding that shows them. Mostly that lies in the same
block. A *foreign* slice of padding, which does not, is computed again, so no task waits for another or adds to its
sums.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from faltung.cpu.jit import Index, Kernel, Value, ceil_div, routine, where
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.padding import resolve


class BorderAxis(NamedTuple):
    """One axis, counted in outputs: `size` samples from `lead` on, with padding before and after them."""

    lead: Index
    before: Index
    size: Index
    after: Index
    up: Index


class BorderSlice(NamedTuple):
    """The positions to compute along one axis, and which of their outputs go where in the block."""

    start: Index
    positions: Index
    source: Index
    target: Index
    results: Index
    foreign: Index


class GradientBorder(NamedTuple):
    mode: str
    axes: tuple[BorderAxis, ...]
    spare: Index
    """How far after the block's sums those of a foreign slice lie."""
    period: Index
    """The interleaved phases of the last axis, as in the `Store`."""

    def has_samples(self, corner: Sequence[Index], spans: Sequence[Index]) -> Index:
        found: Index = True
        for axis, start, span in zip(self.axes, corner, spans, strict=True):
            found &= (start < axis.lead + axis.size) & (start + span > axis.lead)
        return found

    def _padding(self, axis: BorderAxis, turn: Value, start: Index, span: Index) -> tuple[Index, Index, Index, Index]:
        """Return the places in the block of padding element `turn`, from 1 on, and of the sample that it shows.

        Two flags follow, which say whether each lies inside the block.
        """
        position = where(turn <= axis.before, -turn, axis.size + turn - axis.before - 1)
        place, sample = (axis.lead + at - start for at in (position, resolve(position, axis.size, self.mode).first))
        return place, sample, (place >= 0) & (place < span), (sample >= 0) & (sample < span)

    def slices(
        self, k: Kernel, corner: Sequence[Index], spans: Sequence[Index], number: int = 0
    ) -> Iterator[list[BorderSlice]]:
        """Loop over the block itself, and then every other combination of its own range and foreign slices."""
        if number == len(self.axes):
            yield []
            return
        axis, start, span = self.axes[number], corner[number], spans[number]
        for turn in k.range(1 + axis.before + axis.after, nonempty=True):
            place, sample, has_place, has_sample = self._padding(axis, turn, start, span)
            foreign = (turn > 0) & has_sample & ~has_place
            with k.when((turn == 0) | foreign):
                own = BorderSlice(start // axis.up, span // axis.up, 0, 0, span, False)
                other = BorderSlice((start + place) // axis.up, 1, (start + place) % axis.up, sample, 1, foreign)
                here = BorderSlice._make([*map(partial(where, foreign), other[:-1], own[:-1]), foreign])
                for inner in self.slices(k, corner, spans, number + 1):
                    yield [here, *inner]

    def add(
        self, k: Kernel, sums: View, channels: Sequence[Index], slices: Sequence[BorderSlice], distance: Index
    ) -> None:
        """Add the slices' outputs, whose sums lie `distance` after the block's, to the block."""

        def place(indices: list[Index]) -> View:
            last = k.index(indices[-1])
            return sums.at(0, 0, *indices[:-1], last // self.period, last % self.period)

        *outer, last = (each.results for each in slices)
        counts = *channels, *outer, ceil_div(last, self.period), where(last < self.period, last, self.period)
        source = place([each.source for each in slices]).pointer + distance
        _add(k, counts, place([each.target for each in slices]), View(source, sums.strides))

    def add_own(
        self, k: Kernel, sums: View, channels: Sequence[Index], corner: Sequence[Index], spans: Sequence[Index]
    ) -> None:
        """Add the padding that lies in the block, axis by axis, so that corners arrive by way of edges."""
        whole = [BorderSlice(0, 0, 0, 0, span, False) for span in spans]
        for number, axis in list(enumerate(self.axes))[1:]:
            for turn in k.range(1, 1 + axis.before + axis.after):
                place, sample, has_place, has_sample = self._padding(axis, turn, corner[number], spans[number])
                with k.when(has_place & has_sample):
                    slices = [*whole[:number], BorderSlice(0, 0, place, sample, 1, False), *whole[number + 1 :]]
                    self.add(k, sums, channels, slices, 0)


@routine
def _add(k: Kernel, counts: tuple[Index, ...], target: View, source: View) -> None:
    """Add `source` to `target`. The channels are the inner loop, since a slice is thin along some other axis."""
    for indices in k.grid(counts[2:]):
        lines = target.at(0, 0, *indices), source.at(0, 0, *indices)
        for channel in k.grid(counts[:2]):
            lines[0].at(*channel).pointer[0] += lines[1].at(*channel).pointer[0]
