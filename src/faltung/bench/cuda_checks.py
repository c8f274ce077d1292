"""The cases that `faltung check` and `pytest -m gpu` run on a GPU. PyTorch in float64 is the oracle."""

import copy
import importlib
import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import faltung
import faltung.torch
from faltung.bench import conv_cases, cuda_cases, peers
from faltung.bench.conv_cases import WANTED, OurCall
from faltung.bench.layer import Layer
from faltung.bench.race import TF32_TOLERANCE, TOLERANCE
from faltung.bench.workers import Check
from faltung.core.chain import ACTIVATIONS

PASSES = ("call", "grad_input", "grad_weight")
TIMED_CALLS = 9
_LAYOUTS = ("channels-first", "channels-last", "scattered")
_MARGIN_ELEMENTS = 256
_RANDOM_LAYERS = 48
# Each fills more than one tile, and has ragged edges.
SMALL_LAYERS = {
    "dense": ("direct", Layer((3, 72, 13, 12), 136, 3, padding=1)),
    "1x1": ("direct", Layer((3, 72, 10, 12), 136, 1)),
    "strided 1x1": ("direct", Layer((3, 40, 13, 13), 72, 1, stride=2)),
    "depthwise": ("depthwise", Layer((2, 40, 13, 18), 40, 3, padding=1, groups=40)),
    "transposed": ("direct", Layer((2, 32, 7, 9), 48, 3, stride=2, padding=1, groups=2, transposed=True)),
    "long depthwise": ("depthwise", Layer((2, 24, 150), 24, 11, stride=2, padding=5, groups=24)),
    "narrow groups": ("generic", Layer((2, 16, 5, 6, 7), 16, (1, 3, 3), dilation=2, padding=2, groups=4)),
    "split sums": ("direct", Layer((1, 512, 5, 5), 64, 3, padding=1)),
    "unfolded": ("im2col", Layer((2, 3, 20, 21), 32, 5, stride=2, padding=2)),
    "folded": ("col2im", Layer((2, 32, 9, 9), 3, 4, stride=2, padding=1, transposed=True)),
}


def _normal(*shape: int, dtype: str = "float16") -> Tensor:
    return torch.randn(shape, device=cuda_cases.DEVICE).to(getattr(torch, dtype))


def _last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _among_nan(shape: tuple[int, ...], dtype: str, layout: str) -> tuple[Tensor, Tensor]:
    """Return an array and its memory, which is all NaN, so that a stray read or write shows."""
    gap = 2 if layout == "scattered" else 1
    size = gap * math.prod(shape) + 2 * _MARGIN_ELEMENTS
    memory = torch.full((size,), math.nan, dtype=getattr(torch, dtype), device=cuda_cases.DEVICE)
    elements = memory[_MARGIN_ELEMENTS:-_MARGIN_ELEMENTS][gap - 1 :: gap]
    if layout == "channels-last":
        return elements.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1), memory
    return elements.view(shape), memory


def _assert_close(result: Tensor, exact: Tensor, tolerance: float = TOLERANCE["float16"]) -> str:
    assert result.shape == exact.shape, f"its shape is {tuple(result.shape)}, not {tuple(exact.shape)}"
    error = float((result.detach().double() - exact.detach()).norm() / exact.detach().norm().clamp(min=1e-300))
    assert error <= tolerance, f"its relative error is {error:.1e}, and may be {tolerance:.0e}"
    return f"error {error:.1e}"


def _convolved(x: Tensor, weight: Tensor) -> Tensor:
    return functional.conv2d(x.double(), weight.double())


def random_call(layer: Layer, mode: str, precision: str, layout: str, algorithm: str = "auto") -> OurCall:
    """One pass of a layer on random operands. `precision` is a type's name, or "tf32"."""
    dtype = "float32" if precision == "tf32" else precision
    shapes = layer.input, layer.weight, layer.output
    x, w, y = (_among_nan(shape, dtype, layout)[0].copy_(_normal(*shape, dtype=dtype)) for shape in shapes)
    return OurCall(layer, mode, algorithm, x, w, y, precision == "tf32")


def _exact(ours: OurCall) -> Tensor:
    exact: Tensor = peers.pytorch(ours.layer, WANTED[ours.mode], ours.x.double(), ours.w.double(), ours.y.double())()
    return exact


def convolution(layer: Layer, mode: str, precision: str, layout: str, algorithm: str = "auto") -> str:
    ours = random_call(layer, mode, precision, layout, algorithm)
    run: Any = ours()
    result = run()
    assert torch.equal(result, run()), "two calls give different bits"
    out, memory = _among_nan(tuple(result.shape), str(result.dtype).removeprefix("torch."), layout)
    run(out=out)
    assert int((~memory.isnan()).sum()) == out.numel(), "it wrote beside its result, or left NaN in it"
    exact, tolerance = _exact(ours), TOLERANCE.get(precision, TF32_TOLERANCE)
    _assert_close(out, exact, tolerance)
    return _assert_close(result, exact, tolerance)


