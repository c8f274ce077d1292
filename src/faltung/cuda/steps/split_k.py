"""Split-K: where a result has too few tiles, its sums are split into pieces and added in order, with no atomics."""

from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.cuda.language import ceil_div, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.copy import channels_last
from faltung.cuda.steps.epilogue import CudaEpilogue, Output, finish
from faltung.cuda.steps.tiling import Tiling, own_tile
from faltung.cuda.steps.views import DeviceView, element, read

# So few add up accurately in a plain loop.
_MOST_PIECES = 256
# A shorter piece spends more time on its sums than on its terms.
_FEWEST_STEPS = 8


class Pieces(NamedTuple):
    number: int
    steps: int
    """The steps of the sum that each piece takes."""

    @staticmethod
    def of(steps: int, tiles: int, programs: int) -> "Pieces":
        """Split `steps` so that `tiles` of the result make about so many `programs`."""
        each = max(ceil_div(steps, min(max(programs // tiles, 1), _MOST_PIECES)), min(steps, _FEWEST_STEPS), 1)
        return Pieces(max(ceil_div(steps, each), 1), each)


def partial_sums(program: CudaProgram, result: DeviceBuffer, pieces: Pieces, dtype: DType) -> DeviceBuffer:
    """Return the buffer for the pieces' sums, stacked along the first axis. A single piece goes to the result."""
    if pieces.number == 1:
        return result
    outputs, *rest = result.shape
    return program.scratch(channels_last((pieces.number * outputs, *rest), dtype))


class AddJob(NamedTuple):
    tiling: Tiling
    partials: DeviceView
    pieces: int
    epilogue: CudaEpilogue


@jit
def add_in_order(partials: tl.tensor, bias: tl.tensor, residual: tl.tensor, result: tl.tensor, job: AddJob) -> None:
    tile = own_tile(job.tiling)
    total = tl.zeros(tile.live.shape, partials.dtype.element_ty)
    for piece in tl.range(job.pieces, loop_unroll_factor=8):
        row = piece * job.tiling.batch + tile.item
        total += read(element(partials, job.partials, row, tile.channel, tile.positions), tile.live)
    finish(total, tile, tile.channel, bias, residual, result, job.epilogue)


def add_pieces(program: CudaProgram, partials: DeviceBuffer, output: Output) -> None:
    if partials is not output.result:
        pieces = partials.shape[0] // output.result.shape[0]
        tiling = Tiling.of(partials.items(0, output.result.shape[0]), elements=256)
        job = AddJob(tiling, DeviceView.of(partials), pieces, output.epilogue())
        program.launch(add_in_order, tiling.programs, (partials, *output.buffers), job, tiling.cycles(4 * pieces))
