"""Exact sums from `vpmaddubsw`, which x86 has for bytes where it lacks VNNI.

The instruction adds the products of two samples in 16 bits, and saturates. That cannot happen if the two samples add up
to at most 256, as nearly all do after a ReLU. A scan finds the steps of K where some do not, and those take two
instructions, one for each sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.dtypes import INT16, INT32, INT64
from faltung.cpu.jit import Index, Kernel, Known, Pointer, convert, maximum, routine
from faltung.cpu.jit.narrow import multiply_byte_pairs
from faltung.cpu.micro.offsets import Offsets
from faltung.cpu.runtime.memory import Arena

_LARGEST_SAFE_PAIR = 256


class StepSorter(NamedTuple):
    """Deals the entries of a table of steps into two tables in scratch: the safe ones, and those that may saturate."""

    tables: tuple[Pointer, Pointer]
    lengths: Pointer
    quads: int
    """The quads of samples that an entry stands for."""
    run: int
    """So many entries follow each other in the patch, and are scanned as one vector."""

    @staticmethod
    def plan(arena: Arena, entries: Index, quads: int, run: int) -> "StepSorter":
        tables = arena.take(2 * entries, INT64), arena.take(2 * entries, INT64)
        return StepSorter(tables, arena.take(2, INT64), Known(quads), Known(run))

    def __call__(self, k: Kernel, patch: Pointer, rows: Offsets, steps: Offsets, fresh: Index) -> Sequence[Offsets]:
        """Return the two tables. Unless the patch is `fresh`, they are those of the last call."""
        with k.when(fresh):
            _sort_steps(k, self, patch, rows, steps)
        return [Offsets(table, self.lengths[number]) for number, table in enumerate(self.tables)]


@routine
def _sort_steps(k: Kernel, sorter: StepSorter, patch: Pointer, rows: Offsets, steps: Offsets) -> None:
    lanes, lengths = sorter.quads * sorter.run, [k.variable(0), k.variable(0)]
    ones = k.constant(0x01010101, INT32, lanes)
    for first in k.range(0, steps.length, sorter.run):
        samples, peaks = patch + steps.pair(first)[0], k.variable(k.constant(0, INT16, 2 * lanes))
        for row, _ in rows.each(k):
            sums = multiply_byte_pairs((samples + row).cast(INT32).vector(0, lanes), ones)
            peaks.value = maximum(peaks.value, sums.bits(INT16))
        for entry in range(sorter.run):
            own = peaks.value.shuffle(range(2 * sorter.quads * entry, 2 * sorter.quads * (entry + 1)))
            is_large = convert((own > _LARGEST_SAFE_PAIR).any(), INT64)
            # Both tables get the entry, and one keeps it.
            for table, length, keeps in zip(sorter.tables, lengths, (1 - is_large, is_large), strict=True):
                table[2 * length.value], table[2 * length.value + 1] = steps.pair(first + entry)
                length.value += keeps
    sorter.lengths[0], sorter.lengths[1] = (length.value for length in lengths)
