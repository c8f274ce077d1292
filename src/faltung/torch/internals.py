"""Every private name of PyTorch that we use, each with what happens in a release that lacks it.

A missing name costs speed and nothing else: a public call stands in, or we assume what leaves the work to PyTorch.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils.weight_norm import WeightNorm

F = TypeVar("F")

missing: list[str] = []
"""The names below that this release lacks."""


def _find(module: str, name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        missing.append(f"{module}.{name}")
        return None


def _perhaps() -> bool:
    return True


# What is at work around a call.


class _Untransformable(torch.autograd.Function):
    """`torch.func` refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _refuses_plain_functions() -> bool:
    try:
        _Untransformable.apply()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return True
    return False


is_transforming: Callable[[], bool] = _find("torch._C", "_are_functorch_transforms_active") or _refuses_plain_functions
"""Whether a transform of `torch.func` is running."""
may_dispatch_to_a_mode: Callable[[], int] = _find("torch._C", "_len_torch_dispatch_stack") or _perhaps
may_trace_symbolically: Callable[[], bool] = _find("torch.fx._symbolic_trace", "is_fx_symbolic_tracing") or _perhaps

_counts_dual_levels = _find("torch.autograd.forward_ad", "_current_level") is not None
_count_function_modes = _find("torch._C", "_len_torch_function_stack")
_function_mode_at = _find("torch._C", "_get_function_stack_at")
_NEUTRAL_MODES = "faltung.torch.", "torch.utils._device"


def may_carry_tangents() -> bool:
    return not _counts_dual_levels or forward_ad._current_level >= 0


def is_watched(tensor: Tensor | None = None) -> bool:
    """Whether a function mode other than ours or a default device's may be on, which may change what a call does."""
    if not (_count_function_modes and _function_mode_at):
        return tensor is None or torch.overrides.has_torch_function((tensor,))
    for index in range(_count_function_modes()):
        if not type(_function_mode_at(index)).__module__.startswith(_NEUTRAL_MODES):
            return True
    return False


def is_innermost_mode(mode: object) -> bool:
    """Whether a function mode is on, with no other within it."""
    count = _count_function_modes() if _count_function_modes and _function_mode_at else 0
    return count > 0 and _function_mode_at(count - 1) is mode


_top_saved_tensors_hooks = _find("torch._C._autograd", "_top_saved_tensors_default_hooks")
_counts_writes = _find("torch", "Tensor._version") is not None


def may_hook_saved_tensors() -> bool:
    """Whether hooks may be set on what autograd saves. It also holds if writes to saved tensors cannot be told."""
    return not (_top_saved_tensors_hooks and _counts_writes) or _top_saved_tensors_hooks(True) is not None


def version(thing: object) -> int | None:
    """How often a tensor has been written to, if it counts that."""
    return thing._version if isinstance(thing, Tensor) and not thing.is_inference() else None


_knows_profiling = _find("torch.autograd.profiler", "_is_profiler_enabled") is not None


def is_profiling() -> bool:
    return _knows_profiling and torch.autograd.profiler._is_profiler_enabled


def is_fake(tensor: Tensor) -> bool:
    """Whether a tensor is a stand-in of PyTorch's compilers. One that is not recognised is left to PyTorch."""
    return type(tensor).__module__.startswith("torch._subclasses")


# Frozen weights, which need to know a tensor's writes and a weight's sources.

_lazy_clone = _find("torch", "_lazy_clone")
_is_cow_tensor = _find("torch._C", "_is_cow_tensor")
_count_storage_users = _find("torch._C", "_storage_Use_Count")
_count_tensor_users = _find("torch", "Tensor._use_count")
_const_data_ptr = _find("torch", "Tensor.const_data_ptr")
_can_mark = all((_lazy_clone, _is_cow_tensor, _count_storage_users, _count_tensor_users, _const_data_ptr))
_WeightNorm = _find("torch.nn.utils.parametrizations", "_WeightNorm")
_SpectralNorm = _find("torch.nn.utils.parametrizations", "_SpectralNorm")


address: Callable[[Tensor], int] = _const_data_ptr or Tensor.data_ptr
"""A tensor's first byte. `data_ptr` counts as a write."""
is_copy_on_write: Callable[[Tensor], bool] = _is_cow_tensor or (lambda tensor: False)


