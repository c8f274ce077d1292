"""The forward pass and the input gradient as one problem: a correlation for each phase of the outputs.

Along an axis, output `q * up + phase` sums the inputs at `q * down + shift`, with one shift for each of the phase's
taps. A forward pass has one phase and `down` is its stride. An input gradient has `down` = 1 and a phase for each
step of its stride, so it never multiplies inserted zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from faltung.core.cache import cached_property
from faltung.core.chain import Chain
from faltung.core.dtypes import BFLOAT16, UINT8, DType
from faltung.core.geometry import Axis
from faltung.core.precision import Precision
from faltung.core.problem import ConvProblem, Pass
from faltung.core.symbolic import SymInt, identical
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.pack import Runs
from faltung.cpu.jit import Index, Pointer, ceil_div, current_target, round_up
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.dot import BFLOAT16_PAIRS, DotProduct, dot_products
from faltung.cpu.micro.epilogue import Epilogue

_MOST_LONE_PHASES = 1024

Arrangement: TypeAlias = tuple[tuple[int, ...], ...]
"""For each spatial axis of a correlation, the axes of the problem that are merged into it."""


@dataclass(frozen=True)
class Dim:
    """One axis of a correlation, from `samples` inputs to `results` outputs."""

    samples: Index
    results: Index
    taps: int = 1
    up: int = 1
    down: int = 1
    first_shift: Index = 0
    shift_step: int = 1
    """Tap t serves the phase for which `first_shift + t * shift_step + phase` is `up` times a whole shift."""
    lead: int = 0
    """How many outputs come before the result's first one."""
    border: tuple[int, int] = (0, 0)
    """How many outputs before and after the result's are padding whose gradient is added back."""
    loose: bool = False
    """Whether it stands for a whole bucket of sizes, so that a choice must not count on its very length."""
    may_pad: bool = False
    """Whether to plan for padding without asking if the size at hand reaches it, which would take a guard."""

    @staticmethod
    def of(axis: Axis, transposed: bool, bordered: bool) -> "Dim":
        if not transposed:
            down = axis.stride if axis.count > 1 else 1
            may_pad = axis.taps > 1 and type(axis.size) is SymInt and not identical((axis.before, axis.after), (0, 0))
            geometry = axis.size, axis.count, axis.taps, 1, down, -axis.before, axis.dilation
            return Dim(*geometry, loose=axis.loose, may_pad=may_pad)
        # A lone sample has no stride. With one as long as its window, no tap multiplies padding.
        up = axis.extent if axis.count == 1 and axis.stride < axis.extent <= _MOST_LONE_PHASES else axis.stride
        dim = Dim(axis.count, axis.size, axis.taps, up, 1, int(axis.before), -axis.dilation, loose=axis.loose)
        if not bordered:
            return dim
        before, after = int(axis.before), int(axis.after)
        lead = round_up(before, up)
        return replace(
            dim, results=lead + axis.size + after, first_shift=before - lead, lead=lead, border=(before, after)
        )

    def aligned(self) -> "Dim":
        """Return this axis, begun so much earlier that the first tap serves the first phase."""
        lead = self.first_shift % self.up
        return replace(self, results=self.results + lead, first_shift=self.first_shift - lead, lead=self.lead + lead)

    @cached_property
    def positions(self) -> Index:
        """The outputs of each phase: how many values q takes."""
        return ceil_div(self.results, self.up)

    def tiles(self, multiple: int) -> float:
        """Count the tiles of `multiple` positions that cover the axis; for a bucket of sizes, in the mean."""
        if not self.loose:
            return ceil_div(self.positions, multiple)
        # Many sizes are multiples of four. A lead adds one position to them, for which such tiles need three more.
        spare = (multiple + 2 if self.lead and multiple % 4 == 0 else multiple - 1) / 2
        return max((self.positions + spare) / multiple, 1)

    @property
    def size(self) -> Index:
        """The outputs that the result has."""
        return self.results - self.lead - self.border[1]

    def _shift(self, tap: Any) -> Any:
        """Return a tap's shift, less the whole positions in `first_shift`, which may be symbolic."""
        return -(-(self.first_shift % self.up + tap * self.shift_step) // self.up)

    @property
    def _lowest_shift(self) -> int:
        return int(min(self._shift(0), self._shift(self.taps - 1)))

    def offset(self, tap: Any) -> Any:
        """Return how far the input of a tap, or of each in an array, lies after the lowest one."""
        return self._shift(tap) - self._lowest_shift

    def phase_taps(self, phase: int) -> range:
        period = self.up // math.gcd(self.up, self.shift_step)
        start = self.first_shift % self.up + phase
        serving = (t for t in range(min(period, self.taps)) if (start + t * self.shift_step) % self.up == 0)
        return range(next(serving, self.taps), self.taps, period)

    @cached_property
    def low(self) -> Index:
        """The lowest shift of any tap."""
        return self.first_shift // self.up + self._lowest_shift

    @cached_property
    def reach(self) -> int:
        """The inputs that one position spans."""
        return int(abs(self._shift(self.taps - 1) - self._shift(0))) + 1

    @cached_property
    def is_padded(self) -> bool:
        end = (self.positions - 1) * self.down + self.low + self.reach
        return self.may_pad or bool((self.low < 0) | (end > self.samples))

    @property
    def is_pointwise(self) -> bool:
        return (
            self.taps == self.up == self.down == 1 and self.samples == self.results == self.size and not self.is_padded
        )

    def runs(self, extent: Index, representative: int, *, contiguous: bool = False, unfold: bool | None = None) -> Runs:
        """What a patch holds for `extent` positions: the span of their windows, or a run for each tap.

        If neighbouring positions must be `contiguous`, the span is dealt out into a run for each step of the stride.
        With `unfold` left open, the form wins that is smaller for the `representative` extent, which bounds the patch
        under any stride and dilation.
        """
        if self.up == 1 and (
            unfold or (unfold is None and self.taps * representative < self._span(representative, contiguous).samples)
        ):
            return Runs(self.taps, abs(self.shift_step), extent, self.down)
        return self._span(extent, contiguous)

    def _span(self, extent: Index, contiguous: bool) -> Runs:
        if contiguous and self.down > 1:
            return Runs(min(self.down, self.reach), 1, extent + (self.reach - 1) // self.down, self.down)
        return Runs(1, 1, extent * self.down + (self.reach - self.down), 1)


@dataclass(frozen=True)
class Correlation:
    """A convolution in the form that schedules take.

    Its data has the axes (channel, batch, *spatial), and its weights (group, output, input, batch, *spatial). The batch
    is one more axis of positions, with one tap.
    """

    dims: tuple[Dim, ...]
    groups: int
    inputs: int
    outputs: int
    """The input and the output channels of each group."""
    source: View
    weights: View
    result: View
    operands: tuple[View, ...]
    """The epilogue's further inputs."""
    prologue_operands: tuple[View, ...]
    bias: View | None
    dot: DotProduct
    dots: Sequence[DotProduct]
    """The candidates for `dot`. Those with a K-pack need vectors along the outputs, and channels-last patches."""
    arrays: Arrays
    arrangement: Arrangement

    @property
    def dtype(self) -> DType:
        """The type of the sums."""
        return self.dot.total

    @property
    def problem(self) -> ConvProblem:
        return self.arrays.problem

    @property
    def precision(self) -> Precision:
        return self.problem.precision

    @cached_property
    def lanes(self) -> int:
        return current_target().lanes(self.dtype)

    @property
    def input_packs(self) -> int:
        """How many K-packs the input channels of a group fill."""
        return -(-self.inputs // self.dot.k_pack)

    def with_dot(self, dot: DotProduct) -> "Correlation":
        if dot == self.dot:
            return self
        return replace(self, dot=dot, prologue_operands=() if dot.takes_bytes else self.prologue_operands)

    @property
    def zero_point(self) -> Pointer | None:
        operands = self.arrays.prologue_operands
        return operands[0].pointer if self.precision.is_quantized and operands else None

    @cached_property
    def taps(self) -> int:
        return math.prod(dim.taps for dim in self.dims)

    @cached_property
    def phase_taps(self) -> int:
        """The most taps that a phase has."""
        return math.prod(-(-dim.taps * math.gcd(dim.up, dim.shift_step) // dim.up) for dim in self.dims)

    @cached_property
    def phases(self) -> int:
        return math.prod(dim.up for dim in self.dims)

    @cached_property
    def positions(self) -> tuple[Index, ...]:
        return tuple(dim.positions for dim in self.dims)

    @cached_property
    def is_padded(self) -> bool:
        return any(dim.is_padded for dim in self.dims)

    def tiles(self, multiples: Sequence[int]) -> float:
        return math.prod(dim.tiles(multiple) for dim, multiple in zip(self.dims, multiples, strict=True))

    @property
    def has_border(self) -> bool:
        return self.problem.kind is Pass.GRAD_INPUT and self.problem.padding_mode != "zeros"

    @property
    def epilogue(self) -> Epilogue | None:
        if BFLOAT16_PAIRS in self.dots and self.problem.result.dtype == BFLOAT16:
            return Epilogue.to_bfloat16(self.problem.epilogue.chain)
        return Epilogue.of(self.problem.epilogue.chain, self.precision.epilogue_type)

    @property
    def prologue(self) -> Epilogue | None:
        problem, dtype = self.problem, self.dot.operands
        if self.dot.takes_bytes:
            return Epilogue.of(Chain() if problem.first.dtype == dtype else Chain().then("add", 128), UINT8)
        if dtype == BFLOAT16 and (problem.first.dtype != dtype or problem.prologue.chain.steps):
            return Epilogue.to_bfloat16(problem.prologue.chain)
        return Epilogue.of(problem.prologue.chain, dtype if self.precision.is_quantized else self.precision.accumulator)


def is_channels_last(view: View) -> bool:
    """Whether a (channel, batch, *spatial) view is contiguous along its channels rather than its last axis."""
    return bool(view.strides[0] == 1 and view.strides[-1] != 1)


def correlation_of(arrays: Arrays, arrangement: Arrangement | None = None) -> Correlation:
    """Restate a convolution. A weight gradient gets its forward pass, with the output's gradient as the result."""
    problem = arrays.problem
    transposed, groups = problem.kind is Pass.GRAD_INPUT, problem.groups
    source, w, target = arrays.first, arrays.second, arrays.result
    if problem.kind is Pass.GRAD_WEIGHT:
        source, w, target = arrays.second, arrays.result, arrays.first
    data = [source, target, *arrays.operands, *arrays.prologue_operands]
    bordered = transposed and problem.padding_mode != "zeros"
    outputs, inputs = problem.w.shape[0] // groups, problem.w.shape[1]
    group_stride, channel_strides = outputs * w.strides[0], w.strides[:2]
    if transposed:
        outputs, inputs, channel_strides = inputs, outputs, channel_strides[::-1]
    batch = problem.x.shape[0]
    axes = [_StridedDim(Dim(batch, batch), 0, tuple(view.strides[0] for view in data))]
    for number, axis in enumerate(problem.axes, 2):
        axes.append(
            _StridedDim(
                Dim.of(axis, transposed, bordered), w.strides[number], tuple(view.strides[number] for view in data)
            )
        )
    terms = problem.w.size // (groups * outputs * math.prod(axis.dim.up for axis in axes))
    dots = dot_products(problem, 0 if problem.kind is Pass.GRAD_WEIGHT else terms)
    arrangement = arrangement or _arrange(axes[1:], current_target().lanes(dots[0].total))
    axes = [axes[0], *(_merged([axes[1 + number] for number in numbers]) for numbers in arrangement)]
    views = [View(view.pointer, (view.strides[1], *(axis.strides[n] for axis in axes))) for n, view in enumerate(data)]
    return Correlation(
        tuple(axis.dim for axis in axes),
        groups,
        inputs,
        outputs,
        source=views[0],
        weights=View(w.pointer, (group_stride, *channel_strides, *(axis.tap_stride for axis in axes))),
        result=views[1],
        operands=tuple(views[2 : 2 + len(arrays.operands)]),
        prologue_operands=tuple(views[2 + len(arrays.operands) :]),
        bias=arrays.bias,
        dot=dots[0],
        dots=dots,
        arrays=arrays,
        arrangement=arrangement,
    )


@dataclass(frozen=True)
class _StridedDim:
    dim: Dim
    tap_stride: int
    strides: tuple[Index, ...]
    """The axis's stride in the source, in the result, and in each operand."""


def _merged(axes: Sequence[_StridedDim]) -> _StridedDim:
    if len(axes) == 1:
        return axes[0]
    size = math.prod(axis.dim.results for axis in axes)
    return replace(axes[-1], dim=Dim(size, size, loose=any(axis.dim.loose for axis in axes)))


def _arrange(axes: Sequence[_StridedDim], lanes: int) -> Arrangement:
    """Order the spatial axes as the result lies in memory, and merge neighbours that have nothing to tell apart."""

    def adjoin(outer: _StridedDim, inner: _StridedDim) -> bool:
        steps = tuple(stride * inner.dim.results for stride in inner.strides)
        return outer.dim.is_pointwise and inner.dim.is_pointwise and outer.strides == steps

    kept = [number for number, axis in enumerate(axes) if not (axis.dim.is_pointwise and axis.dim.results == 1)]
    found: list[tuple[int, ...]] = []
    for number in sorted(kept or [len(axes) - 1], key=lambda number: -abs(axes[number].strides[1])):
        found.append((*found.pop(), number) if found and adjoin(axes[found[-1][-1]], axes[number]) else (number,))
    lengths = [math.prod(axes[number].dim.positions for number in numbers) for numbers in found]
    if 2 * lengths[-1] <= lanes <= ceil_div(max(lengths), 2):
        # Vectors run along the last axis, and would be mostly empty.
        found.append(found.pop(lengths.index(max(lengths))))
    return tuple(found)
