"""Intel's AMX: eight registers that each hold a matrix, and products of bytes or of bfloat16 on them."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import BFLOAT16, INT8, DType
from faltung.core.symbolic import Index
from faltung.cpu.jit.assembly import VOID, SsaValue
from faltung.cpu.jit.kernel import Kernel
from faltung.cpu.jit.values import Pointer

MOST_ROWS, ROW_BYTES = 16, 64


def shapes(rows: Sequence[int], row_bytes: Sequence[int]) -> np.ndarray:
    """Return the shapes of the eight tile registers, as `configure` reads them."""
    return np.frombuffer(struct.pack("<B15x8H16x8B8x", 1, *row_bytes, *rows), np.uint8)


def configure(k: Kernel, shapes: Pointer) -> None:
    k.builder.call("llvm.x86.ldtilecfg", VOID, shapes.ir)


def release(k: Kernel) -> None:
    """Release the tile registers, so that the system need not save them, and other libraries find them unused."""
    k.builder.call("llvm.x86.tilerelease", VOID)


class Matrix(NamedTuple):
    """A register. In memory its rows lie `stride` elements apart."""

    k: Kernel
    number: int

    def _emit(self, name: str, *operands: SsaValue) -> None:
        self.k.builder.call(f"llvm.x86.{name}", VOID, self.k.constant(self.number, INT8).ir, *operands)

    def clear(self) -> None:
        self._emit("tilezero")

    def load(self, start: Pointer, stride: Index) -> None:
        self._emit("tileloadd64", start.ir, self.k.index(stride * start.dtype.itemsize).ir)

    def store(self, start: Pointer, stride: Index) -> None:
        self._emit("tilestored64", start.ir, self.k.index(stride * start.dtype.itemsize).ir)

    def add_product(self, samples: "Matrix", weights: "Matrix", dtype: DType) -> None:
        """Multiply bfloat16, or unsigned bytes by signed ones. A row of `weights` has a K-pack for each column."""
        name = "tdpbf16ps" if dtype == BFLOAT16 else "tdpbusd"
        self._emit(name, *(self.k.constant(each.number, INT8).ir for each in (samples, weights)))
