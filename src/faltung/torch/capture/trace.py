"""A trace: the calls on tensors and sizes that one run of some Python made, in order."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.torch.operands import PLAIN_TYPES
from faltung.torch.status import Status


class Untraceable(Exception):
    """No trace can stand in for the Python, for the reason given."""

    @classmethod
    def of(cls, error: Exception) -> "Untraceable":
        """A new one, which holds no frames alive."""
        return cls(str(error) if isinstance(error, (cls, Mismatch)) else f"tracing fails with {error!r}")


class Mismatch(Exception):
    """The Python would take another path in this call than the one that was traced."""


class TensorExample(NamedTuple):
    """A tensor as it was in the call that was traced."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    identity: int
    """Equal for variables that were one Python object, as the operand and the result of `relu_` are."""
    memory: int
    """Equal for variables that shared their storage."""
    requires_grad: bool = False
    """Whether autograd followed it, which takes gradients to be switched on."""

    @classmethod
    def of(cls, tensor: Tensor, identity: int, memory: int) -> "TensorExample":
        if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            raise Untraceable(f"it uses a {type(tensor).__name__} that is not a plain, dense tensor")
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_cpu, identity, memory)


@dataclass(eq=False, slots=True)
class TraceVariable:
    """A tensor or a number that a call makes, or that the trace is given. A write in place makes a new variable."""

    index: int
    example: Any
    """A `TensorExample`, or the number."""

    @property
    def is_tensor(self) -> bool:
        return type(self.example) is TensorExample

    @property
    def requires_grad(self) -> bool:
        return self.is_tensor and bool(self.example.requires_grad)


@dataclass(eq=False, slots=True)
class TracedCall:
    """`result = function(*args, **kwargs)`, with variables in the place of tensors and of numbers that may change."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    writes: tuple[TraceVariable, ...] = ()
    """The operands that the call changes in place."""
    has_effect: bool = False
    """Whether the call does more than write to operands: it draws random numbers, or is a hook or foreign."""
    layer: Status | None = None
    """The status of the accelerated layer that made the call."""
    may_be_caught: bool = False
    """Whether the Python may go on if the call raises an exception."""
    reads: list[TraceVariable] = field(init=False)
    makes: list[TraceVariable] = field(init=False)

    def __post_init__(self) -> None:
        self.reads, self.makes = variables_in((self.args, self.kwargs)), variables_in(self.result)

    def run(self, values: Any) -> None:
        """Make the call in PyTorch. An assignment to elements gives the tensor that it has changed."""
        self.apply(_assigned if self.name == "setitem" else self.function, values)

    def apply(self, function: Callable[..., Any], values: Any, *first: Any) -> None:
        """Call `function` on what `values` holds at each operand's index, and put the results there too."""
        result = function(*first, *substitute(self.args, values), **substitute(self.kwargs, values))
        if self.result is None:
            return
        if type(self.result) is TraceVariable:
            values[self.result.index] = result
            return
        expected, found = list(leaves(self.result)), list(leaves(result))
        if len(expected) != len(found):
            raise Mismatch(f"{self.name} gives {len(found)} results, not {len(expected)}")
        if self.name == "tolist" and map_leaves(bool, self.result) != map_leaves(lambda _: True, result):
            raise Mismatch("tolist gives lists of other lengths")
        for variable, value in zip(expected, found, strict=True):
            if type(variable) is TraceVariable:
                values[variable.index] = value


def _assigned(tensor: Tensor, index: Any, value: Any) -> Tensor:
    tensor[index] = value
    return tensor


class StoredTensor(NamedTuple):
    """`mapping[key] = variable`, as when `forward` keeps a tensor in an attribute that already held one."""

    mapping: dict[Any, Any]
    key: Any
    variable: TraceVariable
    previous: TraceVariable | None
    """The tensor that it replaces, if the trace reads that."""


@dataclass
class Trace:
    arguments: list[TraceVariable]
    """One for each tensor and each number among the arguments."""
    state: list[TraceVariable]
    """The tensors that the Python found by itself: parameters, buffers and others."""
    calls: list[TracedCall]
    result: Any
    stores: list[StoredTensor]
    variable_count: int
    is_pinned: bool
    """Whether the trace holds only for the sizes, strides and numbers of the arguments that were traced."""
    sized_by_values: set[TraceVariable]
    """The tensors whose shapes may depend on the values in others, as under a mask."""

    @property
    def needs_gradient(self) -> bool:
        return any(each.requires_grad for each in (*self.arguments, *self.state))

    @property
    def outputs(self) -> list[TraceVariable]:
        return [*variables_in(self.result), *(store.variable for store in self.stores)]


class Instance(NamedTuple):
    """An object that `forward` makes and returns, such as a dataclass or a named tuple, as its class and its parts."""

    kind: type
    base: type
    """The built-in class that holds its items."""
    items: Any
    attributes: dict[str, Any]

    def build(self, values: Any) -> Any:
        items = substitute(self.items, values)
        base: Any = self.base
        if base not in (object, tuple, list, dict, OrderedDict):  # Such as `torch.Size`
            return self.kind(items)
        made = base.__new__(self.kind, items) if base is tuple else base.__new__(self.kind)
        if base is list:
            base.extend(made, items)
        elif base is dict or base is OrderedDict:
            for key, value in items.items():
                base.__setitem__(made, key, value)
        if self.attributes:
            vars(made).update(substitute(self.attributes, values))
        return made


def expect(found: Any, expected: Any) -> None:
    """The guard of a trace, where its Python has branched on a number or has used it as a plain one."""
    if not (found == expected or (found != found and expected != expected)):
        raise Mismatch(f"its Python branches on a number that is {found}, and was {expected}")


def leaves(structure: Any) -> Iterator[Any]:
    """All that is nested in tuples, lists, dictionaries and slices."""
    kind = type(structure)
    if kind is slice:
        structure = structure.start, structure.stop, structure.step
    elif kind is dict:
        structure = structure.values()
    elif kind is Instance:
        structure = structure.items, structure.attributes
    elif not issubclass(kind, (tuple, list)):
        yield structure
        return
    for part in structure:
        yield from leaves(part)


def variables_in(structure: Any) -> list[TraceVariable]:
    return list(dict.fromkeys(leaf for leaf in leaves(structure) if type(leaf) is TraceVariable))


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    """The structure with `function` of each of its leaves. Subclasses of tuples and lists become plain ones."""
    kind = type(structure)
    if issubclass(kind, (tuple, list)):
        parts = [map_leaves(function, part) for part in structure]
        return parts if issubclass(kind, list) else tuple(parts)
    if kind is dict:
        return {key: map_leaves(function, part) for key, part in structure.items()}
    if kind is slice:
        return slice(*map_leaves(function, (structure.start, structure.stop, structure.step)))
    return function(structure)


def substitute(structure: Any, values: Any) -> Any:
    """The structure with each variable replaced by what `values` holds at its index."""
    kind = type(structure)
    if kind is TraceVariable:
        return values[structure.index]
    if kind is tuple or kind is list:
        return kind([substitute(part, values) for part in structure])
    if kind is dict:
        return {key: substitute(part, values) for key, part in structure.items()}
    if kind is slice:
        return slice(*substitute((structure.start, structure.stop, structure.step), values))
    if kind is Instance:
        return structure.build(values)
    return structure
