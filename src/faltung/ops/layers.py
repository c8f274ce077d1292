"""Layers with constant weights, which are packed once."""

from typing import Any, ClassVar

from faltung.core import arrays
from faltung.core.algorithm import Explanation, PackedWeights
from faltung.core.arrays import ArrayLike
from faltung.ops import conv, dispatch
from faltung.ops.arguments import frozen
from faltung.ops.calls import Operation
from faltung.ops.conv_request import check_layer
from faltung.ops.stored import Stored
from faltung.ops.streaming import Stream


class _Layer(Stored):
    _operation: ClassVar[Operation]

    def __init__(self, weight: ArrayLike, bias: ArrayLike = None, **options: Any) -> None:
        transposed = self._operation is conv.CONV_TRANSPOSE
        self._weight = arrays.copy_of(arrays.adopt(weight, "weight"))
        self._bias = None if bias is None else arrays.copy_of(arrays.adopt(bias, "bias"))
        self._given = {name: frozen(value) for name, value in options.items()}
        self._spec = conv.layer_spec(transposed, self._given)._replace(prepared=True)
        self._packed = PackedWeights(self._weight.nbytes)
        bias_operand = None if self._bias is None else arrays.describe(self._bias, "bias")
        check_layer(transposed, arrays.describe(self._weight, "weight"), bias_operand, self._spec)

    def __call__(self, x: ArrayLike, *, residual: ArrayLike = None, out: ArrayLike = None) -> ArrayLike:
        inputs = x, self._weight, self._bias, residual
        return dispatch.invoke(self._operation, inputs, out, self._spec, None, self._packed)

    def explain(self, x: ArrayLike) -> Explanation:
        """Say which algorithm takes `x`, at what cost in memory, and why the others do not."""
        return dispatch.prepare(self._operation, (x, self._weight, self._bias, None), self._spec).explanation

    def stream(self) -> Stream:
        """Start an input that arrives in chunks along the first spatial axis. Streams are independent of each other."""
        return Stream(self._operation is conv.CONV_TRANSPOSE, self._weight, self._bias, self._given, self._packed)

    def __getstate__(self) -> dict[str, Any]:
        return {"weight": self._weight, "bias": self._bias, "options": self._given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Layer.__init__(self, state["weight"], state["bias"], **state["options"])

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._given.items())
        return f"{type(self).__name__}(weight of shape {tuple(self._weight.shape)}{options})"


class Conv(_Layer, kind="Conv"):
    """`conv` with a snapshot of `weight` and `bias`. It takes any batch size and length, from any thread.

    It takes `conv`'s options, and is called as `layer(x, residual=None, out=None)`. It pickles as its weights and
    options.

    >>> Conv([[[1, 1]]], stride=2)([[1, 2, 3, 4]])
    array([[3, 7]])
    """

    _operation = conv.CONV


class ConvTranspose(_Layer, kind="ConvTranspose"):
    """`conv_transpose` with a snapshot of `weight` and `bias`."""

    _operation = conv.CONV_TRANSPOSE
