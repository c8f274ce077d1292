"""Filters as passes over one padded input, in the narrowest arithmetic that keeps `ndimage`'s rules."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from faltung.core.arrays import Array
from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, UINT8, UINT16, DType, is_float
from faltung.core.filters import Arithmetic, FilterPass, FilterProblem
from faltung.core.tensor import TensorDesc
from faltung.ops.calls import Operation, Request
from faltung.ops.dispatch import invoke

# Each product in fixed point drops up to 1/256, so this many stay within half a grey level.
_MOST_FIXED_TAPS = 120
# Longer sums, which are added in one chain, need float64.
_LONGEST_NARROW_BOX = 1500
# The patch of the least block that is worth its halo may have this many elements.
_MOST_PATCH = 1 << 21

Join: TypeAlias = Literal["add", "length"]


class PassKernel(NamedTuple):
    """`taps` has the input's rank. It holds weights, or a footprint, or for a plain box just has its shape."""

    kind: Literal["weighted", "add", "maximum", "minimum"]
    taps: Array
    is_box: bool = False


class FilterBorder(NamedTuple):
    before: tuple[int, ...]
    modes: tuple[str, ...]
    fill: Any = 0


def _describe(
    spec: Any, shape: Any, x: TensorDesc, numbers: TensorDesc, scale: TensorDesc, out: TensorDesc | None
) -> Request:
    dtype, *options = spec
    out = out or TensorDesc.dense(shape, dtype)
    return Request(FilterProblem(x, numbers, scale, out, *options), (out,))


_PASSES = Operation("filter", ("x", "weight", "bias"), _describe)


def fit_one_block(kernels: Sequence[PassKernel]) -> bool:
    """Whether these can share a pass over the input. Otherwise their halo would outweigh any block."""
    halos = [sum(taps) - len(taps) for taps in zip(*(kernel.taps.shape for kernel in kernels), strict=True)]
    return math.prod(4 * halo + 16 for halo in halos if halo) <= _MOST_PATCH


def are_whole(numbers: Array) -> bool:
    if not is_float(numbers.dtype):
        return True
    wide = numbers.astype(FLOAT64)
    return bool(((np.rint(wide) == wide) & (np.abs(wide) < 2.0**63)).all())


def survive_float32(values: Array) -> bool:
    """Whether none overflows, and none that is not zero loses its precision."""
    if values.dtype != FLOAT64:
        return True
    sizes = np.abs(values)
    return not ((sizes > 1e38) & (sizes < math.inf) | (sizes < 1e-37) & (sizes > 0)).any()


