"""The loop nest of layers that run depth first: a task takes one band of the last layer's positions through them all.

Between two layers lies only a *window* in the thread's scratch, which holds what the band needs. The layers still count
positions as in the whole array, and so find their padding. Halos are computed again by each band that needs them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.cpu.blocks.blocking import Split
from faltung.cpu.blocks.macrokernel import MacrokernelJob, block_of, macrokernel
from faltung.cpu.blocks.pack import Patch
from faltung.cpu.blocks.store import Store
from faltung.cpu.jit import Index, Kernel, Known, Value, clamp, minimum, routine


class _OneBlock(NamedTuple):
    """Stands in for a `Split`, of which only this block is left."""

    size: Index
    start: Index
    length: Index
    blocks: Index = Known(1)

    def block(self, number: Index) -> tuple[Index, Index]:
        return self.start, self.length


def _reading_from(job: MacrokernelJob, starts: Sequence[Index]) -> MacrokernelJob:
    """Make a job read from a window whose first position is at `starts`."""
    back = [-start for start in starts]
    if isinstance(job.source, Patch):
        return job._replace(source=job.source._replace(source=job.source.source.at(0, *back)))
    return job._replace(source=job.source.at(0, *back))


def _writing_from(job: MacrokernelJob, starts: Sequence[Index]) -> MacrokernelJob:
    back = [-start for start in starts]
    if isinstance(job.target, Store):
        return job._replace(target=job.target._replace(result=job.target.result.at(0, 0, *back)))
    return job._replace(target=job.target._replace(sums=job.target.sums.at(0, 0, *back)))


@routine
def band_macrokernel(k: Kernel, task: Value, jobs: tuple[MacrokernelJob, ...]) -> None:
    """Run all layers on one band. The last job's splits are the bands, and the others' the extents of the windows."""
    k.is_glue()
    bands = jobs[-1]._replace(splits=(Split(1, 1, Known(1)), *jobs[-1].splits[1:]))
    for _, starts, counts in block_of(k, task, bands):
        _run_band(k, jobs, starts[1:-1], counts[1:-1])


def _run_band(k: Kernel, jobs: Sequence[MacrokernelJob], starts: list[Index], counts: list[Index]) -> None:
    placed: list[MacrokernelJob] = []
    for job in reversed(jobs):
        splits: Sequence[Split] = job.splits[1:-1]
        if placed:
            reader = placed[0]
            if reader.positions.inside:
                multiples = zip(starts, reader.splits[1:-1], reader.positions.multiples, strict=True)
                starts = [minimum(start, split.size - multiple) for start, split, multiple in multiples]
            read, counts = counts, [split.extent for split in splits]
            if reader.subdivision:
                axis, reach = reader.subdivision.axis, reader.subdivision.reach
                counts[axis] = minimum((read[axis] - 1) * reader.dims[axis][1] + reach, counts[axis])
            axes = zip(starts, counts, reader.dims, splits, strict=True)
            starts = [clamp(start * down + low, 0, split.size - count) for start, count, (_, down, low), split in axes]
            placed[0], job = _reading_from(reader, starts), _writing_from(job, starts)
        boxes = map(_OneBlock, (split.size for split in splits), starts, counts)
        subdivision = job.subdivision and job.subdivision._replace(parts=None)
        placed.insert(0, job._replace(splits=(job.splits[0], *boxes, job.splits[-1]), subdivision=subdivision))
    for job in placed:
        job.last_patch[0] = 0
        for group in k.range(job.splits[0].blocks, nonempty=True):
            macrokernel(k, group, job)
