"""Random cases. The source of randomness is a `random.Random`, so that a seed or Hypothesis can drive it."""

import math
from dataclasses import replace

from support import definition
from support.cases import FUNCTIONS, Case
from support.guarded import VIEWS
from support.realistic import KINDS

# Just below, at and above the widths of vectors and tiles.
EDGES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65)
PRODUCTS = {"small": 300_000, "large": 150_000_000, "odd": 20_000_000}
"""The most multiplications in a case. Large ones span several blocks, chunks of channels and threads. Odd ones have
long strides, wide dilations or few windows, for which "auto" rewrites the problem."""
_MOST_ELEMENTS = 1_500_000

_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
_MIXED = (
    ("uint8", "float32", None),
    ("int16", "float32", None),
    ("int32", "float32", None),
    ("uint8", "float64", None),
    ("float16", "float32", None),
    ("bfloat16", "float16", None),
    ("float32", "float64", None),
    ("float64", "float32", "float32"),
    ("float32", "float32", "float64"),
    ("float32", "float32", "bfloat16"),
    ("float16", "float16", "float32"),
    ("uint8", "int8", None),
    ("uint8", "int8", "int32"),
    ("int8", "int8", "float32"),
    ("int32", "int32", "int64"),
    ("int32", "uint16", "int8"),
)


def _types(random):
    kind = random.choices(["float32", "float64", "float16", "bfloat16", "integer", "mixed"], [10, 2, 1, 1, 2, 3])[0]
    if kind == "mixed":
        return random.choice(_MIXED)
    name = random.choice(_INTEGERS) if kind == "integer" else kind
    return name, name, None


def _channels(random, large):
    """Groups, and the input and output channels of each."""

    def count():
        return random.choice([*EDGES, *(96, 100, 128, 130, 256, 300, 513) * 3] if large else EDGES[:21])

    return random.choice(
        [
            (1, count(), count()),
            (1, count(), count()),
            (1, count(), count()),
            (1, random.randint(1, 3), count()),
            (1, count(), random.randint(1, 3)),
            (random.randint(2, 9), random.randint(1, 9), random.randint(1, 17)),
            (count(), 1, 1),
            (random.choice([1, count()]), 1, random.randint(1, 4)),
        ]
    )


def _window(random, rank):
    """Taps, strides and dilations: mostly those of real layers, else anything."""
    style = random.choice(["plain", "plain", "strided", "dilated", "long", "any", "any"]) if rank < 4 else "any"
    if style == "any":
        most = 7 if rank < 3 else 3
        return [[random.randint(1, limit) for _ in range(rank)] for limit in (most, random.choice([1, 3, 4]), 3)]
    if style == "long":
        taps = [random.randint(2, (300, 33, 9)[rank - 1]) for _ in range(rank)]
        return taps, [random.choice([1, 1, 1, 2, 5])] * rank, [1] * rank
    taps = random.choice([1, 2, 3, 3, 3, 3, 4, 5] + [7] * (rank < 3) + [9, 11, 16] * (rank == 1))
    stride = random.choice([2, 2, 3, taps]) if style == "strided" else 1
    return [taps] * rank, [stride] * rank, [random.randint(2, 6) if style == "dilated" else 1] * rank


def _usual_axes(random, rank, large):
    """Taps, strides, dilations and the input's sizes."""
    window = _window(random, rank)
    longest = ((200, 50, 14, 5, 4, 3), (60_000, 400, 48, 12, 7, 5))[large][rank - 1]
    reach = longest ** random.uniform(0.4, 1)
    return *window, [random.randint(max(1, int(reach / 3)), math.ceil(reach)) for _ in range(rank)]


def _odd_axis(random, transposed):
    """Taps, stride, dilation and the input's size."""
    hop, few = random.choice([8, 16, 16, 20, 32, 64]), random.randint(1, 4)
    taps, stride, dilation = random.choice(
        [
            (few * hop, hop, 1),
            (random.randint(1, 3 * hop), hop, 1),
            (random.randint(2, 2 * hop), few, random.choice([1, 1, 2])),
            (random.randint(2, 7), random.choice([1, 1, few]), random.randint(3, hop)),
            (few, 1, 1),
        ]
    )
    windows = random.choice([1, 1, 2, 3, random.randint(4, 40)])
    spanned = (windows - 1) * stride + dilation * (taps - 1) + 1 + random.randrange(stride)
    return taps, stride, dilation, windows if transposed else random.choice([spanned, spanned, windows])


