"""A network with its gradients: a forward and a backward `Network`, each for any size."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.cache import BoundedCache
from faltung.core.errors import ShapeError
from faltung.graph import shapes
from faltung.graph.autodiff import differentiate
from faltung.graph.build import Graph
from faltung.graph.ir import Order, Value
from faltung.graph.network import Declared, Network
from faltung.graph.passes.training import after_differentiation, before_differentiation
from faltung.graph.saving import SavedValues

_PATTERNS_OF_GRADIENTS = 8


class ForwardRun(NamedTuple):
    results: list[ArrayLike]
    saved: ArrayLike
    """What the backward pass takes over from this run."""
    read: list[int]
    """The positions of the inputs whose elements the backward pass reads. They must not change until then."""

    @staticmethod
    def of(outputs: Sequence[ArrayLike]) -> "ForwardRun":
        """Take apart what `TrainingNetwork.forward` returns."""
        *results, saved, read = outputs
        return ForwardRun(results, saved, np.asarray(read).tolist())


class _Description(NamedTuple):
    """`build` is as for a `Network`. `sources` and `sinks` are as for a `TrainingNetwork`."""

    build: Callable[..., Sequence[Any]]
    sources: dict[int, Order]
    sinks: Sequence[int]

    def _described(self, graph: Graph, inputs: Sequence[Any]) -> tuple[list[Any], SavedValues]:
        described = self.build(graph, *inputs)
        values = before_differentiation(graph, [each for each in described if isinstance(each, Value)])
        replacements = iter(values)
        results = [next(replacements) if isinstance(each, Value) else each for each in described]
        seeds = [(results[sink], graph.argument(len(inputs), results[sink].shape)) for sink in self.sinks]
        return results, SavedValues(graph, values, differentiate(graph, seeds, [inputs[n] for n in self.sources]))

    def forward(self, graph: Graph, *inputs: Any) -> list[Any]:
        results, saved = self._described(graph, inputs)
        read = [position for position, each in enumerate(inputs) if isinstance(each, Value) and each in saved.arguments]
        graph.names = ("saving for the backward pass",)
        return [*results, saved.packed(), np.array(read, np.int64)]

    def backward(self, sinks: Sequence[int], graph: Graph, *arguments: Any) -> list[Any]:
        """The gradients of the last sources come first, so that each layer's is taken while its tensors are cached."""
        *inputs, packed = arguments[: -len(sinks)]
        results, saved = self._described(graph, inputs)
        seeds = []
        for sink, given in zip(sinks, arguments[-len(sinks) :], strict=True):
            result = results[sink]
            if not shapes.same(given.shape, result.shape):
                raise ShapeError(f"result {sink} has shape {result.shape}, but its gradient has shape {given.shape}")
            seeds.append((result, graph.argument(given.op.position, result.shape, given.dtype, given.op.order)))
        backward = differentiate(graph, seeds, [inputs[position] for position in self.sources])
        saved.redirect(backward, packed)
        pairs = list(zip(backward.gradients, self.sources.values(), strict=True))[::-1]
        found = after_differentiation(graph, [graph.permute(gradient, order) for gradient, order in pairs if gradient])
        return [*found, np.array([gradient is not None for gradient, _ in pairs], np.int64)]


class TrainingNetwork:
    """Runs what `build` describes, and finds the gradients of some inputs from those of some results.

    `sinks` are the positions of those results. `sources` has the positions of those inputs, best in the order of their
    first use, each with the order of axes in which its gradient is returned.
    """

    def __init__(
        self,
        build: Callable[..., Sequence[Any]],
        declared: Sequence[Declared],
        sources: dict[int, Order],
        sinks: Sequence[int],
        algorithm: str = "auto",
    ) -> None:
        self._description, self._algorithm = _Description(build, sources, sinks), algorithm
        self.forward = Network(self._description.forward, declared, algorithm, recycled=[-2])
        """`ForwardRun.of` takes its results apart."""
        self._backward: BoundedCache[tuple[int, ...], Network] = BoundedCache(_PATTERNS_OF_GRADIENTS)

    def backward_call(
        self, inputs: Sequence[ArrayLike], saved: ArrayLike, gradients: Sequence[ArrayLike | None]
    ) -> tuple[Network, list[ArrayLike]]:
        """The backward network for these gradients of the sinks, of which some may be None, and what it runs on."""
        pairs = zip(self._description.sinks, gradients, strict=True)
        given = {sink: gradient for sink, gradient in pairs if gradient is not None}
        if (network := self._backward.get(sinks := tuple(given))) is None:
            build, declared = partial(self._description.backward, sinks), [*self.forward.declared, None]
            network = Network(build, declared + [None] * len(sinks), self._algorithm)
            network = self._backward.remember(sinks, network)
        return network, [*inputs, saved, *given.values()]

    def backward(
        self, inputs: Sequence[ArrayLike], saved: ArrayLike, gradients: Sequence[ArrayLike | None]
    ) -> list[ArrayLike | None]:
        """The gradient of each source, or None if no result that has a gradient depends on it."""
        network, arrays = self.backward_call(inputs, saved, gradients)
        *found, exist = network.run(arrays)
        return [found.pop() if exists else None for exists in np.asarray(exist)[::-1]]
