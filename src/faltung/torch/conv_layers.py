"""The `forward` of an accelerated convolution module, with current weights or frozen ones."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from faltung.core import arrays
from faltung.core.cache import BoundedCache
from faltung.ops import dispatch
from faltung.ops.dispatch import Options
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


class Convolution(Layer):
    classes = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

    def __init__(self, module: Any, settings: Settings) -> None:
        super().__init__(module, settings)
        self.snapshot: Snapshot | None = None
        self._sites: BoundedCache[Hashable, Site] = BoundedCache(64)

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
        options = modules.module_options(module, x, *args, **kwargs)
        if options is None:
            raise Declined("only its forward knows how to reach output_size")
        result = self.frozen(x, options)
        return self.current(x, module.weight, module.bias, options) if result is None else result

    def current(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        """Convolve with the weights as they are now."""
        if deferred.local.pending is not None and _are_constants((weight, bias)):
            kind = arrays.signature(weight), arrays.signature(bias)
            result = self._deferrable(Current(Weights(weight, bias)), kind, x, options)
            if result is not None:
                return result
        x, weight, bias = operands.autocast(deferred.settle(x), weight, bias)
        self.check(x, weight, bias)
        operation = formats.CONV_TRANSPOSE if "output_padding" in options else formats.CONV
        return self.invoke(operation, (x, weight, bias, None), options)  # type: ignore[no-any-return]

    def frozen(self, x: Tensor, options: Options) -> Tensor | None:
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
        return self._deferrable(snapshot, snapshot.kind, x, options)

    def _deferrable(self, snapshot: Current, kind: tuple[Hashable, ...], x: Tensor, options: Options) -> Tensor | None:
        """Convolve, later if the fusing mode is on. Weights of one `kind` have the same shapes, strides and types."""
        padded = x.node.recipe if type(x) is deferred.Deferred else None
        site = self._site(snapshot, kind, padded.x, options, padded) if type(padded) is Padded else None
        if site is not None:
            x, reads = padded.x, x.node.reads  # type: ignore[union-attr]
        else:
            x, reads = deferred.settle(x), ()
            if dispatch.needs_gradient((x,)) or (site := self._site(snapshot, kind, x, options, None)) is None:
                return None
        self.status.shape = None
        recipe = Convolved(site, snapshot, x, snapshot.weights)
        if deferred.local.pending is None:
            return recipe.run()
        node = deferred.Node(recipe, site.shape, site.dtype, reads or ((x, mark(x)),))
        return deferred.defer(node, site.strides, site.device)

    def _site(
        self, snapshot: Current, kind: tuple[Hashable, ...], x: Tensor, options: Options, padded: Padded | None
    ) -> Site | None:
        key = arrays.signature(x), kind, padded and padded[1:3], *options.values()
        site = self._sites.get(key)
        if site is not None or not key[0] or False in kind:
            return site
        merged = options if padded is None else padded.merged_into(options)
        if merged is None:
            return None
        weight, bias = snapshot.weights.weight, snapshot.weights.bias
        self.check(x, weight, bias)
        operation = formats.CONV_TRANSPOSE if "output_padding" in options else formats.CONV
        described = [None if array is None else arrays.describe(array, "an operand") for array in (x, weight, bias)]
        (result,) = operation.describe(*described, None, None, **merged).results
        site = Site(operation, merged, result[:2], x, padded is not None and any(padded.amounts), self.status)
        return self._sites.remember(key, site)

    def rerouted(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        if weight.ndim != len(options["stride"]) + 2:
            raise Declined("its weight does not have the rank of its convolution")
        own = internals.own_parameters(self.module)
        is_own = weight is own.get("weight") and bias is own.get("bias", False)
        result = self.frozen(x, options) if is_own else None
        return self.current(x, weight, bias, options) if result is None else result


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
    return (
        input,
        weight,
        bias,
        functional.forward_options(rank, stride, padding, dilation, groups) | {"padding_mode": "zeros"},
    )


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
    return input, weight, bias, functional.transposed_options(rank, stride, padding, output_padding, groups, dilation)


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
