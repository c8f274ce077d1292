"""The `forward` of an accelerated convolution module, with current weights or frozen ones."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from faltung.core.algorithm import PackedWeights
from faltung.core.arrays import as_tensor
from faltung.core.spec import ConvSpec
from faltung.ops import dispatch
from faltung.torch import formats, functional, internals, modules, operands
from faltung.torch.layer import LayerDeclined, LayerOverride
from faltung.torch.overrides import OverrideSettings, is_stock
from faltung.torch.weights import WeightWatch, borrowed


def _are_constants(tensors: Sequence[Tensor]) -> bool:
    """Whether these tensors may be frozen, as nothing in PyTorch has to see how they are used."""
    if dispatch.needs_gradient(tensors) or operands.is_traced() or operands.is_autocasting():
        return False
    return not operands.is_intercepted(*tensors)


class _Frozen(NamedTuple):
    packed: PackedWeights
    weight: Tensor
    bias: Tensor | None
    form: list[Any]
    """The shape, the strides and the type of each tensor that the weight and the bias come from."""
    watch: WeightWatch


class ConvolutionLayer(LayerOverride, kind="torch.Convolution"):
    __slots__ = ("_frozen",)
    classes = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

    def __init__(self, module: Any, settings: OverrideSettings) -> None:
        super().__init__(module, settings)
        self._frozen: _Frozen | None = None

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        return None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Call the layer. A `forward` that is not PyTorch's runs as it is, with its convolutions on our kernels."""
        if self._only_convolves():
            return super().run(*args, **kwargs)
        if internals.may_trace_symbolically():
            return self.original(*args, **kwargs)
        with _Reroute(self):
            return self.original(*args, **kwargs)

    def _only_convolves(self) -> bool:
        """Whether the module does nothing but convolve. Adapters and tiling can change that between any two calls."""
        module = self.module
        if not is_stock(type(module).forward):
            return False
        return module.transposed or (is_stock(internals.inner_forward(module)) and modules.pads_as_stated(module))

    def compute(self, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        module = self.module
        spec = modules.module_spec(module, self.settings.algorithm, x, *args, **kwargs)
        if spec is None:
            raise LayerDeclined("only its forward knows how to reach output_size")
        result = self.frozen(x, module.transposed, spec)
        return self.current(x, module.weight, module.bias, module.transposed, spec) if result is None else result

    def current(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, spec: ConvSpec) -> Tensor:
        """Convolve with the weights as they are now."""
        x, weight, bias = operands.autocast(x, weight, bias)
        self.check(x, weight, bias)
        x = operands.kept_for_backward(x, weight, bias, spec)
        return self.invoke(formats.CONVOLUTIONS[transposed], (x, weight, bias, None), operands.with_precision(spec, x))

    def frozen(self, x: Tensor, transposed: bool, spec: ConvSpec) -> Tensor | None:
        """Convolve with weights that are packed once, or return None where those do not serve."""
        module = self.module
        sources = internals.weight_sources(module) if self.settings.freeze else None
        # On a GPU, a replayed CUDA graph writes to weights without a trace that could be found cheaply.
        if sources is None or not x.is_cpu or not _are_constants(sources) or dispatch.needs_gradient((x,)):
            return None
        self.check(x, *sources)
        frozen, form = self._frozen, [(source.shape, source.stride(), source.dtype) for source in sources]
        if frozen is None or frozen.form != form or frozen.watch.changed(sources):
            self._frozen = None
            self._frozen = frozen = self._freeze(sources, form)
        inputs = x, frozen.weight, frozen.bias, None
        return self.invoke(formats.CONVOLUTIONS[transposed], inputs, spec._replace(prepared=True), frozen.packed)

    @torch.no_grad()
    def _freeze(self, sources: list[Tensor], form: list[Any]) -> _Frozen:
        owner = weakref.ref(self)

        def thaw(_: object) -> None:
            if layer := owner():
                layer._frozen = None

        def kept(tensor: Tensor) -> Tensor:
            """A parameter is read through a tensor of our own, which neither keeps it alive nor counts as a write."""
            is_stored = any(tensor is source for source in sources) and tensor.numel()
            return as_tensor(borrowed(tensor)) if is_stored else tensor.clone()

        weight, bias = kept(self.module.weight), self.module.bias
        bias = None if bias is None else kept(bias)
        return _Frozen(PackedWeights(weight.nbytes), weight, bias, form, WeightWatch(sources, thaw))

    def rerouted(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, make_spec: Any) -> Tensor:
        spec = make_spec(algorithm=self.settings.algorithm)
        if weight.ndim != len(spec.stride) + 2:
            raise LayerDeclined("its weight does not have the rank of its convolution")
        own = internals.own_parameters(self.module)
        is_own = weight is own.get("weight") and bias is own.get("bias", False)
        result = self.frozen(x, transposed, spec) if is_own else None
        return self.current(x, weight, bias, transposed, spec) if result is None else result


class _Reroute(TorchFunctionMode):
    def __init__(self, layer: ConvolutionLayer) -> None:
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func in functional.CALLS:
            result = self.layer.attempt(self.layer.rerouted, *functional.CALLS[func](*args, **kwargs))
        return func(*args, **kwargs) if result is None else result
