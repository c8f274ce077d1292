"""The one algorithm for pooling, resampling and patches: it hands each pass to its kernels."""

import math
from dataclasses import dataclass
from typing import ClassVar

from faltung.core.dtypes import accumulator_type
from faltung.core.windows import WindowPass, WindowProblem
from faltung.cuda.device import Gpu
from faltung.cuda.kernels import patches, pooling, resampling
from faltung.cuda.program import Buffer, Program
from faltung.cuda.steps.epilogue import Output
from faltung.cuda.steps.walks import Walk


def _columns(unfolded: Buffer, rank: int) -> Buffer:
    """(N, C, *taps, *counts) as (N, entries, *counts), which is how it lies in the caller's memory."""
    shape, strides, _ = unfolded.operand
    entries = math.prod(shape[1:-rank])
    return unfolded.viewed((shape[0], entries, *shape[-rank:]), (strides[0], *strides[-rank - 1 :]))


@dataclass(frozen=True)
class Windows:
    gpu: Gpu
    name: ClassVar[str] = "generic"
    exact: ClassVar[bool] = True

    def why_unsupported(self, problem: WindowProblem) -> str | None:
        return None

    def cost(self, problem: WindowProblem) -> float:
        return problem.flops

    def plan(self, problem: WindowProblem) -> Program:
        kind, axes = problem.kind, problem.axes
        operands = (problem.x, problem.y) if kind.is_forward else (problem.y, problem.x)
        source, second = (Buffer(slot, operand) for slot, operand in enumerate(operands))
        third = problem.indices or problem.grad_x
        program = Program(self.gpu, arrays=3 if third else 2)
        match kind:
            case WindowPass.MAX_POOL:
                pooling.max_pool(program, source, second, third and Buffer(2, third), problem)
            case WindowPass.MAX_POOL_GRAD:
                pooling.max_pool_grad(program, source, second, Buffer(2, problem.result), problem)
            case WindowPass.AVG_POOL | WindowPass.AVG_POOL_GRAD:
                pooling.average(program, source, second, problem)
            case WindowPass.UPSAMPLE | WindowPass.UPSAMPLE_GRAD:
                resampling.resample(program, source, second, kind.is_forward)
            case WindowPass.LINEAR | WindowPass.LINEAR_GRAD:
                resampling.interpolate(program, source, second, problem.coordinates, kind.is_forward)
            case WindowPass.IM2COL:
                patches.unfold(program, source, _columns(second, len(axes)), tuple(map(Walk.window, axes)))
            case WindowPass.COL2IM:
                output = Output(second, accumulator_type(second.dtype))
                patches.fold(program, _columns(source, len(axes)), output, tuple(map(Walk.adjoint, axes)))
        return program
