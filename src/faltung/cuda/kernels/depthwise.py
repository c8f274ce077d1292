"""`depthwise`: the sums of `generic`, arranged for groups that have no channels to sum over.

Taps are unrolled, so that their loads are in flight together. Where channels are adjacent, tiles run along them and
the weights are laid out likewise, so that every load is a vector. The weight gradient holds a run of taps in registers.
"""

from typing import ClassVar

from faltung.core.dtypes import is_float
from faltung.core.problem import ConvProblem
from faltung.cuda.kernels.convolution import Convolution, Work
from faltung.cuda.kernels.generic import launch_sum_positions, launch_sum_taps
from faltung.cuda.program import Program
from faltung.cuda.steps.copy import vectorised
from faltung.cuda.steps.views import lies_along_channels
from faltung.cuda.steps.walks import most_taps

_INSTRUCTIONS_PER_TERM = 3
_LONGEST_RUN = 9
_LONG_KERNEL_UNROLL = 4
_LONG_KERNEL_ROWS = 4
_TILE_BYTES = 4096
_TILES_TO_SPARE = 16


class Depthwise(Convolution):
    name: ClassVar[str] = "depthwise"

    def declines(self, problem: ConvProblem) -> str | None:
        outputs, inputs = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        if inputs > 1 and outputs > 1:
            return f"each group joins {inputs} channels with {outputs}, and one of the two must be 1"
        return None

    def slide(self, program: Program, work: Work) -> None:
        weights, output = work.factor, work.output
        if lies_along_channels(output.result) and weights.shape[1] == 1 and is_float(weights.dtype):
            exchange = (1, 0, *range(2, len(weights.shape)))
            work = work._replace(
                factor=vectorised(program, weights.permuted(exchange), weights.dtype).permuted(exchange)
            )
        taps = most_taps(work.walks)
        unroll, elements = taps, _TILE_BYTES // max(output.accumulator.itemsize, 4)
        if taps > _LONGEST_RUN:
            unroll = _LONG_KERNEL_UNROLL
            # Arithmetic bounds a long kernel, so rows share a thread and its weights once there are tiles to spare.
            # Channels that fill no vector each take an address, which leaves no registers for that.
            gathered = lies_along_channels(output.result) and output.result.shape[1] % 8
            if not gathered and output.result.operand.size >= _TILES_TO_SPARE * self.gpu.processors * elements:
                elements *= _LONG_KERNEL_ROWS
        launch_sum_taps(program, work, unroll, elements, _INSTRUCTIONS_PER_TERM)

    def weight_gradient(self, program: Program, work: Work) -> None:
        run = _LONGEST_RUN if work.output.accumulator.itemsize <= 4 else _LONGEST_RUN // 2
        launch_sum_positions(program, work, run, _INSTRUCTIONS_PER_TERM)
