"""What `faltung check` runs on a GPU. PyTorch in float64 is the oracle."""

import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import faltung
import faltung.cuda
import faltung.torch
from faltung.bench import conv_cases, cuda_cases, peers
from faltung.bench.conv_cases import WANTED, ConvCase, OurCall
from faltung.bench.layer import Layer
from faltung.bench.race import TF32_TOLERANCE, TOLERANCE
from faltung.bench.workers import Check

_PASSES = ("call", "grad_input", "grad_weight")
_TIMED_CALLS = 9
# Each fills more than one tile, and has ragged edges.
SMALL_LAYERS = {
    "dense": ("direct", Layer((3, 72, 13, 12), 136, 3, padding=1)),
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


def _hold(result: Tensor, exact: Tensor, tolerance: float = TOLERANCE["float16"]) -> str:
    assert result.shape == exact.shape, f"its shape is {tuple(result.shape)}, not {tuple(exact.shape)}"
    error = float((result.detach().double() - exact.detach()).norm() / exact.detach().norm())
    assert error <= tolerance, f"its relative error is {error:.1e}, and may be {tolerance:.0e}"
    return f"error {error:.1e}"


def _convolved(x: Tensor, weight: Tensor) -> Tensor:
    return functional.conv2d(x.double(), weight.double())


def _call(layer: Layer, mode: str, precision: str, channels_last: bool, algorithm: str = "auto") -> OurCall:
    dtype = "float32" if precision == "tf32" else precision
    operands = [_normal(*shape, dtype=dtype) for shape in (layer.input, layer.weight, layer.output)]
    x, w, y = map(_last, operands) if channels_last else operands
    return OurCall(layer, mode, algorithm, x, w, y, precision == "tf32")


def convolution(layer: Layer, mode: str, precision: str, channels_last: bool, algorithm: str = "auto") -> str:
    ours = _call(layer, mode, precision, channels_last, algorithm)
    run, exact = ours(), peers.pytorch(layer, WANTED[mode], ours.x.double(), ours.w.double(), ours.y.double())()
    result = run()
    assert torch.equal(result, run()), "two calls give different bits"
    return _hold(result, exact, TOLERANCE.get(precision, TF32_TOLERANCE))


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
    return _hold(faltung.conv(x, w, bias, activation=activation, residual=residual, **options), exact)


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
    """With its gradient."""
    x = _normal(2, 12, 11, 13, dtype=dtype)
    leaves = _last(x).requires_grad_(), x.double().requires_grad_()
    ours, theirs = (function(leaf) for function, leaf in zip(_WINDOWS[name], leaves, strict=True))
    gradient = _normal(*ours.shape, dtype=dtype)
    torch.autograd.backward((ours, theirs), (gradient, gradient.double()))
    _hold(ours, theirs, TOLERANCE[dtype])
    return _hold(*(leaf.grad for leaf in leaves), TOLERANCE[dtype])  # type: ignore[arg-type,call-arg]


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
    return _hold(result, _convolved(x, w) + 0.5)


def no_waiting() -> str:
    x, w = _normal(2, 8, 9, 9), _normal(8, 8, 3, 3)
    torch.cuda.set_sync_debug_mode("error")
    result = faltung.conv(x, w, 1.0)
    torch.cuda.set_sync_debug_mode("default")
    return _hold(result, _convolved(x, w) + 1)


def threads() -> None:
    """They share a layer, each on a stream of its own."""
    layer = faltung.Conv(w := _normal(8, 8, 3, 3))
    layer(_normal(2, 8, 9, 9))
    torch.cuda.synchronize()

    def call(_: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            _hold(layer(x := _normal(2, 8, 9, 9)), _convolved(x, w))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(8)))


def overlap(layer: Layer) -> None:
    ours = _call(layer, "call", "float16", True)
    gradients = [replace(ours, mode=mode)() for mode in _PASSES[1:]]
    for result, alone in zip(faltung.cuda.overlap(gradients[0], gradients[1], ours.x.device), gradients, strict=True):
        assert torch.equal(result, alone()), "side by side, the gradients have other bits"


class _Foreign:
    """Another library's array, as far as we can tell."""

    def __init__(self, tensor: Tensor) -> None:
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def dlpack() -> str:
    """Its memory belongs to another stream, which takes it back and overwrites it while ours is still busy."""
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
    return _hold(torch.as_tensor(result), _convolved(x, w))


