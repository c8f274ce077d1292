"""The arithmetic and the block shape of a matrix product."""

from typing import NamedTuple

from faltung.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType, is_float, promote
from faltung.cuda.device import Gpu
from faltung.cuda.language import ceil_div
from faltung.cuda.steps.sums import Summation

_CACHE_BYTES_PER_CYCLE = 48
_STEP_CYCLES = 80
# A processor starts 128 instructions in a cycle, and finding a vector of a window takes about 30.
_CYCLES_PER_WINDOW_BYTE = 30 / 128 / 16

MEASURED: dict[tuple[int, str], dict[tuple[int, int, int], float]] = {}
"""By capability and arithmetic: each block's time over its estimate, as `faltung bench --sweep` prints it."""


class DotArithmetic(NamedTuple):
    dtype: DType
    """The type of the factors."""
    tf32: bool = False

    @staticmethod
    def of(first: DType, second: DType, accumulator: DType, tf32: bool) -> "DotArithmetic | None":
        """Return the arithmetic that multiplies these types with no more loss than is allowed, if there is one."""
        if not is_float(accumulator):
            # Modulo 256 the sign of a byte does not matter.
            is_narrow = accumulator.itemsize == 1 or (first == second == INT8 and accumulator.itemsize <= 4)
            return DotArithmetic(INT8) if is_narrow else None
        if accumulator != FLOAT32 or not (is_float(first) or is_float(second)):
            return DotArithmetic(accumulator)
        common = promote(first, second)
        return DotArithmetic(common) if common in (FLOAT16, BFLOAT16) else DotArithmetic(FLOAT32, tf32)

    @property
    def name(self) -> str:
        return "tf32" if self.tf32 else {1: "int8", 2: "half", 4: "float32", 8: "float64"}[self.dtype.itemsize]

    @property
    def precision(self) -> str:
        """The `input_precision` of `tl.dot`."""
        return "tf32" if self.tf32 else "ieee"

    @property
    def on_tensor_cores(self) -> bool:
        return self.tf32 or self.dtype.itemsize <= 2


class BlockShape(NamedTuple):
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

    def cycles(self, gpu: Gpu, arithmetic: DotArithmetic, steps: int) -> float:
        """One program's time: its steps wait for multipliers, cache or addresses, and it fills the pipeline once."""
        itemsize, half = arithmetic.dtype.itemsize, {80: 1024, 90: 2048, 100: 2048}.get(gpu.capability, 512)
        multiply = self.rows * self.columns * self.depth * itemsize / (2 * half if arithmetic.on_tensor_cores else 256)
        fetch = (self.rows + self.columns) * self.depth * itemsize / _CACHE_BYTES_PER_CYCLE
        finding = (self.rows + self.columns / 4) * self.depth * itemsize * _CYCLES_PER_WINDOW_BYTE
        estimate = (steps + self.stages) * (
            max(multiply, fetch, finding) + _STEP_CYCLES
        ) + self.rows * self.columns / 16
        return estimate * MEASURED.get((gpu.capability, arithmetic.name), {}).get(self[:3], 1)

    def summation(self, arithmetic: DotArithmetic, accumulator: DType, result: DType, steps: int) -> Summation:
        """Plan the carries of a sum. Tensor cores truncate once in 16 terms, which is as bad as four roundings."""
        roundings = self.depth // 4 if arithmetic.dtype.itemsize == 2 else self.depth
        return Summation.of(accumulator, FLOAT16 if arithmetic.tf32 else result, steps, roundings)


# On tensor cores each thread loads at least 16 bytes of either factor in a step.
_BLOCKS = {
    "int8": (BlockShape(64, 64, 64, 4, 3), BlockShape(64, 32, 32, 4, 3)),
    "half": (
        BlockShape(128, 256, 64, 8, 3),
        BlockShape(128, 128, 64, 8, 3),
        BlockShape(128, 128, 32, 8, 4),
        BlockShape(128, 64, 64, 4, 3),
        BlockShape(128, 64, 32, 4, 4),
        BlockShape(64, 128, 32, 4, 4),
        BlockShape(64, 64, 64, 4, 4),
        BlockShape(128, 32, 32, 4, 4),
        BlockShape(128, 16, 64, 4, 3),
    ),
    "tf32": (
        BlockShape(128, 128, 32, 8, 3),
        BlockShape(128, 64, 32, 4, 3),
        BlockShape(64, 64, 32, 4, 4),
        BlockShape(128, 16, 32, 4, 3),
    ),
    "float32": (BlockShape(64, 64, 16, 8, 3), BlockShape(64, 16, 16, 4, 3)),
    "float64": (BlockShape(32, 32, 16, 4, 2),),
}


def blocks_for(
    gpu: Gpu, arithmetic: DotArithmetic, result: DType, terms: int = 0, in_vectors: bool = True, is_wide: bool = False
) -> list[BlockShape]:
    """List the block shapes that fit a GPU. Long sums take more registers, as does a result not stored in vectors.

    With 64-bit indices, blocks of more than 64 rows spill their addresses or load two bytes at a time.
    """

    def fits(block: BlockShape) -> bool:
        steps = ceil_div(terms, block.depth)
        is_long = not arithmetic.on_tensor_cores or block.summation(arithmetic, FLOAT32, FLOAT16, steps).period
        most = 32 if result.itemsize > 2 and not arithmetic.tf32 else 64 if is_long or not in_vectors else 128
        return (
            block.shared_bytes(arithmetic.dtype) <= gpu.shared_bytes
            and block.rows * block.columns <= most * 32 * block.warps
            and not (is_wide and block.rows > 64)
        )

    return list(filter(fits, _BLOCKS[arithmetic.name]))
