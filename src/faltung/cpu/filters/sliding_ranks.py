"""The choice among the rank kernels, and the schedule of the two that slide a window one output at a time."""

import math

import numpy as np

from faltung.core.dtypes import is_float
from faltung.core.filters import FilterProblem
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit
from faltung.cpu.filters.blocks import ONE_CHANNEL, FilterAxis, FilterSchedule, filter_axes, footprint_of, in_box
from faltung.cpu.filters.histogram import HistogramRank
from faltung.cpu.filters.ordinals import OrdinalRank
from faltung.cpu.filters.sort_keys import ToSortKeys
from faltung.cpu.jit import ceil_div, current_target, minimum
from faltung.cpu.micro.copy import View
from faltung.cpu.runtime.memory import Arena

# A network of more taps takes too long to compile.
_MOST_NETWORK_TAPS = 128
# For each lane of a vector, a network of up to this many taps has fewer instructions than a sliding window. It shares
# gates only between rows, so a window within one row gets the second figure.
_TAPS_PER_LANE, _ROW_TAPS_PER_LANE = 32, 8
# A network is compiled for its footprint, which pays from this many outputs on, times the square of the taps.
_LEAST_OUTPUTS = 8
# Longer blocks sort less of their halo twice, but their windows are sparser among the ordinals.
_PER_HALO, _LEAST_BLOCK, _MOST_PATCH = 2, 256, 1 << 19
# The histograms of a block's columns should stay in the second-level cache.
_HISTOGRAM_BLOCK, _WIDEST_HISTOGRAM = (128, 256), 2048


def suits_network(problem: FilterProblem) -> bool:
    filter_pass = problem.terms[0][0]
    taps, is_row = np.count_nonzero(footprint_of(filter_pass)), math.prod(filter_pass.taps) == filter_pass.taps[-1]
    most = current_target().lanes(problem.arithmetic.dtype) * (_ROW_TAPS_PER_LANE if is_row else _TAPS_PER_LANE)
    return bool(taps <= min(most, _MOST_NETWORK_TAPS) and problem.result.size >= _LEAST_OUTPUTS * int(taps) ** 2)


def _ordinal_extents(halos: list[int]) -> list[int]:
    least = math.ceil(_LEAST_BLOCK ** (1 / np.count_nonzero(halos)))
    fits = math.prod((_PER_HALO + 1) * halo or 1 for halo in halos) <= _MOST_PATCH
    return [max(_PER_HALO * halo if fits else halo // 2, least) if halo else 1 for halo in halos]


def sliding_schedule(problem: FilterProblem, scratch: Arena) -> FilterSchedule:
    """Windows slide along their longest axis, where the fewest samples change with a step."""
    axes, dtype = filter_axes(problem), problem.arithmetic.dtype
    box = sorted((axis for axis in axes if axis.halo), key=lambda axis: axis.halo)
    box = box if len(box) > 1 else [FilterAxis(), *box]
    filter_pass, halos = in_box(problem.terms[0][0], box)[0], [axis.halo for axis in box]
    footprint = footprint_of(filter_pass)
    by_histogram = dtype.itemsize == 1 and len(box) == 2 and footprint.all() and halos[1] < _WIDEST_HISTOGRAM
    if by_histogram:
        extents = [max(least, halo) if halo else 1 for least, halo in zip(_HISTOGRAM_BLOCK, halos, strict=True)]
    else:
        extents = _ordinal_extents(halos)
    splits = [EvenSplit.of(a.outputs, ceil_div(a.outputs, n), 1) for a, n in zip(box, extents, strict=True)]
    patch = TensorDesc.dense([extent + halo for extent, halo in zip(extents, halos, strict=True)], dtype)
    cleared = patch.size + current_target().lanes(dtype)
    samples, target = scratch.take(cleared, dtype), scratch.take(extents[0] * patch.strides[0], dtype)
    step: HistogramRank | OrdinalRank
    if by_histogram:
        step, cycles = HistogramRank.plan(scratch, target, filter_pass.taps, filter_pass.rank, patch.shape[1]), 40
    else:
        step = OrdinalRank.plan(scratch, target, footprint, filter_pass.rank, patch.strides, patch.size)
        cycles = 100 + 4 * step.chords.length
    return FilterSchedule(
        [axis for axis in axes if not axis.halo],
        box,
        ONE_CHANNEL,
        splits,
        minimum(extents[0], box[0].outputs),
        View(samples, (*patch.strides, 1)),
        cleared,
        (ToSortKeys(),) if is_float(dtype) else (),
        (step,),
        [target],
        problem.result.size * cycles,
    )
