"""The CPU back end: kernels emitted through LLVM for the processor at hand. It follows `GraphBackend`."""

from faltung.cpu.lowering import GraphLowering as program_builder
from faltung.cpu.lowering import plan
from faltung.cpu.runtime.workspace import held_bytes as workspace_bytes
from faltung.cpu.runtime.workspace import release as release_workspace

__all__ = ["FEEDS", "FOLLOWS_SIZES", "plan", "program_builder", "release_workspace", "workspace_bytes"]

FOLLOWS_SIZES = FEEDS = True
