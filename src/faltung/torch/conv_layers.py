"""The `forward` of an accelerated convolution module, with current weights or frozen ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from faltung.core import arrays
from faltung.core.dtypes import parse_dtype
from faltung.core.spec import ConvSpec
from faltung.ops import dispatch
from faltung.torch import deferred, formats, functional, internals, modules, operands
from faltung.torch.layer import Declined, Layer
from faltung.torch.overrides import Settings, is_stock, is_traced
from faltung.torch.recipes import Convolved, Padded, Site
from faltung.torch.snapshot import Current, Snapshot, Weights, mark


def _are_constants(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing in PyTorch has to see how they are used."""
    if dispatch.needs_gradient(tensors) or is_traced() or operands.is_autocasting():
        return False
    return not operands.is_intercepted(*tensors)


class Convolution(Layer, kind="torch.Convolution"):
    classes = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

    def __init__(self, module: Any, settings: Settings) -> None:
        super().__init__(module, settings)
        self.snapshot: Snapshot | None = None

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A `forward` that is not PyTorch's runs as it is, and we take the convolutions that it asks PyTorch for."""
        if torch.compiler.is_compiling():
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
        if deferred.local.pending is not None and _are_constants((weight, bias)):
            result = self._deferrable(Current(Weights(weight, bias)), x, transposed, spec)
            if result is not None:
                return result
        x, weight, bias = operands.autocast(deferred.settle(x), weight, bias)
        self.check(x, weight, bias)
        return self.invoke(formats.CONVOLUTIONS[transposed], (x, weight, bias, None), spec)

    def frozen(self, x: Tensor, transposed: bool, spec: ConvSpec) -> Tensor | None:
        """Convolve with the snapshot, or return None where it does not serve."""
        sources = internals.weight_sources(self.module) if self.settings.freeze else None
        if sources is None or not _are_constants(sources):
            self.snapshot = None  # An optimiser's step may follow, and a fused one leaves the versions alone.
            return None
        snapshot = self.snapshot
        if snapshot is None or not snapshot.watch.holds(sources):
            for source in sources:
                if source is not None:
                    self.check(source)
            snapshot = self.snapshot = Snapshot(self.module, sources)
        return self._deferrable(snapshot, x, transposed, spec)

    def _deferrable(self, snapshot: Current, x: Tensor, transposed: bool, spec: ConvSpec) -> Tensor | None:
        """Convolve, later if the fusing mode is on."""
        padded = x.node.recipe if type(x) is deferred.Deferred else None
        site = (
            self._site(snapshot, padded.x, False, spec, padded) if type(padded) is Padded and not transposed else None
        )
        if site is not None:
            x, reads = padded.x, x.node.reads  # type: ignore[union-attr]
        else:
            x, reads = deferred.settle(x), ()
            if dispatch.needs_gradient((x,)) or (site := self._site(snapshot, x, transposed, spec, None)) is None:
                return None
        self.status.shape = None
        recipe = Convolved(site, snapshot, x, snapshot.weights)
        if deferred.local.pending is None:
            return recipe.run()
        node = deferred.Node(recipe, site.shape, site.dtype, reads or ((x, mark(x)),))
        return deferred.defer(node, site.strides, site.device)

    def _site(self, snapshot: Current, x: Tensor, transposed: bool, spec: Any, padded: Padded | None) -> Site | None:
        weight, bias, packed = snapshot.weights
        spec = spec if padded is None else padded.merged_into(spec)
        if spec is None or False in map(arrays.signature, (x, weight, bias)):
            return None
        self.check(x, weight, bias)
        spec = spec._replace(dtype=parse_dtype(x.dtype, "x"), prepared=packed is not None)
        (result,) = dispatch.prepare(formats.CONVOLUTIONS[transposed], (x, weight, bias, None), spec).results
        return Site(transposed, spec, result, x, padded is not None and any(padded.amounts), self.status)

    def rerouted(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, make_spec: Any) -> Tensor:
        spec = make_spec(algorithm=self.settings.algorithm)
        if weight.ndim != len(spec.stride) + 2:
            raise Declined("its weight does not have the rank of its convolution")
        own = internals.own_parameters(self.module)
        is_own = weight is own.get("weight") and bias is own.get("bias", False)
        result = self.frozen(x, transposed, spec) if is_own else None
        return self.current(x, weight, bias, transposed, spec) if result is None else result


def _forward_call(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    return input, weight, bias, False, partial(functional.forward_spec, rank, stride, padding, dilation, groups)


def _transposed_call(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> tuple[Any, ...]:
    options = stride, padding, output_padding, groups, dilation
    return input, weight, bias, True, partial(functional.transposed_spec, rank, *options)


_CALLS: dict[Any, Any] = {
    getattr(torch, f"{name}{rank}d"): partial(parse, rank)
    for name, parse in (("conv", _forward_call), ("conv_transpose", _transposed_call))
    for rank in (1, 2, 3)
}


class _Reroute(TorchFunctionMode):
    def __init__(self, layer: Convolution) -> None:
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func in _CALLS:
            result = self.layer.attempt(self.layer.rerouted, *_CALLS[func](*args, **kwargs))
        return func(*args, **kwargs) if result is None else result
