"""`generic`: one sum for each element of the result, for any rank, type and strides."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import FLOAT64, INT64, DType, is_float
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.blocking import scaled, unravel
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, clamp, convert, minimum, routine, where
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.epilogue import Epilogue, finish
from faltung.cpu.micro.padding import resolve
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import table

_CYCLES_PER_TERM = 6
_TERMS_PER_TASK = 20_000
# Adding subtotals keeps the rounding error of millions of terms within float64's promise.
_TERMS_PER_SUBTOTAL = 4096


class GenericAxis(NamedTuple):
    size: Index
    positions: Index
    taps: Index
    stride: Index
    dilation: Index
    before: Index
    after: Index


class GenericJob(NamedTuple):
    kind: Pass
    mode: str
    windows: tuple[GenericAxis, ...]
    batch: Index
    group_inputs: Index
    group_outputs: Index
    shape: tuple[Index, ...]
    elements_per_task: Index
    first: View
    second: View
    bias: View | None
    operands: tuple[View, ...]
    prologue_operands: tuple[View, ...]
    result: View
    fill: Pointer
    accumulator: DType
    epilogue: Epilogue | None
    prologue: Epilogue | None


class FactorIndices(NamedTuple):
    """The indices of a product's two factors along one axis, and whether the sample is real and not padding."""

    first: Index
    second: Index
    real: Index = True


def _sample(position: Value, window: GenericAxis, mode: str) -> tuple[Index, Index]:
    if mode == "zeros":
        return clamp(position, 0, window.size - 1), (position >= 0) & (position < window.size)
    return resolve(position, window.size, mode).first, True


def _aliases(k: Kernel, sample: Value, window: GenericAxis, mode: str) -> Iterator[Value]:
    """The positions of the padded input that show `sample`: its own, and any in the padding."""
    if mode == "zeros":
        yield sample
        return
    for offset in k.range(-window.before, window.after + 1):
        position = where(offset < 0, offset, where(offset == 0, sample, window.size - 1 + offset))
        with k.when(resolve(position, window.size, mode).first == sample):
            yield position


def _axis_terms(k: Kernel, job: GenericJob, window: GenericAxis, index: Value) -> Iterator[FactorIndices]:
    if job.kind is Pass.FORWARD:
        for tap in k.range(window.taps):
            sample, real = _sample(index * window.stride + tap * window.dilation - window.before, window, job.mode)
            yield FactorIndices(sample, tap, real)
    elif job.kind is Pass.GRAD_WEIGHT:
        for place in k.range(window.positions):
            yield FactorIndices(
                place, *_sample(place * window.stride + index * window.dilation - window.before, window, job.mode)
            )
    else:
        for position in _aliases(k, index, window, job.mode):
            for tap in k.range(window.taps):
                start = position + window.before - tap * window.dilation
                place = start // window.stride
                with k.when((start >= 0) & (start % window.stride == 0) & (place < window.positions)):
                    yield FactorIndices(place, tap)


class _Planes(NamedTuple):
    """The addresses of the two factors, and the prologue's operands for the one that it applies to."""

    first: Pointer
    second: Pointer
    operands: Sequence[Value] = ()


def _terms(
    k: Kernel, job: GenericJob, indices: Sequence[Index], at: _Planes, axis: int = 0, real: Index = True
) -> Iterator[Value]:
    """Loop over the spatial axes from `axis` on, and yield each product."""
    if axis == len(indices):
        data, other = (at.second, at.first) if job.kind is Pass.GRAD_WEIGHT else (at.first, at.second)
        sample = finish(data[0], job.prologue, job.fill.dtype, at.operands)
        yield where(real, sample, job.fill[0]) * convert(other[0], job.fill.dtype)
        return
    for term in _axis_terms(k, job, job.windows[axis], k.index(indices[axis])):
        first, second = term.first * job.first.strides[axis + 2], term.second * job.second.strides[axis + 2]
        moved = _Planes(at.first + first, at.second + second, at.operands)
        yield from _terms(k, job, indices, moved, axis + 1, real & term.real)


