"""A network's stream, with the methods of a layer's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from faltung.core.arrays import Array
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import FLOAT32
from faltung.core.errors import ShapeError
from faltung.graph import shapes
from faltung.graph.network import BY_VALUE, Network
from faltung.graph.passes import LAYOUT_PASSES
from faltung.graph.streaming.schedule import Schedule
from faltung.graph.streaming.step import build_step, halo_size

_SHAPES = 4


class Steps:
    """What all streams of chunks with one `frame` share. That is their shape at a length of 0."""

    def __init__(self, build: Callable[..., Sequence[Any]], frame: tuple[int, ...], axis: int, algorithm: str) -> None:
        self.frame, self.schedule = frame, Schedule(build, frame, axis, algorithm)
        self.halos = np.zeros(halo_size(self.schedule), FLOAT32)
        declared = shapes.with_size(frame, axis, None), self.halos.shape, BY_VALUE
        self._network = Network(self._build, declared, algorithm, LAYOUT_PASSES)

    def _build(self, graph: Any, chunk: Any, halos: Any, position: np.ndarray) -> Sequence[Any]:
        return build_step(self.schedule, bool(position[1]), graph, chunk, halos, position[:1])

    def run(self, chunk: Array, halos: Array, samples: int, ended: bool = False) -> list[Array]:
        ramp, period = self.schedule.ramp, self.schedule.period
        # Steady pushes all look alike, and so far from the start that their whole class of sizes is.
        position = samples if samples < ramp else 3 * ramp + 2 + (samples - 3 * ramp - 2) % period
        return self._network.run([chunk, halos, np.array([position, ended], np.int64)])


class Streamable:
    """A network of one input and one result, and the axis of the input that streams."""

    def __init__(self, build: Callable[..., Sequence[Any]], axis: int, algorithm: str) -> None:
        self.axis, self._make = axis, partial(Steps, build, axis=axis, algorithm=algorithm)
        self._steps: BoundedCache[tuple[int, ...], Steps] = BoundedCache(_SHAPES)

    def steps(self, shape: Sequence[int]) -> Steps:
        frame = shapes.with_size(tuple(shape), self.axis, 0)
        if frame.count(0) > 1:
            raise ShapeError(f"chunk has shape {tuple(shape)}, but only axis {self.axis} may be empty")
        return self._steps.get(frame) or self._steps.remember(frame, self._make(frame))


class NetworkStream:
    """One thread at a time may use it. `copy.copy` gives one that goes on from the same point."""

    def __init__(self, network: Streamable, take: Callable[[Any], Array], give: Callable[[Array], Any]) -> None:
        """`take` checks a chunk and makes it float32, and `give` turns outputs into what the caller gets."""
        self._network, self._take, self._give = network, take, give
        self._steps: Steps | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the input so far, so that the next chunk starts a new one."""
        self._samples = 0
        self._halos: Array = None

    def push(self, chunk: Any) -> Any:
        """Take the next samples, any number of them, and return the outputs that are now final."""
        x, axis = self._take(chunk), self._network.axis
        steps = self._steps if self._steps and self._samples else self._network.steps(x.shape)
        if shapes.with_size(tuple(x.shape), axis, 0) != steps.frame:
            raise ShapeError(
                f"chunk has shape {tuple(x.shape)} but must differ from {steps.frame} only on axis {axis}. "
                "Call flush() to start a new input."
            )
        outputs, self._halos = steps.run(x, self._halos if self._samples else steps.halos, self._samples)
        self._steps, self._samples = steps, self._samples + x.shape[axis]
        return self._give(outputs)

    def flush(self) -> Any:
        """End the input, and return the outputs that are left. The stream is then ready for a new input."""
        if (steps := self._steps) is None:
            raise ShapeError("the stream has had no chunk to give its outputs a shape; push one, if only an empty one")
        steps.schedule.check_whole(self._samples)
        halos = self._halos if self._samples else steps.halos
        (outputs,) = steps.run(np.empty(steps.frame, FLOAT32), halos, self._samples, ended=True)
        self.reset()
        return self._give(outputs)
