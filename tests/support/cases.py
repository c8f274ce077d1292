"""A convolution call as a printable value, and its check against direct summation."""

import math
from dataclasses import dataclass, field, fields

import numpy as np
import pytest

import faltung
from faltung.core import dtypes
from faltung.core.cache import cached_property
from support import definition
from support.accuracy import assert_close
from support.guarded import Guarded, view_strides
from support.realistic import realistic

ALGORITHMS = faltung.algorithms()
FUNCTIONS = tuple(
    name + suffix for name in ("conv", "conv_transpose") for suffix in ("", "_grad_input", "_grad_weight")
)
# Below this many elements, cancellation can make a result's own norm a poor measure of its sums.
_FEW_ELEMENTS = 64


def random_values(rng, shape, dtype, scale=1.0):
    """Zero-mean floats, or integers from the type's whole range."""
    dtype = dtypes.BY_NAME[getattr(dtype, "name", dtype)]
    if dtype == dtypes.BFLOAT16:
        pytest.importorskip("ml_dtypes")
    if dtypes.is_float(dtype):
        return np.asarray(rng.standard_normal(shape) * scale).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@dataclass(frozen=True, repr=False)
class Case:
    """Shapes are those of the forward call in the default layouts, whichever function and layout is under test."""

    function: str
    x: tuple
    w: tuple
    options: dict = field(default_factory=dict)
    """The geometry: stride, padding, dilation, output_padding, groups, padding_mode."""
    types: tuple = ("float32", "float32")
    dtype: str | None = None
    views: tuple = ("contiguous", "contiguous")
    """One of `guarded.VIEWS`, or "broadcast", for each of the two operands."""
    bias: str | None = None
    """ "vector", "strided" or "scalar"."""
    residual: str | None = None
    """A view, or "out" for the memory of `out`."""
    activation: object = None
    out: str | None = None
    layout: str | None = None
    weight_layout: str | None = None
    prepared: bool = False
    data: str | None = None
    """One of `realistic.KINDS` for the first operand, in place of zero-mean random numbers."""
    seed: int = 0
    """Picks the values, the details of the views, and the end of each array that lies against its guard."""

    def __repr__(self):
        given = [f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Case({', '.join(given)})"

    @property
    def transposed(self):
        return "transpose" in self.function

    @property
    def y(self):
        return definition.output_shape(self.transposed, self.x, self.w, **self.options)

    @property
    def products(self):
        return math.prod(self.w) * self.x[0] * math.prod((self.x if self.transposed else self.y)[2:])

    @property
    def roles(self):
        """Which of x, w and y the two operands and the result are."""
        return "ywx" if "grad_input" in self.function else "yxw" if "grad_weight" in self.function else "xwy"

    @property
    def result_type(self):
        return dtypes.BY_NAME[self.dtype] if self.dtype else dtypes.promote(*map(dtypes.BY_NAME.get, self.types))

    @cached_property
    def values(self):
        """The two operands, the bias and the residual. Float sums come out near 1, where activations bend."""
        rng = np.random.default_rng(self.seed)
        first, second, result = (getattr(self, role) for role in self.roles)
        terms = max(1, self.products / max(1, math.prod(result)))
        addend = self.result_type
        values = [
            random_values(rng, first, self.types[0]),
            random_values(rng, second, self.types[1], terms**-0.5),
            self.bias and random_values(rng, () if self.bias == "scalar" else result[1:2], addend),
            self.residual and random_values(rng, result, addend),
        ]
        if self.data:
            values[0] = realistic(rng, self.data, first, dtypes.BY_NAME[self.types[0]])
        for position, view in zip((0, 1, 3), (*self.views, self.residual), strict=True):
            if view == "broadcast":
                whole = values[position]
                repeated = np.arange(whole.ndim) == rng.integers(whole.ndim)
                values[position] = np.broadcast_to(whole[tuple(slice(1 if r else None) for r in repeated)], whole.shape)
        return values

    def sums(self, first, second, bias, residual):
        """Direct summation, before the activation."""
        function = getattr(definition, self.function)
        if self.roles == "xwy":
            return function(first, second, bias, residual=residual, **self.options)
        return function(first, second, getattr(self, self.roles[2]), **self.options)

    @cached_property
    def expected(self):
        """The exact result, and the scale of the error that it allows."""
        sums = self.sums(*self.values) if self.result_type.kind in "iu" else self.sums(*self._floats())
        if self.result_type.kind in "iu":
            accumulator = dtypes.promote(*map(dtypes.BY_NAME.get, self.types), self.result_type)
            return definition.activate(sums.astype(accumulator), self.activation), None
        exact = definition.activate(sums, self.activation)
        if np.count_nonzero(sums) < _FEW_ELEMENTS or "broadcast" in self.views or self.data:
            sums = self.sums(*(None if value is None else np.abs(value) for value in self._floats()))
        return exact, np.maximum(np.abs(sums), np.abs(exact))

    def _floats(self):
        return [None if value is None else value.astype(np.float64) for value in self.values]

    def _arranged(self, array, role):
        """A canonical array as the caller's layout has it."""
        letters = self.weight_layout if role == "w" else self.layout
        if letters is None:
            return array
        spatial = "".join(letter for letter in self.layout or letters if letter not in "NCOI")
        canonical = ("NC" if role != "w" else "IO" if self.transposed else "OI") + spatial
        if role != "w" and "N" not in letters:
            array, canonical = array[0], canonical[1:]
        return array.transpose([canonical.index(letter) for letter in letters])

    def run(self, algorithm="auto"):
        """Call the library on guarded arrays, and return its result."""
        rng = np.random.default_rng(self.seed)

        def place(values, view, writable=False):
            strides = view_strides(values.shape, view, rng)
            if view == "broadcast":
                strides = [stride * bool(old) for stride, old in zip(strides, values.strides, strict=True)]
            return Guarded(values, strides, at_end=rng.random() < 0.6, writable=writable)

        first, second, bias, residual = self.values
        first = self._arranged(place(first, self.views[0]).array, self.roles[0])
        second = self._arranged(place(second, self.views[1]).array, self.roles[1])
        blank = np.broadcast_to(np.array(77).astype(self.result_type), getattr(self, self.roles[2]))
        guard = self.out and place(residual if self.residual == "out" else blank, self.out, writable=True)
        arrays = {"out": guard and self._arranged(guard.array, self.roles[2])}
        if self.residual == "out":
            arrays["residual"] = arrays["out"]
        elif self.residual:
            arrays["residual"] = self._arranged(place(residual, self.residual).array, "y")
        options = self.options | {"algorithm": algorithm}
        options |= {name: getattr(self, name) for name in ("dtype", "layout", "weight_layout") if getattr(self, name)}
        if self.roles == "xwy":
            third = self.bias and place(bias, "scattered" if self.bias == "strided" else "contiguous").array
            options["activation"] = self.activation
        else:
            third = self._arranged(blank, self.roles[2]).shape
        if self.prepared:
            layer = faltung.ConvTranspose if self.transposed else faltung.Conv
            result = layer(second, third, **options)(first, **arrays)
        else:
            result = getattr(faltung, self.function)(first, second, third, **options, **arrays)
        if guard:
            assert result is arrays["out"]
            guard.assert_gaps_untouched()
        return result

    def check(self, algorithm="auto", *, may_decline=False):
        """Hold the result to direct summation. An algorithm that declines fails, or with `may_decline` gives False."""
        try:
            result = self.run(algorithm)
        except faltung.UnsupportedError:
            if not may_decline or algorithm in ("auto", "exact", "generic"):
                raise
            return False
        exact, scale = self.expected
        assert result.dtype == self.result_type
        assert_close(result, self._arranged(exact, self.roles[2]), scale)
        if self.data and not (self.bias or self.residual or self.activation):
            self._check_zeros(result)
        return True

    def _check_zeros(self, result):
        first, second = self.values[:2]
        terms = self._arranged(self.sums(np.float64(first != 0), np.ones(second.shape), None, None), self.roles[2])
        assert not result[terms == 0].any(), f"{np.count_nonzero(result[terms == 0])} blank windows are not zero"
