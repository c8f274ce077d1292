"""The two ends of a quantised layer, between which it is a convolution of plain integers."""

from numbers import Real
from typing import NamedTuple

import triton.language as tl

from faltung.core.chain import Chain
from faltung.core.dtypes import FLOAT32, INT16
from faltung.cuda.language import jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.epilogue import PostOps, apply_post_ops, why_not_emitted
from faltung.cuda.steps.padding import scratch_like
from faltung.cuda.steps.tiling import Tiling, own_tile
from faltung.cuda.steps.views import DeviceView, element, read, write

# Adding it and taking it away again rounds a small float32 to a whole number, and halves to the even one.
_SHIFTER = tl.constexpr(1.5 * 2**23)


class ZeroPointJob(NamedTuple):
    tiling: Tiling
    source: DeviceView
    result: DeviceView


@jit
def subtract_zero_point(source: tl.tensor, zero_point: tl.tensor, result: tl.tensor, job: ZeroPointJob) -> None:
    tile = own_tile(job.tiling)
    samples = read(element(source, job.source, tile.item, tile.channel, tile.positions), tile.live).to(tl.int16)
    write(
        element(result, job.result, tile.item, tile.channel, tile.positions), samples - tl.load(zero_point), tile.live
    )


def minus_zero_point(program: CudaProgram, source: DeviceBuffer, zero_point: DeviceBuffer) -> DeviceBuffer:
    result = scratch_like(program, source, source.shape[2:], INT16)
    job = ZeroPointJob(Tiling.of(result), DeviceView.of(source), DeviceView.of(result))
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
    post_ops: PostOps


@jit
def quantize_sums(sums: tl.tensor, multipliers: tl.tensor, result: tl.tensor, job: QuantizeJob) -> None:
    tile = own_tile(job.tiling)
    real = read(element(sums, job.sums, tile.item, tile.channel, tile.positions), tile.live).to(tl.float32)
    factors = read(element(multipliers, job.multipliers, tile.item, tile.channel, tile.positions), tile.live)
    steps = tl.div_rn(apply_post_ops(real, factors, job.post_ops), tl.full(real.shape, job.scale, tl.float32))
    steps = tl.minimum(tl.maximum(steps, job.low - job.zero_point), job.high - job.zero_point)
    whole = (steps + _SHIFTER - _SHIFTER + job.zero_point).to(tl.int32)
    write(element(result, job.result, tile.item, tile.channel, tile.positions), whole, tile.live)


def why_not_quantized(chain: Chain) -> str | None:
    """Say why `quantize` cannot apply a chain, if it cannot."""
    if chain.inputs != 2 or not chain.steps or chain.steps[-1].function != "quantize":
        return "the GPU's quantised epilogue reads one operand and ends in quantize"
    value, *parameters = chain.steps[-1].arguments
    if value != _before_quantizing(chain).result or not all(isinstance(each, Real) for each in parameters):
        return "the GPU quantises only the last value, and with constant parameters"
    return why_not_emitted(_before_quantizing(chain), FLOAT32)


def _before_quantizing(chain: Chain) -> Chain:
    return Chain(chain.inputs, chain.steps[:-1])


def quantize(
    program: CudaProgram, sums: DeviceBuffer, multipliers: DeviceBuffer, result: DeviceBuffer, chain: Chain
) -> None:
    """Add the launch that applies a chain, whose last step quantises, to integer sums."""
    steps = PostOps.of(_before_quantizing(chain), FLOAT32)
    views = DeviceView.of(sums), DeviceView.of(multipliers), DeviceView.of(result)
    job = QuantizeJob._make((Tiling.of(result), *views, *chain.steps[-1].arguments[1:], steps))
    program.launch(quantize_sums, job.tiling.programs, (sums, multipliers, result), job)
