"""The benchmark's layers on a GPU, against cuDNN through PyTorch."""

import importlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from statistics import geometric_mean
from typing import Any

from faltung.bench import peers
from faltung.bench.case import OURS, Case, Contender, Run, Settings, Trial
from faltung.bench.conv_cases import WANTED, ConvCase, OurCall
from faltung.bench.layer import Layer
from faltung.bench.race import TF32_TOLERANCE, Outcome
from faltung.core.algorithm import PackedWeights
from faltung.core.allocation import allocator
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import accumulator_type
from faltung.core.errors import UnsupportedError
from faltung.core.problem import ConvProblem, Pass

DEVICE = "cuda"

# The layers have the batch of a call on a CPU, which leaves most of a GPU idle.
_FILLING_ELEMENTS = 1 << 23
_LARGEST_BATCH = 32
# Clearing this evicts the operands from the cache, and keeps the GPU busy while the host queues the timed call.
_CLEARED_BYTES = 1 << 30


def _torch() -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise UnsupportedError("--device cuda needs PyTorch; install the extra `cuda`") from error
    if not torch.cuda.is_available():
        raise UnsupportedError(f"--device cuda needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none")
    return torch


def machine() -> dict[str, Any]:
    torch = _torch()
    importlib.import_module("faltung.cuda")
    return {
        "processor": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "triton": importlib.import_module("triton").__version__,
    }


@cache
def ballast() -> ArrayLike:
    return _torch().empty(_CLEARED_BYTES, dtype=_torch().uint8, device=DEVICE)


