"""Floats that are computed from sizes, as exporters write `ceil(length / stride)` and `floor(height * 2.0)`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from faltung.core.dtypes import DType
from faltung.core.symbolic import Index, SymInt

# Terms stay this many bits inside the significand, so that the rounding of a quotient and of a few sums after it
# cannot carry a value across a whole number.
_SPARE_BITS = 2


@dataclass(frozen=True, eq=False)
class Ratio:
    """A float of `dtype` that rounds to whole numbers as `top / bottom` does, which keeps a `SymInt` free."""

    top: Index
    bottom: int
    dtype: DType
    pinned: Callable[[], Any]
    """Computes the very float, and so fixes the sizes that it depends on."""

    @property
    def is_exact(self) -> bool:
        return self.bottom.bit_count() == 1

    def floor(self) -> Index:
        return self.top // self.bottom

    def ceil(self) -> Index:
        return (self.top + self.bottom - 1) // self.bottom

    def truncate(self) -> Index:
        return self.floor() if self.top >= 0 else self.ceil()


def pin(number: Any) -> Any:
    return number.pinned() if isinstance(number, Ratio) else int(number) if type(number) is SymInt else number


def as_float(whole: Index, dtype: DType) -> Any:
    return _checked(Ratio(whole, 1, dtype, lambda: np.int64(int(whole)).astype(dtype)))


def combine(function: Callable[[Any, Any], Any], a: Any, b: Any, dtype: DType) -> Any:
    """The sum, difference, product or quotient of two floats, of which either may be a `Ratio`."""

    def pinned() -> Any:
        return function(dtype.type(pin(a)), dtype.type(pin(b)))

    if not all(isinstance(each, Ratio) or np.isfinite(each) for each in (a, b)):
        return pinned()
    x, y = (
        each if isinstance(each, Ratio) else Ratio(*float(each).as_integer_ratio(), dtype, float) for each in (a, b)
    )
    exact = x.is_exact and y.is_exact
    if not (_is_small(x) and _is_small(y)):
        return pinned()
    if function in (operator.add, operator.sub) and (exact or 1 in (x.bottom, y.bottom)):
        return _checked(Ratio(function(x.top * y.bottom, y.top * x.bottom), x.bottom * y.bottom, dtype, pinned))
    if function is operator.mul and exact:
        return _checked(Ratio(x.top * y.top, x.bottom * y.bottom, dtype, pinned))
    if function is operator.truediv and exact and isinstance(y.top, int) and y.top > 0:
        return _checked(Ratio(x.top * y.bottom, x.bottom * y.top, dtype, pinned))
    return pinned()


def _is_small(ratio: Ratio) -> bool:
    limit = 2 ** min(int(ml_dtypes.finfo(ratio.dtype).nmant) + 1 - _SPARE_BITS, 30)  # type: ignore[no-untyped-call]
    return bool(ratio.bottom < limit and abs(ratio.top) < limit)


def _checked(ratio: Ratio) -> Any:
    return ratio if type(ratio.top) is SymInt and _is_small(ratio) else ratio.pinned()
