"""Zero-point compensation, for microkernels that multiply raw bytes. The padding holds the zero point, and then:

    Σ (x - zero) · w  =  Σ x · w  -  zero · Σ w

The last term goes into the bias. A zero point may differ from run to run, so only the sums of the weights are packed.
"""

from typing import NamedTuple

from faltung.core.dtypes import INT32, INT64, UINT8
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert, round_up, routine
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.dot import DotProduct
from faltung.cpu.runtime.builder import Stage
from faltung.cpu.runtime.memory import Arena, Region


class _Sums(NamedTuple):
    dot: DotProduct
    weights: Weights
    steps: Index
    pitch: Index
    sums: Pointer


@routine
def _sum_weights(k: Kernel, vector: Value, job: _Sums) -> None:
    lanes = k.lanes(INT32)
    packs = job.weights.at(vector * lanes // job.pitch, vector * lanes % job.pitch, 0).cast(INT32)
    total, ones = k.variable(k.constant(0, INT32, lanes)), k.constant(0x01010101, INT32, lanes)
    for step in k.range(job.steps, nonempty=True):
        total.value = job.dot.add(total.value, ones, packs.vector(step * job.weights.width))
    job.sums[vector * lanes] = total.value


class ZeroPointCompensation(NamedTuple):
    zero_point: Pointer | None
    shift: Index
    """What the pack adds to the samples, to give them the sign that the instruction takes."""
    fill: Pointer
    compensated: Pointer
    size: Index
    sums: Pointer | None = None
    bias: Pointer | None = None

    @staticmethod
    def of(c: Correlation) -> "ZeroPointCompensation | None":
        shift = 0 if c.problem.first.dtype == c.dot.operands else 128 if c.dot.operands == UINT8 else -128
        if not (c.dot.takes_bytes and (shift or c.zero_point)):
            return None
        arena, size = Arena(Region.SHARED), c.groups * round_up(c.outputs, c.lanes)
        return ZeroPointCompensation(c.zero_point, shift, arena.take(1, c.dot.operands), arena.take(size, INT32), size)

    def stage(self, packer: Packer, weights: Weights, bias: View | None) -> tuple[Stage, View]:
        """Return the stage that must run before the macrokernel, and the compensated bias that it leaves."""
        c, sums = packer.correlation, packer.arena.take(self.size, INT32)
        job = _Sums(c.dot, weights, c.input_packs * c.taps, self.size // c.groups, sums)
        packer.stages.append(Stage(_sum_weights, job, self.size // c.lanes, c.problem.w.size // c.lanes))
        packer.key.append("sums")
        stage = Stage(_compensate, self._replace(sums=sums, bias=bias and bias.pointer), 1, 0)
        return stage, View(self.compensated, (job.pitch, 1))


@routine
def _compensate(k: Kernel, task: Value, job: ZeroPointCompensation) -> None:
    assert job.sums
    zero = convert(job.shift + convert(job.zero_point[0], INT64) if job.zero_point else job.shift, INT32)
    job.fill[0] = convert(zero, job.fill.dtype)
    for at in k.range(0, job.size, k.lanes(INT32), nonempty=True):
        job.compensated[at] = (job.bias.vector(at) if job.bias else 0) - job.sums.vector(at) * zero
