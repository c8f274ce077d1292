"""The `onnxruntime` package itself, imported on first use, whatever a program has put in its place."""

import ctypes
import importlib
import os
import sys
import weakref
from functools import cache
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"

_sessions: "weakref.WeakSet[Any]" = weakref.WeakSet()


@cache
def package() -> Any:
    """Return the real package, also after `sys.modules["onnxruntime"] = faltung.onnx`."""
    if sys.modules.get("onnxruntime") is not sys.modules[__package__]:
        return importlib.import_module("onnxruntime")
    substitute = sys.modules.pop("onnxruntime")
    try:
        return importlib.import_module("onnxruntime")
    finally:
        sys.modules["onnxruntime"] = substitute


def submodule(name: str) -> Any:
    package()
    return importlib.import_module(f"onnxruntime.{name}")


def native() -> Any:
    """Return the extension module, which holds the exception classes."""
    return submodule("capi.onnxruntime_pybind11_state")


def session_class() -> Any:
    """Return `InferenceSession` from the module that defines it, where nobody replaces it."""
    return submodule("capi.onnxruntime_inference_collection").InferenceSession


def open_session(model: str | bytes, options: Any, provider: Any = CPU_PROVIDER, **keywords: Any) -> Any:
    """Open a session of ONNX Runtime that a forked child can drop."""
    session = session_class()(model, options, [provider], enable_fallback=False, **keywords)
    _sessions.add(session)
    return session


def _keep_inherited_sessions() -> None:
    """Never destroy a parent's sessions in a child, where their destructors would wait for threads that are gone."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)
