"""Every private name of PyTorch that we use, each with what happens in a release that lacks it.

A missing name costs speed and nothing else: a public call stands in, or we assume what leaves the work to PyTorch.
"""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, reduce
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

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
_NEUTRAL_MODES = ("faltung.torch.conv_layers", "torch.utils._device")


def may_carry_tangents() -> bool:
    return not _counts_dual_levels or forward_ad._current_level >= 0


def is_watched(tensor: Tensor | None = None) -> bool:
    """Whether a function mode other than ours or a default device's may be on, which may change what a call does."""
    if not (_count_function_modes and _function_mode_at):
        return tensor is None or torch.overrides.has_torch_function((tensor,))
    for index in range(_count_function_modes()):
        if type(_function_mode_at(index)).__module__ not in _NEUTRAL_MODES:
            return True
    return False


_knows_profiling = _find("torch.autograd.profiler", "_is_profiler_enabled") is not None


def is_profiling() -> bool:
    return _knows_profiling and torch.autograd.profiler._is_profiler_enabled


def is_fake(tensor: Tensor) -> bool:
    """Whether it is a stand-in of PyTorch's compilers. One that is not recognised is left to PyTorch."""
    return type(tensor).__module__.startswith("torch._subclasses")


# Frozen weights, which need to know a tensor's writes and a weight's sources.

_has_versions = _find("torch", "Tensor._version") is not None
_WeightNorm = _find("torch.nn.utils.parametrizations", "_WeightNorm")
_SpectralNorm = _find("torch.nn.utils.parametrizations", "_SpectralNorm")


def versions(tensors: Sequence[Tensor]) -> list[int] | None:
    """How often each has been written to, or None if one does not count that."""
    try:
        return [tensor._version for tensor in tensors] if _has_versions else None
    except RuntimeError:
        return None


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


# Capture. Dynamo takes a second or two to import, so its names are looked for when a model is first traced.

native_pad = _find("torch._C", "_nn.pad")
native_weight_norm = _find("torch", "_weight_norm")

_DYNAMO_SETTINGS = {
    # Hooks that are added later must be seen, NumPy must be NumPy, and an attribute such as `eps` is a constant.
    "torch._dynamo.config": {"skip_nnmodule_hook_guards": False, "trace_numpy": False, "specialize_float": True},
    # Sizes that happen to be equal in the first call may differ in the next.
    "torch.fx.experimental._config": {"use_duck_shape": False},
}


_select_conv_backend = _find("torch._C", "_select_conv_backend")


def _select_without_guards(x: Any, *args: Any, **kwargs: Any) -> Any:
    """A fake convolution asks which kernel PyTorch would take. Each of its thresholds would cost another trace."""
    shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
    with getattr(shapes, "suppress_guards", nullcontext)():
        return _select_conv_backend(x, *args, **kwargs)


class Dynamo(NamedTuple):
    without_tracing: Callable[[Any], Any]
    """Wraps a function so that it uses the graphs that it has, and otherwise runs as it is."""
    error: type[Exception]

    @contextmanager
    def settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, values in _DYNAMO_SETTINGS.items():
                stack.enter_context(importlib.import_module(module).patch(values))
            if _select_conv_backend:
                stack.callback(setattr, torch._C, "_select_conv_backend", torch._C._select_conv_backend)
                vars(torch._C)["_select_conv_backend"] = _select_without_guards
            yield


@cache
def dynamo() -> Dynamo | None:
    """Without all of these names, nothing is captured."""
    known = len(missing)
    for module, values in _DYNAMO_SETTINGS.items():
        for name in (*values, "patch"):
            _find(module, name)
    found = Dynamo(_find("torch._dynamo", "run"), _find("torch._dynamo.exc", "TorchDynamoException"))
    return found if len(missing) == known else None


class Tree(NamedTuple):
    """A module and all within it, with their dictionaries."""

    modules: list[nn.Module]
    attributes: list[dict[str, Any]]
    children: list[dict[str, Any]]
    tensors: list[dict[str, Any]]


def tree(root: nn.Module) -> Tree:
    """Raises `KeyError` where modules keep their parts under other names. Nothing is captured then."""
    found, level = Tree([], [], [], []), [root]
    while level:
        attributes = list(map(vars, level))
        children = list(map(itemgetter("_modules"), attributes))
        for whole, part in zip(found, (level, attributes, children), strict=False):
            whole += part  # type: ignore[operator]
        level = [module for module in chain.from_iterable(map(dict.values, children)) if module is not None]
        if len(found.modules) > _MOST_MODULES:
            raise KeyError("a module contains itself")
    found.tensors.extend(chain.from_iterable(map(itemgetter("_parameters", "_buffers"), found.attributes)))
    return found


class Guarded(NamedTuple):
    module: Any
    attribute: str | None
    """None for its class, the names that it has, and the kinds of its modules and tensors."""


_MOST_MODULES = 100_000
_PATH = re.compile(r"module((?:\._modules\['[^']+'\])*)(?:\.(\w+)(\['[^']+'\])?)?")
_COMPARISONS = "TYPE_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"


def guarded(guard: Any, root: Any) -> Guarded | None:
    """What one of Dynamo's guards compares, in a function whose `module` is `root`. Any other guard stays Dynamo's."""
    if guard.guard_type == "NOT_PRESENT_IN_GENERIC_DICT":
        return Guarded(guard.value, None)
    is_tensor = guard.guard_type == "TENSOR_MATCH" and type(guard.value) in (Tensor, nn.Parameter)
    if not (path := _PATH.fullmatch(guard.name)) or not (is_tensor or guard.guard_type in _COMPARISONS):
        return None
    module = reduce(lambda outer, name: vars(outer)["_modules"][name], re.findall("'([^']+)'", path[1]), root)
    if path[2] in (None, "_modules", "_parameters", "_buffers"):
        return Guarded(module, None)
    return None if path[3] else Guarded(module, path[2])


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo. Unmarked, a function is traced instead."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def example(node: Any) -> Any:
    """The fake tensor or symbolic number that a captured node gave. A node without one is left to PyTorch."""
    return node.meta.get("example_value")


def hint(number: Any) -> Any:
    """The value that a symbolic number had in the call that was traced, with no guard; None if it depends on data."""
    return number if isinstance(number, (int, float)) else getattr(getattr(number, "node", None), "hint", None)


def is_buffer(placeholder: Any) -> bool:
    """One that is not recognised is read in every call."""
    return "_buffers_" in placeholder.name


def module_id(node: Any) -> int | None:
    """The `id` of the innermost module whose call made a captured node. Only `report` needs it."""
    key = next(reversed(node.meta.get("nn_module_stack") or [""])).partition("@")[0]
    return int(key) if key.isdecimal() else None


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
    """Those that are stored and not computed, or none at all."""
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
        """The result, or None to leave the call to PyTorch."""
        raise NotImplementedError

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self.convolved(input, weight, bias)
        return super()._conv_forward(input, weight, bias) if result is None else result  # type: ignore[misc]