def _range(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def holds(dtype: DType, number: Any) -> bool:
    if is_float(dtype):
        return bool(abs(number) < 1e38 and dtype.type(number) == float(number)) or not math.isfinite(number)
    return float(number).is_integer() and _range(dtype)[0] <= number <= _range(dtype)[1]


class _Numerics(NamedTuple):
    arithmetic: Arithmetic
    fill: Any
    weights: Sequence[Array] = ()
    factor: float = 1
    scale: float = 0


def _stored(chain: Chain, out: DType, saturate: bool) -> Chain:
    """Beyond 2**53 the bounds are the nearest that float64 has within the range."""
    if is_float(out) or not saturate:
        return chain
    low, high = _range(out)
    return chain.then("round").then("clip", float(low), min(float(high), np.nextafter(float(high + 1), 0)))


def _extremes(x: DType, fill: Any) -> _Numerics:
    dtype = FLOAT32 if is_float(x) and x.itemsize == 2 else x
    return _Numerics(Arithmetic(dtype if holds(dtype, fill) else FLOAT64), fill)


def _boxes(x: DType, out: DType, kernels: Sequence[PassKernel], fill: Any, saturate: bool) -> _Numerics:
    """Integers are summed exactly. Floats are first scaled by a power of two, so that no sum overflows."""
    count, mean = (
        math.prod(kernel.taps.size for kernel in kernels),
        _stored(Chain(2).then("divide", Ref(1)), out, saturate),
    )
    if not is_float(x) and x.itemsize <= 2 and holds(x, fill):
        low, high = (bound * count for bound in _range(x))
        dtype = next(each for each in (UINT16, INT16, INT32, INT64) if holds(each, low) and holds(each, high))
        finishing = FLOAT32 if high - low < 2**24 and (out.itemsize <= 2 or out == FLOAT32) else FLOAT64
        return _Numerics(Arithmetic(dtype, Chain(), mean, finishing, not is_float(out)), fill, scale=count)
    is_short = max(kernel.taps.size for kernel in kernels) <= _LONGEST_NARROW_BOX
    dtype, factor = _float_type(x, out, np.float64(fill)) if is_short else FLOAT64, 2.0 ** -(count - 1).bit_length()
    return _Numerics(
        Arithmetic(dtype, Chain(2).then("multiply", Ref(1)), mean), fill * factor, (), factor, count * factor
    )


def _float_type(x: DType, out: DType, *numbers: Array) -> DType:
    is_narrow = all(each == FLOAT32 or each.itemsize <= 2 for each in (x, out))
    return FLOAT32 if is_narrow and all(map(survive_float32, numbers)) else FLOAT64


def _integers(x: DType, out: DType, weights: Sequence[Array], fill: int, saturate: bool) -> _Numerics | None:
    """Exact. Sums that wrap need be no wider than the result."""
    dtype, chain = np.dtype(f"i{max(out.itemsize, 2)}"), Chain()
    if saturate:
        bound = max(*map(abs, _range(x)), abs(fill)) * math.prod(np.abs(each.astype(FLOAT64)).sum() for each in weights)
        if bound >= 2**62:
            return None
        dtype = next(each for each in (INT16, INT32, INT64) if bound <= _range(each)[1])
        chain = chain.then("clip", max(_range(out)[0], _range(dtype)[0]), min(_range(out)[1], _range(dtype)[1]))
    half = 2 ** (8 * dtype.itemsize - 1)
    return _Numerics(
        Arithmetic(dtype, epilogue=chain),
        (fill + half) % (2 * half) - half,
        [each.astype(INT64).astype(dtype) for each in weights],
    )


def _fixed_point(weights: Sequence[Array], fill: int) -> _Numerics:
    """Each kernel sums to one. The result is raised by all that the products can drop, and then truncated."""
    fractions = [np.diff(np.rint(np.cumsum(each) * 65535), prepend=0).astype(UINT16) for each in weights]
    raised = Chain(2).then("add", Ref(1)).then("multiply", 1 / 256)
    arithmetic = Arithmetic(UINT16, Chain(2).then("multiply", Ref(1)), raised, FLOAT32, bounded=True)
    return _Numerics(arithmetic, fill * 256, fractions, 256, sum(each.size + 1 for each in weights))


def _weighted(
    x: DType,
    out: DType,
    terms: Sequence[Sequence[PassKernel]],
    fill: Any,
    saturate: bool,
    join: Join,
    snap: float | None,
) -> _Numerics:
    weights = [kernel.taps for term in terms for kernel in term]
    is_integral = len(terms) == 1 and join == "add" and not (is_float(x) or is_float(out)) and float(fill).is_integer()
    if is_integral and all(map(are_whole, weights)) and (numerics := _integers(x, out, weights, int(fill), saturate)):
        return numerics
    smooths = is_integral and snap is None and not saturate
    if smooths and x == out == UINT8 and sum(each.size for each in weights) <= _MOST_FIXED_TAPS:
        return _fixed_point(weights, int(fill))
    dtype = FLOAT64 if snap else _float_type(x, out, np.float64(fill), *weights)
    chain = _joined(len(terms), join)
    if snap and not saturate:
        chain = chain.then("snap", snap)
    elif smooths:  # A flat image must not be truncated to one less.
        chain = Chain(1, (Step("sign", (Ref(0),)),)).then("multiply", 0.25).then("add", Ref(0))
    bounded = smooths or (saturate and not (is_float(x) or is_float(out)) and out.itemsize <= 2 and math.isfinite(fill))
    return _Numerics(Arithmetic(dtype, Chain(), _stored(chain, out, saturate), bounded=bounded), fill, weights)


def _joined(count: int, join: Join) -> Chain:
    squares = [Step("multiply", (Ref(n), Ref(n))) for n in range(count)] if join == "length" else []
    chain, first = Chain(count, tuple(squares)), len(squares)
    for number in range(first, first + count - 1) if squares else range(1, count):
        chain = chain.then("add", Ref(number))
    return chain.then("sqrt") if squares else chain


class PassPlan(NamedTuple):
    numbers: Array
    scale: Array
    spec: Any

    def run(self, out: Array, x: Array) -> None:
        """On real arrays that share no memory."""
        invoke(_PASSES, (x, self.numbers, self.scale), out, self.spec, out.shape)


def plan_passes(
    out: DType,
    x: DType,
    terms: Sequence[Sequence[PassKernel]],
    border: FilterBorder,
    saturate: bool = False,
    join: Join = "add",
    snap: float | None = None,
) -> PassPlan:
    """Several terms need a float result.

    Without `snap` or `saturate`, fractional weights with an integer result must only smooth an 8- or 16-bit input.
    """
    kind, dtype, fill = terms[0][0].kind, out.newbyteorder("="), border.fill if "zeros" in border.modes else 0
    if kind == "weighted":
        numerics = _weighted(x, dtype, terms, fill, saturate, join, snap)
    else:
        numerics = _boxes(x, dtype, terms[0], fill, saturate) if kind == "add" else _extremes(x, fill)
    arithmetic, first = numerics.arithmetic, 2
    parts = [np.array([numerics.fill, numerics.factor], arithmetic.dtype), *(each.ravel() for each in numerics.weights)]
    passes: list[list[FilterPass]] = []
    for term in terms:
        passes.append([])
        for each in term:
            footprint = None if each.is_box else (each.taps != 0).tobytes()
            passes[-1].append(FilterPass(kind, each.taps.shape, footprint, first))
            first += each.taps.size * (kind == "weighted")
    numbers = np.concatenate(parts, dtype=arithmetic.dtype, casting="unsafe")
    scale = np.array([numerics.scale], arithmetic.finishing or arithmetic.dtype)
    return PassPlan(numbers, scale, (dtype, border.before, border.modes, tuple(map(tuple, passes)), arithmetic))


def run_pass(out: Array, x: Array, kernel: PassKernel, border: FilterBorder, saturate: bool = False) -> None:
    plan_passes(out.dtype, x.dtype, [[kernel]], border, saturate).run(out, x)
