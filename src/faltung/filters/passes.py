"""Filters as passes over one padded input, in the narrowest arithmetic that keeps `ndimage`'s rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, UINT8, UINT16, DType, is_float
from faltung.core.filters import FEW_TAPS, Arithmetic, FilterPass, FilterProblem, PassKind
from faltung.core.tensor import TensorDesc
from faltung.cpu.filters.unplanned import correlate_small, is_small
from faltung.ops.calls import Operation, Request, known
from faltung.ops.dispatch import invoke

# Each product in fixed point drops up to 1/256, so this many stay within half a grey level.
_MOST_FIXED_TAPS = 120
# The patch of the least block that is worth its halo may have this many elements.
_MOST_PATCH = 1 << 21
# A plan joins partial results, and so soon makes up for its lookup: beyond a box of this length, or this many samples.
_MOST_PLAIN_BOX, _MOST_PLAIN_BOX_SAMPLES = 32, 1 << 12
# A smoothed integer moves this far from zero before it is truncated, so that a flat image does not become one less.
_LIFT = 0.25

Join: TypeAlias = Literal["add", "length"]


class PassKernel(NamedTuple):
    """The window of one pass, as a front end describes it."""

    kind: PassKind
    taps: np.ndarray
    """The weights or the footprint, with the input's rank. Of a box, only the shape counts."""
    is_box: bool = False
    rank: int = 0
    heights: np.ndarray | None = None
    """What a maximum or minimum adds to the sample under each tap."""


class FilterBorder(NamedTuple):
    """How the input is padded along each axis."""

    before: tuple[int, ...]
    modes: tuple[str, ...]
    fill: Any = 0


@dataclass(frozen=True, eq=False)
class _PassesSpec:
    """All of a `FilterProblem` but its arrays. Equal ones are one object, which is quick to look up."""

    result: DType
    before: tuple[int, ...]
    modes: tuple[str, ...]
    terms: tuple[tuple[FilterPass, ...], ...]
    arithmetic: Arithmetic

    def __reduce__(self) -> tuple[Any, ...]:
        """Let each of Dask's tasks find the plan of the one before it."""
        return _unique_spec, (self.result, self.before, self.modes, self.terms, self.arithmetic)


@lru_cache(256)
def _unique_spec(*fields: Any) -> _PassesSpec:
    return _PassesSpec(*fields)


def _describe(
    spec: _PassesSpec, sizes: Any, x: TensorDesc, numbers: TensorDesc, scale: TensorDesc, out: TensorDesc | None
) -> Request:
    """`sizes` are the result's shape, and then the length and the padding before of each box that has length 0."""
    out, before, terms = out or TensorDesc.dense(sizes[: len(x.shape)], spec.result), list(spec.before), spec.terms
    if lengths := list(sizes[len(x.shape) :]):
        passes = []
        for each in terms[0]:
            if 0 in each.taps:
                length, before[each.taps.index(0)], *lengths = lengths
                each = each._replace(taps=tuple(taps or length for taps in each.taps))
            passes.append(each)
        terms = (tuple(passes),)
    return Request(FilterProblem(x, numbers, scale, out, tuple(before), spec.modes, terms, spec.arithmetic), (out,))


_PASSES = Operation("filter", ("x", "weight", "bias"), _describe)


def fit_one_block(kernels: Sequence[PassKernel]) -> bool:
    """Whether these kernels can share one visit to the input. Otherwise their halo would outweigh any block."""
    halos = [sum(taps) - len(taps) for taps in zip(*(kernel.taps.shape for kernel in kernels), strict=True)]
    return math.prod(4 * halo + 16 for halo in halos if halo) <= _MOST_PATCH


def are_whole(numbers: np.ndarray) -> bool:
    if not is_float(numbers.dtype):
        return True
    if numbers.size and not float(numbers.flat[0]).is_integer():
        return False
    wide = numbers.astype(FLOAT64)
    return bool(((np.rint(wide) == wide) & (np.abs(wide) < 2.0**63)).all())


def survive_float32(values: np.ndarray) -> bool:
    """Whether float32 holds all `values` without overflow, and without underflow of any that is not zero."""
    if values.dtype != FLOAT64:
        return True
    sizes = np.abs(values)
    return not ((sizes > 1e38) & (sizes < math.inf) | (sizes < 1e-37) & (sizes > 0)).any()