def device_seconds(run: Run) -> float:
    """The GPU's time for one call, from a cold cache and without the host's share."""
    start, end = (_torch().cuda.Event(enable_timing=True) for _ in range(2))
    ballast().zero_()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def filled(layer: Layer) -> Layer:
    """The layer with a batch that gives a GPU work."""
    item = max(math.prod(layer.input[1:]), math.prod(layer.output[1:]))
    batch = max(layer.input[0], min(_FILLING_ELEMENTS // item, _LARGEST_BATCH))
    return replace(layer, input=(batch, *layer.input[1:]))


@lru_cache(1)
def _operands(layer: Layer, settings: Settings) -> tuple[list[ArrayLike], ArrayLike]:
    """The input, the weight and the output's gradient, and the wanted result in float64."""
    torch = _torch()
    generator, dtype = torch.Generator(DEVICE).manual_seed(0), getattr(torch, settings.dtype.name)
    shapes = layer.input, layer.weight, layer.output
    operands = [torch.randn(shape, generator=generator, device=DEVICE).to(dtype) for shape in shapes]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        exact = peers.pytorch(layer, WANTED[settings.mode], *(operand.double() for operand in operands))()
    if settings.channels_last:
        operands = [operand.movedim(1, -1).contiguous().movedim(-1, 1) for operand in operands]
    return operands, exact.cpu().numpy()


def cudnn(layer: Layer, wanted: str, operands: Sequence[ArrayLike], tf32: bool) -> Run:
    """cuDNN's call for a layer, in its benchmark mode and held to the precision that we keep."""
    settings = _torch().backends.cudnn
    settings.benchmark, settings.allow_tf32 = True, tf32
    return peers.pytorch(layer, wanted, *operands)


def _direct(block: Any = None) -> Any:
    cuda = importlib.import_module("faltung.cuda")
    return importlib.import_module("faltung.cuda.kernels.direct").CudaDirect(cuda.gpu_named(DEVICE), block)


def _blocks() -> Any:
    return importlib.import_module("faltung.cuda.kernels.blocks")


def _arithmetic(settings: Settings) -> Any:
    return _blocks().DotArithmetic.of(settings.dtype, settings.dtype, accumulator_type(settings.dtype), settings.tf32)


def block_shapes(problem: ConvProblem) -> list[Any]:
    """The block shapes of `direct` that fit this GPU and the types of a problem."""
    precision = problem.precision
    types = problem.first.dtype, problem.second.dtype, precision.accumulator
    arithmetic = _blocks().DotArithmetic.of(*types, precision.allows_tf32)
    return list(_blocks().blocks_for(_direct().gpu, arithmetic, problem.result.dtype))


def with_block(ours: OurCall, block: Any) -> Run:
    """Plan a call with `direct` and this block shape."""
    problem = ours.problem()
    plan, allocate = _direct(block).plan(problem), allocator(problem.result, DEVICE, tensor=True)
    packed = PackedWeights(ours.w.nbytes) if problem.prepared else None
    x, y = (ours.y, ours.x) if ours.layer.transposed else (ours.x, ours.y)
    operands = {Pass.FORWARD: (x, ours.w), Pass.GRAD_INPUT: (y, ours.w), Pass.GRAD_WEIGHT: (y, x)}[problem.kind]

    def run() -> ArrayLike:
        result = allocate()
        plan.run((*operands, None, None, result), packed)
        return result

    return run


@dataclass(frozen=True)
class GpuCase:
    name: str
    family: str
    layer: Layer
    block: Any = None
    """Forces `direct` with this block shape, which then races nobody."""

    def trial(self, settings: Settings) -> Trial:
        operands, exact = _operands(self.layer, settings)
        x, w, y = operands
        ours = OurCall(self.layer, settings.mode, settings.algorithm, x, w, y, settings.tf32)
        tolerance = TF32_TOLERANCE if settings.tf32 else None
        if self.block:
            swept = {OURS: partial(with_block, ours, self.block)}
            return Trial(exact, swept, self.layer.flops, lambda: "direct", device_seconds, tolerance=tolerance)
        contenders: dict[str, Contender] = {
            OURS: ours,
            "torch": partial(cudnn, self.layer, WANTED[settings.mode], operands, settings.tf32),
        }
        return Trial(exact, contenders, self.layer.flops, ours.chosen, device_seconds, tolerance=tolerance)


def _swept(case: GpuCase, settings: Settings) -> list[GpuCase]:
    """A row for each block shape that fits. Depthwise layers are not matrix products, and have none."""
    layer = case.layer
    if layer.groups in (layer.input[1], layer.out_channels) and layer.groups > 1:
        return []
    widest = 2 * max(layer.input[1] // layer.groups, layer.out_channels // layer.groups, 16)
    return [
        replace(case, name=f"  {block.rows}x{block.columns}x{block.depth}", block=block)
        for block in _blocks().blocks_for(_direct().gpu, _arithmetic(settings), settings.dtype)
        if block.columns <= widest
    ]


def cases(chosen: Sequence[Case], settings: Settings, sweep: bool) -> list[Case]:
    """The convolution cases for a GPU. A layer of the user's own keeps its batch."""
    on_gpu: list[Case] = []
    for case in chosen:
        if not isinstance(case, ConvCase):
            raise UnsupportedError("--device cuda times the suite conv only")
        moved = GpuCase(case.name, case.family, case.layer if case.family == "custom" else filled(case.layer))
        on_gpu += [moved, *(_swept(moved, settings) if sweep else ())]
    return on_gpu


def fitted_blocks(timed: Sequence[tuple[Case, Outcome]], settings: Settings) -> str:
    """An entry of `MEASURED`: each block's time over its estimate, beside that of the others on the same layers."""
    key, ratios = (_direct().gpu.capability, _arithmetic(settings).name), defaultdict[Layer, dict[Any, float]](dict)
    for case, outcome in timed:
        if isinstance(case, GpuCase) and case.block and OURS in outcome.seconds:
            x, w, y = _operands(case.layer, settings)[0]
            ours = OurCall(case.layer, settings.mode, "direct", x, w, y, settings.tf32)
            estimate = _direct(case.block).plan(ours.problem()).cycles / _blocks().MEASURED.get(key, {}).get(
                case.block[:3], 1
            )
            ratios[case.layer][case.block[:3]] = outcome.seconds[OURS] / estimate
    factors = defaultdict(list)
    for of_layer in ratios.values():
        for block, ratio in of_layer.items():
            factors[block].append(ratio / geometric_mean(of_layer.values()))
    entry = {block: round(geometric_mean(each), 2) for block, each in factors.items()}
    return f"For MEASURED in faltung/cuda/kernels/blocks.py:\n    {key}: {entry},"
