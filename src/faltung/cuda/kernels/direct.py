"""`direct`: plans a convolution as one implicit matrix product, after copying the operands that it cannot read well."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from faltung.core.dtypes import INT8
from faltung.core.problem import ConvProblem, Pass
from faltung.cuda.device import LAUNCH_CYCLES
from faltung.cuda.kernels.blocks import BlockShape, DotArithmetic, blocks_for
from faltung.cuda.kernels.convolution import ConvWork, CudaConvolution
from faltung.cuda.kernels.products import GradientProductJob, ProductJob, Terms, multiply_positions, multiply_windows
from faltung.cuda.language import NARROW_LIMIT, VECTOR_BYTES, ceil_div, index_type
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.copy import copy_to_vectors, flattened, lies_in_vectors
from faltung.cuda.steps.dims import CudaDim, most_taps, phases_of
from faltung.cuda.steps.epilogue import Output
from faltung.cuda.steps.factors import Factor
from faltung.cuda.steps.split_k import Pieces, add_pieces, partial_sums
from faltung.cuda.steps.tiling import Tiling, row_lanes
from faltung.cuda.steps.views import DeviceView, Multiple, Radix, lies_along_channels

# The tensor cores' integer sums saturate instead of wrapping, which fewer products of bytes cannot reach.
_MOST_BYTE_TERMS = 1 << 17
# The fewest rows of any block shape on tensor cores.
_FEWEST_ROWS = 64


@dataclass(frozen=True)
class CudaDirect(CudaConvolution):
    name: ClassVar[str] = "direct"
    block: BlockShape | None = None
    """Overrides the choice by estimated cost."""

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        arithmetic = DotArithmetic.of(
            problem.first.dtype, problem.second.dtype, problem.precision.accumulator, problem.precision.allows_tf32
        )
        terms = problem.w.size // (problem.w.shape[0] if problem.kind is Pass.FORWARD else problem.x.shape[1])
        if arithmetic is None or problem.precision.is_quantized:
            return f"the GPU has no matrix product for these sums of type {problem.precision.accumulator}"
        if problem.fill != 0:
            return "it pads with zeros only"
        if problem.kind is Pass.GRAD_WEIGHT:
            terms = problem.y.size // problem.y.shape[1]
        if terms >= (_MOST_BYTE_TERMS if arithmetic.dtype == INT8 else NARROW_LIMIT // 16):
            return f"its sums of {terms} terms are too long"
        return super().why_unsupported(problem)

    def arithmetic(self, work: ConvWork) -> DotArithmetic:
        arithmetic = DotArithmetic.of(work.source.dtype, work.factor.dtype, work.output.accumulator, work.tf32)
        assert arithmetic is not None
        return arithmetic

    def _best(
        self, work: ConvWork, terms: int, tiles: Callable[[BlockShape], int], programs: int, rows_divide: int = 0
    ) -> tuple[BlockShape, Pieces, float]:
        """Choose a block shape and a split of the sums, and return them with the cycles of one program.

        A split makes up to so many `programs`. Only blocks whose rows divide `rows_divide` are considered.
        """
        arithmetic, result, options = self.arithmetic(work), work.output.result, []
        in_vectors = lies_along_channels(result) and result.shape[1] % 4 == 0
        is_wide = index_type(*(each.operand.size for each in (work.source, work.factor, result))).itemsize == 8
        blocks = blocks_for(self.gpu, arithmetic, result.dtype, terms, in_vectors, is_wide)
        for block in [self.block] if self.block else [each for each in blocks if rows_divide % each.rows == 0]:
            for wanted in (1, programs):
                pieces = Pieces.of(ceil_div(terms, block.depth), max(tiles(block), 1), wanted)
                cycles = block.cycles(self.gpu, arithmetic, pieces.steps)
                partials = 2 * pieces.number * result.operand.size * work.output.accumulator.itemsize
                adding = (LAUNCH_CYCLES + self.gpu.memory_cycles(partials)) * (pieces.number > 1)
                options.append(
                    (self.gpu.compute_cycles(tiles(block) * pieces.number, cycles) + adding, block, pieces, cycles)
                )
        return min(options)[1:]

    def slide(self, program: CudaProgram, work: ConvWork) -> None:
        work = _as_matrices(work, work.output.result.shape[2:])
        output, dims, groups, result = work.output, work.dims, work.groups, work.output.result
        arithmetic, phases = self.arithmetic(work), phases_of(dims, result.shape[2:])
        source, weights = readable(program, work.source, work, arithmetic), _weights(program, work, arithmetic)
        channels, source_lanes = source.shape[1] // groups, _lanes(source, work)

        def tiling_of(block: BlockShape, target: DeviceBuffer = result) -> Tiling:
            lanes = max(row_lanes(target), source_lanes) if max(phases) == 1 else 1
            return Tiling.of(target, phases, (block.rows, block.columns), groups, lanes=lanes)

        block, pieces, cycles = self._best(
            work, channels * most_taps(dims), lambda block: tiling_of(block).programs, self.gpu.processors
        )
        summation = block.summation(arithmetic, output.accumulator, result.dtype, pieces.steps)
        partials = partial_sums(program, result, pieces, summation.dtype)
        first = output if partials is result else Output(partials, summation.dtype)
        tiling = tiling_of(block, partials.items(0, result.shape[0]))
        job = ProductJob(
            tiling,
            dims,
            Terms.of(channels, most_taps(dims), block.depth),
            source=_factor(source, arithmetic, source_lanes, along_channels=True),
            weights=Factor(DeviceView.of(weights), arithmetic.dtype, arithmetic.tf32 and not weights.is_tf32),
            weight_rows=Multiple.of(weights.shape[0] // groups),
            weight_columns=Multiple.of(weights.shape[1]),
            pieces=Radix.of(pieces.number),
            steps=pieces.steps,
            is_split=pieces.number > 1,
            transposed=work.transposed,
            precision=arithmetic.precision,
            summation=summation,
            epilogue=first.epilogue(tiling.lanes),
        )
        buffers, programs = (source, weights, *first.buffers), tiling.programs * pieces.number
        program.launch(multiply_windows, programs, buffers, job, cycles, block.warps, block.stages)
        add_pieces(program, partials, output)

    def weight_gradient(self, program: CudaProgram, work: ConvWork) -> None:
        work = _as_matrices(work, work.factor.shape[2:])
        output, groups, arithmetic = work.output, work.groups, self.arithmetic(work)
        outputs, sources, *kernel = output.result.shape
        gradient, taps = readable(program, work.factor, work, arithmetic), math.prod(kernel)
        # A block of terms that share their tap finds its positions once, however many channels it then loads.
        gathers = taps > 1 and sources % _FEWEST_ROWS == 0 and _can_gather(work.source, arithmetic)
        source = work.source if gathers else readable(program, work.source, work, arithmetic)
        channels, rows = source.shape[1] // groups, gradient.operand.size // gradient.shape[1]

        def tiles(block: BlockShape) -> int:
            return groups * ceil_div(gradient.shape[1] // groups, block.columns) * ceil_div(channels * taps, block.rows)

        block, pieces, cycles = self._best(work, rows, tiles, 2 * self.gpu.processors, channels * gathers)
        lanes = _lanes(source, work), _lanes(gradient, work)
        summation = block.summation(arithmetic, output.accumulator, output.result.dtype, pieces.steps)
        partials = partial_sums(program, output.result, pieces, summation.dtype)
        job = GradientProductJob(
            Tiling.of(gradient, tile=(block.depth, block.columns), groups=groups, lanes=max(lanes)),
            work.dims,
            Terms.of(channels, taps, block.rows),
            term_blocks=Radix.of(ceil_div(channels * taps, block.rows)),
            source=_factor(source, arithmetic, lanes[0], along_channels=False),
            gradient=_factor(_by_rows(gradient), arithmetic, lanes[1], along_channels=True),
            partials=DeviceView.of(partials),
            rows=rows,
            steps=pieces.steps,
            group_sources=Multiple.of(sources),
            group_results=Multiple.of(outputs // groups),
            kernel=tuple(kernel),
            precision=arithmetic.precision,
            summation=summation,
        )
        buffers, programs = (source, gradient, partials), tiles(block) * pieces.number
        program.launch(multiply_positions, programs, buffers, job, cycles, block.warps, block.stages)
        add_pieces(program, partials, Output(output.result, summation.dtype))


def _as_matrices(work: ConvWork, counts: tuple[int, ...]) -> ConvWork:
    """Give a 1x1 layer without stride or padding one spatial axis, so that vectors can span the rows of its images."""
    if any(
        (dim.taps, dim.stride, dim.phases, dim.origin, dim.sources) != (1, 1, 1, 0, count)
        for dim, count in zip(work.dims, counts, strict=True)
    ):
        return work
    output = work.output
    source, factor, result = map(flattened, (work.source, work.factor, output.result))
    residual = output.residual and flattened(output.residual)
    if not (source and factor and result) or (output.residual and not residual):
        return work
    output = output._replace(result=result, residual=residual)
    return work._replace(source=source, factor=factor, output=output, dims=(CudaDim.identity(source.shape[2]),))


def _by_rows(buffer: DeviceBuffer) -> DeviceBuffer:
    """View a dense channels-last buffer as a matrix of rows by channels, and leave any other as it is."""
    channels = buffer.shape[1]
    if not buffer.permuted((0, *range(2, len(buffer.shape)), 1)).operand.is_contiguous:
        return buffer
    return buffer.viewed((buffer.operand.size // channels, channels), (channels, 1))


def _lanes(buffer: DeviceBuffer, work: ConvWork) -> int:
    """The neighbouring positions of an operand that one load takes."""
    return row_lanes(buffer) if work.dims[-1].mode == "identity" else 1


def _factor(buffer: DeviceBuffer, arithmetic: DotArithmetic, lanes: int, along_channels: bool) -> Factor:
    return Factor.of_data(buffer, arithmetic.dtype, arithmetic.tf32 and not buffer.is_tf32, lanes, along_channels)


def _can_gather(buffer: DeviceBuffer, arithmetic: DotArithmetic) -> bool:
    """Whether tensor cores can be fed from a channels-first buffer one element at a time.

    An asynchronous load takes at least four bytes, which rules out half precision.
    """
    return arithmetic.tf32 and buffer.dtype == arithmetic.dtype and DeviceView.of(buffer).inner > 1


def readable(program: CudaProgram, buffer: DeviceBuffer, work: ConvWork, arithmetic: DotArithmetic) -> DeviceBuffer:
    """Return an operand of shape (N, C, *sizes) if a product reads it well where it lies, and otherwise a copy.

    A 1x1 layer reads each element about once, so a copy would cost it as much as the product.
    """
    dtype = arithmetic.dtype
    in_half_vectors = dtype.itemsize == 2 and buffer.dtype == dtype and 2 * _lanes(buffer, work) == VECTOR_BYTES
    is_pointwise = all(dim.taps == 1 for dim in work.dims)
    if (
        lies_in_vectors(buffer, dtype, work.groups)
        or in_half_vectors
        or (is_pointwise and _can_gather(buffer, arithmetic))
    ):
        return buffer
    return copy_to_vectors(program, buffer, dtype, work.groups, arithmetic.tf32)


def _weights(program: CudaProgram, work: ConvWork, arithmetic: DotArithmetic) -> DeviceBuffer:
    """Return the weights, or a copy of them, with the axis innermost that the multipliers want there.

    Tensor cores read half precision either way round, and other types along the terms. On the ordinary cores
    neighbouring threads take neighbouring results, which must then lie in different banks. Weights that are rounded to
    TF32 in the loop pass through registers, and so may lie either way; that is kept for 1x1 layers that are not packed.
    """
    weights, dtype = work.factor, arithmetic.dtype
    rounds = arithmetic.tf32 and not weights.is_tf32
    if rounds and math.prod(weights.shape[2:]) == 1 and not weights.constant and lies_in_vectors(weights, dtype):
        return weights
    is_exchanged = dtype.itemsize != 2 and arithmetic.on_tensor_cores == work.transposed
    order = (*((1, 0) if is_exchanged else (0, 1)), *range(2, len(weights.shape)))
    weights, groups = weights.permuted(order), work.groups if is_exchanged else 1
    if rounds or not lies_in_vectors(weights, dtype, groups):
        weights = copy_to_vectors(program, weights, dtype, groups, arithmetic.tf32)
    return weights.permuted(order)
