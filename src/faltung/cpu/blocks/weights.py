"""Weights and bias in the order and type that a microkernel reads: in place if that will do, and otherwise packed."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from faltung.core.dtypes import DType
from faltung.cpu.blocks.blocking import Split, count_blocks, locate
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, round_up, routine
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy, fill, plan_route
from faltung.cpu.runtime.builder import Packing, Stage
from faltung.cpu.runtime.memory import Arena, Region

_WEIGHTS_PER_TASK = 1 << 14


class Weights(NamedTuple):
    """A view (group, output, input, *taps) whose outputs come in panels of `width`, `panel_stride` apart.

    The inputs of a K-pack lie side by side, and the inputs' stride holds for the first of each pack.
    """

    view: View
    width: Index = 1
    panel_stride: Index = 0

    def output_offset(self, output: Any) -> Any:
        panel = output // self.width
        return panel * self.panel_stride + (output - panel * self.width) * self.view.strides[1]

    def at(self, group: Index, output: Index, channel: Index) -> Pointer:
        start: Pointer = self.view.at(group, 0, channel).pointer + self.output_offset(output)
        return start


class _Repack(NamedTuple):
    splits: tuple[Split, ...]
    taps: tuple[Index, ...]
    source: View
    target: View
    route: Route


@routine
def _repack(k: Kernel, task: Value, job: _Repack) -> None:
    k.is_glue()
    starts, counts = locate(task, job.splits)
    copy(k, job.route, (*counts, *job.taps), job.target.at(*starts), job.source.at(*starts))


@routine
def _clear(k: Kernel, task: Value, job: tuple[Pointer, Split]) -> None:
    k.is_glue()
    start, count = job[1].block(task)
    fill(k, job[0] + start, count, k.constant(0, job[0].dtype))


class Packer:
    """Plans the forms in which one program reads its weights and its bias, and the stages that make them."""

    def __init__(self, correlation: Correlation, scratch: Arena) -> None:
        self.correlation, self.scratch = correlation, scratch
        self.arena = Arena(Region.PACKED)
        self.stages: list[Stage] = []
        self.key: list[Hashable] = []

    def packing(self) -> Packing:
        return Packing(tuple(self.key), self.stages, self.arena)

    def as_they_lie(self) -> Weights:
        weights = self.correlation.weights
        return Weights(weights, 1, weights.strides[1])

    def in_rows(self) -> Weights:
        """Return weights to broadcast from, in which those of each output lie together."""
        if reads_rows_in_place(self.correlation):
            return self.as_they_lie()
        c = self.correlation
        row = c.inputs * c.taps
        return self._packed((c.outputs * row, row, *self._step_strides(1)), 16, 16 * row, c.groups * c.outputs * row)

    def in_panels(self, width: int, by_tap: bool = False) -> Weights:
        """Pack panels to read as vectors, with `width` outputs side by side for each input and tap."""
        c = self.correlation
        terms, panel = c.dot.k_pack, c.input_packs * c.dot.k_pack * c.taps * width
        group, (pack, *taps) = ceil_div(c.outputs, width) * panel, self._step_strides(width * terms, by_tap)
        gaps = bool(c.outputs % width or c.inputs % terms)
        return self._packed((group, terms, pack // terms, *taps), width, panel, c.groups * group, gaps)

    def across_groups(self) -> Weights:
        """Pack depthwise weights to read as vectors, with all groups side by side for each tap."""
        c = self.correlation
        pitch = round_up(c.groups, c.lanes)
        return self._packed((1, 0, *self._step_strides(pitch)), 1, 0, pitch * c.taps, pitch > c.groups)

    def bias(self, vectors: bool, across_groups: bool) -> View | None:
        """Return the bias as a dense view (group, output). If it is read as `vectors`, it is padded to whole ones."""
        c = self.correlation
        if c.bias is None:
            return None
        pitch = round_up(c.outputs, c.lanes) if vectors and not across_groups else c.outputs
        size = round_up(c.groups * pitch, c.lanes if vectors else 1)
        if c.bias.pointer.dtype == c.dtype and c.bias.strides == (1,) and size == c.groups * c.outputs:
            return View(c.bias.pointer, (c.outputs, 1))
        source = View(c.bias.pointer, (c.bias.strides[0] * c.outputs, c.bias.strides[0], 0))
        target = Weights(View(self._take(size, size > c.groups * c.outputs, c.dtype), (pitch, 1, 0)), c.outputs)
        self._add_copy(source, target, (c.groups, c.outputs, 1), ())
        return View(target.view.pointer, (pitch, 1))

    def _step_strides(self, unit: int, by_tap: bool = False) -> list[int]:
        """Return the inputs' stride, then the taps'. Those are outermost `by_tap`, and where phases each read some."""
        c = self.correlation
        by_tap |= c.phases > 1
        step, strides = unit * c.input_packs if by_tap else unit, list[int]()
        for dim in reversed(c.dims):
            strides.insert(0, step)
            step *= dim.taps
        return [unit if by_tap else step, *strides]

    def _take(self, size: int, gaps: bool, dtype: DType) -> Pointer:
        buffer = self.arena.take(size, dtype)
        # The end of a lane is multiplied. Other gaps' products are dropped, but stale subnormal numbers are slow.
        if gaps:
            split = Split.of(size, _WEIGHTS_PER_TASK)
            self.stages.append(Stage(_clear, (buffer, split), split.blocks, size / 8))
        return buffer

    def _packed(
        self, strides: tuple[int, ...], width: int, panel_stride: int, size: int, gaps: bool = False
    ) -> Weights:
        c = self.correlation
        target = Weights(View(self._take(size, gaps, c.dot.weights), strides), width, panel_stride)
        taps, (packs, rest) = tuple(dim.taps for dim in c.dims), divmod(c.inputs, c.dot.k_pack)
        for first, count, terms in (0, packs, c.dot.k_pack), (c.inputs - rest, 1, rest):
            if count and terms:
                source, packed = by_lanes(c.weights.at(0, 0, first), target.view.at(0, 0, first), c.dot.k_pack)
                self._add_copy(source, target._replace(view=packed), (c.groups, c.outputs, count), (*taps, terms))
        return target

    def _add_copy(self, source: View, target: Weights, sizes: tuple[int, int, int], taps: tuple[int, ...]) -> None:
        """Add a stage that packs the whole panels, and one for a short last panel."""
        groups, outputs, inputs = sizes
        whole_panels, rest = divmod(outputs, target.width)
        for first, panels, width in (0, whole_panels, target.width), (outputs - rest, 1, rest):
            if panels and width:
                group, output, *others = source.strides
                by_panel = View(source.at(0, first).pointer, (group, output * target.width, output, *others))
                group, *others = target.view.strides
                packed = View(target.at(0, first, 0), (group, target.panel_stride, *others))
                self.stages.append(_copy_stage((groups, panels, width, inputs, *taps), packed, by_panel))
        self.key.append((target.view.pointer.dtype, target.view.strides, target.width, source.strides, taps))


def by_lanes(plain: View, packed: View, terms: int) -> tuple[View, View]:
    """View the plain and the packed weights with K-packs in place of inputs, and a last axis within a pack."""

    def packed_view(view: View, within: Index) -> View:
        group, output, channel, *taps = view.strides
        return View(view.pointer, (group, output, channel * terms, *taps, within))

    return packed_view(plain, plain.strides[2]), packed_view(packed, 1)


def _copy_stage(sizes: Sequence[int], target: View, source: View) -> Stage:
    """Plan a copy with the axes (group, panel, output, input, *taps). A task takes long runs of the source."""
    extents = list(sizes)
    for axis in sorted((0, 1, 3), key=lambda axis: -abs(source.strides[axis])):
        multiple = 16 if 1 in (abs(source.strides[axis]), target.strides[axis]) else 8 if axis == 3 else 1
        extents[axis] = min(
            sizes[axis], round_up(ceil_div(_WEIGHTS_PER_TASK * sizes[axis], math.prod(extents)), multiple)
        )
    splits, whole = (
        tuple(map(Split.of, sizes[:4], extents)),
        [size % extent == 0 for size, extent in zip(sizes, extents, strict=True)],
    )
    route = plan_route(extents, (target.strides, source.strides), whole, follow=1)
    job = _Repack(splits, tuple(sizes[4:]), source, target, route)
    return Stage(_repack, job, count_blocks(splits), current_machine().costs.packed_weight * math.prod(sizes))


def reads_rows_in_place(c: Correlation) -> bool:
    """Whether an output's weights are close enough together to be broadcast from where they lie."""
    if c.weights.pointer.dtype != c.dot.weights:
        return False
    span = sum(abs(stride) * (dim.taps - 1) for stride, dim in zip(c.weights.strides[3:], c.dims, strict=True))
    span += abs(c.weights.strides[2]) * (c.inputs - 1)
    return bool(span <= max(2 * c.inputs * c.taps // c.phases, 4096))
