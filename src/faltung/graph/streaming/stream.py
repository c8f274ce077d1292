"""A network's stream, with the methods of a layer's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from faltung.core.arrays import ArrayLike, as_numpy
from faltung.core.buckets import NARROW
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import FLOAT32
from faltung.core.errors import FaltungError, ShapeError, UnsupportedError
from faltung.core.settings import run_limits
from faltung.core.tensor import with_size
from faltung.graph import BY_VALUE, FIXED, Graph, Network, Value
from faltung.graph.passes import LAYOUT_PASSES
from faltung.graph.streaming.schedule import StreamSchedule
from faltung.graph.streaming.step import Push, StreamState

_FRAMES, _CHECKED_LENGTHS = 4, 1024


class PushNetwork:
    """What all streams of chunks with one `frame` share. That is their shape at a length of 0."""

    def __init__(self, build: Callable[..., Sequence[Any]], frame: tuple[int, ...], axis: int, algorithm: str) -> None:
        self.frame, self.schedule = frame, StreamSchedule(build, frame, axis, algorithm)
        self._state = StreamState(self.schedule)
        self.initial_state = self._state.initial()
        declared: list[Any] = [with_size(frame, axis, None), BY_VALUE, *[FIXED] * len(self.initial_state)]
        self._network = Network(self._build, declared, algorithm, LAYOUT_PASSES, bucketing=NARROW)
        self.whole = Network(build, declared[:1], algorithm)
        self._checked: BoundedCache[int, None] = BoundedCache(_CHECKED_LENGTHS)

    def _build(self, graph: Graph, chunk: Value, position: np.ndarray, *state: Value) -> Sequence[Value]:
        samples, ended = position.tolist()
        push = Push(graph, self.schedule, chunk, self._state.read(graph, state), samples, bool(ended))
        return [push.outputs] if ended else [push.outputs, *self._state.write(graph, push.state)]

    def run(self, chunk: ArrayLike, state: Sequence[ArrayLike], samples: int, ended: bool = False) -> list[ArrayLike]:
        """Push a chunk that follows that many samples. Return the outputs, and the new state unless it has ended."""
        warm_up, period = self.schedule.warm_up, self.schedule.period
        # Steady pushes all look alike, and so far from the start that their whole bucket of sizes does.
        position = samples if samples < warm_up else 3 * warm_up + 2 + (samples - 3 * warm_up - 2) % period
        return self._network.run([chunk, np.array([position, ended], np.int64), *state])

    def check_whole(self, samples: int) -> None:
        """Raise unless pushes give what the network does for an input of this length."""
        if samples not in self._checked:
            self.schedule.check_whole(samples)
            self._checked.remember(samples, None)


class Streamable:
    """A network of one input and one result, and the axis of the input that streams."""

    def __init__(self, build: Callable[..., Sequence[Any]], axis: int, algorithm: str) -> None:
        self.axis, self._make = axis, partial(PushNetwork, build, axis=axis, algorithm=algorithm)
        self._by_frame: BoundedCache[tuple[int, ...], PushNetwork] = BoundedCache(_FRAMES)

    def steps(self, shape: Sequence[int]) -> PushNetwork:
        """The network that pushes chunks of this shape, but for their length. It raises if there is none."""
        frame = with_size(shape, self.axis, 0)
        if frame.count(0) > 1:
            raise ShapeError(f"chunk has shape {tuple(shape)}, but only axis {self.axis} may be empty")
        return self._by_frame.get(frame) or self._by_frame.remember(frame, self._make(frame))


class NetworkStream:
    """One thread at a time may use it. `copy.copy` gives one that goes on from the same point."""

    def __init__(self, network: Streamable, take: Callable[[Any], ArrayLike], give: Callable[[ArrayLike], Any]) -> None:
        """`take` checks a chunk and makes it float32, and `give` turns outputs into what the caller gets."""
        self._network, self._take, self._give = network, take, give
        self._steps: PushNetwork | None = None
        self.threads: int | None = None
        """The most threads that it may use, if that is fewer than the process allows."""
        self.reset()

    def reset(self) -> None:
        """Forget the input so far, so that the next chunk starts a new one."""
        self._samples = 0
        self._state: Sequence[ArrayLike] = ()
        self._history: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
        """Each chunk and its outputs, while the input is so short that the network may treat it apart."""

    def push(self, chunk: Any) -> Any:
        """Take the next samples, any number of them, and return the outputs that are now final."""
        if self.threads is None:
            return self._push(chunk)
        with run_limits(self.threads):
            return self._push(chunk)

    def _push(self, chunk: Any) -> Any:
        x, axis = self._take(chunk), self._network.axis
        steps = self._steps if self._steps and self._samples else self._network.steps(x.shape)
        if with_size(x.shape, axis, 0) != steps.frame:
            raise ShapeError(
                f"chunk has shape {tuple(x.shape)} but must differ from {steps.frame} only on axis {axis}. "
                "Call flush() to start a new input."
            )
        outputs, *self._state = steps.run(x, self._state if self._samples else steps.initial_state, self._samples)
        self._steps, self._samples = steps, self._samples + x.shape[axis]
        if self._samples > steps.schedule.short:
            self._history = ()
        elif x.shape[axis]:
            self._history = (*self._history, (_copy(x), _copy(outputs)))
        return self._give(outputs)

    def flush(self) -> Any:
        """End the input, and return the outputs that are left. The stream is then ready for a new input."""
        with run_limits(self.threads):
            return self._flush()

    def _flush(self) -> Any:
        if (steps := self._steps) is None:
            raise ShapeError("the stream has had no chunk to give its outputs a shape; push one, if only an empty one")
        state = self._state if self._samples else steps.initial_state
        try:
            if self._samples:
                steps.check_whole(self._samples)
        except FaltungError:
            if not self._history:
                raise
            outputs = self._rest_of_short_input(steps)
        else:
            (outputs,) = steps.run(np.empty(steps.frame, FLOAT32), state, self._samples, ended=True)
        self.reset()
        return self._give(outputs)

    def _rest_of_short_input(self, steps: PushNetwork) -> np.ndarray:
        """Run the whole input at once. An input too short for any output has none."""
        (chunks, parts), schedule = zip(*self._history, strict=True), steps.schedule
        axis = schedule.members[schedule.graph.result].axis
        given = np.concatenate(parts, axis)
        try:
            (whole,) = steps.whole.run([np.concatenate(chunks, self._network.axis)])
        except ShapeError as error:
            if schedule.counts(self._samples, ended=True)[schedule.graph.result]:
                raise ShapeError(f"the network takes no whole input of {self._samples} samples: {error}") from error
            return given
        head, rest = np.split(whole, [given.shape[axis]], axis)
        bound = 1e-4 * np.abs(head, where=np.isfinite(head), out=np.zeros(head.shape)).max(initial=0)
        if head.shape != given.shape or not np.allclose(given, head, 0, bound, equal_nan=True):
            raise UnsupportedError(
                f"this network cannot stream an input of only {self._samples} samples: it treats that length apart, "
                "so the outputs so far are not its own"
            )
        return rest.copy()


def _copy(array: ArrayLike) -> np.ndarray:
    return np.array(array if isinstance(array, np.ndarray) else as_numpy(array))
