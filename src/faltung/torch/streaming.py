"""`stream`: a whole model that takes its input in chunks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from faltung.core.arrays import ArrayLike, adopt, as_numpy, as_tensor
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.tensor import with_size
from faltung.graph import Graph, Value, shapes
from faltung.graph.streaming.stream import NetworkStream, Streamable
from faltung.ops.arguments import one_of
from faltung.ops.dispatch import needs_gradient
from faltung.torch import internals
from faltung.torch.capture import mutation
from faltung.torch.capture.operators import name_of
from faltung.torch.capture.partition import rule_takes
from faltung.torch.capture.region import CARRIED_TYPES, describe
from faltung.torch.capture.tracing import Reached, Tracer, first_line

# The model's Python must take the same path for this many lengths on either side of the example's.
_PROBED_LENGTHS, _PROBING_TRACES = 512, 3


def stream(model: nn.Module, example: Tensor, axis: int = 2, *, algorithm: str = "auto") -> NetworkStream:
    """`push` and `flush` for a model of one input and one result, with a copy of its present weights.

    `example` is an input that it takes. Chunks differ from it only in their length along `axis`.
    """
    one_of(algorithm, "algorithm", ("auto", "exact"))
    if not (isinstance(model, nn.Module) and isinstance(example, Tensor)):
        raise DTypeError(
            f"stream takes a module and a tensor, not a {type(model).__name__} and a {type(example).__name__}"
        )
    if not (example.is_cpu and example.dtype in CARRIED_TYPES):
        raise UnsupportedError(
            f"a stream takes float32, float16 or bfloat16 on the CPU, not {example.dtype} on {example.device}"
        )
    axis = shapes.axis(axis, example.ndim)
    if example.shape[axis] < 2:
        raise ShapeError(f"example has shape {tuple(example.shape)}, but needs two samples or more on axis {axis}")
    with torch.no_grad():
        network = Streamable(_Recorder(model).build_for(example.detach().contiguous(), axis), axis, algorithm)
    frame, dtype = network.steps(example.shape).frame, example.dtype

    def take(chunk: Any) -> Tensor:
        if not isinstance(chunk, Tensor) or chunk.dtype != dtype or not chunk.is_cpu or needs_gradient([chunk]):
            raise DTypeError(f"chunk must be a tensor of {dtype} on the CPU that needs no gradient")
        if chunk.ndim != len(frame) or with_size(tuple(chunk.shape), axis, 0) != frame:
            raise ShapeError(f"chunk has shape {tuple(chunk.shape)} but must differ from {frame} only on axis {axis}")
        return as_tensor(adopt(chunk.detach().float(), "chunk"))

    def give(outputs: ArrayLike) -> Tensor:
        return (outputs if isinstance(outputs, Tensor) else as_tensor(outputs)).to(dtype)

    return NetworkStream(network, take, give)


class _Recorder:
    def __init__(self, model: nn.Module) -> None:
        if (dynamo := internals.dynamo()) is None:
            raise UnsupportedError("this release of PyTorch lacks a name that capture needs")
        self._model, self._tracer, self._error = model, Tracer(dynamo, self._backend), dynamo.error
        self._run: tuple[fx.GraphModule, Sequence[Any], Sequence[Any]] | None = None

    def _backend(self, captured: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            if self._run:
                raise Reached(_program(captured))
            _check_all_ours(captured.graph)
            self._run = captured, inputs, captured(*inputs)
            return self._run[2]

        return run

    def build_for(self, example: Tensor, axis: int) -> Callable[..., Sequence[Value]]:
        try:
            results = self._tracer.trace(self._model, (example,), {})
        except self._error as error:
            raise UnsupportedError(f"the model cannot stream: Dynamo stops with: {first_line(error)}") from error
        if not self._run or not any(each is results[0] for each in self._run[2]):
            raise UnsupportedError("the model cannot stream: it must compute one tensor, and return that")
        captured, inputs, outputs = self._run
        if set(self._probe(example, axis)) - {_program(captured)}:
            raise UnsupportedError("the model cannot stream: its Python branches on the input's length")
        result = captured.graph.output_node().all_input_nodes[[each is results[0] for each in outputs].index(True)]
        given = dict(zip(captured.graph.find_nodes(op="placeholder"), inputs, strict=True))
        x = next((node for node, value in given.items() if value is example), None)
        constants = {
            node: as_numpy(v).copy() if isinstance(v, Tensor) else v for node, v in given.items() if node is not x
        }
        return partial(_build, [node for node in captured.graph.nodes if _is_work(node)], constants, x, result)

    def _probe(self, example: Tensor, axis: int) -> Iterator[str]:
        """The program for other lengths. One that the model refuses has none."""
        length, traces = example.shape[axis], 0
        longer = *range(length + 1, length + _PROBED_LENGTHS), 64 * length, 64 * length + 1
        for other in (*longer, *range(length - 1, max(length - _PROBED_LENGTHS, 1), -1)):
            arguments: Any = self._model, (example.new_empty(with_size(tuple(example.shape), axis, other)),), {}
            try:
                self._tracer.known(*arguments)
                if (traces := traces + 1) <= _PROBING_TRACES:
                    self._tracer.trace(*arguments)
            except Reached as reached:
                yield reached.args[0]
            except (self._error, RuntimeError):
                continue


def _program(captured: fx.GraphModule) -> str:
    return "\n".join(str(node.format_node()) for node in captured.graph.nodes if _is_work(node))


def _is_work(node: fx.Node) -> bool:
    """An assertion has no result, and neither has what only it needs."""
    return node.op.startswith("call") and (
        isinstance(internals.example(node), Tensor) or any(map(_is_work, node.users))
    )


def _check_all_ours(graph: fx.Graph) -> None:
    free = set() if mutation.changes_shapes(graph) else mutation.functionalise(graph, mutation.Aliases(graph))
    for node in graph.nodes:
        is_effect = name_of(node) == "setitem" or (mutation.writes(node) and node not in free)
        if is_effect or (_is_work(node) and not rule_takes(node)):
            raise UnsupportedError(f"{name_of(node)} cannot stream: it does not run in our graph")


def _build(
    nodes: Sequence[fx.Node],
    constants: dict[fx.Node, Any],
    input: fx.Node | None,
    result: fx.Node,
    graph: Graph,
    x: Value,
) -> list[Value]:
    """Dynamo also hands a graph the sizes of its input, each by itself."""
    sizes = dict(zip(map(str, internals.example(input).shape), x.shape, strict=True)) if input else {}
    values = {
        node: graph.constant(value) if isinstance(value, np.ndarray) else sizes.get(str(internals.example(node)), value)
        for node, value in constants.items()
    }
    return [describe(nodes, graph, values | ({input: x} if input else {}))[result]]
