"""The `forward` of an accelerated convolution module, with current weights or frozen ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from faltung.core.algorithm import PackedWeights
from faltung.core.spec import ConvSpec
from faltung.ops import dispatch
from faltung.torch import formats, functional, internals, modules, operands
from faltung.torch.layer import Declined, Layer
from faltung.torch.overrides import Settings, is_stock
from faltung.torch.snapshot import Snapshots
from faltung.torch.status import note_traced


def _are_constants(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing in PyTorch has to see how they are used."""
    if dispatch.needs_gradient(tensors) or operands.is_traced() or operands.is_autocasting():
        return False
    return not operands.is_intercepted(*tensors)


class _Frozen(NamedTuple):
    packed: PackedWeights
    computed: tuple[Tensor, Tensor | None] | None
    """Copies of the weight and the bias, unless the module has both as parameters."""


class Convolution(Layer, kind="torch.Convolution"):
    classes = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

    def __init__(self, module: Any, settings: Settings) -> None:
        super().__init__(module, settings)
        self._snapshots: Snapshots[_Frozen] = Snapshots(1)

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A `forward` that is not PyTorch's runs as it is, and we take the convolutions that it asks PyTorch for."""
        if torch.compiler.is_compiling():
            note_traced(self.status)
            return self.original(*args, **kwargs)
        if self._only_convolves():
            return super().__call__(*args, **kwargs)
        if internals.may_trace_symbolically():
            return self.original(*args, **kwargs)
        with _Reroute(self):
            return self.original(*args, **kwargs)

    def _only_convolves(self) -> bool:
        """Asked in every call, since adapters and tiling patch modules and classes at any time."""
        module = self.module
        if not is_stock(type(module).forward):
            return False
        return module.transposed or (is_stock(internals.inner_forward(module)) and modules.pads_as_stated(module))

    def compute(self, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        module = self.module
        spec = modules.module_spec(module, self.settings.algorithm, x, *args, **kwargs)
        if spec is None:
            raise Declined("only its forward knows how to reach output_size")
        result = self.frozen(x, module.transposed, spec)
        return self.current(x, module.weight, module.bias, module.transposed, spec) if result is None else result

    def current(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, spec: ConvSpec) -> Tensor:
        """Convolve with the weights as they are now."""
        x, weight, bias = operands.autocast(x, weight, bias)
        self.check(x, weight, bias)
        return self.invoke(formats.CONVOLUTIONS[transposed], (x, weight, bias, None), operands.with_precision(spec, x))

    def frozen(self, x: Tensor, transposed: bool, spec: ConvSpec) -> Tensor | None:
        """Convolve with weights that are packed once, or return None where those do not serve."""
        module = self.module
        sources = internals.weight_sources(module) if self.settings.freeze else None
        if sources is None or not _are_constants(sources):
            self._snapshots.clear()  # An optimiser's step may follow, and a fused one leaves the versions alone.
            return None
        if dispatch.needs_gradient((x,)):
            return None
        self.check(x, *sources)
        form = tuple([(source.shape, source.stride(), source.dtype) for source in sources])
        if (frozen := self._snapshots.get(sources, form, self._freeze)) is None:
            return None
        inputs = x, *(frozen.computed or (module.weight, module.bias)), None
        spec = operands.with_precision(spec, x)._replace(prepared=True)
        return self.invoke(formats.CONVOLUTIONS[transposed], inputs, spec, frozen.packed)

    @torch.no_grad()
    def _freeze(self) -> _Frozen:
        weight, bias = self.module.weight, self.module.bias
        is_stored = {"weight", "bias"} <= internals.own_parameters(self.module).keys()
        computed = None if is_stored else (weight.clone(), None if bias is None else bias.clone())
        return _Frozen(PackedWeights(weight.nbytes), computed)

    def rerouted(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, make_spec: Any) -> Tensor:
        spec = make_spec(algorithm=self.settings.algorithm)
        if weight.ndim != len(spec.stride) + 2:
            raise Declined("its weight does not have the rank of its convolution")
        own = internals.own_parameters(self.module)
        is_own = weight is own.get("weight") and bias is own.get("bias", False)
        result = self.frozen(x, transposed, spec) if is_own else None
        return self.current(x, weight, bias, transposed, spec) if result is None else result


class _Reroute(TorchFunctionMode):
    def __init__(self, layer: Convolution) -> None:
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func in functional.CALLS:
            result = self.layer.attempt(self.layer.rerouted, *functional.CALLS[func](*args, **kwargs))
        return func(*args, **kwargs) if result is None else result
