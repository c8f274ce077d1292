"""Floats as integers of the same width and order, so that every rank kernel compares integers and NaN sorts last."""

from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import DType, is_float
from faltung.cpu.jit import Index, Kernel, Pointer, Value, routine, where


def key_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}") if is_float(dtype) else dtype


def _flip_negatives(bits: Value) -> Value:
    """Reverse the order of the negative numbers. Doing so twice changes nothing."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)


def from_sort_key(key: Value, dtype: DType) -> Value:
    return _flip_negatives(key).bits(dtype) if key.dtype != dtype else key


@routine
def _to_sort_keys(k: Kernel, patch: Pointer, length: Index) -> None:
    keys = patch.cast(key_type(patch.dtype))
    for at in k.range(0, length, k.lanes(patch.dtype), nonempty=True):
        samples = patch.vector(at)
        keys[at] = where(samples == samples, _flip_negatives(samples.bits(keys.dtype)), np.iinfo(keys.dtype).max)


class ToSortKeys(NamedTuple):
    """The preparation that replaces the floats of a patch by their keys."""

    def __call__(self, k: Kernel, patch: Pointer, length: Index) -> None:
        _to_sort_keys(k, patch, length)
