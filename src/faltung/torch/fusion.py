"""The function mode under which a frozen model runs. It sees every PyTorch call, in the order the model makes them.

A padding is deferred, in case a convolution follows. A batch norm, a sum or an activation joins the deferred
convolution that it is applied to. A question about a tensor's shape is answered. Any other call may read or write
anything, so it waits until all deferred tensors are computed.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from faltung.core.arrays import signature
from faltung.core.spec import Activation
from faltung.ops.dispatch import needs_gradient
from faltung.torch import deferred, internals
from faltung.torch.autograd import activation_function
from faltung.torch.deferred import Deferred, Node, defer, extend, open_recipe, settle
from faltung.torch.operands import FLOATS, PLAIN_TYPES
from faltung.torch.recipes import Convolved, Padded
from faltung.torch.snapshot import Norm, mark

# Each rule takes the arguments of its function, and returns the result, or None to leave the call to PyTorch.


def _is_constant(tensor: Any) -> bool:
    """Whether it is a plain tensor that our kernels can read as it lies, and that needs no gradient."""
    return type(tensor) in PLAIN_TYPES and bool(signature(tensor)) and not needs_gradient((tensor,))


def _pad(input: Any, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor | None:
    x = settle(input)
    if value or not _is_constant(x):
        return None
    amounts, dtype = tuple(map(operator.index, pad)), x.dtype
    shape = _padded_shape(x.shape, dtype, amounts, mode)
    # PyTorch's other modes differ in the memory format that they give to an image that is not contiguous.
    if shape is None or not (mode == "constant" or len(shape) == 3 or x.is_contiguous()):
        return None
    device = x.device
    return defer(Node(Padded(x, amounts, mode, device), shape, dtype, ((x, mark(x)),)), None, device)


@lru_cache(1024)
def _padded_shape(shape: torch.Size, dtype: torch.dtype, amounts: tuple[int, ...], mode: str) -> torch.Size | None:
    """None unless PyTorch takes the padding and a convolution could."""
    sizes, axes = list(shape), len(amounts) // 2
    if dtype not in FLOATS or len(amounts) % 2 or not 0 < axes <= len(shape) - 2 <= 3 or min(amounts) < 0 or 0 in shape:
        return None
    if mode != "constant" and (mode not in ("reflect", "replicate", "circular") or axes != len(shape) - 2):
        return None
    for axis in range(1, axes + 1):
        before, after = amounts[2 * axis - 2 : 2 * axis]
        if mode in ("reflect", "circular") and max(before, after) > shape[-axis] - (mode == "reflect"):
            return None
        sizes[-axis] += before + after
    return torch.Size(sizes)


def _slice(input: Any, index: Any) -> Tensor | None:
    """Takes `padded[..., :length]` where that is all of it."""
    recipe = open_recipe(input)
    if type(recipe) is not Padded or type(index) is not tuple or len(index) != 2 or index[0] is not Ellipsis:
        return None
    length = input.shape[-1]
    if type(index[1]) is not slice or index[1].indices(length) != (0, length, 1):
        return None
    return extend(input, recipe, operator.itemgetter(...))


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    recipe = open_recipe(input)
    if type(recipe) is not Convolved:
        return None
    site, snapshot, x, weights, residual, activation = recipe
    if training:
        snapshot.forget_norms()
        return None
    if weights is not snapshot.weights or residual is not None or activation or not site.is_batched:
        return None
    norm = Norm(running_mean, running_var, weight, bias, eps)
    if running_mean is None or running_var is None or needs_gradient(norm):
        return None
    for tensor in norm[:4]:
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return None
    folded = snapshot.folded(norm, site.transposed, site.spec.groups, site.shape.numel())
    if folded is None:
        return None
    return extend(input, Convolved(site, snapshot, x, folded), lambda y: functional.batch_norm(y, *norm[:4], eps=eps))


def _add(in_place: bool, input: Any, other: Any, *, alpha: float = 1) -> Tensor | None:
    if alpha != 1 or not (isinstance(input, Tensor) and isinstance(other, Tensor)) or input is other:
        return None
    for target, addend in ((input, other),) if in_place else ((input, other), (other, input)):
        recipe = open_recipe(target)
        if type(recipe) is not Convolved or recipe.residual is not None or recipe.activation:
            continue
        site, residual = recipe.site, settle(addend)
        if not _is_constant(residual) or open_recipe(target) is not recipe:
            return None
        if (residual.shape, residual.dtype, residual.device) != (site.shape, site.dtype, site.device):
            return None
        # A sum has the memory format of its first operand.
        if target is not input and residual.stride() != site.strides:
            return None
        fused = Convolved(site, recipe.snapshot, recipe.x, recipe.weights, residual)
        return extend(target, fused, partial(torch.add, other=residual), in_place, ((residual, mark(residual)),))
    return None


def activate(name: str, input: Any, inplace: bool = False, slope: float | None = None) -> Tensor | None:
    recipe = open_recipe(input)
    if type(recipe) is not Convolved or recipe.activation:
        return None
    activation = Activation(name) if slope is None else Activation(name, float(slope))
    return extend(input, Convolved(*recipe[:5], activation), lambda y: activation_function(activation)(y), inplace)


def _leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor | None:
    usable = type(negative_slope) in (int, float) and math.isfinite(negative_slope)
    return activate("leaky_relu", input, inplace, negative_slope) if usable else None


def hardtanh(input: Any, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Tensor | None:
    return activate("relu6", input, inplace) if (min_val, max_val) == (0, 6) else None


def _elu(input: Any, alpha: float = 1, inplace: bool = False) -> Tensor | None:
    return activate("elu", input, inplace) if alpha == 1 else None


def _gelu(input: Any, approximate: str = "none") -> Tensor | None:
    return activate("gelu", input) if approximate == "none" else None


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    return input if type(input) is Deferred and not training and 0 <= p <= 1 else None


_RULES: dict[Any, Callable[..., Tensor | None]] = {
    functional.pad: _pad,
    internals.native_pad: _pad,
    Tensor.__getitem__: _slice,
    functional.batch_norm: batch_norm,
    functional.leaky_relu: _leaky_relu,
    functional.hardtanh: hardtanh,
    functional.elu: _elu,
    functional.gelu: _gelu,
    functional.dropout: _dropout,
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__), partial(_add, False)),
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), partial(_add, True)),
    **{getattr(functional, name): partial(activate, name) for name in ("relu", "relu6", "silu", "hardswish")},
    **{
        getattr(owner, name + suffix): partial(activate, name, inplace=bool(suffix))
        for owner in (torch, Tensor)
        for name in ("relu", "sigmoid", "tanh")
        for suffix in ("", "_")
    },
}

_QUESTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, internals.native_assert]
)


class Fusion(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = _RULES.get(func)
        if rule is not None:
            try:
                with internals.no_function_subclasses():
                    result = rule(*args, **kwargs)
            except TypeError:  # Arguments that the rule does not know, such as out=.
                result = None
            if result is not None:
                return result
        elif func in _QUESTIONS and type(args[0]) is Deferred:
            with internals.no_function_subclasses():
                return func(*args, **kwargs)
        elif func in _QUESTIONS:
            return func(*args, **kwargs)
        deferred.flush()
        return func(*args, **kwargs)


def run_fused(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` under the mode. No deferred tensor outlives the call."""
    deferred.local.pending = []
    try:
        with Fusion():
            return forward(*args, **kwargs)
    finally:
        try:
            deferred.flush()
        finally:
            deferred.local.pending = None
