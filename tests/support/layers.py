"""Small layers of each kind that the algorithms treat differently, among which every algorithm finds its own."""

from faltung import cpu
from faltung.core.dtypes import FLOAT32
from faltung.core.tensor import TensorDesc
from faltung.cpu.conv import CONVOLUTIONS
from faltung.ops import conv_request
from faltung.ops.specs import conv_spec
from support.cases import ALGORITHMS, Case

LAYERS = {
    "3x3": ("conv", (2, 18, 19, 21), (20, 18, 3, 3), {"padding": 1}),
    "depthwise": ("conv", (2, 18, 17, 29), (18, 1, 3, 3), {"padding": 1, "groups": 18}),
    "up": ("conv_transpose", (2, 17, 7, 9), (17, 9, 4, 4), {"stride": 2, "padding": 1}),
    "fir": ("conv", (1, 1, 3000), (1, 1, 129), {"padding": 64}),
    "pointwise": ("conv", (2, 33, 7, 9), (35, 33, 1, 1), {}),
    "stem": ("conv", (1, 3, 30, 31), (16, 3, 5, 5), {"stride": 2, "padding": 2}),
    "grouped": ("conv", (1, 12, 11, 14), (18, 4, 3, 2), {"stride": (2, 3), "dilation": (1, 2), "groups": 3}),
    "dilated": ("conv", (1, 16, 203), (17, 16, 7), {"padding": 9, "dilation": 3}),
    "volume": ("conv", (1, 9, 6, 9, 10), (10, 9, 3, 3, 3), {"padding": 1}),
    "reflected": ("conv", (1, 5, 12, 13), (6, 5, 3, 3), {"padding": ((2, 1), (0, 2)), "padding_mode": "reflect"}),
    "multiplier": ("conv", (2, 5, 70), (15, 1, 4), {"padding": "causal", "stride": 2, "groups": 5}),
    "depthwise-up": ("conv_transpose", (1, 9, 40), (9, 1, 4), {"stride": 3, "output_padding": 2, "groups": 9}),
}
PASSES = ("", "_grad_input", "_grad_weight")


def case_of(name, suffix="", **fields):
    function, x, w, options = LAYERS[name]
    return Case(function + suffix, x, w, options, **fields)


def problem_of(case, dtype=FLOAT32, layout=TensorDesc.dense):
    """The case's geometry, without its types and views."""
    first, second, result = (getattr(case, role) for role in case.roles)
    operands = [layout(shape, dtype) for shape in (first, second)]
    describe = {"y": conv_request.forward, "x": conv_request.grad_input, "w": conv_request.grad_weight}[case.roles[2]]
    if case.function == "conv_transpose_grad_weight":
        operands.reverse()
    return describe(case.transposed, conv_spec(**case.options), result, *operands, None, None, None).problem


def planned(problem, algorithm="auto"):
    """For just the problem's own sizes."""
    return cpu.plan(problem, algorithm, "cpu", None, ())[0].sized()


def registered(algorithm, problem):
    """The algorithms of this name that take the problem."""
    return [
        candidate
        for candidate in CONVOLUTIONS
        if candidate.name == algorithm and not candidate.why_unsupported(problem)
    ]


def takes(algorithm, case):
    return bool(registered(algorithm, problem_of(case)))


TAKEN = [(a, name, s) for a in ALGORITHMS for s in PASSES for name in LAYERS if takes(a, case_of(name, s))]
"""Each algorithm with each layer and pass that it takes."""
ONE_PER_PASS = list({(a, s): (a, name, s) for a, name, s in reversed(TAKEN)}.values())[::-1]
"""Each algorithm with the first layer that it takes in each pass."""
FORWARD = [(algorithm, name) for algorithm, name, suffix in ONE_PER_PASS if not suffix]