def random_layer(seed: int) -> str:
    """A layer of any rank, with strides, dilation, padding and groups, in any pass, type and layout."""
    draw = random.Random(seed)
    rank, groups, transposed = draw.randint(1, 3), draw.choice([1, 1, 2, 5]), draw.random() < 0.3
    kernel, stride, dilation = (tuple(draw.randint(1, most) for _ in range(rank)) for most in (4, 3, 2))
    sizes = [step * (taps - 1) + draw.randint(3, 24 // rank) for taps, step in zip(kernel, dilation, strict=True)]
    inputs, outputs = (groups * draw.choice([1, 3, 8, 20]) for _ in range(2))
    options: Any = {"stride": stride, "dilation": dilation, "padding": draw.randint(0, 1), "groups": groups}
    layer = Layer((draw.randint(1, 3), inputs, *sizes), outputs, kernel, transposed=transposed, **options)
    precision = draw.choice(["float16", "bfloat16", "tf32", "float32", "float64"])
    return convolution(layer, draw.choice(PASSES), precision, draw.choice(_LAYOUTS))


def block_shapes(mode: str, precision: str) -> None:
    """Each block shape of `direct` that fits this GPU, past its edges."""
    ours = random_call(SMALL_LAYERS["dense"][1], mode, precision, "channels-last")
    for block in cuda_cases.block_shapes(ours.problem()):
        _assert_close(cuda_cases.with_block(ours, block)(), _exact(ours), TOLERANCE.get(precision, TF32_TOLERANCE))


def tf32_rounds() -> None:
    """Each factor lies three quarters of the way to the next TF32, which truncation would not reach."""
    for taps, layout in itertools.product((1, 3), _LAYOUTS[:2]):
        ours = random_call(Layer((1, 8, 12), 8, taps), "call", "tf32", layout, "direct")
        for factor in (ours.x, ours.w):
            factor.fill_(1 + 0.75 * 2**-10)
        result = ours()()
        _assert_close(result, torch.full_like(result, 8 * taps * (1 + 2**-10) ** 2).double(), 1e-5)


def nan_stays_local(algorithm: str) -> None:
    ours = random_call(Layer((1, 16, 9, 9), 16, 3, groups=16), "call", "float16", "channels-last", algorithm)
    ours.x[0, 3, 4, 4] = math.nan
    expected = torch.zeros_like(ours.y, dtype=torch.bool)
    expected[0, 3, 2:5, 2:5] = True
    assert torch.equal(ours()().isnan(), expected), "NaN is not in just the sums that hold it"


def wide_offsets() -> None:
    x = torch.empty_strided((3, 1, 4), (2**30 + 16, 1, 1), dtype=torch.uint8, device=cuda_cases.DEVICE)
    x.copy_(torch.arange(12).view(3, 1, 4))
    for algorithm in ("generic", "direct"):
        assert torch.equal(faltung.conv(x, x.new_ones(1, 1, 2), algorithm=algorithm), x[..., 1:] + x[..., :-1])


def padding_gradients(mode: str) -> str:
    operands = _normal(2, 8, 7, 9), _normal(8, 8, 3, 3)
    ours, theirs = (
        [each.clone().requires_grad_() for each in operands],
        [each.double().requires_grad_() for each in operands],
    )
    results = (
        faltung.conv(*ours, padding=2, padding_mode=mode),
        _convolved(functional.pad(theirs[0], [2] * 4, mode), theirs[1]),
    )
    torch.autograd.backward(results, (gradient := torch.randn_like(results[0]), gradient.double()))
    return ", ".join(_assert_close(a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))  # type: ignore[arg-type]


def fusion(algorithm: str, activation: str, mode: str) -> str:
    groups = 24 if algorithm == "depthwise" else 1
    x, w, residual, bias = (
        _last(_normal(2, 24, 9, 10)),
        _normal(24, 24 // groups, 3, 3) / 4,
        _normal(2, 24, 9, 10),
        _normal(24),
    )
    options: Any = {"padding": 1, "padding_mode": mode, "groups": groups, "algorithm": algorithm}
    sums = functional.conv2d(functional.pad(x.double(), [1] * 4, mode), w.double(), bias.double(), groups=groups)
    exact = getattr(functional, activation)(sums + residual)
    return _assert_close(faltung.conv(x, w, bias, activation=activation, residual=residual, **options), exact)


def integers(algorithm: str) -> None:
    x, w = (
        torch.randint(-128, 128, shape, device=cuda_cases.DEVICE).char() for shape in ((2, 48, 9, 9), (40, 48, 3, 3))
    )
    assert torch.equal(faltung.conv(x, w, dtype="int32", algorithm=algorithm).double(), _convolved(x, w).round())


def quantized() -> None:
    x, w = (torch.randint(-128, 128, shape, device=cuda_cases.DEVICE).char() for shape in ((2, 8, 9, 9), (12, 8, 3, 3)))
    result = faltung.conv_quantized(x, w, x_scale=1, x_zero_point=5, weight_scale=2**-9, out_scale=1, out_zero_point=-3)
    assert torch.equal(result.double(), ((_convolved(x.double() - 5, w).round() / 2**9).round() - 3).clamp(-128, 127))


_WINDOWS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "max_pool": (
        partial(faltung.max_pool, kernel=3, stride=2),
        partial(functional.max_pool2d, kernel_size=3, stride=2),
    ),
    "avg_pool": (
        partial(faltung.avg_pool, kernel=3, stride=2),
        partial(functional.avg_pool2d, kernel_size=3, stride=2),
    ),
    "adaptive_max_pool": (lambda x: faltung.adaptive_max_pool(x, (4, 5)), nn.AdaptiveMaxPool2d((4, 5))),
    "adaptive_avg_pool": (lambda x: faltung.adaptive_avg_pool(x, (4, 5)), nn.AdaptiveAvgPool2d((4, 5))),
    "upsample_nearest": (partial(faltung.upsample_nearest, scale=2), nn.Upsample(scale_factor=2)),
    "upsample_linear": (partial(faltung.upsample_linear, size=(16, 7)), nn.Upsample((16, 7), mode="bilinear")),
    "im2col": (partial(faltung.im2col, kernel=2), nn.Unfold(2)),
}


def window(name: str, dtype: str) -> str:
    """A pooling, resizing or unfolding function, and its gradient."""
    x = _normal(2, 12, 11, 13, dtype=dtype)
    leaves = _last(x).requires_grad_(), x.double().requires_grad_()
    ours, theirs = (function(leaf) for function, leaf in zip(_WINDOWS[name], leaves, strict=True))
    gradient = _normal(*ours.shape, dtype=dtype)
    torch.autograd.backward((ours, theirs), (gradient, gradient.double()))
    _assert_close(ours, theirs, TOLERANCE[dtype])
    return _assert_close(*(leaf.grad for leaf in leaves), TOLERANCE[dtype])  # type: ignore[arg-type,call-arg]


def graph_replay() -> str:
    x, w = _normal(2, 8, 9, 9), _normal(8, 8, 3, 3)
    layer, graph = faltung.Conv(w, 0.5), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        result = layer(x)
    layer(_normal(3, 8, 11, 11))
    faltung.release_workspace()
    x.copy_(_normal(*x.shape))
    graph.replay()
    return _assert_close(result, _convolved(x, w) + 0.5)


def no_waiting() -> str:
    x, w = _normal(2, 8, 9, 9), _normal(8, 8, 3, 3)
    torch.cuda.set_sync_debug_mode("error")
    result = faltung.conv(x, w, 1.0)
    torch.cuda.set_sync_debug_mode("default")
    return _assert_close(result, _convolved(x, w) + 1)


def threads() -> None:
    """Several threads share a layer, each on a stream of its own."""
    layer = faltung.Conv(w := _normal(8, 8, 3, 3))
    layer(_normal(2, 8, 9, 9))
    torch.cuda.synchronize()

    def call(_: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            _assert_close(layer(x := _normal(2, 8, 9, 9)), _convolved(x, w))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(8)))


def overlap(layer: Layer, layout: str) -> None:
    """Channels-first, the two gradients of `direct` share a copy across their streams."""
    cuda = importlib.import_module("faltung.cuda")
    ours = random_call(layer, "call", "float16", layout, "direct" if layer.groups == 1 else "depthwise")
    gradients = [replace(ours, mode=mode)() for mode in PASSES[1:]]
    for result, alone in zip(cuda.overlap(gradients[0], gradients[1], ours.x.device), gradients, strict=True):
        assert torch.equal(result, alone()), "side by side, the gradients have other bits"


class _Foreign:
    """Another library's array, as far as we can tell."""

    def __init__(self, tensor: Tensor) -> None:
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
        self.__array_namespace__ = lambda: torch


def dlpack() -> str:
    """A foreign array's memory belongs to another stream, which overwrites it while ours is still busy."""
    x, w, theirs = _normal(2, 8, 9, 9), _normal(8, 8, 3, 3), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    faltung.conv(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(theirs):
        foreign = _Foreign(x.clone())
    torch.cuda.synchronize()
    for _ in range(50):
        cuda_cases.ballast().zero_()
    result = faltung.conv(foreign, w)
    del foreign
    with torch.cuda.stream(theirs):
        torch.zeros_like(x)
    return _assert_close(torch.as_tensor(result), _convolved(x, w))


def dlpack_on_last_gpu() -> str:
    """Where there are several GPUs, the arrays are then not on the current one."""
    device = torch.device(cuda_cases.DEVICE, max(torch.cuda.device_count() - 1, 0))
    x, w = _normal(2, 8, 9, 9).to(device), _normal(8, 8, 3, 3).to(device)
    return _assert_close(faltung.conv(_Foreign(x), w), _convolved(x, w))


def changed_weights() -> str:
    layer, x = nn.Conv2d(8, 8, 3, bias=False).to(cuda_cases.DEVICE).eval(), _normal(2, 8, 9, 9, dtype="float32")
    with torch.no_grad():
        faltung.torch.accelerate(layer, cuda=True, freeze=True)(x)
        layer.weight.data[-1] += 1
        return _assert_close(layer(x), _convolved(x, layer.weight), TF32_TOLERANCE)


def model(convert: Callable[[nn.Module], nn.Module], trains: bool) -> str:
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.SiLU(), nn.AvgPool2d(2), nn.ConvTranspose2d(3, 3, 2, 2, groups=3)
    ours, x = nn.Sequential(*layers).to(cuda_cases.DEVICE).train(trains), _normal(2, 2, 11, 11, dtype="float32")
    theirs = copy.deepcopy(ours).double()
    with torch.set_grad_enabled(trains):
        result, exact = convert(ours)(x), theirs(x.double())
    if trains:
        torch.autograd.backward((result, exact), (gradient := torch.randn_like(result), gradient.double()))
        _assert_close(ours[0].weight.grad, theirs[0].weight.grad, 3 * TF32_TOLERANCE)  # type: ignore[arg-type]
    return _assert_close(result, exact, TF32_TOLERANCE)


def host_time() -> str:
    layer, x = faltung.Conv(_normal(8, 8, 3, 3)), _last(_normal(2, 8, 9, 9))
    layer(x)
    start = time.perf_counter()
    for _ in range(TIMED_CALLS):
        layer(x)
    return f"{(time.perf_counter() - start) / TIMED_CALLS * 1e6:.0f} µs a call"


def _convolutions(precision: str, layout: str) -> Iterator[Check]:
    for name, (algorithm, layer) in SMALL_LAYERS.items():
        for mode in PASSES[:1] if algorithm in ("im2col", "col2im") else PASSES:
            label = f"{name} {mode} {precision} {layout}"
            yield Check(label, partial(convolution, layer, mode, precision, layout, algorithm))


def _each(function: Callable[..., Any], *choices: Iterable[Any]) -> list[Check]:
    """A check for each combination of arguments, named after the function and those."""
    return [
        Check(" ".join(map(str, (function.__name__, *arguments))), partial(function, *arguments))
        for arguments in itertools.product(*choices)
    ]


def checks() -> list[Check]:
    """All the cases, the most telling first."""
    first, last, scattered = _LAYOUTS
    others = [("tf32", first), ("float32", first), ("bfloat16", last), ("float16", first), ("float64", scattered)]
    modes = ("reflect", "circular", "replicate")
    fusions = zip(itertools.cycle(("direct", "depthwise", "generic")), ACTIVATIONS, itertools.cycle(modes))
    large = [
        next(case.layer for case in conv_cases.CASES if case.family == family) for family in ("dense", "depthwise")
    ]
    single = tf32_rounds, quantized, wide_offsets, graph_replay, no_waiting, threads, dlpack, dlpack_on_last_gpu
    return [
        *_convolutions("float16", last),
        *_each(window, _WINDOWS, ["float16"]),
        *(Check(f"fused {' '.join(each)}", partial(fusion, *each)) for each in fusions),
        *(Check(f"int8 {algorithm}", partial(integers, algorithm)) for algorithm in ("direct", "generic")),
        *(Check(each.__name__, each) for each in (*single, changed_weights, host_time)),
        *(
            Check(f"overlap groups={layer.groups} {layout}", partial(overlap, cuda_cases.filled(layer), layout))
            for layer, layout in itertools.product(large, (first, last))
        ),
        Check("model training", partial(model, partial(faltung.torch.accelerate, cuda=True), True)),
        Check("model frozen", partial(model, partial(faltung.torch.accelerate, cuda=True, freeze=True), False)),
        Check("model compiled", partial(model, faltung.torch.compile, False)),
        *_each(block_shapes, ("call", "grad_weight"), ("float16", "tf32")),
        *_each(nan_stays_local, ("direct", "depthwise", "generic")),
        *_each(padding_gradients, modes),
        *(check for each in others for check in _convolutions(*each)),
        *_each(window, _WINDOWS, ("float32", "float64")),
        *_each(random_layer, range(_RANDOM_LAYERS)),
    ]
