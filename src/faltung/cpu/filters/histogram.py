"""Ranks of bytes in a large rectangle, at a cost that does not depend on its size.

Each column of the patch has a cumulative histogram of the rows under the window, and the window's is their sum. A step
down changes two samples of each column, and a step along a row two columns. All 256 bins are one wide vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.dtypes import INT8, INT16, INT32, DType
from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert, maximum, routine
from faltung.cpu.micro.copy import View, fill
from faltung.cpu.runtime.memory import Arena

_BINS = 256


class HistogramRank(NamedTuple):
    target: Pointer
    columns: Pointer
    """The histograms: a window's width of empty ones, and then those of the patch's columns."""
    total_type: DType
    taps: tuple[Index, ...]
    rank: Index

    @staticmethod
    def plan(scratch: Arena, target: Pointer, taps: tuple[int, ...], rank: int, row: Index) -> "HistogramRank":
        is_narrow = taps[0] < 2**7 and taps[0] * taps[1] < 2**15
        columns = scratch.take((taps[1] + row) * _BINS, INT8 if is_narrow else INT16)
        return HistogramRank(target, columns, INT16 if is_narrow else INT32, taps, rank)

    def __call__(self, k: Kernel, patch: View, box: Sequence[Index]) -> None:
        _slide_histogram(k, self, patch.pointer, patch.strides[0], box[0], box[1])


def _counted(sample: Value, dtype: DType) -> Value:
    """Return the cumulative histogram of one sample. It compares signed bytes, as every processor can."""
    signed = (sample if sample.dtype == INT8 else sample ^ 0x80).bits(INT8)
    return convert(sample.k.constant(range(-128, 128), INT8) >= signed, dtype)


@routine
def _slide_histogram(k: Kernel, job: HistogramRank, patch: Pointer, pitch: Index, rows: Index, length: Index) -> None:
    (height, width), dtype = job.taps, job.columns.dtype
    span, columns = length + width - 1, job.columns + width * _BINS
    fill(k, job.columns, (width + span) * _BINS, k.constant(0, dtype))
    # Start as if under the row before the first, which is taken to be a copy of the first.
    for column in k.range(span, nonempty=True):
        counts = k.variable(k.constant(0, dtype, _BINS))
        for row in k.range(-1, height - 1, nonempty=True):
            counts.value += _counted(patch[maximum(row, 0) * pitch + column], dtype)
        columns[column * _BINS] = counts.value
    for row in k.range(rows, nonempty=True):
        leaving, entering = patch + maximum(row - 1, 0) * pitch, patch + (row + height - 1) * pitch
        # Less the rank and one, so that just the bins below the result are negative.
        totals = k.variable(convert(-1 - job.rank, job.total_type).broadcast(_BINS))
        for column in k.range(span, nonempty=True):
            counted = columns.vector(column * _BINS, _BINS) - _counted(leaving[column], dtype)
            columns[column * _BINS] = counted = counted + _counted(entering[column], dtype)
            totals.value += convert(counted - job.columns.vector(column * _BINS, _BINS), job.total_type)
            with k.when(column >= width - 1):
                below = -(totals.value >> (8 * job.total_type.itemsize - 1)).sum()
                result = below - 128 if patch.dtype == INT8 else below
                job.target[row * pitch + column - (width - 1)] = convert(result, patch.dtype)
