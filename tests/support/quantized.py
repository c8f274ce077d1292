"""A quantised convolution as a printable value, and its check against the integer definition."""

from dataclasses import dataclass, field, fields

import numpy as np

import faltung
from faltung.core.chain import Chain, Ref, Step, Table
from faltung.core.elementwise import ElementwiseProblem
from faltung.core.tensor import TensorDesc
from faltung.graph import Network
from support import definition, generator
from support.guarded import VIEWS, Guarded, view_strides

TYPES = ("uint8", "int8")


def quantize(steps, zero_point, dtype):
    limits = np.iinfo(dtype)
    return (np.rint(steps).astype(np.float64) + zero_point).clip(limits.min, limits.max).astype(dtype)


@dataclass(frozen=True, repr=False)
class QuantizedCase:
    x: tuple
    w: tuple
    options: dict = field(default_factory=dict)
    types: tuple = ("uint8", "int8", "uint8")
    """Of x, the weight and the result."""
    views: tuple = ("channels_last", "contiguous", "channels_last")
    per_channel: bool = True
    symmetric: bool = True
    """Whether the weight's zero point is the middle of its type."""
    extreme: bool = False
    """Whether all samples and weights lie at the ends of their types, where other engines saturate."""
    activation: str | None = None
    prepared: bool = True
    seed: int = 0

    def __repr__(self):
        given = [f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default]
        return f"QuantizedCase({', '.join(given)})"

    @property
    def products(self):
        return np.prod(self.w) * self.x[0] * np.prod(definition.output_shape(False, self.x, self.w, **self.options)[2:])

    def _draw(self, rng, shape, dtype):
        limits = np.iinfo(dtype)
        if self.extreme:
            return rng.choice(np.array([limits.min, limits.max], dtype), shape, p=rng.dirichlet([0.3, 0.3]))
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def operands_and_result(self):
        rng, each = np.random.default_rng(self.seed), self.w[:1] if self.per_channel else ()
        x, w = self._draw(rng, self.x, self.types[0]), self._draw(rng, self.w, self.types[1])
        x_zero, out_zero = (int(self._draw(rng, (), dtype)) for dtype in self.types[::2])
        w_zero = (
            np.full(each, 128 * (w.dtype.kind == "u"), w.dtype) if self.symmetric else self._draw(rng, each, w.dtype)
        )
        bias = rng.integers(-20_000, 20_000, self.w[0], np.int32)
        centred = x.astype(np.int64) - x_zero, w.astype(np.int64) - w_zero.reshape(-1, *[1] * (w.ndim - 1))
        sums = definition.conv(*centred, bias, **self.options).astype(np.int64)
        # Most results lie within the type. Scales that are powers of two make ties.
        x_scale, out_scale = np.float32(2.0 ** rng.choice([-4, -3, -3.3, -2.7], 2))
        w_scale = np.float32(2.0 ** np.round(np.log2(60 / (sums.std() + 1) * rng.uniform(0.5, 2, each)), self.seed % 2))
        steps = sums.astype(np.float32) * (x_scale * w_scale / out_scale).reshape(-1, *[1] * (w.ndim - 2))
        limits = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, np.float32(6) / out_scale)}[
            self.activation
        ]
        scales = {"x_scale": x_scale, "weight_scale": w_scale, "out_scale": out_scale}
        zeros = {"x_zero_point": x_zero, "weight_zero_point": w_zero, "out_zero_point": out_zero}
        return x, w, bias, scales | zeros, quantize(steps.clip(*limits), out_zero, self.types[2])

    def check(self, algorithm="auto", *, may_decline=False):
        (x, w, bias, options, exact), rng = self.operands_and_result(), np.random.default_rng(self.seed)
        x, w, out = (
            Guarded(values, view_strides(values.shape, view, rng), at_end=rng.random() < 0.7, writable=values is not x)
            for values, view in zip((x, w, ~exact), self.views, strict=True)
        )
        options |= self.options | {"activation": self.activation, "dtype": self.types[2], "algorithm": algorithm}
        try:
            if self.prepared:
                faltung.QuantizedConv(w.array, bias, **options)(x.array, out=out.array)
            else:
                faltung.conv_quantized(x.array, w.array, bias, out=out.array, **options)
        except faltung.UnsupportedError:
            if not may_decline or algorithm in ("auto", "exact", "generic"):
                raise
            return False
        np.testing.assert_array_equal(out.array, exact)
        out.assert_gaps_untouched()
        return True


def random_quantized_case(random, size="small"):
    while np.prod((plain := generator.random_case(random, size, ["conv"])).w[1:]) > 30_000:
        pass
    usual = random.choice(["contiguous", "channels_last", "channels_last"])
    return QuantizedCase(
        plain.x,
        plain.w,
        plain.options,
        tuple(random.choice(TYPES) for _ in range(3)),
        tuple(usual if random.random() < 0.7 else random.choice(VIEWS) for _ in range(3)),
        *(random.random() < likelihood for likelihood in (0.7, 0.7, 0.3)),
        random.choice([None, None, "relu", "relu6"]),
        random.random() < 0.7,
        plain.seed,
    )


ONE_PER_TILE = [
    ("direct", QuantizedCase((1, 32, 9, 11), (24, 32, 3, 3), {"padding": 1}, extreme=True)),
    ("direct", QuantizedCase((2, 16, 7, 5), (40, 16, 1, 1), types=("int8", "int8", "int8"))),
    ("direct", QuantizedCase((1, 3, 17, 19), (16, 3, 3, 3), {"stride": 2, "padding": 1}, views=("contiguous",) * 3)),
    (
        "direct",
        QuantizedCase(
            (1, 14, 40), (18, 7, 5), {"groups": 2, "padding": 2}, ("int8", "uint8", "uint8"), symmetric=False
        ),
    ),
    ("depthwise", QuantizedCase((1, 32, 9, 11), (32, 1, 3, 3), {"padding": 1, "groups": 32}, extreme=True)),
]


def integer_network(weight, zero_point=0, **options):
    """A network that gives the sums of one layer of bytes, whose scales are 1."""

    def build(g, x):
        w = g.apply("dequantize", g.constant(weight), 1.0, 0.0)
        return [g.conv(g.apply("dequantize", x, 1.0, float(zero_point)), w, **options)]

    return Network(build, [(None, weight.shape[1], *[None] * (weight.ndim - 2))], "exact")


def assert_exact_sums(layer, x, weight, zero_point=0, **options):
    sums = definition.conv(x.astype(np.int64) - zero_point, weight.astype(np.int64), **options)
    np.testing.assert_array_equal(layer.run([x])[0], sums.astype(np.float32))


def check_a_table():
    """Each byte, in whole vectors and in a row too short for one."""
    from faltung import cpu

    entries = np.random.default_rng(0).permutation(256).astype(np.uint8)
    chain = Chain(1, (Step("lookup", (Ref(0), Table(entries.tobytes())), entries.dtype),))
    for x in (np.arange(256, dtype=np.uint8)[::-1].copy(), entries[:11], entries[:3]):
        operand, y = TensorDesc.dense(x.shape, x.dtype), np.empty_like(x)
        cpu.plan(ElementwiseProblem(chain, (operand,), operand), "auto", "cpu", None, ())[0].sized().run((x, y), None)
        np.testing.assert_array_equal(y, entries[x])
