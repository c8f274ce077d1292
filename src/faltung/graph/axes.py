"""Axis maps: how an operator's outputs depend on one axis of an input. Streams are planned from these alone.

`axis` is always the outputs' axis that follows the input's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.geometry import Axis
from faltung.graph.ir import Op


@dataclass(frozen=True)
class Pointwise:
    """Position i of each output needs only position i of the input."""

    axis: int


@dataclass(frozen=True)
class Reduced:
    """An output needs the whole axis."""

    reason: str
    """Such as "a softmax needs the whole input"."""


@dataclass(frozen=True)
class Windowed:
    """Each output needs a window that slides along the axis, as in a convolution, a pool, a padding or a slice."""

    axis: int
    window: Axis
    padding_mode: str
    with_window: Callable[[Axis], Op] = field(compare=False)
    """Gives the operator with another window on that axis."""


@dataclass(frozen=True)
class Scattered:
    """Each input adds to a window of the outputs, as in a transposed convolution."""

    axis: int
    window: Axis
    with_window: Callable[[Axis], Op] = field(compare=False)


@dataclass(frozen=True)
class Resampled:
    """Each output needs the input at its coordinate, and the next one too if it `interpolates`."""

    axis: int
    coordinates: Coordinates | FloatCoordinates
    interpolates: bool
    with_coordinates: Callable[[Axis, Coordinates], Op] = field(compare=False)


@dataclass(frozen=True)
class Regrouped:
    """A reshape joins inner axes to the axis, or cuts it into frames that span `inner_axes` more axes."""

    axis: int
    per_input: int
    per_output: int
    """The elements that one position of the input holds, and one of the output."""
    inner_axes: int


@dataclass(frozen=True)
class Joined:
    """The input is one part of a concatenation along the axis."""

    axis: int


@dataclass(frozen=True)
class Sequential:
    """Position i of the first output needs the input up to position i, but only through a state."""

    axis: int
    states: tuple[tuple[int, int], ...]
    """For each state, the position of its initial value among the inputs, and of its final value among the outputs."""


AxisMap: TypeAlias = Pointwise | Reduced | Windowed | Scattered | Resampled | Regrouped | Joined | Sequential
