"""What all accelerated layers share: try our kernels, note what happened, and fall back on PyTorch's."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from faltung.core.algorithm import PackedWeights
from faltung.core.errors import FaltungError
from faltung.ops import dispatch
from faltung.ops.calls import Operation
from faltung.torch import internals, operands
from faltung.torch.overrides import Override, OverrideSettings, is_stock
from faltung.torch.status import Status, note_traced, tracing


class LayerDeclined(Exception):
    """Our kernels leave a layer's call to PyTorch, for the reason given."""


class LayerOverride(Override):
    __slots__ = ("status",)
    classes: ClassVar[tuple[type[nn.Module], ...]]

    def __init__(self, module: Any, settings: OverrideSettings) -> None:
        super().__init__(module, settings)
        self.status = Status()

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        """Why our kernels can take no call of this module, or None."""
        return None if is_stock(type(module).forward) else "its class has a forward of its own"

    def compute(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Return what the module's `forward` would, or raise `LayerDeclined`."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            note_traced(self.status)
            return self.original(*args, **kwargs)
        if tracing.observer is None:
            return self.run(*args, **kwargs)
        outer, tracing.layer = tracing.layer, self.status
        self.status.last = "its latest call was recorded for a trace"
        try:
            return self.original(*args, **kwargs)
        finally:
            tracing.layer = outer

    def run(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the layer by itself: on our kernels, or else on PyTorch's."""
        result = self.attempt(self.compute, input, *args, **kwargs)
        return self.original(input, *args, **kwargs) if result is None else result

    def attempt(self, compute: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if type(x) not in operands.PLAIN_TYPES:
                raise LayerDeclined(f"its input is a {type(x).__name__}")
            if internals.is_watched(x):
                raise LayerDeclined("a function mode must see its calls")
            return compute(x, *args, **kwargs)
        except (LayerDeclined, FaltungError) as reason:
            self.status.last = str(reason)
            return None

    def check(self, x: Tensor, *others: Tensor | None) -> None:
        if operands.is_intercepted(x, *others):
            raise LayerDeclined("a tensor subclass, a tracer or a dispatch mode must see its operators")
        if reason := operands.why_unsupported(x, *others):
            raise LayerDeclined(reason)
        if not (x.is_cpu or self.settings.cuda):
            raise LayerDeclined("on a GPU, PyTorch's kernels stay unless accelerate gets cuda=True")

    def invoke(
        self, operation: Operation, inputs: tuple[Any, ...], spec: Any, packed: PackedWeights | None = None
    ) -> Any:
        result = dispatch.invoke(operation, inputs, None, spec, None, packed)
        self.status.note(operation, inputs, spec)
        return result
