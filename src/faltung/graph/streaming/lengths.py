"""A network at any length of its input, from as few descriptions as its guards allow."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from faltung.core.errors import ShapeError
from faltung.core.symbolic import Index, ShapeEnv, SymInt, hint
from faltung.core.tensor import with_size
from faltung.graph.build import Graph
from faltung.graph.constants import Constants
from faltung.graph.ir import Node, Value, in_order
from faltung.graph.passes import PASSES, allowed, optimise

# A length that the network takes is looked for among so many, with so many descriptions.
_CANDIDATES, _ATTEMPTS = 1 << 16, 24


class _GuardedResult(NamedTuple):
    """The network for all lengths that pass the guards: its result, or the error that it raises."""

    shape_env: ShapeEnv
    result: Value | ShapeError


class AnyLength:
    """Describes a network with a symbolic length on `axis` of its one input."""

    def __init__(self, build: Callable[..., Sequence[Any]], shape: Sequence[int], axis: int, algorithm: str) -> None:
        self._build, self._shape, self._axis, self._passes = build, shape, axis, allowed(PASSES, algorithm)
        self._constants = Constants()
        self._descriptions: list[_GuardedResult] = []

    def result_at(self, length: int) -> Value:
        """The result after the passes, with ints for all sizes. Raises the network's error if it refuses the length."""
        (_, result), number = self._description_of(length)
        if isinstance(result, ShapeError):
            raise ShapeError(f"the network takes no whole input of {length} samples. For one like it: {result}")
        return _with_numbers(result, number)

    def taken_from(self, length: int) -> int:
        """A length that the network takes, which is a little more than `length`; or else `length` itself."""
        candidates, best = np.arange(length, length + _CANDIDATES), length
        for _ in range(_ATTEMPTS):
            (shape_env, result), _ = self._description_of(best)
            if isinstance(result, Value):
                return best
            # Of the lengths that this description does not stand for, take the one that is most like it.
            passed, guards = shape_env.guards_passed(candidates)
            candidates, passed = candidates[passed < guards], passed[passed < guards]
            if not len(candidates):
                break
            best = int(candidates[passed.argmax()])
        return length

    def undescribed(self, lengths: np.ndarray) -> np.ndarray:
        """The lengths that no description so far stands for."""
        for shape_env, _ in self._descriptions:
            passed, guards = shape_env.guards_passed(lengths)
            lengths = lengths[passed < guards]
        return lengths

    def _description_of(self, length: int) -> tuple[_GuardedResult, Callable[[Index], int]]:
        """The description that stands for a length, and what each of its sizes is at that length."""
        for description in self._descriptions:
            if number := description.shape_env.replayed([length]):
                return description, number
        shape_env, graph = ShapeEnv([length]), Graph(self._constants)
        result: Value | ShapeError
        try:
            (given,) = self._build(graph, graph.argument(0, with_size(self._shape, self._axis, shape_env.inputs[0])))
            (result,) = optimise(graph, [graph.constant(given)], self._passes, keep_padding=True)
        except ShapeError as error:
            result = error.with_traceback(None)
        self._descriptions.append(_GuardedResult(shape_env, result))
        return self._descriptions[-1], hint


def _with_numbers(result: Value, number: Callable[[Index], int]) -> Value:
    """A copy of a graph with an int for each `SymInt`."""

    def copied(thing: Any) -> Any:
        if isinstance(thing, tuple):
            return tuple.__new__(type(thing), map(copied, thing))
        if is_dataclass(thing) and not isinstance(thing, type):
            return replace(thing, **{field.name: copied(getattr(thing, field.name)) for field in fields(thing)})
        return number(thing) if type(thing) is SymInt else thing

    copies: dict[Value, Value] = {}
    for node in in_order([result]):
        copy = Node(copied(node.op), [copies[each] for each in node.inputs], node.names)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return copies[result]
