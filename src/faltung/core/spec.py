"""The options of a call, validated, before they meet any array. An int stands for the same value on every axis."""

from typing import NamedTuple, TypeAlias

from faltung.core.chain import Chain
from faltung.core.dtypes import DType
from faltung.core.geometry import Padding

Steps: TypeAlias = int | tuple[int, ...]
Paddings: TypeAlias = int | str | tuple[Padding, ...]


class Activation(NamedTuple):
    name: str
    slope: float = 0.01

    def after(self, chain: Chain) -> Chain:
        return chain.then(self.name, self.slope) if self.name == "leaky_relu" else chain.then(self.name)


class ConvSpec(NamedTuple):
    """The options of a convolution, transposed or not, and of its gradients."""

    stride: Steps = 1
    padding: Paddings = 0
    output_padding: Steps = 0
    dilation: Steps = 1
    groups: int = 1
    padding_mode: str = "zeros"
    activation: Activation | None = None
    layout: str | None = None
    weight_layout: str | None = None
    dtype: DType | None = None
    algorithm: str = "auto"
    tf32: bool = False
    # No public function takes the rest.
    prepared: bool = False
    """Whether the weights are constants."""
    fill: float = 0
    """What the mode "zeros" pads with."""
    per_element: bool = False
    """Whether the result needs `Accuracy.COMPONENTWISE`."""
    any_padding: bool = False
    """Whether a padding mode may repeat the samples more often than PyTorch allows."""
    bfloat16: bool = False
    """Whether a CPU may use its instructions for bfloat16, which take subnormal numbers for zero."""


class QuantizedSpec(NamedTuple):
    conv: ConvSpec
    epilogue: Chain
    """The requantisation, from a sum and its channel's multiplier to a byte."""
    sum_bits: int


class WindowSpec(NamedTuple):
    """The options of pooling, resampling and patches, and of their gradients."""

    kernel: Steps = 1
    stride: Steps = 1
    padding: Paddings = 0
    dilation: Steps = 1
    ceil_mode: bool = False
    count_include_pad: bool = True
    return_indices: bool = False
    scale: float | tuple[float, ...] | None = None
    layout: str | None = None
    align_corners: bool = False
