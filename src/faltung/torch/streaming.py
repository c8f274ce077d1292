"""`stream`: a whole model that takes its input in chunks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from faltung.core.arrays import Adopted, adopt, as_tensor
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.symbolic import hint
from faltung.core.tensor import with_size
from faltung.graph import Graph, Value, shapes
from faltung.graph.streaming.stream import NetworkStream, Streamable
from faltung.ops.arguments import one_of
from faltung.ops.dispatch import needs_gradient
from faltung.torch.capture.arguments import Arguments
from faltung.torch.capture.dataflow import Dataflow
from faltung.torch.capture.description import FLOATS, Support, constant_of, describe
from faltung.torch.capture.folding import Folding
from faltung.torch.capture.recording import Recording
from faltung.torch.capture.rehearsal import Rehearsal
from faltung.torch.capture.trace import Mismatch, TraceVariable, Untraceable

# A model is run to find its other paths, at no more than twice this length, and for so many paths.
_SHORT, _MOST_PATHS = 128, 8


def stream(model: nn.Module, example: Tensor, axis: int = 2, *, algorithm: str = "auto") -> NetworkStream:
    """`push` and `flush` for a model of one input and one result, with a copy of its present weights.

    `example` is an input that it takes. Chunks differ from it only in their length along `axis`.
    """
    one_of(algorithm, "algorithm", ("auto", "exact"))
    if not (isinstance(model, nn.Module) and isinstance(example, Tensor)):
        raise DTypeError(
            f"stream takes a module and a tensor, not a {type(model).__name__} and a {type(example).__name__}"
        )
    if not (example.is_cpu and example.dtype in FLOATS):
        raise UnsupportedError(
            f"a stream takes float32, float16 or bfloat16 on the CPU, not {example.dtype} on {example.device}"
        )
    axis = shapes.axis(axis, example.ndim)
    if example.shape[axis] < 2:
        raise ShapeError(f"example has shape {tuple(example.shape)}, but needs two samples or more on axis {axis}")
    network = Streamable(_Paths(model, example, axis).build, axis, algorithm)
    frame, dtype = network.steps(example.shape).frame, example.dtype

    def take(chunk: Any) -> Adopted:
        if not isinstance(chunk, Tensor) or chunk.dtype != dtype or not chunk.is_cpu or needs_gradient([chunk]):
            raise DTypeError(f"chunk must be a tensor of {dtype} on the CPU that needs no gradient")
        if chunk.ndim != len(frame) or with_size(tuple(chunk.shape), axis, 0) != frame:
            raise ShapeError(f"chunk has shape {tuple(chunk.shape)} but must differ from {frame} only on axis {axis}")
        return adopt(chunk.detach().float(), "chunk")

    def give(outputs: Adopted) -> Tensor:
        return as_tensor(outputs).to(dtype)

    return NetworkStream(network, take, give)


def _refusal(reason: object) -> UnsupportedError:
    return UnsupportedError(f"the model cannot stream: {reason}")


class _Path:
    """One way through a model's Python, as calls that a graph takes."""

    def __init__(self, model: nn.Module, x: Tensor, copies: dict[int, Tensor]) -> None:
        """`copies` has the stream's own copy of each of the model's tensors, by `id`, and gains any that it lacks."""
        recording = Recording(nn.Module.__call__, model, Arguments((x,), {}))
        try:
            recording.run()
            if recording.refusal:
                raise recording.refusal
            self.guard, self.state = recording.guard, list(recording.state.values())
            trace = Rehearsal(recording).trace()
        finally:
            recording.close()
        if trace is None:
            raise _refusal("its Python reads strides, or keeps a size")
        if type(trace.result) is not TraceVariable or not trace.result.is_tensor:
            raise _refusal("it must compute one tensor, and return that")
        values: list[Any] = [None] * trace.variable_count
        for variable, tensor in zip(trace.state, self.state, strict=True):
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().clone()
            values[variable.index] = copies[id(tensor)]
        flow = Dataflow(trace, trace.state)
        self._folding, self._input, self._result = Folding(flow, values), trace.arguments[0], trace.result
        self._calls = [call for call in flow.calls if not flow.is_constant(call)]
        support = Support(flow, self._folding.arrays)
        for call in self._calls:
            if call not in support.calls:
                raise UnsupportedError(f"{call.function.__name__} cannot stream: it does not run in our graph")
        if any(store.variable not in flow.constants or store.previous for store in trace.stores):
            raise _refusal("it keeps a tensor from one call for the next")

    def build(self, graph: Graph, x: Value) -> Value:
        values = {index: constant_of(graph, array) for index, array in self._folding.arrays.items()}
        values[self._input.index] = x
        describe(self._calls, graph, values, is_stream=True)
        return graph.constant(values[self._result.index])


class _Paths:
    """Describes a model at any length. Where its Python takes a new path, it is traced again."""

    def __init__(self, model: nn.Module, example: Tensor, axis: int) -> None:
        self._model, self._axis, self._dtype = model, axis, example.dtype
        self._copies: dict[int, Tensor] = {}
        self._paths = [self._trace(example.detach().clone(memory_format=torch.contiguous_format))]

    def build(self, graph: Graph, x: Value) -> Sequence[Value]:
        for path in self._paths:
            try:
                return [path.build(graph, x)]
            except Mismatch:
                continue
        first, length = self._paths[0], hint(x.shape[self._axis])
        state = first.guard.tensors(self._model)
        if len(self._paths) < _MOST_PATHS and state is not None and list(map(id, state)) == list(map(id, first.state)):
            shape = with_size(tuple(map(hint, x.shape)), self._axis, min(length, _SHORT + length % _SHORT))
            try:
                self._paths.append(self._trace(torch.zeros(shape, dtype=self._dtype)))
                return [self._paths[-1].build(graph, x)]
            except (RuntimeError, ValueError, AssertionError) as error:
                if shape[self._axis] == length:
                    raise ShapeError(f"the model refuses a length of {length}: {error}") from error
            except Mismatch:
                pass
        raise _refusal("its Python branches on the input's length")

    @torch.no_grad()
    def _trace(self, x: Tensor) -> _Path:
        try:
            try:
                return _Path(self._model, x, self._copies)
            except Untraceable:  # A first call may fill caches.
                return _Path(self._model, x, self._copies)
        except Untraceable as reason:
            raise _refusal(reason) from None