def _geometry(random, function, size):
    transposed, rank = "transpose" in function, random.choices(range(1, 7), [12, 18, 6, 1, 1, 1])[0]
    groups, inputs, outputs = _channels(random, size == "large")
    if size == "odd":
        inputs, outputs = random.choice([(inputs, outputs), (1, outputs), (inputs, 1)])
        taps, stride, dilation, sizes = zip(*(_odd_axis(random, transposed) for _ in range(rank)), strict=True)
    else:
        taps, stride, dilation, sizes = _usual_axes(random, rank, size == "large")
    extents = [d * (t - 1) + 1 for t, d in zip(taps, dilation, strict=True)]
    uneven = [(random.randint(0, extent + 1), random.randint(0, extent + 1)) for extent in extents]
    name = random.choice(["valid", "same_lower", "full", "causal"])
    padding = random.choice([0, "same", "same", name, tuple(extent // 2 for extent in extents), tuple(uneven)])
    options = {"stride": tuple(stride), "padding": padding, "dilation": tuple(dilation), "groups": groups}
    if transposed and not isinstance(padding, str):
        options["output_padding"] = tuple(random.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    if not transposed and random.random() < 0.3:
        options["padding_mode"] = random.choice(["reflect", "replicate", "circular", "symmetric"])
        # PyTorch's limits for these two hold: at most one reflection, or one turn.
        if options["padding_mode"] in ("reflect", "circular"):
            sizes = [max(size, extent + 2) for size, extent in zip(sizes, extents, strict=True)]
    w = (groups * inputs, outputs, *taps) if transposed else (groups * outputs, inputs, *taps)
    return Case(function, (random.choice([1, 1, 1, 2, 3, 5]), groups * inputs, *sizes), w, options)


def _fits(case, size):
    if min(case.y) < 1 or case.products > PRODUCTS[size] or (size == "large" and case.products < PRODUCTS["small"]):
        return False
    axes = definition.windows(case.transposed, case.x, case.w, **_window_options(case))
    padded = math.prod(axis.size + axis.taps * axis.dilation for axis in axes) * case.x[0]
    return max(math.prod(case.x), math.prod(case.y), padded * max(case.x[1], case.y[1]) / 4) <= _MOST_ELEMENTS


def _window_options(case):
    return {name: value for name, value in case.options.items() if name not in ("groups", "padding_mode")}


def _layouts(random, case):
    spatial = "UVTDHW"[2 - len(case.x) :]
    batch = "N" if case.x[0] > 1 or random.random() < 0.7 else ""
    layout = random.choice([batch + spatial + "C", batch + "C" + spatial, spatial + "C" + batch])
    return layout, random.choice([None, spatial + "IO", "O" + spatial + "I", "IO" + spatial[::-1]])


def random_case(random, size="small", functions=FUNCTIONS):
    function = random.choice(functions)
    while not _fits(case := _geometry(random, function, size), size):
        pass
    usual = random.choice(["contiguous", "channels_last"])

    def view(*more):
        return usual if random.random() < 0.65 else random.choice(VIEWS + more)

    first, second, dtype = _types(random)
    case = replace(case, types=(first, second), dtype=dtype, views=(view("broadcast"), view("broadcast")))
    case = replace(case, out=view() if random.random() < 0.7 else None, seed=random.randrange(10**6))
    if random.random() < 0.15:
        layout, weight_layout = _layouts(random, case)
        case = replace(case, layout=layout, weight_layout=weight_layout)
    if "grad" in function:
        return case
    floats = [*definition.ACTIVATIONS, ("leaky_relu", 0.2), ("leaky_relu", -1.5)]
    activations = ["relu", "relu6"] + floats * (case.result_type.kind not in "iu")
    return replace(
        case,
        bias=random.choice([None, None, "vector", "vector", "strided", "scalar"]),
        residual=random.choice([None, None, None, view("broadcast"), case.out and "out"]),
        activation=random.choice(activations) if random.random() < 0.4 else None,
        prepared=random.random() < 0.4,
    )


def with_realistic_data(random, case):
    """Mostly without what is fused, which would hide whether a blank window gives zero."""
    bare = {"bias": None, "residual": None, "activation": None} if random.random() < 0.7 else {}
    return replace(case, data=random.choice(KINDS), **bare)


def resized(random, case):
    """The same layer on an input of other sizes and values, for which most kernels are compiled already."""
    # Axes only grow, so that the window and the padding modes still fit.
    sizes = [size + random.randint(0, min(size, 40) if len(case.x) < 6 else 1) for size in case.x[2:]]
    batch = 1 if case.layout and "N" not in case.layout else random.randint(1, max(case.x[0], 2))
    return replace(case, x=(batch, case.x[1], *sizes), seed=random.randrange(10**6))
