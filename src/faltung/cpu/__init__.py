"""The CPU back end: kernels emitted through LLVM for the processor at hand."""

from collections.abc import Sequence
from typing import Any

from faltung.core.algorithm import Algorithm
from faltung.core.problem import ConvProblem
from faltung.core.windows import WindowProblem
from faltung.cpu.blocks.feed import with_feed
from faltung.cpu.conv import CONVOLUTIONS
from faltung.cpu.runtime.workspace import held_bytes as workspace_bytes
from faltung.cpu.runtime.workspace import release as release_workspace
from faltung.cpu.windows import WINDOWS

__all__ = ["ALGORITHMS", "algorithms_for", "release_workspace", "with_feed", "workspace_bytes"]

ALGORITHMS: dict[type, Sequence[Algorithm[Any]]] = {ConvProblem: CONVOLUTIONS, WindowProblem: WINDOWS}


def algorithms_for(problem: Any, device: str) -> Sequence[Algorithm[Any]]:
    return ALGORITHMS[type(problem)]
