"""From a schedule, chosen for a bucket of sizes, to the macrokernel's stage for the sizes of a call."""

import math
from collections.abc import Sequence

from faltung.core.dtypes import INT32
from faltung.core.precision import Accuracy
from faltung.cpu.blocks.blocking import EvenSplit, Split, count_blocks, fit_blocks, scaled
from faltung.cpu.blocks.border import BorderAxis, GradientBorder
from faltung.cpu.blocks.compensation import ZeroPointCompensation
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.blocks.macrokernel import Destination, MacrokernelJob, Written, macrokernel
from faltung.cpu.blocks.pack import Patch
from faltung.cpu.blocks.schedule import BlockLayout, Schedule
from faltung.cpu.blocks.source import plan_source, position_strides
from faltung.cpu.blocks.store import Store, by_group, plan_store
from faltung.cpu.blocks.subdivision import Subdivision
from faltung.cpu.blocks.weights import Packer
from faltung.cpu.jit import Index, Known, Pointer, ceil_div, known_if_one, round_up
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.offsets import Positions
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region


def _target(
    schedule: Schedule, c: Correlation, arena: Arena, groups: int, outputs: int, extents: Sequence[Index]
) -> Store | Destination:
    if schedule.writes_in_place:
        return Destination(by_group(c.result, c.outputs), tuple(by_group(each, c.outputs) for each in c.operands))
    spans = [extent * dim.up for extent, dim in zip(extents, c.dims, strict=True)]
    return plan_store(arena, c, groups, outputs, spans, schedule.along_channels, schedule.across_groups)


def _border(c: Correlation, target: Store | Destination) -> GradientBorder | None:
    if not (c.has_border and isinstance(target, Store)):
        return None
    ends = tuple(BorderAxis(dim.lead, dim.border[0], dim.size, dim.border[1], dim.up) for dim in c.dims)
    return GradientBorder(c.problem.padding_mode, ends, target.size, target.period)


def _sums_strides(c: Correlation, target: Store | Destination) -> tuple[list[Index], list[Index]]:
    """Return the strides of the sums along each axis: between positions, and between phases."""
    phases = list(target.sums.strides[2:-1])
    positions = [stride * dim.up for stride, dim in zip(phases, c.dims, strict=True)]
    if isinstance(target, Store) and target.period > 1:
        positions[-1], phases[-1] = target.sums.strides[-2:]
    return positions, phases


def _subdivision(
    schedule: Schedule, c: Correlation, block: Sequence[int], job: MacrokernelJob, parts: Pointer, by_outputs: bool
) -> Subdivision | None:
    """Choose the axis that gives a block the most parts: the outermost that has several positions, or the outputs."""
    if c.has_border:
        return None
    (_, outputs, _, *usual), (_, output_multiple, _, *multiples) = block, schedule.block_multiples
    multiples[-1] = multiples[-1] if schedule.along_channels else round_up(c.lanes, multiples[-1])
    stores = [job.target.route, job.target.holding_route] if isinstance(job.target, Store) else []
    options: list[tuple[int, Subdivision]] = []
    axis = next((axis for axis, extent in enumerate(usual) if extent > multiples[axis]), None)
    if axis is not None and schedule.divides_positions:
        packs = not isinstance(job.source, Patch) or job.source.route.takes_any_count(1 + axis)
        if packs and all(route.takes_any_count(2 + axis) for route in stores if route):
            geometry = Known(axis), job.splits[1 + axis].extent, multiples[axis], c.dims[axis].reach
            rows = Subdivision(*geometry, parts, schedule.vetoes(job.microkernel))
            options.append((ceil_div(usual[axis], multiples[axis]), rows))
    if by_outputs and outputs > output_multiple and all(route.takes_any_count(1) for route in stores if route):
        channels = Subdivision(Known(len(usual)), outputs, output_multiple, 0, parts)
        options.append((ceil_div(outputs, output_multiple), channels))
    return max(options, key=lambda option: option[0])[1] if options else None


def lower_macrokernel(schedule: Schedule, c: Correlation, builder: Builder) -> None:
    c = schedule.adapt(c)
    schedule, scratch = schedule.allowed_by(c), Arena(Region.SCRATCH)
    block, estimate = schedule.block
    representative = list(map(Split.of, schedule.c.positions, block[3:]))
    splits = fit_blocks(c.positions, representative, schedule.block_multiples[3:], estimate, schedule.cache_bytes)
    job = plan_job(schedule, c, builder, scratch, block, splits)
    are_blocks_plain = not c.has_border and all(dim.lead == 0 for dim in c.dims)
    writes = Written.of(c, job.splits) if are_blocks_plain else None
    cycles = scaled(estimate.cycles, c.positions, schedule.c.positions)
    builder.add(Stage(macrokernel, job, count_blocks(job.splits), cycles, writes, most_parts(job)))


def plan_job(
    schedule: Schedule,
    c: Correlation,
    builder: Builder,
    scratch: Arena,
    block: Sequence[int],
    splits: Sequence[Split | EvenSplit],
    is_band: bool = False,
) -> MacrokernelJob:
    """Lay out the scratch and the tables for `splits` of the positions, whose blocks are about as large as `block`.

    It also adds the stages that must run first, such as the packing of the weights.
    """
    (groups, outputs, channels, *usual), extents = block, [split.extent for split in splits]
    rounded, usual = schedule.rounded(extents), schedule.rounded(usual)
    step = schedule.output_step(groups, outputs, channels, math.prod(usual))

    source: Patch | View = c.source
    compensation = ZeroPointCompensation.of(c)
    if not schedule.reads_in_place:
        form = schedule.patch_channels_last, schedule.whole_patches, compensation.fill if compensation else None
        source = plan_source(scratch, c, groups * channels, schedule.runs(rounded, usual), rounded, *form)
    target = _target(schedule, c, scratch, groups, step, rounded)
    in_sums, phase_strides = _sums_strides(c, target)
    strides = tuple(zip(position_strides(c, source), in_sums, strict=True))
    packer = Packer(c, scratch)
    layout = BlockLayout(c, source, target.sums, tuple(phase_strides), strides, step, channels, extents, scratch)
    weights, microkernel = schedule.plan_microkernel(layout, packer)
    bias, first = packer.bias(schedule.along_channels, schedule.across_groups), list[Stage]()
    if compensation:
        *first, bias = compensation.stage(packer, weights, bias)
    c.arrays.pack(builder, packer.packing())
    builder.add(*first)
    job = MacrokernelJob(
        splits=(Split.of(c.groups, groups), *splits, Split.of(c.outputs, outputs)),
        last_patch=scratch.take_state(1),
        output_step=step,
        input_split=Split.of(c.inputs, channels),
        dims=tuple((known_if_one(dim.up), known_if_one(dim.down), dim.low) for dim in c.dims),
        source=source,
        weights=weights,
        bias=bias,
        target=target,
        border=_border(c, target),
        positions=Positions.plan(scratch, extents, schedule.multiples, strides, schedule.writes_in_place),
        microkernel=microkernel,
        mxcsr=scratch.take(2, INT32) if c.precision.accuracy is Accuracy.FLUSH_TO_ZERO else None,
        subdivision=None,
    )
    return job._replace(subdivision=_subdivision(schedule, c, block, job, builder.parts, not is_band))


def most_parts(job: MacrokernelJob) -> Index:
    return job.subdivision.most_parts if job.subdivision else 1
