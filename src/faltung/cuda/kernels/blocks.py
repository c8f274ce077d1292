"""The type and the block shape of a matrix product."""

from typing import NamedTuple

from faltung.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, DType, is_float, promote
from faltung.cuda.device import Gpu
from faltung.cuda.language import ceil_div
from faltung.cuda.steps.sums import Summation

INT8 = BY_NAME["int8"]
_CACHE_BYTES_PER_CYCLE = 48
_STEP_CYCLES = 80


class Block(NamedTuple):
    """A program multiplies `rows` by `depth` with `depth` by `columns` at each step, `stages` steps in flight."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def shared_bytes(self, dtype: DType) -> int:
        """The pipeline's buffers, or the finished sums on their way to the result."""
        pipeline = self.stages * (self.rows + self.columns) * self.depth * dtype.itemsize
        return max(pipeline, self.rows * self.columns * max(dtype.itemsize, 4))

    def cycles(self, gpu: Gpu, dtype: DType, terms: int) -> float:
        """One program's time: its steps wait for the multipliers or for the cache, and it fills the pipeline once."""
        tensor_cores = 2048 if gpu.capability in (90, 100) else 1024 if gpu.capability == 80 else 512
        rate = {1: 2 * tensor_cores, 2: tensor_cores, 4: 64, 8: 32}[dtype.itemsize]
        multiply = self.rows * self.columns * self.depth / rate
        fetch = (self.rows + self.columns) * self.depth * dtype.itemsize / _CACHE_BYTES_PER_CYCLE
        return (ceil_div(terms, self.depth) + self.stages) * (
            max(multiply, fetch) + _STEP_CYCLES
        ) + self.rows * self.columns / 16

    def summation(self, dtype: DType, accumulator: DType, result: DType, steps: int) -> Summation:
        """Tensor cores round once for 16 terms, but toward zero, which is as bad as rounding four times."""
        return Summation.of(accumulator, result, steps, self.depth // 4 if dtype.itemsize == 2 else self.depth)


# By the size of a factor. In half precision each thread loads at least 16 bytes of either factor in a step.
_BLOCKS = {
    1: (Block(64, 64, 64, 4, 3), Block(64, 32, 32, 4, 3)),
    2: (
        Block(128, 128, 64, 8, 3),
        Block(128, 128, 32, 8, 4),
        Block(128, 64, 64, 4, 3),
        Block(128, 64, 32, 4, 4),
        Block(64, 128, 32, 4, 4),
        Block(64, 64, 64, 4, 4),
        Block(128, 32, 32, 4, 4),
        Block(128, 16, 64, 4, 3),
    ),
    4: (Block(64, 64, 16, 8, 3), Block(64, 16, 16, 4, 3)),
    8: (Block(32, 32, 16, 4, 2),),
}


def blocks_for(gpu: Gpu, dtype: DType, result: DType) -> list[Block]:
    """Those that fit the GPU. A result wider than half precision has a second set of sums, so its blocks are small."""
    sums_per_thread = 64 if result.itemsize <= 2 else 32
    return [
        block
        for block in _BLOCKS[dtype.itemsize]
        if block.shared_bytes(dtype) <= gpu.shared_bytes
        and block.rows * block.columns <= sums_per_thread * 32 * block.warps
    ]


def factor_type(first: DType, second: DType, accumulator: DType) -> DType | None:
    """The type in which a matrix product multiplies these without loss, if there is one."""
    if not is_float(accumulator):
        # Modulo 256 the sign of a byte does not matter.
        return INT8 if accumulator.itemsize == 1 or (first == second == INT8 and accumulator.itemsize <= 4) else None
    if accumulator == FLOAT32 and (is_float(first) or is_float(second)):
        common = promote(first, second)
        return common if common in (FLOAT16, BFLOAT16) else accumulator
    return accumulator
