"""The CPU back end: kernels emitted through LLVM for the processor at hand. It follows `GraphBackend`."""

from typing import TYPE_CHECKING

from faltung.core.lazy import lazy_names
from faltung.cpu.machine import gains_by_bfloat16, plan_fingerprint
from faltung.cpu.runtime.workspace import held_bytes as workspace_bytes
from faltung.cpu.runtime.workspace import release as release_workspace

if TYPE_CHECKING:
    from faltung.cpu.lowering import plan, program_builder

__all__ = [
    "FEEDS",
    "FOLLOWS_SIZES",
    "gains_by_bfloat16",
    "plan",
    "plan_fingerprint",
    "program_builder",
    "release_workspace",
    "workspace_bytes",
]

FOLLOWS_SIZES = FEEDS = True

# A process that only runs saved plans imports no planner.
__getattr__ = lazy_names(__name__, "lowering")
