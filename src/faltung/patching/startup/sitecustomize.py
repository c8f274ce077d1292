"""Python imports this file at its start under `faltung run`. It patches at the first import of either package.

Until then faltung and NumPy are not imported, so a script can still set their environment variables.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec


class _PatchTrigger:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("onnxruntime", "scipy"):
            return None
        sys.meta_path.remove(self)
        # A child process may be of another environment.
        if importlib.util.find_spec("faltung"):
            importlib.import_module("faltung").patch()
        return importlib.util.find_spec(name)


def _run_hidden_sitecustomize() -> None:
    """Leave the path as it is without `faltung run`, and run the `sitecustomize` that this one hides."""
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, _PatchTrigger())
_run_hidden_sitecustomize()