def _factors(k: Kernel, job: GenericJob, outer: Index, inner: Index) -> Iterator[_Planes]:
    """Loop over the pairs of planes whose products are summed for the result's first two indices."""

    def planes(first: tuple[Index, Index], second: tuple[Index, Index]) -> _Planes:
        data = second if job.kind is Pass.GRAD_WEIGHT else first
        operands = [operand.at(*data).pointer[0] for operand in job.prologue_operands]
        return _Planes(job.first.at(*first).pointer, job.second.at(*second).pointer, operands)

    if job.kind is Pass.GRAD_WEIGHT:
        for item in k.range(job.batch):
            yield planes((item, outer), (item, outer // job.group_outputs * job.group_inputs + inner))
    elif job.kind is Pass.FORWARD:
        for channel in k.range(job.group_inputs):
            yield planes((outer, inner // job.group_outputs * job.group_inputs + channel), (inner, channel))
    else:
        start = inner // job.group_inputs * job.group_outputs
        for channel in k.range(start, start + job.group_outputs):
            yield planes((outer, channel), (channel, inner % job.group_inputs))


@routine
def sum_elements(k: Kernel, task: Value, job: GenericJob) -> None:
    start, zero = task * job.elements_per_task, k.constant(0, job.fill.dtype)
    for element in k.range(start, minimum(start + job.elements_per_task, math.prod(job.shape))):
        indices = unravel(element, job.shape)
        total, subtotal, terms = k.variable(zero), k.variable(zero), k.variable(0)
        for planes in _factors(k, job, *indices[:2]):
            for product in _terms(k, job, indices[2:], planes):
                subtotal.value += product
                terms.value += 1
                with k.when((terms.value & (_TERMS_PER_SUBTOTAL - 1)) == 0):
                    total.value, subtotal.value = total.value + subtotal.value, zero
        value = total.value + subtotal.value
        if job.bias:
            value += convert(job.bias.at(indices[1]).pointer[0], zero.dtype)
        value = convert(value, job.accumulator) if job.epilogue else value
        operands = [operand.at(*indices).pointer[0] for operand in job.operands]
        job.result.at(*indices).pointer[0] = finish(value, job.epilogue, job.result.pointer.dtype, operands)


class Generic:
    name = "generic"
    exact = True

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        return None

    def cost(self, problem: ConvProblem) -> float:
        terms = problem.flops // 2
        if problem.kind is Pass.GRAD_INPUT:
            terms = problem.x.size * problem.w.size // problem.x.shape[1]
        return float(_CYCLES_PER_TERM * (terms + 4 * problem.result.size))

    def lower(self, problem: ConvProblem, pointers: Sequence[Pointer | None], builder: Builder) -> None:
        usual, elements = problem.representative, problem.result.size
        cycles = self.cost(usual)
        per_task = max(1, int(_TERMS_PER_TASK * _CYCLES_PER_TERM * usual.result.size / max(cycles, 1)))
        sizes, representative = (
            each.y.shape if problem.kind is Pass.GRAD_WEIGHT else each.result.shape for each in (problem, usual)
        )
        dtype = FLOAT64 if is_float(problem.precision.accumulator) else INT64
        job = GenericJob(
            problem.kind,
            problem.padding_mode,
            tuple(GenericAxis(a.size, a.count, a.taps, a.stride, a.dilation, a.before, a.after) for a in problem.axes),
            problem.x.shape[0],
            problem.w.shape[1],
            problem.w.shape[0] // problem.groups,
            problem.result.shape,
            per_task,
            *Arrays.of(problem, pointers)[1:],
            table(np.array([problem.fill]).astype(dtype), dtype),
            problem.precision.accumulator,
            Epilogue.of(problem.epilogue.chain, problem.precision.epilogue_type),
            Epilogue.of(problem.prologue.chain, problem.precision.accumulator),
        )
        builder.add(Stage(sum_elements, job, ceil_div(elements, per_task), scaled(cycles, sizes, representative)))
