"""The one algorithm for pooling, resampling and patches: it hands each pass to its kernels."""

import math
from dataclasses import dataclass
from typing import ClassVar

from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.dtypes import accumulator_type
from faltung.core.windows import WindowPass, WindowProblem
from faltung.cuda.device import Gpu
from faltung.cuda.kernels import patches, pooling, resampling
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.dims import CudaDim
from faltung.cuda.steps.epilogue import Output


def _columns(unfolded: DeviceBuffer, rank: int) -> DeviceBuffer:
    """(N, C, *taps, *counts) as (N, entries, *counts), which is how it lies in the caller's memory."""
    shape, strides, _ = unfolded.operand
    entries = math.prod(shape[1:-rank])
    return unfolded.viewed((shape[0], entries, *shape[-rank:]), (strides[0], *strides[-rank - 1 :]))


@dataclass(frozen=True)
class CudaWindows:
    gpu: Gpu
    name: ClassVar[str] = "generic"
    exact: ClassVar[bool] = True

    def why_unsupported(self, problem: WindowProblem) -> str | None:
        if any(isinstance(each, FloatCoordinates) for each in problem.coordinates):
            return "the GPU takes only exact coordinates"
        return None

    def cost(self, problem: WindowProblem) -> float:
        return problem.flops

    def plan(self, problem: WindowProblem) -> CudaProgram:
        kind, axes = problem.kind, problem.axes
        operands = (problem.x, problem.y) if kind.is_forward else (problem.y, problem.x)
        source, second = (DeviceBuffer(slot, operand) for slot, operand in enumerate(operands))
        third = problem.indices or problem.grad_x
        program = CudaProgram(self.gpu, arrays=3 if third else 2)
        match kind:
            case WindowPass.MAX_POOL:
                pooling.max_pool(program, source, second, third and DeviceBuffer(2, third), problem)
            case WindowPass.MAX_POOL_GRAD:
                pooling.max_pool_grad(program, source, second, DeviceBuffer(2, problem.result), problem)
            case WindowPass.AVG_POOL | WindowPass.AVG_POOL_GRAD:
                pooling.average(program, source, second, problem)
            case WindowPass.UPSAMPLE | WindowPass.UPSAMPLE_GRAD:
                resampling.resample(program, source, second, kind.is_forward)
            case WindowPass.LINEAR | WindowPass.LINEAR_GRAD:
                places = tuple(each for each in problem.coordinates if isinstance(each, Coordinates))
                resampling.interpolate(program, source, second, places, kind.is_forward)
            case WindowPass.IM2COL:
                patches.unfold(program, source, _columns(second, len(axes)), tuple(map(CudaDim.window, axes)))
            case WindowPass.COL2IM:
                output = Output(second, accumulator_type(second.dtype))
                patches.fold(program, _columns(source, len(axes)), output, tuple(map(CudaDim.adjoint, axes)))
        return program
