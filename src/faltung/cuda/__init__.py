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
from faltung.cuda.kernels.absent import Fft, Winograd
from faltung.cuda.kernels.columns import Col2im, Im2col
from faltung.cuda.kernels.depthwise import Depthwise
from faltung.cuda.kernels.direct import Direct
from faltung.cuda.kernels.generic import Generic
from faltung.cuda.kernels.windows import Windows
from faltung.cuda.program import Program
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

CONVOLUTIONS = (Depthwise, Direct, Im2col, Col2im, Generic, Winograd, Fft)
FOLLOWS_SIZES = FEEDS = False


def algorithms_for(problem: Any, device: str) -> Sequence[Any]:
    gpu = gpu_named(device)
    return [algorithm(gpu) for algorithm in CONVOLUTIONS] if isinstance(problem, ConvProblem) else [Windows(gpu)]


def plan(
    problem: Any, algorithm: str, device: str, shape_env: ShapeEnv | None, facts: Sequence[int]
) -> tuple[Program, Explanation]:
    best, declined = choose(algorithms_for(problem, device), problem, algorithm)
    program: Program = best.plan(problem)
    program.facts = facts
    return program, Explanation(best.name, program.workspace_bytes, problem.flops, declined)


def workspace_bytes() -> int:
    """Nothing is held between calls: scratch goes back to PyTorch's caching allocator."""
    return 0


def release_workspace() -> None:
    """Return the allocator's idle memory, and with it the scratch of earlier calls, to the driver."""
    give_back()
    importlib.import_module("torch").cuda.empty_cache()
