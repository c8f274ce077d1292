"""Captured nodes that are ours, as one graph and one native call."""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from faltung.core.cache import BoundedCache, cached_property
from faltung.core.errors import FaltungError
from faltung.graph import BY_VALUE, Graph, Network
from faltung.graph.shapes import inverse
from faltung.torch import functional, internals, operands
from faltung.torch.capture.operators import ARITHMETIC, LAYERS, name_of, rule_for
from faltung.torch.snapshot import Snapshots, borrowed
from faltung.torch.status import Outcome, Status, statuses

CARRIED_TYPES = torch.float32, torch.float16, torch.bfloat16
"""A graph holds tensors of these types, all as float32."""

# Dynamo gives one graph to all modules of a class that pass its guards.
_SETS_OF_WEIGHTS = 256
_SETS_OF_OPTIONS, _REFUSALS = 4, 64
_WORDS = {"pad": "padding", "batch_norm": "batch norm", "add": "residual", "iadd": "residual", "hardtanh": "relu6"}


def _status_of(node: fx.Node) -> Status | None:
    key = internals.module_id(node) if name_of(node) in LAYERS else None
    return None if key is None else statuses.setdefault(key, Status())


def copied(node: fx.Node, graph: fx.Graph, copies: Mapping[fx.Node, fx.Node], algorithm: str) -> fx.Node:
    """The node for PyTorch to run. A convolution on the CPU is ours even so."""
    copy = graph.node_copy(node, copies.__getitem__)
    if node.target in functional.CALLS:
        original, status = node.target, _status_of(node)

        def faltung_convolution(*args: Any, **kwargs: Any) -> Any:
            x, weight, bias, transposed, make_spec = functional.CALLS[original](*args, **kwargs)
            spec = make_spec(algorithm=algorithm)
            result = functional.convolve(transposed, x, weight, bias, spec, status) if x.is_cpu else None
            return original(*args, **kwargs) if result is None else result  # type: ignore[operator]

        copy.target = faltung_convolution
    elif left := _status_of(node):
        left.last = "its graph does not take it"
    return copy


def describe(nodes: Sequence[fx.Node], graph: Graph, values: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
    """Add the value of each node to those of their inputs."""
    for node in nodes:
        rule, graph.names = rule_for(node), (node.name,)
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        assert rule
        values[node] = rule(graph, *args, **kwargs)
    graph.names = ()
    return values


class Region:
    """Its inputs are the constants, then floats that it is planned for, and then all else."""

    def __init__(
        self, nodes: Sequence[fx.Node], results: Sequence[fx.Node], constants: Container[fx.Node], algorithm: str
    ) -> None:
        self._nodes, self._results, self._algorithm = nodes, results, algorithm
        own = set(nodes)
        entering = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in own)
        fixed = [each for each in entering if each in constants]
        options = [each for each in entering if _is_option(each, own)]
        self.inputs = list(dict.fromkeys([*fixed, *options, *entering]))
        self._ends = len(fixed), len(fixed) + len(options)
        self._orders = [_order(internals.example(node)) for node in results]
        self._layers = {node.name: status for node in nodes if (status := _status_of(node))}
        self._snapshots: Snapshots[BoundedCache[Any, Network]] = Snapshots(_SETS_OF_WEIGHTS)
        self._thawed: BoundedCache[Any, Network] = BoundedCache(_SETS_OF_OPTIONS)
        self._refusals: BoundedCache[Any, bool] = BoundedCache(_REFUSALS)

    def thaw(self) -> None:
        self._snapshots.clear()

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        if operands.is_traced() or (self._refusals and _sizes(inputs[self._ends[0] :]) in self._refusals):
            return self._in_pytorch(*inputs)
        try:
            if internals.is_profiling():
                with torch.profiler.record_function("faltung::graph"):
                    return self._run(inputs)
            return self._run(inputs)
        except FaltungError:
            self._refusals.remember(_sizes(inputs[self._ends[0] :]), True)
        return self._in_pytorch(*inputs)

    def _run(self, inputs: Sequence[Any]) -> list[Tensor]:
        first, last = self._ends
        constants, options = inputs[:first], tuple(inputs[first:last])
        networks = self._snapshots.get(constants, None, partial(BoundedCache, _SETS_OF_OPTIONS))
        arrays = inputs[last:] if networks is not None else [*constants, *inputs[last:]]
        networks, frozen = (self._thawed, False) if networks is None else (networks, bool(first))
        if (network := networks.get(options)) is None:
            fixed = dict(zip(self.inputs, map(borrowed, constants) if frozen else (), strict=False))
            network = networks.remember(
                options, self._network(fixed | dict(zip(self.inputs[first:last], options, strict=True)))
            )
        results = network.run(list(map(_as_input, arrays)))
        ask = partial(self._outcome, weakref.ref(network), frozen)
        for status in self._layers.values():
            status.last = ask
        return list(map(_as_result, results, self._orders, self._results))

    def _network(self, fixed: dict[fx.Node, Any]) -> Network:
        given = [node for node in self.inputs if node not in fixed]
        build = partial(_build, self._nodes, list(zip(self._results, self._orders, strict=True)), fixed, given)
        return Network(build, [_declared(internals.example(node)) for node in given], self._algorithm)

    @cached_property
    def _in_pytorch(self) -> Callable[..., Sequence[Tensor]]:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(self.inputs)}
        for node in self._nodes:
            copies[node] = copied(node, graph, copies, self._algorithm)
        graph.output([copies[node] for node in self._results])
        return fx.GraphModule({}, graph).forward

    def _outcome(self, reference: Callable[[], Network | None], frozen: bool, status: Status) -> Outcome | None:
        name = [name for name, each in self._layers.items() if each is status][-1]
        network = reference()
        step = next((step for step in (network.steps() if network else ()) if name in step.names), None)
        if step is None:
            return None
        others = (node for node in self._nodes if node.name in step.names and node.name != name)
        words = (_word(node) for node in others if isinstance(internals.example(node), Tensor))
        return Outcome(step.algorithm, frozen and step.operation.startswith("conv"), tuple(words))


