"""`depthwise`: the sums of `generic`, always in strips, for groups that have no channels to sum over.

Where channels are adjacent, tiles run along them and the weights are laid out likewise, so that every load is a vector.
"""

from typing import ClassVar

from faltung.core.problem import ConvProblem
from faltung.cuda.kernels.convolution import ConvWork, CudaConvolution
from faltung.cuda.kernels.generic import launch_sum_positions, launch_sum_taps
from faltung.cuda.program import CudaProgram


class CudaDepthwise(CudaConvolution):
    name: ClassVar[str] = "depthwise"

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        outputs, inputs = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        if inputs > 1 and outputs > 1:
            return f"each group joins {inputs} channels with {outputs}, and one of the two must be 1"
        return super().why_unsupported(problem)

    def slide(self, program: CudaProgram, work: ConvWork) -> None:
        launch_sum_taps(program, work, in_strips=True)

    def weight_gradient(self, program: CudaProgram, work: ConvWork) -> None:
        launch_sum_positions(program, work, in_strips=True)
