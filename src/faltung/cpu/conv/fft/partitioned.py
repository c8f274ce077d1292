"""Uniformly partitioned convolution of two long rows, in which every partition is transformed just once.

The algorithm `fft` transforms the input anew for each part of a kernel that does not fit one block, which is quadratic
when the kernel is as large as the input. Here all spectra are kept. The spectra of the result are then, at each
frequency, a short convolution along the partitions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.filters import PartitionedProblem
from faltung.cpu.conv.fft.transform import Complex, SplitComplex, Transform, backward, forward, plan_transform
from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert, maximum, minimum, routine
from faltung.cpu.micro.copy import fill
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

# The frequencies that a task multiplies, and the vectors of them that it holds in registers.
_TASK_POINTS, _TILE = 128, 2
_TRANSFORM_CYCLES = 4


class _PartitionJob(NamedTuple):
    x: Pointer
    weights: Pointer
    result: Pointer
    spectra: Pointer
    """Those of the input's blocks and then the kernel's, which those of the result replace."""
    blocks: Index
    partitions: Index
    outputs: tuple[Index, Index]
    """The first partition of the result, and their number."""
    transform: Transform
    scratch: Pointer

    def spectrum(self, number: Index) -> Pointer:
        return self.spectra + number * self.transform.spectrum_size


@routine
def _transform_partition(k: Kernel, number: Value, job: _PartitionJob) -> None:
    """A block of the input is two partitions, and one of the kernel is a partition and as many zeros."""
    length = job.transform.points
    for case in k.cases(number < job.blocks, True):
        if case:
            for at in k.range(0, length, k.lanes(job.x.dtype), nonempty=True):
                job.scratch[at] = job.weights.vector((number - job.blocks) * length + at)
            fill(k, job.scratch + length, length, k.constant(0, job.x.dtype))
        forward(k, job.transform, job.scratch if case else job.x + number * length, job.spectrum(number))


@routine
def _multiply_spectra(k: Kernel, task: Value, job: _PartitionJob) -> None:
    (first, count), lanes, spectra = job.outputs, k.lanes(job.x.dtype), job.blocks + job.partitions
    held, start = SplitComplex(job.scratch, job.scratch + spectra * _TILE * lanes), task * _TASK_POINTS
    for at in k.range(start, start + _TASK_POINTS, _TILE * lanes, nonempty=True):
        for number in k.range(spectra, nonempty=True):
            for n in range(_TILE):
                held.store(
                    (number * _TILE + n) * lanes, job.transform.planes(job.spectrum(number)).load(at + n * lanes)
                )
        for output in k.range(first, first + count, nonempty=True):
            sums = k.zeros(_TILE, 2, job.x.dtype)
            for part in k.range(maximum(output + 1 - job.blocks, 0), minimum(output + 1, job.partitions)):
                block, partition = (held.at(number * (_TILE * lanes)) for number in (output - part, job.blocks + part))
                for n in range(_TILE):
                    product = block.load(n * lanes) * partition.load(n * lanes)
                    sums[n, 0] += product.real
                    sums[n, 1] += product.imag
            for n in range(_TILE):
                job.transform.planes(job.spectrum(output - first)).store(
                    at + n * lanes, Complex(sums[n, 0], sums[n, 1])
                )


@routine
def _transform_back(k: Kernel, number: Value, job: _PartitionJob) -> None:
    """The first half of a block has wrapped around, and the second is a partition of the result."""
    length = job.transform.points
    backward(k, job.transform, job.spectrum(number), job.scratch)
    scale = 1 / convert(length, job.x.dtype)
    for at in k.range(0, length, k.lanes(job.x.dtype), nonempty=True):
        job.result[number * length + at] = job.scratch.vector(length + at) * scale


class Partitioned(Sole):
    name = "partitioned"

    def lower(self, problem: PartitionedProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        (partitions, length), blocks, outputs = problem.weights.shape, problem.x.shape[0] - 1, problem.result.shape[0]
        transform = plan_transform(2 * int(length), problem.x.dtype)._replace(pitch=problem.spectra.shape[1] // 2)
        scratch = Arena(Region.SCRATCH).take(maximum(2 * length, (blocks + partitions) * 32 * _TILE), problem.x.dtype)
        x, weights, result, spectra = pointers
        job = _PartitionJob(
            x, weights, result, spectra, blocks, partitions, (problem.first, outputs), transform, scratch
        )
        builder.add(
            Stage(_transform_partition, job, blocks + partitions, (blocks + partitions) * length * _TRANSFORM_CYCLES),
            Stage(_multiply_spectra, job, length // _TASK_POINTS, outputs * partitions * length // 2),
            Stage(_transform_back, job, outputs, outputs * length * _TRANSFORM_CYCLES),
        )


PARTITIONED = (Partitioned(),)