def mark_copy_on_write(tensor: Tensor, sharers: int) -> bool:
    """Make a storage copy-on-write, unless it might be written to without asking. No copy is ever made.

    That holds for memory from NumPy, a file or another process, and if more than `sharers` tensors or any DLPack
    capsule refer to it. Autograd refers to parameters too, but DLPack refuses those.
    """
    storage = tensor.untyped_storage()
    if not (_can_mark and storage.resizable()) or _count_storage_users(storage._cdata) > sharers + 1:
        return False
    if not tensor.requires_grad and _count_tensor_users(tensor) > 1:
        return False
    try:
        _lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def weight_sources(module: nn.Module) -> list[Tensor] | None:
    """The tensors on which a convolution's weight and bias depend, or None if they may depend on more."""
    try:
        sources = _weight_sources(module)
    except AttributeError:
        return None
    return None if sources is None else [source for source in sources if source is not None]


def _weight_sources(module: nn.Module) -> list[Tensor | None] | None:
    own = module._parameters
    if "weight" in own and "bias" in own:
        is_shadowed = "weight" in vars(module) or "bias" in vars(module)
        return None if is_shadowed else [own["weight"], own["bias"]]
    sources: list[Tensor | None] = list(own.values())
    known = set(own)
    for hook in module._forward_pre_hooks.values():
        if type(hook) is WeightNorm and f"{hook.name}_g" in own and f"{hook.name}_v" in own:
            known.add(hook.name)
    chains: Any = module._modules.get("parametrizations")
    for name, links in chains._modules.items() if chains is not None else ():
        known.add(name)
        sources += links._parameters.values()
        for link in links._modules.values():
            if not (type(link) is _WeightNorm or (type(link) is _SpectralNorm and not link.training)):
                return None
            sources += link._buffers.values()
    return sources if "weight" in known and "bias" in known else None


# Capture.


_TensorGuards = _find("torch._C", "_dynamo.guards.TensorGuards")


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the classes, types, shapes and strides of these. It may say no in error."""
    if _TensorGuards is None:
        return lambda *others: False
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    check: Callable[..., bool] = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


def forward_hooks(module: nn.Module) -> list[dict[Any, Any]]:
    """The tables of hooks that run before and after a module's `forward`. Any other hook is traced as code."""
    return [table for name in ("_forward_pre_hooks", "_forward_hooks") if (table := vars(module).get(name))]


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo. Unmarked, a function is traced instead."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_buffer(placeholder: Any) -> bool:
    """Whether an input of Dynamo's graph is a module's buffer. One that is not recognised is read in every call."""
    return "_buffers_" in placeholder.name


# Modules.

REPLICATE = "_replicate_for_data_parallel"
"""The method by which `DataParallel` copies a module."""
_replicates = _find("torch.nn", f"Module.{REPLICATE}") is not None


def may_be_copied_unseen() -> bool:
    """Whether `DataParallel` could copy a module without telling us. It copies only for a second GPU."""
    return not _replicates and torch.cuda.device_count() > 1


def may_be_compiled(module: nn.Module) -> bool:
    in_place = getattr(module, "_compiled_call_impl", True) is not None
    return in_place or type(module).__module__.startswith("torch._dynamo")


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """The parameters that a module stores and does not compute, or none if they cannot be told."""
    return getattr(module, "_parameters", {})


def inner_forward(module: nn.Module) -> Any:
    """The method to which a convolution's `forward` hands its weights, or None."""
    return getattr(module, "_conv_forward", None)


def stored_padding(module: nn.Module) -> list[int] | None:
    """The amounts by which a convolution pads in a mode other than zeros, the last axis first."""
    amounts = getattr(module, "_reversed_padding_repeated_twice", None)
    return None if amounts is None else list(amounts)


def output_padding(module: Any, x: Tensor, output_size: list[int] | None) -> Any:
    """What a transposed convolution adds to reach `output_size`, or None if only its `forward` can tell."""
    work_out = getattr(module, "_output_padding", None)
    if work_out is None:
        return module.output_padding if output_size is None else None
    taps = module.kernel_size
    return work_out(x, output_size, module.stride, module.padding, taps, len(taps), module.dilation)


class InnerForward:
    """Puts `convolved` in the place of `inner_forward`, where subclasses with a `forward` of their own reach it too."""

    def convolved(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Return the convolution's result, or None to leave the call to PyTorch."""
        raise NotImplementedError

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self.convolved(input, weight, bias)
        return super()._conv_forward(input, weight, bias) if result is None else result  # type: ignore[misc]