def model(convert: Callable[[nn.Module], nn.Module], trains: bool) -> str:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.AvgPool2d(2), nn.ConvTranspose2d(8, 8, 2, 2, groups=8)
    ours, x = nn.Sequential(*layers).to(cuda_cases.DEVICE).train(trains), _normal(2, 3, 12, 12, dtype="float32")
    theirs = copy.deepcopy(ours).double()
    with torch.set_grad_enabled(trains):
        result, exact = convert(ours)(x), theirs(x.double())
    if trains:
        torch.autograd.backward((result, exact), (gradient := torch.randn_like(result), gradient.double()))
        _hold(ours[0].weight.grad, theirs[0].weight.grad, 3 * TF32_TOLERANCE)  # type: ignore[arg-type]
    return _hold(result, exact, TF32_TOLERANCE)


def host_time() -> str:
    layer, x = faltung.Conv(_normal(8, 8, 3, 3)), _last(_normal(2, 8, 9, 9))
    layer(x)
    start = time.perf_counter()
    for _ in range(_TIMED_CALLS):
        layer(x)
    return f"{(time.perf_counter() - start) / _TIMED_CALLS * 1e6:.0f} µs a call"


def _convolutions(precision: str, channels_last: bool) -> Iterator[Check]:
    for name, (algorithm, layer) in SMALL_LAYERS.items():
        for mode in _PASSES[:1] if algorithm in ("im2col", "col2im") else _PASSES:
            label = f"{name} {mode} {precision} channels-{'last' if channels_last else 'first'}"
            yield Check(label, partial(convolution, layer, mode, precision, channels_last, algorithm))


def checks() -> list[Check]:
    others = [("tf32", False), ("float32", False), ("bfloat16", True), ("float16", False), ("float64", True)]
    fusions = [("direct", "gelu", "reflect"), ("depthwise", "silu", "circular"), ("generic", "tanh", "replicate")]
    large = [
        next(case.layer for case in conv_cases.CASES if case.family == family) for family in ("dense", "depthwise")
    ]
    return [
        *_convolutions("float16", True),
        *(Check(f"{name} float16", partial(window, name, "float16")) for name in _WINDOWS),
        *(Check(f"fused {' '.join(each)}", partial(fusion, *each)) for each in fusions),
        *(Check(f"int8 {algorithm}", partial(integers, algorithm)) for algorithm in ("direct", "generic")),
        *(Check(each.__name__, each) for each in (quantized, graph_replay, no_waiting, threads, dlpack, host_time)),
        *(Check(f"overlap groups={layer.groups}", partial(overlap, cuda_cases.filled(layer))) for layer in large),
        Check("model training", partial(model, partial(faltung.torch.accelerate, cuda=True), True)),
        Check("model frozen", partial(model, partial(faltung.torch.accelerate, cuda=True, freeze=True), False)),
        Check("model compiled", partial(model, faltung.torch.compile, False)),
        *(check for each in others for check in _convolutions(*each)),
        *(
            Check(f"{name} {dtype}", partial(window, name, dtype))
            for name in _WINDOWS
            for dtype in ("float32", "float64")
        ),
    ]


class Timing(NamedTuple):
    kind: str
    algorithm: str
    ours: float
    theirs: float

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        return f"{self.algorithm:10}{self.ours * 1e6:8.0f} µs, cuDNN {self.theirs * 1e6:8.0f} µs {self.speedup:6.2f}x"


def _race(case: ConvCase, mode: str, precision: str, timed: bool = False) -> Any:
    """Half precision is channels-last, and float32 lies as PyTorch leaves it."""
    arguments = cuda_cases.filled(case.layer), mode, precision, precision == "float16"
    if not timed:
        return convolution(*arguments)
    ours = _call(*arguments)
    runs = ours(), cuda_cases.cudnn(ours.layer, WANTED[mode], (ours.x, ours.w, ours.y), ours.tf32)
    seconds = [statistics.median(cuda_cases.device_seconds(run) for _ in range(_TIMED_CALLS)) for run in runs]
    return Timing(f"{case.family} {mode} {precision}", ours.chosen(), *seconds)


def races() -> list[Check]:
    """Each checks a layer of the benchmark, and so compiles it."""
    choices = itertools.product(("float16", "tf32", "float32"), ("prepared", *_PASSES[1:]), conv_cases.CASES)
    return [Check(f"race {case.name} {mode} {kind}", partial(_race, case, mode, kind)) for kind, mode, case in choices]


def timed(race: Check) -> Check:
    return race._replace(run=partial(race.run, timed=True))  # type: ignore[call-arg]
