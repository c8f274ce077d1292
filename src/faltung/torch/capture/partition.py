"""Cutting a captured graph into regions that are ours, and the rest, all in the program's order."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from faltung.core.errors import FaltungError
from faltung.graph import Graph
from faltung.graph.constants import Constants
from faltung.graph.ir import Value
from faltung.torch import functional, internals
from faltung.torch.capture import mutation
from faltung.torch.capture.operators import LAYERS, name_of, rule_for
from faltung.torch.capture.region import CARRIED_TYPES, Region, copied

_NUMBERS = int, float, torch.SymInt, torch.SymFloat


def backend(captured: fx.GraphModule, examples: Sequence[Any], options: dict[str, str] | None = None) -> Any:
    """For `torch.compile(model, backend="faltung")`. The one option is "algorithm"."""
    return rewrite(captured, examples, True, (options or {}).get("algorithm", "auto"))[0].forward


def rewrite(
    captured: fx.GraphModule, examples: Sequence[Any], freeze: bool, algorithm: str
) -> tuple[fx.GraphModule, list[Region]]:
    """With `freeze`, parameters and the buffers that serve as weights are constants."""
    constants = constants_of(captured.graph, examples) if freeze else set()
    cutter = _Cutter(captured.graph, constants, algorithm)
    return fx.GraphModule(captured, cutter.graph), cutter.regions


def constants_of(graph: fx.Graph, examples: Sequence[Any]) -> set[fx.Node]:
    """Any other buffer may be state that changes from call to call."""
    weights: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_layer = node.target in functional.CALLS or name_of(node) in ("batch_norm", "linear")
        weights.update(node.all_input_nodes[0 if node in weights else 1 :] if is_layer or node in weights else ())
    statistics = {
        each
        for node in graph.nodes
        if name_of(node) == "batch_norm" and not rule_takes(node)
        for each in node.all_input_nodes[1:]
    }
    return {
        node
        for node, value in zip(graph.find_nodes(op="placeholder"), examples, strict=True)
        if (type(value) is nn.Parameter or (type(value) is Tensor and node in weights and internals.is_buffer(node)))
        and node not in statistics
        and not any(user.all_input_nodes[0] is node and _may_write(user) for user in node.users)
        and value.numel()
    }


def _may_write(node: fx.Node) -> bool:
    return node.target is operator.setitem or mutation.writes(node)


def _is_carried(value: Any) -> bool:
    if isinstance(value, Tensor):
        plain = internals.is_fake(value) and value.layout is torch.strided and value.device.type == "cpu"
        return plain and value.dtype in CARRIED_TYPES and all(map(_is_carried, (*value.shape, *value.stride())))
    if isinstance(value, (tuple, list)):
        return all(map(_is_carried, value))
    return isinstance(value, _NUMBERS) and internals.hint(value) is not None


def _stand_in(value: Any) -> Any:
    """A node or a number with the sizes of the call that was traced."""
    if isinstance(value, Tensor):
        return Graph(Constants()).argument(0, tuple(map(internals.hint, value.shape)))
    return tuple(map(_stand_in, value)) if isinstance(value, (tuple, list)) else internals.hint(value)


def _sizes(value: Any) -> Any:
    return (
        value.shape
        if isinstance(value, Value)
        else tuple(map(_sizes, value))
        if isinstance(value, (tuple, list))
        else value
    )


def rule_takes(node: fx.Node) -> bool:
    """Whether its rule knows its arguments, and gives the shape that PyTorch does."""
    rule, result = rule_for(node), internals.example(node)
    given = [internals.example(each) for each in node.all_input_nodes]
    if rule is None or not _is_carried([result, *given]) or isinstance(result, (float, torch.SymFloat)):
        return False
    first = next((each for each in given if isinstance(each, Tensor)), None)
    if isinstance(result, Tensor) and (result.grad_fn or (first is not None and first.dtype != result.dtype)):
        return False
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: _stand_in(internals.example(each)))
    with suppress(FaltungError, TypeError):
        return _sizes(rule(Graph(Constants()), *args, **kwargs)) == _sizes(_stand_in(result))
    return False


class _Cutter:
    """Views and arithmetic on sizes are repeated outside a region, so that its results share no memory."""

    def __init__(self, captured: fx.Graph, constants: set[fx.Node], algorithm: str) -> None:
        self.graph, self.regions = fx.Graph(), list[Region]()
        self._constants, self._algorithm = constants, algorithm
        self._outside: dict[fx.Node, fx.Node] = {}
        self._open: dict[fx.Node, None] = {}
        self._aliases, is_opaque = mutation.Aliases(captured), mutation.changes_shapes(captured)
        self._free = set() if is_opaque else mutation.functionalise(captured, self._aliases)
        for node in captured.nodes:
            if not is_opaque and self._joins(node):
                self._open[node] = None
                continue
            if not self._goes_ahead(node):
                self._close()
            self._emit(node)

    def _joins(self, node: fx.Node) -> bool:
        entering = (internals.example(each) for each in node.all_input_nodes if each not in self._open)
        if not rule_takes(node) or any(isinstance(each, (tuple, list)) for each in entering):
            return False
        return node in self._free or not mutation.writes(node)

    def _goes_ahead(self, node: fx.Node) -> bool:
        """Whether it surely writes nothing, and needs nothing from the open region."""
        only_reads = name_of(node) in ("item", "size", "getitem") or isinstance(internals.example(node), _NUMBERS)
        return only_reads and not any(each in self._open for each in node.all_input_nodes)

    def _emit(self, node: fx.Node) -> None:
        self._outside[node] = copied(node, self.graph, self._outside, self._algorithm)

    def _is_repeated(self, node: fx.Node) -> bool:
        return not self._aliases.memory(node) or (node not in self._free and self._aliases.is_view(node))

    def _close(self) -> None:
        nodes, self._open = self._open, {}
        needed: set[fx.Node] = set()
        for node in reversed(nodes):
            if any(user not in nodes or (user in needed and self._is_repeated(user)) for user in node.users):
                needed.add(node)
        results = [node for node in nodes if node in needed and not self._is_repeated(node)]
        # PyTorch does as well on a few element-wise steps by themselves, and compiles nothing for them.
        if not results or not any(name_of(node) in LAYERS for node in nodes):
            for node in nodes:
                self._emit(node)
            return
        region = Region(list(nodes), results, self._constants, self._algorithm)
        self.regions.append(region)
        call = self.graph.call_function(_named(region), tuple(self._outside[each] for each in region.inputs))
        for number, node in enumerate(results):
            self._outside[node] = self.graph.call_function(operator.getitem, (call, number))
        for node in nodes:
            if node in needed and node not in results:
                self._emit(node)


def _named(region: Region) -> Callable[..., Any]:
    """`fx` calls only what has a name."""

    def faltung_region(*inputs: Any) -> Any:
        return region(inputs)

    return faltung_region
