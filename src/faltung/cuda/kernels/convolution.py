"""What the convolution algorithms share: three passes become two kinds of work."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

from faltung.core.problem import ConvProblem, Pass
from faltung.core.quantization import SUBTRACT_ZERO_POINT
from faltung.cuda.device import Gpu
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.dims import CudaDim
from faltung.cuda.steps.epilogue import Output, why_not_emitted
from faltung.cuda.steps.padding import scratch_like, unpad
from faltung.cuda.steps.quantization import minus_zero_point, quantize, why_not_quantized


class ConvWork(NamedTuple):
    """The weights slide over `source`; for a weight gradient, `factor` is the output's gradient instead."""

    source: DeviceBuffer
    factor: DeviceBuffer
    output: Output
    dims: tuple[CudaDim, ...]
    groups: int
    transposed: bool = False
    """Whether the weights' first axis pairs with the source's channels, and not with the result's."""
    fill: float = 0
    tf32: bool = False


@dataclass(frozen=True)
class CudaConvolution:
    """An algorithm for one GPU. Its cost is that of the launches that it plans, copies included."""

    gpu: Gpu
    name: ClassVar[str]
    exact: ClassVar[bool] = True

    def slide(self, program: CudaProgram, work: ConvWork) -> None:
        """Add the launches of a forward pass or of an input gradient."""
        raise NotImplementedError

    def weight_gradient(self, program: CudaProgram, work: ConvWork) -> None:
        raise NotImplementedError

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        """Refuse fused work that the kernels would not do. Each algorithm adds its own reasons."""
        chain, precision = problem.epilogue.chain, problem.precision
        if precision.is_quantized and problem.kind is Pass.FORWARD and problem.prologue.chain == SUBTRACT_ZERO_POINT:
            return why_not_quantized(chain)
        if precision.is_quantized or problem.prologue.chain.steps:
            return "the GPU's only prologue subtracts the zero point in a quantised forward pass"
        is_unpadded = problem.kind is Pass.GRAD_INPUT and problem.padding_mode != "zeros"
        if (is_unpadded or problem.kind is Pass.GRAD_WEIGHT) and (chain.steps or problem.bias):
            return f"the GPU fuses no bias or epilogue into this {problem.kind.value}"
        return why_not_emitted(chain, precision.accumulator)

    def cost(self, problem: ConvProblem) -> float:
        return self.plan(problem).cycles

    def plan(self, problem: ConvProblem) -> CudaProgram:
        program = CudaProgram(self.gpu, arrays=len(problem.arrays))
        first, second = DeviceBuffer(0, problem.first), DeviceBuffer(1, problem.second, problem.prepared)
        bias, (chain, operands) = problem.bias and DeviceBuffer(2, problem.bias), problem.epilogue
        result, axes, mode = DeviceBuffer(len(problem.arrays) - 1, problem.result), problem.axes, problem.padding_mode
        windows = tuple(CudaDim.window(axis, mode) for axis in axes)
        work = partial(ConvWork, tf32=problem.precision.allows_tf32)
        accumulator = problem.precision.accumulator
        if problem.precision.is_quantized:
            source = minus_zero_point(program, first, DeviceBuffer(4, problem.prologue.operands[0]))
            sums = Output(scratch_like(program, result, result.shape[2:], accumulator), accumulator, bias)
            self.slide(program, work(source, second, sums, windows, problem.groups))
            quantize(program, sums.result, DeviceBuffer(3, operands[0]), result, chain)
            return program
        residual = DeviceBuffer(3, operands[0]) if operands else None
        output = Output(result, accumulator, bias, residual, chain)
        if problem.kind is Pass.FORWARD:
            fill = problem.fill if mode == "zeros" else 0
            self.slide(program, work(first, second, output, windows, problem.groups, fill=fill))
        elif problem.kind is Pass.GRAD_WEIGHT:
            self.weight_gradient(program, work(second, first, output, windows, problem.groups))
        elif mode == "zeros":
            self.slide(program, work(first, second, output, tuple(map(CudaDim.adjoint, axes)), problem.groups, True))
        else:
            whole = [replace(axis, size=axis.before + axis.size + axis.after, before=0, after=0) for axis in axes]
            padded = scratch_like(program, output.result, [axis.size for axis in whole], accumulator)
            dims = tuple(map(CudaDim.adjoint, whole))
            self.slide(program, work(first, second, Output(padded, accumulator), dims, problem.groups, True))
            unpad(program, padded, output.result, axes, mode)
        return program
