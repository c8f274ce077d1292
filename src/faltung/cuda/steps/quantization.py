"""The two ends of a quantised layer, between which it is a convolution of plain integers."""

from typing import NamedTuple

import triton.language as tl

from faltung.core.chain import Chain
from faltung.core.dtypes import INT16
from faltung.core.spec import Activation
from faltung.cuda.language import Fixed, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.epilogue import activate
from faltung.cuda.steps.padding import scratch_like
from faltung.cuda.steps.tiling import Tiling, own_tile
from faltung.cuda.steps.views import DeviceView, element, read, write

# Adding it and taking it away again rounds a small float32 to a whole number, and halves to the even one.
_SHIFTER = tl.constexpr(1.5 * 2**23)


class CentreJob(NamedTuple):
    tiling: Tiling
    source: DeviceView
    result: DeviceView


@jit
def subtract_zero_point(source: tl.tensor, zero_point: tl.tensor, result: tl.tensor, job: CentreJob) -> None:
    tile = own_tile(job.tiling)
    samples = read(element(source, job.source, tile.item, tile.channel, tile.positions), tile.live).to(tl.int16)
    write(
        element(result, job.result, tile.item, tile.channel, tile.positions), samples - tl.load(zero_point), tile.live
    )


def centred(program: CudaProgram, source: DeviceBuffer, zero_point: DeviceBuffer) -> DeviceBuffer:
    result = scratch_like(program, source, source.shape[2:], INT16)
    job = CentreJob(Tiling.of(result), DeviceView.of(source), DeviceView.of(result))
    program.launch(subtract_zero_point, job.tiling.programs, (source, zero_point, result), job)
    return result


class QuantizeJob(NamedTuple):
    tiling: Tiling
    sums: DeviceView
    multipliers: DeviceView
    result: DeviceView
    scale: float
    zero_point: float
    low: float
    high: float
    activation: Fixed[str]
    slope: Fixed[float]


@jit
def quantize_sums(sums: tl.tensor, multipliers: tl.tensor, result: tl.tensor, job: QuantizeJob) -> None:
    tile = own_tile(job.tiling)
    real = read(element(sums, job.sums, tile.item, tile.channel, tile.positions), tile.live).to(tl.float32)
    real *= read(element(multipliers, job.multipliers, tile.item, tile.channel, tile.positions), tile.live)
    steps = tl.div_rn(activate(real, job.activation, job.slope), tl.full(real.shape, job.scale, tl.float32))
    steps = tl.minimum(tl.maximum(steps, job.low - job.zero_point), job.high - job.zero_point)
    whole = (steps + _SHIFTER - _SHIFTER + job.zero_point).to(tl.int32)
    write(element(result, job.result, tile.item, tile.channel, tile.positions), whole, tile.live)


def quantize(
    program: CudaProgram, sums: DeviceBuffer, multipliers: DeviceBuffer, result: DeviceBuffer, chain: Chain
) -> None:
    """The chain multiplies, may apply an activation, and quantises."""
    _, *between, last = chain.steps
    name, slope = Activation(between[0].function, *between[0].arguments[1:]) if between else ("none", 0)  # type: ignore[arg-type]
    views = DeviceView.of(sums), DeviceView.of(multipliers), DeviceView.of(result)
    job = QuantizeJob._make((Tiling.of(result), *views, *last.arguments[1:], name, slope))
    program.launch(quantize_sums, job.tiling.programs, (sums, multipliers, result), job)
