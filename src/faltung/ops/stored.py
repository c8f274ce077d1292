"""What pickles hold: a format number, the name of a kind, and plain state, under one public constructor."""

import importlib
from typing import Any, ClassVar

from faltung.core.errors import UnsupportedError
from faltung.ops.migrations import RENAMED_KINDS

FORMAT = 2


class Stored:
    """A subclass with a `kind` is pickled under that name. In a front end, a kind starts with its name and a dot."""

    _kinds: ClassVar[dict[str, type["Stored"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            Stored._kinds[kind] = cls

    def __setstate__(self, state: Any) -> None:
        """Restore what `__getstate__` gave."""
        vars(self).update(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced(self.__getstate__())

    @classmethod
    def kind(cls) -> "str | type[Stored]":
        return next((name for name, known in Stored._kinds.items() if known is cls), cls)

    @staticmethod
    def named(kind: "str | type[Stored]") -> type["Stored"]:
        if isinstance(kind, str) and "." in kind:
            importlib.import_module(f"faltung.{kind.partition('.')[0]}")
        return Stored._kinds[RENAMED_KINDS.get(kind, kind)] if isinstance(kind, str) else kind

    @classmethod
    def reduced(cls, state: Any) -> tuple[Any, ...]:
        return unpickle, (FORMAT, cls.kind(), state)

    @classmethod
    def restored(cls, state: Any) -> Any:
        restored = object.__new__(cls)
        restored.__setstate__(state)
        return restored


def unpickle(format: int, kind: str | type[Stored], state: dict[str, Any]) -> Any:
    """The constructor that every pickle of ours names. It opens this format and all earlier ones.

    A later format raises `UnsupportedError`.
    """
    if format > FORMAT:
        raise UnsupportedError(
            f"this was pickled in format {format}, but this release reads up to {FORMAT}; upgrade faltung"
        )
    return Stored.named(kind).restored(state)


unpickle.__module__ = "faltung"
