"""The problems of indexing: gather, scatter, and counting along an axis."""

from dataclasses import dataclass
from typing import NamedTuple

from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc


class IndexedAxis(NamedTuple):
    """An axis of an array, and the int32 or int64 indices that pick from it."""

    indices: TensorDesc
    size: Index
    stride: Index


@dataclass(frozen=True)
class Selection:
    """The elements of an array that some indices pick, as an array of their own shape.

    An element lies at its offset in `origins`, plus each axis's index times that axis's stride. `origins` and all
    indices have the selection's shape, with strides of 0 along the axes on which they do not depend.
    """

    origins: TensorDesc
    axes: tuple[IndexedAxis, ...]
    negative: bool
    """Whether an index from -size to -1 counts from the end."""
    message: str
    """That of the `OutOfRangeError` for any other index outside its axis. Such an index touches no memory."""


@dataclass(frozen=True)
class GatherProblem:
    """`result = x[selection]`. Its arrays are x, the indices of each axis, and the result."""

    selection: Selection
    result: TensorDesc
    flops = 0


@dataclass(frozen=True)
class ScatterProblem:
    """`result = x`, and then `result[selection] = updates`, in row-major order.

    Its arrays are x, the indices of each axis, the updates and the result.
    """

    x: TensorDesc
    selection: Selection
    updates: TensorDesc
    result: TensorDesc
    reduction: str | None
    """The function of a chain that combines an element with an update, if that does not replace it."""
    flops = 0


@dataclass(frozen=True)
class IotaProblem:
    """`result[i] = i`, for a result of int64 with one axis."""

    result: TensorDesc
    flops = 0
