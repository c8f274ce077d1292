"""All that only older pickles need: the names that have changed since, and the states that have another form.

| Format | Release | What its pickles name |
|---|---|---|
| 1 | The first | Each class, by its module's path |
| 2 | Later ones | Only `faltung.unpickle`, and a kind |

Format 1 names these modules, which therefore stay: `ops.layers`, and `conv_layers`, `modules`, `overrides` and
`window_layers` in `faltung.torch`. It also names two that are gone, for which this module registers stand-ins.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

RENAMED_KINDS = {"torch.Shortcut": "torch.Scope"}


def _class_of(kind: str) -> Any:
    return importlib.import_module("faltung.ops.stored").Stored.named(kind)


class _Format1Stream:
    """Format 1 calls a stream's constructor, with an option that is now private, and then sets only its progress."""

    def __init__(self, transposed: bool, weight: Any, bias: Any, options: dict[str, Any]) -> None:
        options = {name: value for name, value in options.items() if name != "prepared"}
        self.layer = {"transposed": transposed, "weight": weight, "bias": bias, "options": options}

    def __setstate__(self, progress: Any) -> None:
        state = vars(self).pop("layer") | {"progress": progress}
        self.__class__ = importlib.import_module("faltung.ops.streaming").Stream
        self.__setstate__(state)


def _register(module: str, name: str, find: Callable[[], Any]) -> None:
    """Let `pickle` find one class in a module that is gone."""

    def look_up(wanted: str) -> Any:
        if wanted != name:
            raise AttributeError(f"module {module!r} has no attribute {wanted!r}")
        return find()

    sys.modules[module] = stand_in = ModuleType(module)
    vars(stand_in)["__getattr__"] = look_up


_register("faltung.ops.stream", "Stream", lambda: _Format1Stream)
_register("faltung.torch.shortcuts", "Shortcut", lambda: _class_of("torch.Shortcut"))
_register("faltung.torch.conv_layers", "Convolution", lambda: _class_of("torch.Convolution"))