@cache
def _range(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def holds(dtype: DType, number: Any) -> bool:
    """Whether `dtype` represents `number` exactly."""
    if is_float(dtype):
        return bool(abs(number) < 1e38 and dtype.type(number) == float(number)) or not math.isfinite(number)
    return float(number).is_integer() and _range(dtype)[0] <= number <= _range(dtype)[1]


class _Numerics(NamedTuple):
    """A filter's arithmetic, and the numbers that its kernel reads: the prologue's `factor`, the epilogue's `scale`."""

    arithmetic: Arithmetic
    fill: Any
    weights: Sequence[np.ndarray] = ()
    factor: float = 1
    scale: float = 0
    smooths: bool = False
    """Whether fractional weights smooth narrow integers, and the result is truncated."""


def _stored(chain: Chain, out: DType, saturate: bool) -> Chain:
    """Append rounding and clipping if asked. Beyond 2**53, the bounds are float64's nearest within the range."""
    if is_float(out) or not saturate:
        return chain
    low, high = _range(out)
    return chain.then("round").then("clip", float(low), min(float(high), np.nextafter(float(high + 1), 0)))


def _extremes(x: DType, fill: Any) -> _Numerics:
    dtype = FLOAT32 if is_float(x) and x.itemsize == 2 else x
    return _Numerics(Arithmetic(dtype if holds(dtype, fill) else FLOAT64), fill)


def cast_like_scipy(numbers: Any, dtype: DType) -> np.ndarray:
    """Convert through float64 with a C cast, which truncates and wraps."""
    with np.errstate(all="ignore"):
        return np.asarray(numbers, FLOAT64).astype(dtype)


def _raised(x: DType, kernel: PassKernel, fill: Any) -> tuple[_Numerics, list[list[PassKernel]]]:
    """Plan an extreme of samples plus heights, and return its terms.

    SciPy adds the first tap's height in float64, and all others in the input's type, where integers wrap.
    """
    assert kernel.heights is not None
    dtype = _extremes(x, fill).arithmetic.dtype
    heights = cast_like_scipy(kernel.heights, dtype)
    if is_float(x):
        return _Numerics(Arithmetic(dtype), fill, [heights]), [[kernel]]
    first = np.zeros(kernel.taps.shape, bool)
    first.flat[np.argmax(kernel.taps)] = True
    terms, height = [[PassKernel(kernel.kind, first)]], kernel.heights[first].item()
    if (others := kernel.taps & ~first).any():
        terms.insert(0, [kernel._replace(taps=others)])
    chain = Chain(len(terms) + 1, (Step("add", (Ref(len(terms) - 1), Ref(len(terms)))),))
    chain = chain.then(kernel.kind, Ref(0)) if len(terms) > 1 else chain
    return _Numerics(Arithmetic(dtype, epilogue=chain, finishing=FLOAT64), fill, [heights], scale=height), terms


def _boxes(x: DType, out: DType, kernels: Sequence[PassKernel], fill: Any, saturate: bool) -> _Numerics:
    """Plan a mean: integers are summed exactly, and floats are scaled by a power of two so that no sum overflows."""
    count, mean = (
        math.prod(kernel.taps.size for kernel in kernels),
        _stored(Chain(2).then("divide", Ref(1)), out, saturate),
    )
    if not is_float(x) and x.itemsize <= 2 and holds(x, fill):
        low, high = (bound * count for bound in _range(x))
        dtype = next(each for each in (UINT16, INT16, INT32, INT64) if holds(each, low) and holds(each, high))
        finishing = FLOAT32 if high - low < 2**24 and (out.itemsize <= 2 or out == FLOAT32) else FLOAT64
        return _Numerics(Arithmetic(dtype, Chain(), mean, finishing, not is_float(out)), fill, scale=count)
    dtype, factor = _float_type(x, out, [float(fill)]), 2.0 ** -(count - 1).bit_length()
    return _Numerics(
        Arithmetic(dtype, Chain(2).then("multiply", Ref(1)), mean), fill * factor, (), factor, count * factor
    )


def _float_type(x: DType, out: DType, *numbers: Any) -> DType:
    is_narrow = all(each == FLOAT32 or each.itemsize <= 2 for each in (x, out))
    return FLOAT32 if is_narrow and survive_float32(np.concatenate(numbers, None, dtype=FLOAT64)) else FLOAT64


def _integers(x: DType, out: DType, weights: Sequence[np.ndarray], fill: int, saturate: bool) -> _Numerics | None:
    """Plan exact integer sums, if any type holds them. Sums that wrap need be no wider than the result."""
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


def _fixed_point(weights: Sequence[np.ndarray], fill: int) -> _Numerics:
    """Plan 16-bit sums for kernels that each sum to one. The result is raised by all that the products can drop."""
    fractions = [np.rint(each.cumsum() * 65535).astype(UINT16) for each in weights]
    for each in fractions:
        each[1:] = each[1:] - each[:-1]
    raised = Chain(2).then("add", Ref(1)).then("multiply", 1 / 256)
    arithmetic = Arithmetic(UINT16, Chain(2).then("multiply", Ref(1)), raised, FLOAT32, bounded=True)
    return _Numerics(arithmetic, fill * 256, fractions, 256, sum(each.size + 1 for each in weights), smooths=True)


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
    dtype = FLOAT64 if snap else _float_type(x, out, [float(fill)], *weights)
    chain = _joined(len(terms), join)
    if snap and not saturate:
        chain = chain.then("snap", snap)
    elif smooths:
        chain = Chain(1, (Step("sign", (Ref(0),)),)).then("multiply", _LIFT).then("add", Ref(0))
    bounded = smooths or (saturate and not (is_float(x) or is_float(out)) and out.itemsize <= 2 and math.isfinite(fill))
    return _Numerics(
        Arithmetic(dtype, Chain(), _stored(chain, out, saturate), bounded=bounded), fill, weights, smooths=smooths
    )


def _joined(count: int, join: Join) -> Chain:
    squares = [Step("multiply", (Ref(n), Ref(n))) for n in range(count)] if join == "length" else []
    chain, first = Chain(count, tuple(squares)), len(squares)
    for number in range(first, first + count - 1) if squares else range(1, count):
        chain = chain.then("add", Ref(number))
    return chain.then("sqrt") if squares else chain


class _PlainPass(NamedTuple):
    """The arguments of `correlate_small` for one pass."""

    weights: np.ndarray
    before: tuple[int, ...]
    mode: str
    fill: Any
    kind: PassKind
    is_last: bool


class PassPlan(NamedTuple):
    """A filter that is ready for arrays of the types for which it was planned."""

    numbers: np.ndarray
    scale: np.ndarray
    spec: _PassesSpec
    lengths: tuple[int, ...]
    """The length and the padding before of each long box. They are left out of `spec`, so that one plan serves all."""
    plain: tuple[tuple[_PlainPass, ...], ...] = ()
    """The terms, if they are just added: correlations or short boxes of floats, or a smoothing of narrow integers."""
    widest: tuple[int, ...] = ()
    """The shape of the largest of those weights."""
    most_plain_samples: float = math.inf

    def run(self, out: np.ndarray, x: np.ndarray) -> None:
        """Filter `x` into `out`. Both are real, and they share no memory."""
        # Integers count as float64, for the passes that convert them.
        measure = x.dtype if x.dtype.kind == "f" else FLOAT64
        if (
            self.plain
            and x.size <= self.most_plain_samples
            and x.shape == out.shape
            and is_small(measure, x.shape, self.widest)
        ):
            if x.dtype.kind != "f":
                self._smooth_small(out, x)
                return
            self._run_small(self.plain[0], out, x)
            for term in self.plain[1:]:
                with np.errstate(all="ignore"):
                    out += self._run_small(term, np.empty(x.shape, x.dtype), x)
        elif call := known(_PASSES, (x, self.numbers, self.scale), out, self.spec, out.shape + self.lengths):
            call.executable.run((x, self.numbers, self.scale, out), None)
        else:
            invoke(_PASSES, (x, self.numbers, self.scale), out, self.spec, out.shape + self.lengths)

    def _run_small(self, term: Sequence[_PlainPass], out: np.ndarray, x: np.ndarray) -> np.ndarray:
        for weights, before, mode, fill, kind, is_last in term:
            target = out if is_last else np.empty(x.shape, x.dtype)
            correlate_small(target, x, weights, before, mode, fill, False, False, kind)
            x = target
        return out

    def _smooth_small(self, out: np.ndarray, x: np.ndarray) -> None:
        """Do in NumPy what the prologue and the epilogue of an integer image's smoothing do."""
        dtype = self.numbers.dtype
        if dtype == UINT16:
            sums = self._run_small(self.plain[0], np.empty(x.shape, dtype), np.left_shift(x, 8, dtype=dtype))
            out[...] = (sums + int(self.scale[0])) >> 8
        else:
            sums = self._run_small(self.plain[0], np.empty(x.shape, dtype), x.astype(dtype))
            out[...] = sums + np.sign(sums) * _LIFT


def _plain(
    term: Sequence[PassKernel], weights: Iterator[np.ndarray], dtype: DType, border: FilterBorder, fill: Any
) -> tuple[_PlainPass, ...]:
    """Return the passes of a term, each with the next of `weights`."""
    passes = []
    for number, kernel in enumerate(term, 1):
        shape = kernel.taps.shape
        before = tuple(amount * (taps > 1) for amount, taps in zip(border.before, shape, strict=True))
        mode = border.modes[shape.index(max(shape))]
        passes.append(
            _PlainPass(next(weights).astype(dtype).reshape(shape), before, mode, fill, kernel.kind, number == len(term))
        )
    return tuple(passes)


def plan_passes(
    out: DType,
    x: DType,
    terms: Sequence[Sequence[PassKernel]],
    border: FilterBorder,
    saturate: bool = False,
    join: Join = "add",
    snap: float | None = None,
) -> PassPlan:
    """Plan a filter whose `terms` each run their kernels in turn. Several weighted terms need a float result.

    Without `snap` or `saturate`, fractional weights with an integer result must only smooth an 8- or 16-bit input.
    """
    kind, dtype, fill = terms[0][0].kind, out.newbyteorder("="), border.fill if "zeros" in border.modes else 0
    if kind == "weighted":
        numerics = _weighted(x, dtype, terms, fill, saturate, join, snap)
    elif kind == "add":
        numerics = _boxes(x, dtype, terms[0], fill, saturate)
    elif terms[0][0].heights is not None:
        numerics, terms = _raised(x, terms[0][0], fill)
    else:
        numerics = _extremes(x, fill)
    arithmetic, first = numerics.arithmetic, 2
    parts = [np.array([numerics.fill, numerics.factor], arithmetic.dtype), *(each.ravel() for each in numerics.weights)]
    passes, before, lengths = list[list[FilterPass]](), list(border.before), list[int]()
    for term in terms:
        passes.append([])
        for each in term:
            footprint = None if each.is_box else (each.taps != 0).tobytes()
            has_weights = kind == "weighted" or each.heights is not None
            shape = each.taps.shape
            if each.is_box and each.taps.size > FEW_TAPS:
                axis, shape = shape.index(each.taps.size), tuple(int(taps == 1) for taps in shape)
                lengths += each.taps.size, before[axis]
                before[axis] = 0
            passes[-1].append(FilterPass(kind, shape, footprint, first if has_weights else None, each.rank))
            first += each.taps.size * has_weights
    numbers = np.concatenate(parts, dtype=arithmetic.dtype, casting="unsafe")
    scale = np.array([numerics.scale], arithmetic.finishing or arithmetic.dtype)
    spec = _unique_spec(dtype, tuple(before), border.modes, tuple(map(tuple, passes)), arithmetic)
    plan = PassPlan(numbers, scale, spec, tuple(lengths))
    keeps_floats = is_float(x) and x == out == arithmetic.dtype and join == "add" and not snap
    # Passes in turn each pad anew, which differs from padding once only for a constant other than zero.
    if (keeps_floats or numerics.smooths) and border.modes and (max(map(len, terms)) == 1 or not fill):
        return _with_plain_passes(plan, terms, numerics, border._replace(fill=fill))
    return plan


def _with_plain_passes(
    plan: PassPlan, terms: Sequence[Sequence[PassKernel]], numerics: _Numerics, border: FilterBorder
) -> PassPlan:
    """Add the passes that a small array takes in place of the plan, if the kernels are weights or short boxes."""
    kernels, dtype = terms[0], numerics.arithmetic.dtype
    widest = max((kernel.taps.shape for kernel in kernels), key=math.prod)
    weights: Iterator[np.ndarray]
    if kernels[0].kind == "weighted":
        weights, fill, most = iter(numerics.weights), plan.numbers.item(0), math.inf
    elif kernels[0].is_box and max(widest) <= _MOST_PLAIN_BOX:
        # A power of two keeps the sums exact, and clear of overflow.
        weights = (np.full(each.taps.size, 2.0 ** -(each.taps.size - 1).bit_length()) for each in kernels)
        fill, most = float(border.fill), _MOST_PLAIN_BOX_SAMPLES
    else:
        return plan
    plain = tuple(_plain(term, weights, dtype, border, fill) for term in terms)
    return plan._replace(plain=plain, widest=widest, most_plain_samples=most)


def run_pass(out: np.ndarray, x: np.ndarray, kernel: PassKernel, border: FilterBorder, saturate: bool = False) -> None:
    plan_passes(out.dtype, x.dtype, [[kernel]], border, saturate).run(out, x)
