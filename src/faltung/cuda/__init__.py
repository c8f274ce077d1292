"""The CUDA back end: Triton kernels, on memory and streams that PyTorch provides."""

import importlib
from collections.abc import Sequence
from typing import Any

from faltung.core.algorithm import Explanation, choose
from faltung.core.borrowing import give_back
from faltung.core.errors import UnsupportedError
from faltung.core.problem import ConvProblem
from faltung.core.symbolic import ShapeEnv

try:
    _installed = importlib.import_module("triton").__version__
except ImportError as error:
    raise UnsupportedError("arrays on a GPU need Triton; install the extra `cuda`") from error
if tuple(map(int, _installed.split(".")[:2])) < (3, 6):
    raise UnsupportedError(f"arrays on a GPU need Triton 3.6 or newer, but {_installed} is installed; upgrade it")

from faltung.cuda.device import gpu_named
from faltung.cuda.kernels.absent import CudaFft, CudaWinograd
from faltung.cuda.kernels.columns import CudaCol2im, CudaIm2col
from faltung.cuda.kernels.depthwise import CudaDepthwise
from faltung.cuda.kernels.direct import CudaDirect
from faltung.cuda.kernels.generic import CudaGeneric
from faltung.cuda.kernels.windows import CudaWindows
from faltung.cuda.program import CudaProgram
from faltung.cuda.streams import overlap

__all__ = [
    "CONVOLUTIONS",
    "FEEDS",
    "FOLLOWS_SIZES",
    "algorithms_for",
    "overlap",
    "plan",
    "release_workspace",
    "workspace_bytes",
]

CONVOLUTIONS = (CudaDepthwise, CudaDirect, CudaIm2col, CudaCol2im, CudaGeneric, CudaWinograd, CudaFft)
FOLLOWS_SIZES = FEEDS = False


def algorithms_for(problem: Any, device: str) -> Sequence[Any]:
    gpu = gpu_named(device)
    return [algorithm(gpu) for algorithm in CONVOLUTIONS] if isinstance(problem, ConvProblem) else [CudaWindows(gpu)]


def plan(
    problem: Any, algorithm: str, device: str, shape_env: ShapeEnv | None, facts: Sequence[int]
) -> tuple[CudaProgram, Explanation]:
    best, declined = choose(algorithms_for(problem, device), problem, algorithm)
    program: CudaProgram = best.plan(problem)
    program.facts = facts
    return program, Explanation(best.name, program.workspace_bytes, problem.flops, declined)


def workspace_bytes() -> int:
    """Nothing is held between calls: scratch goes back to PyTorch's caching allocator."""
    return 0


def release_workspace() -> None:
    """Return the allocator's idle memory, and with it the scratch of earlier calls, to the driver."""
    give_back()
    importlib.import_module("torch").cuda.empty_cache()
