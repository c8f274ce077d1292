"""A layer's weights, with norms folded in, and the check that a frozen layer's sources have not changed."""

import ctypes
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.core.algorithm import PackedWeights
from faltung.core.cache import BoundedCache
from faltung.torch import internals

# Reading this much of each tensor costs a fraction of a microsecond, and finds writes that leave its version alone.
_SAMPLE_BYTES = 512
# A convolution that is shared between the levels of a pyramid may meet another batch norm on each.
_FOLDS_KEPT = 8
# The small operators that fold a batch norm take about as long as it and an activation do on this many elements.
_FOLD_COST_IN_ELEMENTS = 100_000


def _stamp(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.is_inference() or internals.version(tensor)


class Watch:
    """Tells whether tensors still hold what they did, as far as that can be told without reading them whole."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._stamps = list(map(_stamp, tensors))
        # While these live, no other tensor can take their addresses.
        self._aliases = [tensor.detach() for tensor in tensors if tensor is not None]
        self._windows = [_window(alias) for alias in self._aliases if alias.is_cpu and alias.numel()]
        self._samples = list(map(bytes, self._windows))

    def holds(self, tensors: Sequence[Tensor | None]) -> bool:
        # The stamps come first: a window is valid only while its tensor has not moved.
        return list(map(_stamp, tensors)) == self._stamps and list(map(bytes, self._windows)) == self._samples


def _window(tensor: Tensor) -> Any:
    return (ctypes.c_char * _leading_bytes(tensor)).from_address(tensor.data_ptr())


def _leading_bytes(tensor: Tensor) -> int:
    """The length of a sample from the first element on: elements that follow each other in memory, and no gap."""
    if tensor.is_contiguous():
        return min(tensor.nbytes, _SAMPLE_BYTES)
    run = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        run *= size if stride == run else min(size, 1)
    return min(run * tensor.element_size(), _SAMPLE_BYTES)


def mark(tensor: Tensor) -> Hashable:
    """Something that changes when the tensor is written to. An inference tensor has no version, so it is sampled."""
    if not tensor.is_inference():
        return internals.version(tensor)
    return ctypes.string_at(tensor.data_ptr(), _leading_bytes(tensor)) if tensor.is_cpu else None


class Norm(NamedTuple):
    """The arguments of a batch norm in evaluation mode."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float


class Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    packed: PackedWeights | None = None
    """Where their packed forms are kept, if they are constants."""


class Current:
    """A layer's weights for one call."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def folded(self, norm: Norm, transposed: bool, groups: int, outputs: int) -> Weights | None:
        """The weights that give the batch norm of the convolution, if there are such and making them pays."""
        worthwhile = outputs > self.weights.weight.numel() + _FOLD_COST_IN_ELEMENTS
        return _fold(self.weights, norm, transposed, groups) if worthwhile else None

    def forget_norms(self) -> None:
        """Called when a batch norm's statistics are about to change, which their versions do not show."""


class Snapshot(Current):
    """A layer's weights for as long as `watch` holds."""

    def __init__(self, module: Any, sources: Sequence[Tensor | None]) -> None:
        self.watch = Watch(sources)
        with torch.no_grad():
            weight, bias = module.weight, module.bias
        super().__init__(
            Weights(weight.detach(), None if bias is None else bias.detach(), PackedWeights(weight.nbytes))
        )
        self._folds: BoundedCache[Hashable, tuple[Watch, Weights | None]] = BoundedCache(_FOLDS_KEPT)

    def folded(self, norm: Norm, transposed: bool, groups: int, outputs: int) -> Weights | None:
        tensors, key = norm[:4], (id(norm.mean), norm.eps, groups)
        entry = self._folds.get(key)
        if entry is None or not entry[0].holds(tensors):
            weights = _fold(self.weights, norm, transposed, groups)
            constants = weights and weights._replace(packed=PackedWeights(weights.weight.nbytes))
            entry = self._folds.remember(key, (Watch(tensors), constants))
        return entry[1]

    def forget_norms(self) -> None:
        self._folds.clear()


@torch.no_grad()
def _fold(weights: Weights, norm: Norm, transposed: bool, groups: int) -> Weights | None:
    weight = weights.weight
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    wide = torch.promote_types(weight.dtype, torch.float32)
    for tensor in norm[:4]:
        if tensor is None:
            continue
        if tensor.shape != (channels,) or tensor.dtype not in (weight.dtype, wide) or tensor.device != weight.device:
            return None
    factor = torch.add(norm.variance.to(wide), norm.eps).rsqrt_()
    if norm.scale is not None:
        factor *= norm.scale
    bias = factor * (-norm.mean if weights.bias is None else weights.bias.to(wide) - norm.mean)
    if norm.shift is not None:
        bias += norm.shift
    # An infinite factor, which leaves no finite bias, would make every product infinite and their sum NaN.
    if not math.isfinite(bias.sum()):
        return None
    if transposed:
        factor = factor.view(groups, -1).repeat_interleave(weight.shape[0] // groups, 0)
    # A GPU's matrix units need both operands in the narrow type; a CPU widens them anyway.
    scaled = torch.empty_like(weight, dtype=wide if weight.is_cpu else weight.dtype)
    torch.mul(weight, factor.view(*factor.shape, *[1] * (weight.ndim - factor.ndim)), out=scaled)
    return Weights(scaled, bias)
