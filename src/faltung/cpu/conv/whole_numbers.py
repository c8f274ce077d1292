"""Telling whether data holds only whole numbers, whose sums Winograd and FFT must give exactly.

NaN and infinity pass for whole numbers, so that a mask with holes is still counted exactly.
"""

import numpy as np

from faltung.core.dtypes import DType
from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert
from faltung.cpu.micro.elementary import whole
from faltung.cpu.micro.magnitudes import integer_type


def exact_limit(dtype: DType) -> float:
    """Return the magnitude up to which a float type holds every whole number."""
    return 2.0 ** (int(np.finfo(dtype).nmant) + 1)


def are_whole(k: Kernel, numbers: Pointer, length: Index, rows: Index = 1, pitch: Index = 0) -> Value:
    """Test some rows of floats, `pitch` apart. It stops at the first fraction, so ordinary data costs one vector.

    The last vector of a row is read in full, but its spare lanes are ignored.
    """
    lanes, integers = k.lanes(numbers.dtype), integer_type(numbers.dtype)
    row, at, all_whole = k.variable(0), k.variable(0), k.variable(True)
    for next_row in k.loop():
        at.value = k.index(0)
        for next_vector in k.loop():
            vector = numbers.vector(row.value * pitch + at.value)
            in_row = k.constant(range(lanes), integers) < convert(length - at.value, integers)
            all_whole.value = ~((abs(vector - whole(vector)) > 0) & in_row).any()
            at.value += lanes
            next_vector.value = all_whole.value & (at.value < length)
        row.value += 1
        next_row.value = all_whole.value & (row.value < rows)
    return all_whole.value
