"""What goes wrong with models and feeds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from faltung.core.errors import DTypeError, FaltungError, ShapeError, UnsupportedError
from faltung.onnx import ort


class ModelError(FaltungError, ValueError):
    """A file cannot be read, or does not hold a valid model."""


class RunError(FaltungError, RuntimeError):
    """ONNX Runtime failed on the nodes that are delegated to it, or a run was terminated."""


# ONNX Runtime's choice among these depends on the kernel or the pass that notices a fault, so an error is all of them.
_AT_RUN_TIME = ("InvalidArgument", "Fail", "RuntimeException")
_ORT_CLASSES: dict[type[Exception], tuple[str, ...]] = {
    ModelError: ("InvalidProtobuf", "InvalidGraph", *_AT_RUN_TIME),
    UnsupportedError: ("NotImplemented", "InvalidGraph", "Fail"),
    DTypeError: ("InvalidArgument",),
}


@contextmanager
def blaming(node: object) -> Iterator[None]:
    """Name the node in an error. Those of Python and NumPy come from operands or attributes that do not fit it."""
    try:
        yield
    except FaltungError as error:
        error.args = (f"{node}: {error}",)
        raise
    except (ValueError, IndexError, ArithmeticError, MemoryError) as error:
        raise ShapeError(f"{node}: {error}") from error


def add_ort_classes(error: FaltungError) -> None:
    """Make `error` also an instance of the classes that ONNX Runtime, if it is installed, raises for its cause."""
    with suppress(ImportError):
        native, cause = ort.native(), type(error.__cause__)
        if isinstance(error, native.Fail | native.InvalidArgument | native.NoSuchFile):
            return
        names = _ORT_CLASSES.get(type(error), _AT_RUN_TIME)
        if cause is FileNotFoundError:
            names = ("NoSuchFile", "Fail")
        elif cause.__module__ == native.__name__ and cause.__name__ not in names:
            names = (cause.__name__, *names)
        own: type = type(error)
        error.__class__ = _joined(own, names)


@cache
def _joined(own: type, names: tuple[str, ...]) -> type[FaltungError]:
    def reduce(error: FaltungError) -> tuple[Any, ...]:
        return _restored, (own, names, error.args)

    bases = (own, *(getattr(ort.native(), name) for name in names))
    return type(own.__name__, bases, {"__module__": own.__module__, "__reduce__": reduce})


def _restored(own: type, names: tuple[str, ...], arguments: tuple[Any, ...]) -> FaltungError:
    return _joined(own, names)(*arguments)
