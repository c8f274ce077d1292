"""Element-wise work as data: a list of steps, each a function of earlier values and of constants."""

from dataclasses import dataclass
from typing import NamedTuple

from faltung.core.dtypes import DType
from faltung.core.tensor import TensorDesc

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardswish", "sigmoid", "tanh")


@dataclass(frozen=True)
class Ref:
    """A value of a chain. Its inputs are numbered first, and then the result of each step."""

    number: int


@dataclass(frozen=True)
class Table:
    """A byte for each byte, in the order of their bits."""

    entries: bytes


@dataclass(frozen=True)
class Step:
    function: str
    """An activation, or another of the functions in `faltung.cpu.micro.functions`."""
    arguments: tuple[Ref | float | Table, ...]
    dtype: DType | None = None
    """Of its result, for the functions that give a byte."""


@dataclass(frozen=True)
class Chain:
    """Its result is its last value."""

    inputs: int = 1
    steps: tuple[Step, ...] = ()

    @property
    def result(self) -> Ref:
        return Ref(self.inputs + len(self.steps) - 1 if self.steps else 0)

    @property
    def is_quantized(self) -> bool:
        return any(step.function in ("quantize", "dequantize", "lookup") for step in self.steps)

    def then(self, function: str, *others: Ref | float) -> "Chain":
        """One more step, whose first argument is the result so far."""
        return Chain(self.inputs, (*self.steps, Step(function, (self.result, *others))))


class Fused(NamedTuple):
    """A chain that runs inside a convolution. Its first input is the convolution's own value."""

    chain: Chain = Chain()
    operands: tuple[TensorDesc, ...] = ()
    """Its other inputs, in that value's shape: one that is broadcast has strides of 0."""
