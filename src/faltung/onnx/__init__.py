"""ONNX models, behind ONNX Runtime's interface: `import faltung.onnx as onnxruntime` is the only change.

Any other name or submodule of that package, such as `SessionOptions`, is its own, imported on first use.
"""

import importlib.machinery
import importlib.util
from typing import Any

if not importlib.util.find_spec("onnx"):
    raise ImportError("faltung.onnx needs the package onnx; install faltung with its extra `onnx`")

from faltung.core.originals import forward_submodules
from faltung.onnx import ort
from faltung.onnx.binding import IOBinding
from faltung.onnx.errors import ModelError, RunError
from faltung.onnx.interface import ModelMetadata, NodeArg
from faltung.onnx.session import InferenceSession

__all__ = [
    "IOBinding",
    "InferenceSession",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "RunError",
    "get_available_providers",
    "get_device",
]

forward_submodules(__name__, "onnxruntime")


def get_available_providers() -> list[str]:
    return [ort.CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def __getattr__(name: str) -> Any:
    # `from faltung.onnx import files` asks for the attribute before it imports the submodule.
    is_private = name.startswith("_") and name != "__version__"
    if is_private or importlib.machinery.PathFinder.find_spec(f"{__name__}.{name}", __path__):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return ort.submodule(name) if name == "capi" else getattr(ort.package(), name)