def _word(node: fx.Node) -> str:
    name = name_of(node).rstrip("_")
    is_usual = {"add": len(node.all_input_nodes) == 2, "hardtanh": node.args[1:3] == (0, 6)}.get(name, True)
    return _WORDS.get(name, name) if is_usual else name


def _build(
    nodes: Sequence[fx.Node],
    results: Sequence[tuple[fx.Node, Sequence[int]]],
    fixed: Mapping[fx.Node, Any],
    given: Sequence[fx.Node],
    graph: Graph,
    *inputs: Any,
) -> list[Any]:
    values = {node: graph.constant(value) if isinstance(value, np.ndarray) else value for node, value in fixed.items()}
    values |= {node: x.item() if isinstance(x, np.ndarray) else x for node, x in zip(given, inputs, strict=True)}
    describe(nodes, graph, values)
    return [graph.permute(values[node], order) for node, order in results]


def _is_option(node: fx.Node, readers: Container[fx.Node]) -> bool:
    """A float that is only an operand of arithmetic is read in every call instead."""
    is_float = isinstance(internals.example(node), (float, torch.SymFloat))
    return is_float and any(user in readers and (name_of(user) not in ARITHMETIC or user.kwargs) for user in node.users)


def _declared(example: Any) -> Any:
    if isinstance(example, Tensor):
        # A symbolic size that a guard has fixed prints as its value.
        return tuple(int(text) if text.isdecimal() else None for text in map(str, example.shape))
    return () if isinstance(example, (float, torch.SymFloat)) else BY_VALUE


def _order(example: Tensor) -> tuple[int, ...]:
    """Its axes as PyTorch lays them out, outermost first."""
    sizes, strides = (list(map(internals.hint, each)) for each in (example.shape, example.stride()))
    return tuple(sorted(range(example.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def _sizes(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(getattr(each, "shape", each) for each in inputs)


def _as_input(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.dtype is torch.float32 else value.detach().float()
    return np.array(value, np.float32 if isinstance(value, float) else np.int64)


def _as_result(result: Tensor, order: Sequence[int], node: fx.Node) -> Tensor:
    result = result if list(order) == sorted(order) else result.permute(inverse(order))
    dtype = internals.example(node).dtype
    return result if dtype is torch.float32 else result.to(dtype)
