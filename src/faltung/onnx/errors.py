"""What goes wrong with models and feeds."""

from collections.abc import Iterator
from contextlib import contextmanager

from faltung.core.errors import FaltungError, ShapeError


class ModelError(FaltungError, ValueError):
    """A file cannot be read, or does not hold a valid model."""


class RunError(FaltungError, RuntimeError):
    """ONNX Runtime failed on the nodes that are delegated to it."""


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
