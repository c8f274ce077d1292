"""Which sample a position beyond the ends of an axis stands for."""

from typing import NamedTuple

from faltung.cpu.jit import Index, Value, clamp, maximum, where

_ENDLESS = 1 << 60


class SampleRun(NamedTuple):
    """The positions from this one on show the samples `first`, `first + direction`, ..., `length` of them."""

    first: Value
    direction: Value
    length: Value


def resolve(position: Value, size: Index, mode: str) -> SampleRun:
    """Return the samples that the positions from `position` on show, at any distance, in any mode but "zeros"."""
    if mode == "replicate":
        inside = (position >= 0) & (position < size)
        length = where(inside, size - position, where(position < 0, -position, _ENDLESS))
        return SampleRun(clamp(position, 0, size - 1), where(inside, 1, 0), length)
    period = {"circular": size, "symmetric": 2 * size, "reflect": maximum(2 * size - 2, 1)}[mode]
    phase = position % period
    phase = where(phase < 0, phase + period, phase)
    rising = phase < size
    mirrored = period - phase - int(mode == "symmetric")
    return SampleRun(where(rising, phase, mirrored), where(rising, 1, -1), where(rising, size, period) - phase)
