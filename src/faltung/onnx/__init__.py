"""ONNX models, behind ONNX Runtime's interface: `import faltung.onnx as onnxruntime` is the only change.

Any other name of that package, such as `SessionOptions`, is its own, imported on first use.
"""

import importlib
import importlib.util
from typing import Any

if not importlib.util.find_spec("onnx"):
    raise ImportError("faltung.onnx needs the package onnx; install faltung with its extra `onnx`")

from faltung.onnx.errors import ModelError, RunError
from faltung.onnx.session import InferenceSession

__all__ = ["InferenceSession", "ModelError", "RunError", "get_available_providers"]


def get_available_providers() -> list[str]:
    return ["CPUExecutionProvider"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("onnxruntime"), name)
