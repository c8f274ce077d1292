"""`im2col` and `col2im`: a plain matrix product, after unfolding or before folding.

They win where `direct` would pad a few channels to a whole vector. The batch goes through in bounded parts.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

from faltung.core.dtypes import DType
from faltung.core.geometry import Axis
from faltung.core.problem import ConvProblem, Pass
from faltung.core.tensor import TensorDesc
from faltung.cuda.kernels.convolution import ConvWork
from faltung.cuda.kernels.direct import CudaDirect, readable
from faltung.cuda.kernels.patches import fold, unfold
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.copy import channels_last, copy, vectorised, whole_vectors
from faltung.cuda.steps.dims import CudaDim
from faltung.cuda.steps.epilogue import Output

MOST_COLUMN_BYTES = 1 << 28


def _matrix(program: CudaProgram, weights: DeviceBuffer, dtype: DType) -> DeviceBuffer:
    """View or copy weights as a 1x1 kernel, whose channels are a column's entries."""
    outputs, *entries = weights.shape
    if not weights.operand.is_contiguous:
        weights = copy(program, weights, TensorDesc.dense(weights.shape, dtype))
    shape = outputs, math.prod(entries), *[1] * (len(entries) - 1)
    return vectorised(program, weights.viewed(shape, TensorDesc.dense(shape, dtype).strides), dtype)


def _pointwise(columns: DeviceBuffer) -> tuple[CudaDim, ...]:
    return tuple(CudaDim.window(Axis(size, size)) for size in columns.shape[2:])


def _parts(program: CudaProgram, whole: TensorDesc) -> Iterator[tuple[int, int, DeviceBuffer]]:
    """Ranges of the batch, and the columns of each. All use the same scratch, one after the other."""
    batch, *item = whole.shape
    step = max(min(MOST_COLUMN_BYTES // (math.prod(item) * whole.dtype.itemsize), batch), 1)
    columns = program.scratch(whole._replace(shape=(step, *item)))
    for first in range(0, batch, step):
        count = min(step, batch - first)
        yield first, count, columns.items(0, count)


class _Columns(CudaDirect):
    kind: ClassVar[Pass]

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        if problem.kind is not self.kind:
            return f"it computes only the pass {self.kind.value}"
        entries = problem.groups * whole_vectors(math.prod(problem.w.shape[1:]), problem.first.dtype)
        size = entries * math.prod(problem.y.shape[2:]) * problem.precision.accumulator.itemsize
        if size > MOST_COLUMN_BYTES:
            return f"the columns of one item of the batch take up to {size} bytes, more than {MOST_COLUMN_BYTES}"
        return super().why_unsupported(problem)


class CudaIm2col(_Columns):
    name: ClassVar[str] = "im2col"
    kind: ClassVar[Pass] = Pass.FORWARD

    def slide(self, program: CudaProgram, work: ConvWork) -> None:
        dtype = self.arithmetic(work).dtype
        weights = _matrix(program, work.factor, dtype)
        batch, _, *counts = work.output.result.shape
        whole = channels_last((batch, work.groups * weights.shape[1], *counts), dtype)
        for first, count, columns in _parts(program, whole):
            unfold(program, work.source.items(first, count), columns, work.dims, work.groups)
            output = work.output.items(first, count)
            super().slide(
                program, work._replace(source=columns, factor=weights, output=output, dims=_pointwise(columns))
            )


class CudaCol2im(_Columns):
    name: ClassVar[str] = "col2im"
    kind: ClassVar[Pass] = Pass.GRAD_INPUT

    def slide(self, program: CudaProgram, work: ConvWork) -> None:
        arithmetic, accumulator = self.arithmetic(work), work.output.accumulator
        source = readable(program, work.source, work, arithmetic)
        weights = _matrix(program, work.factor, arithmetic.dtype)
        batch, _, *counts = source.shape
        whole = TensorDesc.dense((batch, work.groups * math.prod(work.factor.shape[1:]), *counts), accumulator)
        for first, count, columns in _parts(program, whole):
            part, sums = source.items(first, count), Output(columns, accumulator)
            super().slide(program, work._replace(source=part, factor=weights, output=sums, dims=_pointwise(columns)))
            fold(program, columns, work.output.items(first, count), work.dims)
