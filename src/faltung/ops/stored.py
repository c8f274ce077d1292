"""What pickles hold: a format number, the name of a kind, and plain state, under one public constructor.

| Format | Written by | Names |
|---|---|---|
| 1 | 0.1.0 | Each class by its module's path, so those paths stay |
| 2 | Later releases | Only `faltung.unpickle` |
"""

import importlib
from typing import Any, ClassVar

from faltung.core.errors import UnsupportedError

FORMAT = 2


class Stored:
    """A subclass with a `kind` is pickled under that name. A kind of a front starts with the front's name and a dot."""

    _kinds: ClassVar[dict[str, type["Stored"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            Stored._kinds[kind] = cls

    def __setstate__(self, state: Any) -> None:
        """Takes what `__getstate__` gives, or gave in any earlier format."""
        vars(self).update(state)

    def __reduce__(self) -> tuple[Any, ...]:
        kind = next((name for name, known in Stored._kinds.items() if known is type(self)), type(self))
        return unpickle, (FORMAT, kind, self.__getstate__())


def unpickle(format: int, kind: str | type[Stored], state: dict[str, Any]) -> Any:
    """The constructor that every pickle of ours names. It opens this format and all earlier ones."""
    if format > FORMAT:
        raise UnsupportedError(
            f"this was pickled in format {format}, but this release reads up to {FORMAT}; upgrade faltung"
        )
    if isinstance(kind, str) and "." in kind:
        importlib.import_module(f"faltung.{kind.partition('.')[0]}")
    restored = object.__new__(Stored._kinds[kind] if isinstance(kind, str) else kind)
    restored.__setstate__(state)
    return restored


unpickle.__module__ = "faltung"
