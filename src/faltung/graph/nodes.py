"""The kinds of node. Each stands for one array, and its sizes are ints or `SymInt`s."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from faltung.core.chain import Chain
from faltung.core.coordinates import Coordinates
from faltung.core.dtypes import FLOAT32, DType
from faltung.core.geometry import Axis
from faltung.core.symbolic import Index
from faltung.core.windows import WindowPass
from faltung.graph.constants import Known

Shape: TypeAlias = tuple[Index, ...]
PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
ReduceKind: TypeAlias = Literal["sum", "mean", "max", "min", "moments"]


@dataclass(eq=False, repr=False)
class Node:
    inputs: tuple[Node, ...]
    shape: Shape
    names: tuple[str, ...] = field(default=(), kw_only=True)
    """Of the front's operators that it does the work of. They appear only in reports."""
    dtype: DType = field(default=FLOAT32, kw_only=True)
    """Bytes and int32 hold whole numbers. A map computes in float32 whatever it reads and writes."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.shape}"


@dataclass(eq=False, repr=False)
class Input(Node):
    position: int
    order: tuple[int, ...]
    """Its axes as they lie in the caller's memory, outermost first."""


@dataclass(eq=False, repr=False)
class Constant(Node):
    value: Known


@dataclass(eq=False, repr=False)
class Convolution(Node):
    """Its inputs are x, weight, bias, the prologue's operands and the epilogue's, with PyTorch's order of axes."""

    axes: tuple[Axis, ...]
    groups: int
    transposed: bool
    padding_mode: str = "zeros"
    prologue: Chain = field(default_factory=Chain)
    """What becomes of x before it is padded. Its operands vary only with batch and channel."""
    epilogue: Chain = field(default_factory=Chain)
    sum_bits: int | None = None
    """As in a `ConvProblem`. Without an epilogue, a quantised layer gives its sums."""


@dataclass(eq=False, repr=False)
class Window(Node):
    """A pool or a resizing, with the fields of a `WindowProblem`."""

    kind: WindowPass
    axes: tuple[Axis, ...]
    count_include_pad: bool = True
    adaptive: bool = False
    coordinates: tuple[Coordinates, ...] = ()


@dataclass(eq=False, repr=False)
class Map(Node):
    """Like all operands of chains, its inputs have its rank and are broadcast to its shape."""

    chain: Chain


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """Its `axes` stay, with a length of 1. "moments" has a new first axis, for the mean and the variance."""

    kind: ReduceKind
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class GroupNorm(Node):
    """Its inputs are x, weight and bias. It runs as reductions and maps."""

    groups: int
    epsilon: float


@dataclass(eq=False, repr=False)
class Pad(Node):
    """No amount is negative. Unless a convolution absorbs it, it runs as concatenations."""

    amounts: tuple[tuple[Index, Index], ...]
    mode: PadMode
    value: float


@dataclass(eq=False, repr=False)
class Concat(Node):
    axis: int


class View(Node):
    """Shows elements of its one input, and needs no memory of its own where strides can describe that."""


@dataclass(eq=False, repr=False)
class Permute(View):
    order: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Slice(View):
    axis: int
    start: Index
    step: int


class Reshape(View):
    pass


class Expand(View):
    """Repeats axes of length 1."""


def in_order(results: Iterable[Node], known: Container[Node] = ()) -> Iterator[Node]:
    """All that `results` need beyond `known`, each after its inputs.

    A node's first input comes after its others, so that its memory is still in the cache.
    """
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(results))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((each, False) for each in node.inputs)
