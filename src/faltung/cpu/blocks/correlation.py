"""The forward pass and the input gradient as one problem: a correlation for each phase of the outputs.

Along an axis, output `q * up + phase` sums the inputs at `q * down + shift`, with one shift for each of the phase's
taps. A forward pass has one phase and `down` is its stride. An input gradient has `down` = 1 and a phase for each
step of its stride, so it never multiplies inserted zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from faltung.cpu.blocks.arrays import Arrays
from faltung.core.cache import cached_property
from faltung.core.dtypes import FLOAT32, FLOAT64, DType
from faltung.core.geometry import Axis
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.blocks.pack import Runs
from faltung.cpu.jit import Index, ceil_div, current_target, round_up, working_type
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.epilogue import Epilogue

# Sums in two levels keep float32 within its promised accuracy up to here, even if all terms are equal.
_MAX_FLOAT32_TERMS = 1 << 16
LONG_AXIS = 96


@dataclass(frozen=True)
class Walk:
    """One axis of a correlation."""

    samples: int
    results: int
    taps: int = 1
    up: int = 1
    down: int = 1
    first_shift: int = 0
    shift_step: int = 1
    """Tap t serves the phase for which `first_shift + t * shift_step + phase` is `up` times a whole shift."""
    lead: int = 0
    """The first outputs, which the result does not have."""
    border: tuple[int, int] = (0, 0)
    """The outputs just before the result's, and the last ones: padding whose gradient is added back."""

    @staticmethod
    def of(axis: Axis, transposed: bool, bordered: bool) -> "Walk":
        if bordered:
            lead, border = round_up(axis.before, axis.stride), (axis.before, axis.after)
            results = lead + axis.size + axis.after
            return Walk(
                axis.count, results, axis.taps, axis.stride, 1, axis.before - lead, -axis.dilation, lead, border
            )
        if transposed:
            return Walk(axis.count, axis.size, axis.taps, axis.stride, 1, axis.before, -axis.dilation)
        return Walk(
            axis.size, axis.count, axis.taps, 1, axis.stride if axis.count > 1 else 1, -axis.before, axis.dilation
        )

    def aligned(self) -> "Walk":
        """The same, begun so much earlier that the first tap serves the first phase."""
        lead = self.first_shift % self.up
        return replace(self, results=self.results + lead, first_shift=self.first_shift - lead, lead=self.lead + lead)

    @cached_property
    def positions(self) -> int:
        """How many values q takes."""
        return -(-self.results // self.up)

    @cached_property
    def size_class(self) -> int:
        """`positions`, as choices that change the code see it: long axes fall in classes a factor of 16 wide."""
        return (
            self.positions
            if self.positions < LONG_AXIS
            else 4 * LONG_AXIS << 4 * int(math.log(self.positions / LONG_AXIS, 16))
        )

    @property
    def size(self) -> int:
        """The outputs that the result has."""
        return self.results - self.lead - self.border[1]

    def shift(self, tap: Index) -> Index:
        return -(-(self.first_shift + tap * self.shift_step) // self.up)

    def phase_taps(self, phase: int) -> range:
        period = self.up // math.gcd(self.up, self.shift_step)
        serving = (
            t for t in range(min(period, self.taps)) if (self.first_shift + t * self.shift_step + phase) % self.up == 0
        )
        return range(next(serving, self.taps), self.taps, period)

    @cached_property
    def low(self) -> int:
        return int(min(self.shift(0), self.shift(self.taps - 1)))

    @cached_property
    def reach(self) -> int:
        """The inputs that one position spans."""
        return int(abs(self.shift(self.taps - 1) - self.shift(0))) + 1

    @cached_property
    def is_padded(self) -> bool:
        return self.low < 0 or (self.positions - 1) * self.down + self.low + self.reach > self.samples

    @property
    def is_pointwise(self) -> bool:
        return (
            self.taps == self.up == self.down == 1 and self.samples == self.results == self.size and not self.is_padded
        )

    def runs(self, extent: int, *, contiguous: bool = False, unfold: bool | None = None) -> Runs:
        """What a patch holds for `extent` positions: the span of their windows, or a run for each tap.

        If neighbouring positions must be `contiguous`, the span is dealt out into a run for each step of the stride.
        With `unfold` left open, the smaller form wins, which bounds the patch under any stride and dilation.
        """
        if contiguous and self.down > 1:
            span = Runs(min(self.down, self.reach), 1, extent + (self.reach - 1) // self.down, self.down)
        else:
            span = Runs(1, 1, (extent - 1) * self.down + self.reach, 1)
        if self.up == 1 and (unfold or (unfold is None and self.taps * extent < span.samples)):
            return Runs(self.taps, abs(self.shift_step), extent, self.down)
        return span


@dataclass(frozen=True)
class Correlation:
    """Its data has the axes (channel, batch, *spatial), and its weights (group, output, input, batch, *spatial).

    The batch is one more axis of positions, with one tap.
    """

    walks: tuple[Walk, ...]
    groups: int
    inputs: int
    outputs: int
    """Channels in each group."""
    source: View
    weights: View
    result: View
    operands: tuple[View, ...]
    """The epilogue's."""
    source_operands: tuple[View, ...]
    """The prologue's."""
    bias: View | None
    dtype: DType
    arrays: Arrays

    @property
    def problem(self) -> ConvProblem:
        return self.arrays.problem

    @cached_property
    def lanes(self) -> int:
        return current_target().lanes(self.dtype)

    @cached_property
    def taps(self) -> int:
        return math.prod(walk.taps for walk in self.walks)

    @cached_property
    def phase_taps(self) -> int:
        """The most taps that a phase has."""
        return math.prod(-(-walk.taps * math.gcd(walk.up, walk.shift_step) // walk.up) for walk in self.walks)

    @cached_property
    def phases(self) -> int:
        return math.prod(walk.up for walk in self.walks)

    @cached_property
    def positions(self) -> tuple[int, ...]:
        return tuple(walk.positions for walk in self.walks)

    @cached_property
    def is_padded(self) -> bool:
        return any(walk.is_padded for walk in self.walks)

    @cached_property
    def is_stream(self) -> bool:
        """Whether it has one long axis. Its length is likely to change from call to call."""
        return len(self.walks) == 2 and self.walks[1].positions >= LONG_AXIS

    @property
    def has_border(self) -> bool:
        return self.problem.kind is Pass.GRAD_INPUT and self.problem.padding_mode != "zeros"

    @property
    def epilogue(self) -> Epilogue | None:
        return Epilogue.of(self.problem.epilogue.chain, self.problem.accumulator)

    @property
    def prologue(self) -> Epilogue | None:
        return Epilogue.of(self.problem.prologue.chain, self.problem.accumulator)


def is_channels_last(view: View) -> bool:
    """Whether a (channel, batch, *spatial) view is contiguous along its channels rather than its last axis."""
    return bool(view.strides[0] == 1 and view.strides[-1] != 1)


def correlation_of(arrays: Arrays) -> Correlation:
    """A weight gradient gets the forward pass that it belongs to, with the output's gradient as the result."""
    problem = arrays.problem
    transposed, groups = problem.kind is Pass.GRAD_INPUT, problem.groups
    source, w, target = arrays.first, arrays.second, arrays.result
    if problem.kind is Pass.GRAD_WEIGHT:
        source, w, target = arrays.second, arrays.result, arrays.first
    data = [source, target, *arrays.operands, *arrays.first_operands]
    bordered = transposed and problem.padding_mode != "zeros"
    outputs, inputs = problem.w.shape[0] // groups, problem.w.shape[1]
    group_stride, channel_strides = outputs * w.strides[0], w.strides[:2]
    if transposed:
        outputs, inputs, channel_strides = inputs, outputs, channel_strides[::-1]
    batch = problem.x.shape[0]
    axes = [_Axis(Walk(batch, batch), 0, tuple(view.strides[0] for view in data))]
    for number, axis in enumerate(problem.axes, 2):
        axes.append(
            _Axis(Walk.of(axis, transposed, bordered), w.strides[number], tuple(view.strides[number] for view in data))
        )
    dtype = working_type(problem.accumulator)
    terms = problem.w.size // (groups * outputs * math.prod(axis.walk.up for axis in axes))
    if dtype == FLOAT32 and terms > _MAX_FLOAT32_TERMS and problem.kind is not Pass.GRAD_WEIGHT:
        dtype = FLOAT64
    axes = _simplified(axes, current_target().lanes(dtype))
    views = [View(view.pointer, (view.strides[1], *(axis.strides[n] for axis in axes))) for n, view in enumerate(data)]
    return Correlation(
        tuple(axis.walk for axis in axes),
        groups,
        inputs,
        outputs,
        source=views[0],
        weights=View(w.pointer, (group_stride, *channel_strides, *(axis.tap_stride for axis in axes))),
        result=views[1],
        operands=tuple(views[2 : 2 + len(arrays.operands)]),
        source_operands=tuple(views[2 + len(arrays.operands) :]),
        bias=arrays.bias,
        dtype=dtype,
        arrays=arrays,
    )


@dataclass(frozen=True)
class _Axis:
    walk: Walk
    tap_stride: int
    strides: tuple[int, ...]
    """The source's, the result's, and each operand's."""


def _simplified(axes: Sequence[_Axis], lanes: int) -> list[_Axis]:
    """Order the spatial axes as the result lies in memory, and merge neighbours that have nothing to tell apart."""
    batch, *spatial = axes
    spatial = [axis for axis in spatial if not (axis.walk.is_pointwise and axis.walk.results == 1)] or spatial[-1:]
    merged: list[_Axis] = []
    for axis in sorted(spatial, key=lambda axis: -abs(axis.strides[1])):
        size = axis.walk.results
        last = merged[-1] if merged and merged[-1].walk.is_pointwise and axis.walk.is_pointwise else None
        if last and all(outer == inner * size for outer, inner in zip(last.strides, axis.strides, strict=True)):
            merged[-1] = replace(axis, walk=Walk(size * last.walk.results, size * last.walk.results))
        else:
            merged.append(axis)
    longest = max(range(len(merged)), key=lambda number: merged[number].walk.positions)
    if 2 * merged[-1].walk.positions <= lanes <= ceil_div(merged[longest].walk.positions, 2):
        merged.append(merged.pop(longest))  # Vectors run along the last axis, and would be mostly empty.
    return [batch, *merged]
