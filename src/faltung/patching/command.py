"""Run a Python script or module, with faltung in the place of ONNX Runtime's session and SciPy's filters.

    faltung run script.py ARGS
    faltung run -m module ARGS

All arguments go to python. The Python processes that the program starts are patched too.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from faltung.core.errors import ShapeError


def run_patched(arguments: Sequence[str]) -> int:
    """Replace this process by Python, with a folder on its path whose `sitecustomize` patches."""
    if not arguments:
        raise ShapeError("name a script or a module: faltung run script.py, or faltung run -m module")
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if os.name == "nt":  # There `execve` would return to the shell at once.
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
