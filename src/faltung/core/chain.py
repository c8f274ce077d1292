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
    """An activation, or another of `faltung.core.functions.FUNCTIONS`."""
    arguments: tuple[Ref | float | Table, ...]
    dtype: DType | None = None
    """The type in which it computes, if that is not its chain's working type. A 16-bit float computes in float32, and
    rounds its result. For "quantize" and "lookup" it is instead the type of the byte that they give."""

    def compute_type(self, working_type: DType) -> DType:
        """Return the type to which its arguments are cast."""
        return working_type if self.dtype is None or self.function in ("quantize", "lookup") else self.dtype


@dataclass(frozen=True)
class Chain:
    """A straight-line program on elements. Its result is its last value."""

    inputs: int = 1
    steps: tuple[Step, ...] = ()

    @property
    def result(self) -> Ref:
        return Ref(self.inputs + len(self.steps) - 1 if self.steps else 0)

    @property
    def is_quantized(self) -> bool:
        return any(step.function in ("quantize", "dequantize", "lookup") for step in self.steps)

    def then(self, function: str, *others: Ref | float) -> "Chain":
        """Return the chain with one more step, whose first argument is the result so far."""
        return Chain(self.inputs, (*self.steps, Step(function, (self.result, *others))))


class Fused(NamedTuple):
    """A chain that runs inside a convolution. Its first input is the convolution's own value."""

    chain: Chain = Chain()
    operands: tuple[TensorDesc, ...] = ()
    """The chain's other inputs, in that value's shape: one that is broadcast has strides of 0."""
